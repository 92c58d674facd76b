"""What a server meets: every batch size, a cold kernel cache, many threads, and an older card."""

import random
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean, median

import torch

import cublaslt_py as lt
from cublaslt_py._kernels import compiler
from figures.tables import verdict
from harness import cards
from harness.memory import MIB, Memory
from harness.operands import (
    BF16,
    FP8_ROWS,
    FP8_TENSOR,
    INT4,
    LLAMA_LAYERS,
    Format,
    Layer,
    Operand,
    normal,
    our_call,
    random_operand,
    steps_of,
)
from harness.processes import CORES, in_threads, workers
from harness.report import Table, attempt, entries_of, keep
from harness.runner import run, wanted
from harness.timing import Call, Loop, check, duel, gpu_times, host_times, looped

MOST_ROWS = 8192
TORCH = "`torch._addmm_activation`"
Product = Callable[[torch.Tensor], object]


def host_time(product: Product, x: torch.Tensor) -> float:
    """Of one call, on an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    product(x)
    return (time.perf_counter() - start) * 1e6


def layer(n: int, k: int, weights: str, warm: bool = True) -> tuple[Product, Product]:
    """Our call with bias and GELU, and torch's on float16 weights."""
    weight, bias = normal(n, k, dtype=torch.float16) / k**0.5, normal(n, dtype=torch.float16)
    options = {"weight": weight, "bias": bias, "epilogue": "gelu"}
    if weights == "(K, N)":
        weight = options["weight"] = weight.T.contiguous().T
    elif weights == "FP8":
        options["weight"], options["scale_b"] = lt.quantize(weight, "fp8", block=(1, None))
    x, transposed = normal(100, k, dtype=torch.float16), weight.T
    ours = partial(lt.linear, **options)

    def peer(x: torch.Tensor) -> torch.Tensor:
        return torch._addmm_activation(bias, x, transposed, use_gelu=True)

    if warm:
        lt.warm_up(lt.linear, x, **options)
    check(ours(x), peer(x), 0.1)
    return ours, peer


def new_batch_sizes() -> None:
    """Each has sizes of its own, since cuBLASLt caches its heuristic's answers for the process."""
    table = Table(
        "The first call on a new M, after `warm_up`: host time", "weights", "M", "average"
    )
    for n, k, weights, most in (
        (256, 256, "(K, N)", 400),
        (2048, 1024, "(K, N)", MOST_ROWS),
        (1024, 2048, "(N, K)", MOST_ROWS),
        (1024, 1024, "FP8", MOST_ROWS),
    ):
        products, x = layer(n, k, weights), normal(most, k, dtype=torch.float16)
        sizes = [m for m in range(101, most) if m % 8]
        sizes = random.Random(0).sample(sizes, min(len(sizes), 600))
        times = [host_time(products[i % 2], x[:m]) for i, m in enumerate(sizes)]
        for average in (median, mean):
            ours, peer = average(times[0::2]), average(times[1::2])
            cells = f"{n}x{k}, {weights}", f"101 to {most}", average.__name__
            table.compare(*cells, ours=ours, peers={TORCH: peer})


def between_groups() -> None:
    """A size just past a group's end is the farthest from the one that chose its algorithm."""
    sizes = (73, 257, 513, 777, 1025, 2049, 4097, 8193)
    table = Table("GPU time of bf16 at the start of a group of batch sizes, by M", "N x K")
    for n, k in LLAMA_LAYERS:
        Layer(n, k, BF16).sweep(table, sizes, f"{n}x{k}")


def every_batch_size(weights: str) -> tuple[float, float, float]:
    """The mean times, and the megabytes that the plans took."""
    x, widths = normal(MOST_ROWS, 256, dtype=torch.float16), (256, 512, 768, 1024)
    layers = [layer(n, 256, weights, warm=False) for n in widths]

    def meet_every_size(side: int) -> None:
        for products in layers:
            for m in range(MOST_ROWS, 0, -1):
                products[side](x[:m])

    meet_every_size(1)  # first, as it also loads cuBLASLt's kernels
    before = Memory.now()
    meet_every_size(0)
    megabytes = before.growth().host * MIB / 1e6
    draws = random.Random(0)
    calls = [(draws.choice(layers), x[: draws.randint(1, MOST_ROWS)]) for _ in range(5000)]
    ours, peer = ([host_time(pair[side], rows) for pair, rows in calls] for side in (0, 1))
    return mean(ours), mean(peer), megabytes


def seen_batch_sizes() -> None:
    title = f"Four weights, M drawn from 1 to {MOST_ROWS}, after each has been seen: mean host time"
    table = Table(title, "weights")
    kinds = "(K, N)", "FP8"
    for weights in kinds:
        with workers(1) as pool:
            ours, peer, megabytes = pool.submit(every_batch_size, weights).result()
        notes = {"plans": f"{megabytes:.0f} MB", "target": verdict("under 200 MB", megabytes < 200)}
        table.compare(weights, ours=ours, peers={TORCH: peer}, notes=notes)


def warm_a_llama(form: Format) -> tuple[float, int, int, float]:
    """The seconds, the kernels, those compiled afterwards, and the slowest first call."""
    calls = [
        our_call(random_operand(2, k, BF16), random_operand(n, k, form)) for n, k in LLAMA_LAYERS
    ]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        lt.warm_up(lt.linear, *call.args, **call.keywords)
    seconds, kernels = time.perf_counter() - start, len(compiler._loaded)
    draws, slowest = random.Random(0), 0.0
    for call in calls:
        x, weight = normal(20_000, call.args[0].shape[1]), call.args[1]
        product = partial(lt.linear, weight=weight, **call.keywords)
        for m in (len(x), *range(1, 65), *(round(len(x) ** draws.random()) for _ in range(150))):
            slowest = max(slowest, host_time(product, x[:m]))
    return seconds, kernels, len(compiler._loaded) - kernels, slowest


