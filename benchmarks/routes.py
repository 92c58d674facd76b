"""Calls that cuBLASLt refuses or runs slowly: their GPU time, their kernels and their memory."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

import cublaslt_py as lt
from figures.tables import verdict
from harness.memory import Memory
from harness.operands import (
    BF16,
    FP8_ROWS,
    FP8_TENSOR,
    FP16,
    INT8_ROWS,
    Format,
    Layer,
    Operand,
    compiled,
    normal,
    our_call,
    pinned,
    random_operand,
    steps_of,
    torch_product,
)
from harness.report import Table, attempt, speedup
from harness.runner import run, wanted
from harness.timing import Call, capture, check, contest, duel, gpu_times, kernel_time


class Case(NamedTuple):
    name: str
    form: Format
    shape: tuple[int, int, int]
    epilogue: str | None = None


CASES = (
    Case("bf16, odd N", BF16, (4096, 50257, 768)),
    Case("bf16, odd K", BF16, (2048, 4096, 4095)),
    Case("int8, row and column scales", INT8_ROWS, (512, 4096, 4096)),
    Case("int8, row and column scales", INT8_ROWS, (4096, 14336, 4096)),
    Case("bf16 SwiGLU", BF16, (4096, 14336, 4096), "swiglu"),
    Case("FP8, row and column scales", FP8_ROWS, (32, 4096, 4096)),
    Case("FP8, row and column scales", FP8_ROWS, (4096, 4096, 4096)),
)


def torch_swiglu(x: Operand, weight: Operand) -> torch.Tensor:
    gate, up = torch_product(x, weight).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def peers(case: Case, layer: Layer, x: Operand, with_compile: bool) -> dict[str, list[Call]]:
    product = torch_swiglu if case.epilogue else torch_product
    found = {"eager torch": layer.peer(x, product)}
    if with_compile:
        found["`torch.compile`"] = layer.peer(x, compiled(product))
    if layer.k % 2:  # then the other layout is the one that aligns torch's weights
        weights = [Operand(weight.values.T.contiguous().T) for weight in layer.weights]
        found["eager torch, weights (K, N)"] = [partial(product, x, weight) for weight in weights]
    return found


def speed(options: Namespace) -> None:
    table = Table("GPU time, with a bf16 result", "case", "M x N x K")
    for case in CASES:
        m, n, k = case.shape
        shape = f"{m}x{n}x{k}"
        if not wanted(options, label := f"{case.name}, {shape}"):
            continue
        with attempt(label):
            layer = Layer(n, k, case.form)
            x = layer.activations(m)
            calls = layer.ours(x, epilogue=case.epilogue)
            ours, times = contest(calls, peers(case, layer, x, options.compile))
            notes = {"steps": steps_of(calls[0])}
            table.compare(case.name, shape, ours=ours, peers=times, notes=notes)


def invariance_cost() -> None:
    batch_sizes = (1, 16, 128, 1024, 4096)
    title = "The cost of `batch_invariant`, N = K = 4096: its time over the default's"
    table = Table(title, "operands", *(f"M = {m}" for m in batch_sizes), "same bits at each M")
    for name, form in {
        "float16": FP16,
        "bf16": BF16,
        "FP8, tensor scales": FP8_TENSOR,
        "FP8, row and column scales": FP8_ROWS,
        "int8, row and column scales": INT8_ROWS,
    }.items():
        with attempt(name):
            layer = Layer(4096, 4096, form)
            values, scale, *_ = layer.activations(max(batch_sizes))
            cells, first_rows = [], []
            for m in batch_sizes:
                x = Operand(values[:m], None if scale is None else scale[:m])
                calls = layer.ours(x, batch_invariant=True)
                invariant, default = duel(calls, layer.ours(x))
                cells.append(f"{speedup(default, invariant):.2f}x")
                first_rows.append(calls[0]()[0].view(torch.int16))
            same = all(torch.equal(first, first_rows[0]) for first in first_rows)
            table.row(name, *cells, "yes" if same else "**no**")


def scratch() -> None:
    table = Table("Scratch", "case", "measured", "target")
    with attempt("aligned call"):
        a, b, bias = normal(512, 4096), normal(4096, 4096), normal(4096)
        plan = lt.plan(a, b, bias=bias, epilogue="gelu")
        table.row(
            "bf16 512x4096x4096, bias + GELU",
            f"{len(plan.steps)} step, {plan.scratch_bytes} bytes",
            verdict("one step, no scratch", (len(plan.steps), plan.scratch_bytes) == (1, 0)),
        )
    with attempt("50 live graphs"):
        x, weight = random_operand(256, 4096, BF16), random_operand(28672, 4096, FP8_ROWS)
        expected = torch_product(x, Operand(weight.real().bfloat16()))
        out = torch.full_like(expected, torch.nan)
        before = Memory.after_release()
        graphs = [capture([our_call(x, weight, out=out)]) for _ in range(50)]
        for graph in graphs:
            graph.replay()
        grown = before.growth()
        check(out, expected)
        table.row(
            "50 live graphs of bf16 x FP8, 256x28672x4096",
            f"{grown.held + grown.reserved:.0f} MiB ({grown.device:.0f} by the driver's count)",
            verdict("under 2048 MiB", grown.held + grown.reserved < 2048),
        )


def kernel_calls(side: int) -> Iterator[tuple[str, str, int, partial[torch.Tensor]]]:
    """A kernel, its job, the bytes it must move per element of a square array, and a call."""
    square, odd, narrow = normal(side, side), normal(side, side - 1), normal(side, 1024)
    fp8, int8 = random_operand(side, side, FP8_ROWS), random_operand(side, side, INT8_ROWS)
    yield "pack", "pad both bf16 operands", 8, partial(lt.linear, odd, odd.clone())
    narrow_fp8 = random_operand(128, side, FP8_ROWS).values
    yield "pack", "transpose FP8", 2, partial(lt.linear, narrow_fp8, fp8.values.T)
    yield "pack", "dequantize FP8 to bf16", 3, our_call(Operand(normal(1024, side)), fp8)
    yield "finish", "dequantize int32 to bf16", 6, our_call(int8, int8)
    yield "finish", "SwiGLU, bf16", 3, partial(lt.linear, narrow, narrow, epilogue="swiglu")
    yield "finish", "crop bf16 to an odd N", 4, partial(lt.linear, narrow, narrow[1:])
    scale = torch.full((1,), 0.01, device="cuda")
    for job, moved, dtype, options in (
        ("static", 3, "fp8", {"scale": scale}),
        ("per row", 3, "fp8", {"block": (1, None)}),
        ("per row", 3, "int8", {"block": (1, None)}),
        ("1x128", 3, "fp8", {"block": (1, 128)}),
        ("128x128", 3, "fp8", {"block": (128, 128)}),
        ("per tensor, which reads twice", 5, "fp8", {}),
    ):
        call = partial(lt.quantize, square, dtype, **options)
        yield "quantize", f"bf16 to {dtype}, {job}", moved, call


def bandwidth() -> None:
    side = 16384
    title = f"Bandwidth on {side}x{side}, bytes read and written"
    table = Table(title, "kernel", "job", "GB/s", "share of a copy's", "target")
    source = normal(side, side)
    copy = partial(torch.empty_like(source).copy_, source)
    copy_rate = 2 * source.nbytes / kernel_time(copy) / 1e3
    table.row("device copy", "", round(copy_rate), "", "")
    for kernel, job, moved, call in kernel_calls(side):
        with attempt(f"{kernel}, {job}"):
            if kernel == "quantize":  # timed whole, whichever kernels it runs
                time = kernel_time(call)
            else:  # the other providers need no such pass
                time = kernel_time(pinned(call, "cublaslt"), kernel)
            rate = moved * side**2 / time / 1e3
            share = rate / copy_rate
            table.row(kernel, job, round(rate), f"{share:.0%}", verdict("80%", share >= 0.8))


Block = tuple[int | None, int | None]
BLOCKS: tuple[Block, ...] = (
    (None, None),
    *((rows, 1) for rows in (None, 256, 128, 16, 1)),
    *((None, columns) for columns in (16, 128)),
    *((rows, None) for rows in (256, 16, 1)),
    (256, 16),
    (1, 128),
    (128, 128),
)


def check_blocks(x: torch.Tensor, block: Block) -> None:
    """Each side of the block must divide x's."""
    q, scale = lt.quantize(x, "fp8", block=block)
    rows, columns = (size or extent for size, extent in zip(block, x.shape[-2:], strict=True))
    shape = (-1, x.shape[-2] // rows, rows, x.shape[-1] // columns, columns)
    peaks = x.reshape(shape).abs().amax((2, 4), keepdim=True).float()
    scale = scale.reshape(peaks.shape)
    if not torch.allclose(scale, torch.where(peaks > 0, peaks / 448, 1), rtol=1e-6, atol=0):
        raise AssertionError("a scale is not its block's largest magnitude over 448")
    check(q.float().reshape(shape) * scale, x.reshape(shape).float(), 0.04)


def block_shapes() -> None:
    title = "`quantize` of 28672x8192 values, from bf16 to FP8"
    table = Table(title, "x", "block", "µs", "over the time of `block=None`", "target")
    x = normal(28672, 8192)
    for name, view, blocks in (
        ("dense", x, BLOCKS),
        ("transposed", x.T, ((None, None), (None, 1), (1, None), (1, 128), (128, 128))),
        ("8 batches", x.view(8, -1, 8192), ((None, None), (None, 1))),
        ("4 rows", x.view(4, -1), ((1, None), (None, 1))),
        ("64 columns", x.view(-1, 64), ((None, None), (None, 1), (None, 16))),
    ):
        for block in blocks:
            with attempt(f"{name}, {block}"):
                check_blocks(view, block)
                calls = ([partial(lt.quantize, view, "fp8", block=b)] for b in (block, None))
                time, whole = gpu_times(*calls, rounds=3)
                ratio = speedup(whole, time)
                table.row(name, block, time, f"{ratio:.2f}x", verdict("within 3x", ratio <= 3))


def main(options: Namespace) -> None:
    speed(options)
    for part in (invariance_cost, scratch, bandwidth, block_shapes):
        if wanted(options, part.__name__) or wanted(options, part.__name__.replace("_", " ")):
            part()


if __name__ == "__main__":
    run("routes")
