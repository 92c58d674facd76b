"""A server's load: many threads, streams, shapes and graphs, with results and memory watched."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import cublaslt_py as lt
from figures.tables import verdict
from harness.memory import MIB, Memory
from harness.operands import (
    BF16,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    FP8_TENSOR,
    FP16,
    INT4,
    INT8_ROWS,
    UINT4,
    Format,
    normal,
    our_call,
    random_operand,
)
from harness.processes import in_threads, workers
from harness.report import Table, attempt
from harness.runner import run, wanted
from harness.timing import Call, capture, check

ENTRY_MIB = 32
FLAT_MIB = 32  # over a million calls, a leak of 40 bytes a call passes this

RESULT_BYTES = 32768  # room for the largest result
REPEATS = 4  # of each kind of call, between two checks
TABLE = Table("Soak", "load", "measured", "target")

# Has a weight. Each time, it gives a call on new inputs and the right result.
Kind = Callable[[], tuple[partial[Any], torch.Tensor]]


def dense(m: int, n: int, k: int, inputs: Format, form: Format) -> Kind:
    weight = random_operand(n, k, form)

    def kind() -> tuple[partial[Any], torch.Tensor]:
        x = random_operand(m, k, inputs)
        bias = normal(n, dtype=inputs.dtype if x.scale is None else torch.bfloat16)
        expected = (x.real() @ weight.real().T + bias).relu().to(bias.dtype)
        return our_call(x, weight, bias=bias, epilogue="relu"), expected

    return kind


def experts(tokens: int, form: Format, grouped: bool = False) -> Kind:
    count, n, k = 8, 64, 256
    weight = random_operand(count * n, k, form)
    values, real = (x.unflatten(0, (count, n)) for x in (weight.values, weight.real()))
    scale = None if weight.scale is None else weight.scale.unflatten(0, (count, n))
    options = {"scale_b": scale, "b_dtype": weight.packed}

    def kind() -> tuple[partial[Any], torch.Tensor]:
        x, ids = normal(tokens, k), torch.randint(count, (tokens, 2), device="cuda").sort(0).values
        each = torch.einsum("tk,tsnk->tsn", x.float(), real[ids])
        if grouped:
            ends = ids[:, 0].bincount(minlength=count).cumsum(0)
            return partial(lt.grouped_linear, x, values, ends, **options), each[:, 0].to(x)
        shares = normal(tokens, 2, dtype=torch.float32)
        call = partial(lt.routed_linear, x, values, ids, combine=shares, **options)
        return call, (each * shares[..., None]).sum(1).to(x)

    return kind


def convolution(channels: int) -> Kind:
    weight = normal(64, channels, 3, 3)

    def kind() -> tuple[partial[Any], torch.Tensor]:
        x = normal(1, channels, 16, 16)
        expected = torch.nn.functional.conv2d(x.float(), weight.float(), padding=1).to(x)
        return partial(lt.conv, x, weight, padding=1), expected

    return kind


def mix() -> list[Kind]:
    """Between them they use workspace, scratch, every provider and every kind of product."""
    return [
        dense(256, 64, 256, FP16, FP16),
        dense(32, 256, 32768, BF16, BF16),
        dense(4, 1024, 1024, BF16, BF16),
        dense(33, 250, 1023, FP16, FP16),
        dense(32, 256, 512, Format(torch.float32), Format(torch.float32)),
        dense(256, 64, 512, FP8_TENSOR, FP8_TENSOR),
        dense(48, 256, 1024, INT8_ROWS, INT8_ROWS),
        dense(256, 64, 512, BF16, FP8_ROWS),
        dense(64, 256, 4096, BF16, UINT4),
        dense(64, 256, 2048, FP8_GROUPS, FP8_BLOCKS),
        experts(2, INT4),
        experts(128, INT4),
        experts(128, BF16),
        experts(256, BF16, grouped=True),
        convolution(3),
        convolution(64),
    ]


class Lane:
    """A stream with inputs of its own, and the bits that a checked serial run gave for them."""

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self.stream = torch.cuda.Stream()
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        shape = REPEATS * len(kinds), RESULT_BYTES
        self.results = torch.full(shape, -1, dtype=torch.int8, device="cuda")  # NaN in each type
        self.calls: list[Call] = []
        for slot, kind in zip(self.results, itertools.cycle(kinds)):
            call, expected = kind()
            out = slot.view(expected.dtype)[: expected.numel()].view(expected.shape)
            self.calls.append(partial(call, out=out))
            check(self.calls[-1](), expected)
        self.expected = self.results.clone()
        self.results.fill_(-1)

    def compare(self) -> None:
        with torch.cuda.stream(self.stream):
            self.wrong += (self.results != self.expected).any(dim=1).sum()
            self.results.fill_(-1)


def alternate(lanes: Sequence[Lane], passes: int) -> None:
    for _ in range(passes):
        for calls in zip(*(lane.calls for lane in lanes), strict=True):
            for lane, call in zip(lanes, calls, strict=True):
                torch.cuda.set_stream(lane.stream)
                call()
        for lane in lanes:
            lane.compare()


def mixed_load(shrink: int) -> None:
    kinds = mix()
    lanes = [Lane(kinds) for _ in range(32)]
    calls_per_pass = sum(len(lane.calls) for lane in lanes)
    passes = -(-1_000_000 // shrink // calls_per_pass)

    def load(passes: int) -> None:
        torch.cuda.synchronize()
        in_threads([partial(alternate, lanes[i : i + 2], passes) for i in range(0, len(lanes), 2)])

    load(passes // 20 + 1)
    warm = Memory.now()
    load(passes)
    grown = warm.growth()
    wrong = sum(int(lane.wrong) for lane in lanes)
    label = f"16 threads x 2 streams, {passes * calls_per_pass:,} calls of {len(kinds)} kinds"
    TABLE.row(label, f"{wrong} wrong", verdict("none", wrong == 0))
    TABLE.row(
        "the same, memory after warm-up",
        f"host {grown.host:+.0f} MiB, device {grown.device:+.0f} MiB",
        verdict(f"flat, within {FLAT_MIB} MiB", max(grown.host, grown.device) <= FLAT_MIB),
    )


def thread_churn(shrink: int) -> None:
    a, b = normal(32, 32768), normal(32768, 256)  # a long K, so that it uses the workspace
    expected = a @ b
    outs = [torch.full_like(expected, torch.nan) for _ in range(8)]
    jobs = [partial(lt.matmul, a, b, out=out) for out in outs]
    waves = 3000 // shrink // len(jobs)
    before = Memory.after_release()
    readings = []
    for _ in range(waves):
        in_threads(jobs)
        readings.append(before.growth())
    for out in outs:
        check(out, expected)
    _, device, held, _ = map(max, zip(*readings, strict=True))
    TABLE.row(
        f"{waves * len(jobs):,} short-lived threads, 8 alive",
        f"peak {held:.0f} MiB ({device:.0f} by the driver's count)",
        verdict(f"at most 8 x {ENTRY_MIB} MiB", held <= 8 * ENTRY_MIB),
    )


def megabytes_of_plans(shapes: Sequence[tuple[int, ...]]) -> float:
    values = normal(256 * 256)

    def multiply(share: Sequence[tuple[int, ...]], matmul: Callable[..., object]) -> None:
        for m, n, k in share:
            matmul(values.as_strided((m, k), (k, 1)), values.as_strided((k, n), (n, 1)))

    multiply(shapes[::49], torch.mm)  # loads cuBLASLt's kernels
    multiply(shapes[:1], lt.matmul)
    before = Memory.now()
    in_threads([partial(multiply, shapes[thread::4], lt.matmul) for thread in range(4)])
    return before.growth().host * MIB / 1e6


def distinct_shapes(shrink: int) -> None:
    sizes = range(8, 8 * 21, 8)
    shapes = list(itertools.product(range(1, 251), sizes, sizes))[::shrink]
    with workers(1) as pool:  # plans that this process has cached would make room for these
        megabytes = pool.submit(megabytes_of_plans, shapes).result()
    target = verdict("under 200 MB", megabytes < 200)
    TABLE.row(f"{len(shapes):,} distinct shapes", f"host {megabytes:+.0f} MB", target)


def live_graphs(shrink: int) -> None:
    # Weights stored (K, N) stay with cuBLASLt, whose small-M kernels are the ones with workspace.
    weights = normal(4096, 4096).T, normal(4096, 1024), normal(14336, 4096), normal(32768, 256)
    operands = [(normal(m, len(b)), b) for b in weights for m in (1, 4, 8, 16)]
    expected = [a @ b for a, b in operands]
    outs = [torch.full_like(result, torch.nan) for result in expected]
    calls = [partial(lt.matmul, *pair, out=out) for pair, out in zip(operands, outs, strict=True)]
    for label, pool in (("one pool", torch.cuda.graph_pool_handle()), ("a pool each", None)):
        before = Memory.after_release()
        graphs = [capture(calls, pool) for _ in range(200 // shrink)]
        for index in range(len(graphs)):  # a loop variable would keep the last graph alive
            graphs[index].replay()
        live = before.growth()
        for out, result in zip(outs, expected, strict=True):
            check(out, result)
        taken = live.held + live.reserved
        title = f"{len(graphs)} live graphs of {len(calls)} decode-size calls, {label}"
        TABLE.row(title, f"{taken:.0f} MiB", verdict("under 512 MiB", taken < 512))
        graphs.clear()
        Memory.after_release()
        left = before.growth().held + before.growth().reserved
        TABLE.row(
            "the same, gone, after `release()`", f"{left:.0f} MiB", verdict("none", left <= 0)
        )


def main(options: Namespace) -> None:
    loads: Sequence[Callable[[int], None]]
    loads = mixed_load, thread_churn, live_graphs, distinct_shapes
    for load in loads:
        if wanted(options, load.__name__):
            with attempt(load.__name__):
                load(50 if options.quick else 1)


if __name__ == "__main__":
    run("soak")
