"""Host time of one small call, float16 with bias and GELU, beside the bare C call and the peers."""

import ctypes
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import torch
from cuda import pathfinder

import cublaslt_py as lt
from figures.tables import verdict
from harness import native
from harness.operands import (
    BF16,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    FP16,
    INT8_ROWS,
    NVFP4,
    UINT4,
    Format,
    normal,
    our_call,
    pinned,
    plan_of,
    random_operand,
    steps_of,
)
from harness.processes import workers
from harness.report import Table, attempt, entries_of, keep
from harness.runner import run, wanted
from harness.timing import Call, Loop, check, host_times, looped

N = K = 256
WORKSPACE_BYTES = 32 << 20

OURS_OUT = "`out=`"
OURS = "allocating"
OURS_CUPY = "CuPy arrays"
OURS_JAX = "JAX arrays"
OURS_JAX_STREAM = "JAX arrays and `stream=`"
BARE = "bare `cublasLtMatmul`"
TORCH_OUT = "`torch._addmm_activation` with `out=`"
TORCH = "`torch._addmm_activation`"
TORCH_UNFUSED = "`F.gelu(F.linear())`"
CUPY = "`cupy.matmul`, no bias or GELU"
NVMATH_PLANNED = "nvmath's planned `execute()`"
NVMATH = "nvmath's `matmul()`"
JAX = "`jax.jit`"

# Our call and its peer.
Pairs = list[tuple[str, str]]
MAIN_PAIRS: Pairs = [(OURS_OUT, BARE), (OURS_OUT, TORCH_OUT), (OURS, TORCH), (OURS_CUPY, CUPY)]
OTHER_PAIRS: Pairs = [
    (OURS, TORCH_UNFUSED),
    (OURS, NVMATH_PLANNED),
    (OURS, NVMATH),
    (OURS_JAX, JAX),
    (OURS_JAX_STREAM, JAX),
]
# By M and the weights' layout. On Hopper, (N, K) takes the decode kernel and (K, N) cuBLASLt.
PAIRS: dict[tuple[int, str], Pairs] = {
    (64, "(N, K)"): MAIN_PAIRS + OTHER_PAIRS,
    (64, "(K, N)"): MAIN_PAIRS,
    (4, "(N, K)"): MAIN_PAIRS[:2],
}

Contenders = Iterator[tuple[str, Loop]]


@cache
def bare_library() -> ctypes.CDLL:
    headers = pathfinder.find_nvidia_header_directory("cublas")
    loaded = pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path  # the copy that we call too
    return native.build("bare_call.cpp", f"-I{headers}", f"-Xlinker={loaded}", "-cudart=none")


class Problem(ExitStack):
    """One set of operands. Each `on_` method yields a framework's contenders, checked."""

    def __init__(self, m: int, layout: str = "(K, N)") -> None:
        super().__init__()
        self.x = normal(m, K, dtype=torch.float16)
        self.weight = normal(N, K, dtype=torch.float16) / K**0.5
        if layout == "(K, N)":
            self.weight = self.weight.T.contiguous().T
        self.bias = normal(N, dtype=torch.float16)
        self.expected = torch._addmm_activation(self.bias, self.x, self.weight.T, use_gelu=True)

    def checked(self, call: Call) -> Loop:
        result = call()
        torch.cuda.synchronize()
        check(torch.from_dlpack(result), self.expected)
        return looped(call)

    def on_torch(self) -> Contenders:
        x, weight, bias, transposed = self.x, self.weight, self.bias, self.weight.T
        out = torch.full_like(self.expected, torch.nan)
        linear, fused, functional = lt.linear, torch._addmm_activation, torch.nn.functional
        yield OURS_OUT, self.checked(lambda: linear(x, weight, bias, epilogue="gelu", out=out))
        yield OURS, self.checked(lambda: linear(x, weight, bias, epilogue="gelu"))
        yield TORCH_OUT, self.checked(lambda: fused(bias, x, transposed, use_gelu=True, out=out))
        yield TORCH, self.checked(lambda: fused(bias, x, transposed, use_gelu=True))
        yield (
            TORCH_UNFUSED,
            self.checked(
                lambda: functional.gelu(functional.linear(x, weight, bias), approximate="tanh")
            ),
        )

    def on_cublaslt(self) -> Contenders:
        library = bare_library()
        out = torch.full_like(self.expected, torch.nan)
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        bias, size = native.address(self.bias), ctypes.c_uint64(WORKSPACE_BYTES)
        native.succeed(library.prepare(len(self.x), N, K, self.weight.is_contiguous(), bias, size))

        def loop(count: int) -> None:
            addresses = map(native.address, (self.x, self.weight, out, workspace))
            native.succeed(library.repeat(count, *addresses, native.current_stream()))

        loop(1)
        check(out, self.expected)
        yield BARE, loop

    def on_cupy(self) -> Contenders:
        import cupy

        x, weight, bias = (cupy.asarray(t.cpu().numpy()) for t in (self.x, self.weight, self.bias))
        transposed = cupy.ascontiguousarray(weight.T)
        assert weight.flags.c_contiguous == self.weight.is_contiguous()
        yield OURS_CUPY, self.checked(lambda: lt.linear(x, weight, bias, epilogue="gelu"))
        yield CUPY, looped(lambda: cupy.matmul(x, transposed))

    def on_nvmath(self) -> Contenders:
        from nvmath.linalg.advanced import Matmul, MatmulEpilog, matmul

        # Its bias runs along the rows, so it is given the transposed product.
        operands = self.weight, self.x.T
        epilogue = {"epilog": MatmulEpilog.GELU_BIAS, "epilog_inputs": {"bias": self.bias}}
        planned = self.enter_context(Matmul(*operands))
        planned.plan(**epilogue)
        check(planned.execute().T, self.expected)
        yield NVMATH_PLANNED, looped(planned.execute)
        yield NVMATH, looped(partial(matmul, *operands, **epilogue))

    def on_jax(self) -> Contenders:
        # Or JAX takes most of the card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        x, weight, bias = (
            jax.device_put(t.cpu().numpy()).block_until_ready()
            for t in (self.x, self.weight, self.bias)
        )
        jitted = jax.jit(lambda x, weight, bias: jax.nn.gelu(x @ weight.T + bias))
        yield JAX, self.checked(lambda: jitted(x, weight, bias))
        yield OURS_JAX, self.checked(lambda: lt.linear(x, weight, bias, epilogue="gelu"))
        yield (
            OURS_JAX_STREAM,
            self.checked(lambda: lt.linear(x, weight, bias, epilogue="gelu", stream=0)),
        )