def warming() -> None:
    title = f"`warm_up` of Llama-3-8B on {CORES} cores, then 860 calls of up to 20,000 rows"
    table = Table(
        title,
        "weights",
        "cache",
        "seconds",
        "target",
        "kernels",
        "compiled later",
        "slowest call, µs",
    )
    for name, form in {"FP8": FP8_ROWS, "int4": INT4}.items():
        with tempfile.TemporaryDirectory() as empty:
            for cache in ("empty", "full") if name == "FP8" else ("empty",):
                with workers(1, XDG_CACHE_HOME=empty, CUDA_CACHE_DISABLE="1") as pool:
                    seconds, kernels, later, slowest = pool.submit(warm_a_llama, form).result()
                target = verdict("under 10, and none later", seconds < 10 and not later)
                table.row(name, cache, seconds, target, kernels, later, slowest)


def threads() -> None:
    title = "Threads on their own streams, float16 64x256x256: the time over all their calls"
    table = Table(title, "threads", "weights", "each call")
    x, streams = normal(64, 256, dtype=torch.float16), [torch.cuda.Stream() for _ in range(32)]
    weight, bias = normal(256, 256, dtype=torch.float16), normal(256, dtype=torch.float16)
    manners: dict[str, Callable[[Call], Call]] = {
        "allocates": lambda call: call,
        "has `out=`": lambda call: partial(call, out=torch.empty_like(x)),
        "is followed by add and layer norm": lambda call: (
            lambda: torch.layer_norm(call() + x, (256,))
        ),
        "is waited for": lambda call: lambda: (call(), torch.cuda.current_stream().synchronize()),
    }

    def on_stream(stream: torch.cuda.Stream, call: Call, manner: str, count: int) -> None:
        with torch.cuda.stream(stream):
            looped(manners[manner](call))(count)
        stream.synchronize()

    def threaded(call: Call, manner: str, own: Sequence[torch.cuda.Stream]) -> Loop:
        return lambda count: in_threads(
            [partial(on_stream, stream, call, manner, count // len(own)) for stream in own]
        )

    cases = [(8, "(N, K)", manner) for manner in manners] + [(8, "(K, N)", "allocates")]
    for count, layout, manner in (*cases, (2, "(N, K)", "allocates"), (32, "(N, K)", "allocates")):
        stored = weight if layout == "(N, K)" else weight.T
        ours = partial(lt.linear, x, stored, bias, epilogue="gelu")
        peer = partial(torch._addmm_activation, bias, x, stored.T, use_gelu=True)
        check(ours(), peer())
        loops = {"ours": ours, "peer": peer}
        loops = {name: threaded(call, manner, streams[:count]) for name, call in loops.items()}
        calls = 16_000 if manner in ("allocates", "has `out=`") else 4800
        mine, theirs = host_times(loops, calls, rounds=5).values()
        table.compare(count, layout, manner, ours=mine, peers={TORCH: theirs})


def large_scratch() -> None:
    table = Table("float16 SwiGLU, 65536x28672x4096", "weights")
    x, weight = normal(65536, 4096, dtype=torch.float16), normal(28672, 4096, dtype=torch.float16)
    weight /= 64

    def peer(weight: torch.Tensor) -> torch.Tensor:
        gate, up = torch.nn.functional.linear(x, weight).chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    for layout, stored in {"(N, K)": weight, "(K, N)": weight.T.contiguous().T}.items():
        ours = partial(lt.linear, x, stored, epilogue="swiglu")
        plan = lt.plan_for(lt.linear, x, stored, epilogue="swiglu")
        check(ours(), peer(stored))
        mine, theirs = gpu_times([ours], [partial(peer, stored)], rounds=3)
        notes = {"steps": len(plan.steps), "scratch, MiB": plan.scratch_bytes // MIB}
        table.compare(layout, ours=mine, peers={"eager torch": theirs}, notes=notes)


def on_an_ampere() -> None:
    cards.pretend("ampere")
    table = Table("An Ampere card's routes on this one, N = 14336 and K = 4096, by M", "operands")
    for name, (inputs, form) in {
        "bf16 by FP8": (BF16, FP8_ROWS),
        "bf16 by int4": (BF16, INT4),
        "FP8 by FP8": (FP8_TENSOR, FP8_TENSOR),
    }.items():
        weights = Layer(14336, 4096, BF16, form)
        for m in (1, 16, 48, 64, 256, 4096):
            x = random_operand(m, 4096, inputs)
            calls, plain = weights.ours(x), Operand(x.real().bfloat16())
            ours, peer = duel(calls, weights.peer(plain))
            notes = {"steps": steps_of(calls[0])}
            table.compare(name, size=m, ours=ours, peers={"bf16 `torch.mm`": peer}, notes=notes)


def ampere_route() -> None:
    with workers(1) as pool:
        keep(*pool.submit(entries_of, on_an_ampere).result())


def main(options: Namespace) -> None:
    batches = new_batch_sizes, between_groups, seen_batch_sizes, warming
    for part in (*batches, threads, large_scratch, ampere_route):
        if wanted(options, part.__name__):
            with attempt(part.__name__):
                part()


if __name__ == "__main__":
    run("serving")