def warm_calls(m: int, layout: str) -> None:
    pairs = PAIRS[m, layout]
    names = {name for pair in pairs for name in pair}
    with Problem(m, layout) as problem:
        sources = {"torch": problem.on_torch, "nvcc": problem.on_cublaslt}
        for module, peer, source in (
            ("cupy", CUPY, problem.on_cupy),
            ("nvmath", NVMATH, problem.on_nvmath),
            ("jax", JAX, problem.on_jax),
        ):
            if peer in names and find_spec(module):
                sources[module] = source
        loops: dict[str, Loop] = {}
        for label, source in sources.items():
            with attempt(label):
                loops.update(item for item in source() if item[0] in names)
        times = host_times(loops)
    table = Table(f"A warm call, N = K = {N}", "M", "weights", "our call", "peer")
    for ours, peer in pairs:
        if ours in times and peer in times:
            table.compare(m, layout, ours, peer, ours=times[ours], peers={"it": times[peer]})


def before_and_after_loading() -> None:
    table = Table("A warm call with tuning results: M = 64, weights (K, N), `out=`", "results")
    loops = dict(item for item in Problem(64).on_torch() if item[0] in (OURS_OUT, TORCH_OUT))

    def measure(label: str) -> None:
        times = host_times(loops)
        table.compare(label, ours=times.pop(OURS_OUT), peers=times)

    measure("none")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.json")
        with lt.autotune(path, seconds=0.3):
            loops[OURS_OUT](1)
        measure(f"{lt.load_tuning(path)} loaded")


def loaded_results() -> None:
    with workers(1) as pool:  # results cannot be unloaded
        keep(*pool.submit(entries_of, before_and_after_loading).result())


def tile_calls() -> None:
    """Both sides pin their algorithm. The weights change, so that no address stays cached."""
    table = Table(f"A warm call of the tile kernel, 64x{N}x{K}, `out=`", "weights")
    x, bias = random_operand(64, K, FP16), normal(N, dtype=torch.float16)
    out = torch.empty(64, N, dtype=torch.float16, device="cuda")

    def loop(form: Format, provider: str) -> Loop:
        weights = [random_operand(N, K, form) for _ in range(50)]
        calls = [our_call(x, weight, bias=bias, epilogue="gelu", out=out) for weight in weights]
        first = pinned(calls[0], provider)
        product = torch.addmm(bias.float(), x.real(), weights[0].real().T)
        check(first(), torch.nn.functional.gelu(product, approximate="tanh").half())
        turns = cycle([partial(call, algo=first.keywords["algo"]) for call in calls])
        return looped(lambda: next(turns)())

    formats = {"float16": FP16, "FP8": FP8_ROWS, "uint4 with zero points": UINT4}
    loops = {name: loop(form, "tile") for name, form in formats.items()}
    times = host_times({**loops, "peer": loop(FP16, "cublaslt")})
    for name in formats:
        table.compare(name, ours=times[name], peers={"ours through cuBLASLt": times["peer"]})


def first_plan(inputs: Format, weights: Format, m: int) -> tuple[str, float]:
    lt.quantize(normal(16, 128), "fp8")  # loads the libraries, and NVRTC's own start is not timed
    call = our_call(random_operand(m, 4096, inputs), random_operand(4096, 4096, weights))
    torch.cuda.synchronize()
    start = time.perf_counter()
    plan_of(call)
    seconds = time.perf_counter() - start
    return steps_of(call), seconds


def compile_times() -> None:
    table = Table(
        "First plan with empty caches, N = K = 4096", "case", "steps", "seconds", "target"
    )
    cases = {
        "FP8 weights, M = 64": (BF16, FP8_ROWS, 64),
        "int8 weights, M = 4096": (BF16, INT8_ROWS, 4096),
        "NVFP4 weights, M = 4096": (BF16, NVFP4, 4096),
        "uint4 weights with zero points, M = 4096": (BF16, UINT4, 4096),
        "FP8 by FP8 in blocks, M = 128": (FP8_GROUPS, FP8_BLOCKS, 128),
    }
    with (
        tempfile.TemporaryDirectory() as empty,
        workers(len(cases), XDG_CACHE_HOME=empty, CUDA_CACHE_DISABLE="1") as pool,
    ):
        jobs = {label: pool.submit(first_plan, *case) for label, case in cases.items()}
        for label, job in jobs.items():
            with attempt(label):
                steps, seconds = job.result()
                table.row(label, steps, f"{seconds:.2f}", verdict("under 2", seconds < 2))


def main(options: Namespace) -> None:
    parts = {f"warm call, M = {m}, {layout}": partial(warm_calls, m, layout) for m, layout in PAIRS}
    others = (tile_calls, compile_times, loaded_results)
    for label, measure in (parts | {part.__name__: part for part in others}).items():
        if wanted(options, label):
            with attempt(label):
                measure()


if __name__ == "__main__":
    run("host")
