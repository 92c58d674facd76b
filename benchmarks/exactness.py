"""Random products with exact answers: long sums of ones, and sums that a term cancels."""

import math
import random
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from figures.tables import verdict
from harness.operands import FP8
from harness.processes import workers
from harness.report import Table, attempt
from harness.runner import run, wanted

MAX_M, MAX_N, MIN_K, MAX_K = 64, 128, 4096, 320_000
EXPERTS, TAPS = 2, 3
PLANS_SHOWN = 50  # the steps are listed for this many of a route's products
SECONDS = 60  # for each process: every shape is new, so its time goes to planning and compiling
HALF, BF16, INT8 = torch.float16, torch.bfloat16, torch.int8


def up_to(products: int) -> Iterator[int]:
    deadline = time.monotonic() + SECONDS
    for index in range(products):
        if time.monotonic() < deadline:
            yield index


@cache
def filled(value: float, dtype: torch.dtype, size: int) -> torch.Tensor:
    return torch.full((size,), value, device="cuda").to(dtype)


def as_linear(x: torch.Tensor, weight: torch.Tensor, **options: Any) -> partial[Any]:
    return partial(lt.linear, x, weight, **options)


def as_experts(
    x: torch.Tensor, weight: torch.Tensor, grouped: bool, **options: Any
) -> partial[Any]:
    """Every expert has that weight."""
    for name in options.keys() & {"bias", "scale_b"}:
        options[name] = options[name].expand(EXPERTS, *options[name].shape).contiguous()
    weights, rows = weight.expand(EXPERTS, -1, -1).contiguous(), len(x)
    if grouped:
        ends = torch.arange(1, EXPERTS + 1, device=x.device) * rows // EXPERTS
        return partial(lt.grouped_linear, x, weights, ends, **options)
    ids, halves = torch.randint(EXPERTS, (rows, 2), device=x.device), x.new_full((rows, 2), 0.5)
    return partial(lt.routed_linear, x, weights, ids, combine=halves, **options)


def as_conv(x: torch.Tensor, weight: torch.Tensor, **options: Any) -> partial[Any]:
    """For rows that are all the same, each of which becomes a window. K is a multiple of TAPS."""
    (m, k), n = x.shape, len(weight)
    pixels = x[0, : k // TAPS].expand(m + TAPS - 1, -1).contiguous()
    return partial(lt.conv, pixels, weight.reshape(n, TAPS, -1).mT, channels_last=True, **options)


Builder = Callable[..., partial[Any]]  # gives a call whose result is x @ weight.T
GROUPED, ROUTED = (partial(as_experts, grouped=grouped) for grouped in (True, False))


class Route(NamedTuple):
    name: str
    a: torch.dtype
    b: torch.dtype
    multiple: int  # of K, and up to 16 of N; the faulty kernels only take aligned operands
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    blocks: dict[str, tuple[int, int]] = {}  # noqa: RUF012 (the rows and columns under a scale)
    build: Builder = as_linear
    b_is_k_by_n: bool = False
    one: int = 1  # as b stores it

    @property
    def has_peer(self) -> bool:
        return self.a == self.b and self.a.itemsize == 2 and self.build is as_linear

    def call(self, m: int, n: int, k: int) -> partial[Any]:
        width = k // 2 if "b_dtype" in self.options else k
        x = filled(1, self.a, MAX_M * MAX_K)[: m * k].view(m, k)
        values = filled(self.one, self.b, MAX_N * MAX_K)[: n * width]
        weight = values.view(width, n).T if self.b_is_k_by_n else values.view(n, width)
        options = {"out_dtype": torch.float32, **self.options}
        for name, (height, span) in self.blocks.items():
            rows, columns = -(-(m if name == "scale_a" else n) // height), -(-k // span)
            scales = filled(1, torch.float32, MAX_N * MAX_K // 16)
            options[name] = scales[: rows * columns].view(rows, columns)
        return self.build(x, weight, **options)


ROW, GROUP, BYTE = (1, MAX_K), (1, 128), torch.uint8
ROWS_AND_COLUMNS = {"scale_a": ROW, "scale_b": ROW}
INT4 = Route("bf16 by int4", BF16, BYTE, 128, {"b_dtype": "int4"}, {"scale_b": GROUP}, one=0x11)
ROUTES = (
    Route("float16, b stored (N, K)", HALF, HALF, 8),
    Route("bf16, b stored (K, N)", BF16, BF16, 8, b_is_k_by_n=True),
    Route("float16, any N and K", HALF, HALF, 1),
    Route("bf16, SiLU", BF16, BF16, 8, {"epilogue": "silu"}),
    Route("bf16, `batch_invariant`", BF16, BF16, 8, {"batch_invariant": True}),
    Route("FP8", FP8, FP8, 16),
    Route("FP8, row and column scales", FP8, FP8, 16, blocks=ROWS_AND_COLUMNS),
    Route("FP8, block scales", FP8, FP8, 128, blocks={"scale_a": GROUP, "scale_b": (128, 128)}),
    Route("int8 to int32", INT8, INT8, 16, {"out_dtype": torch.int32}),
    Route("int8, row and column scales", INT8, INT8, 16, blocks=ROWS_AND_COLUMNS),
    Route("bf16 by int8", BF16, INT8, 16, blocks={"scale_b": ROW}),
    INT4._replace(name="bf16 by uint4", options={"b_dtype": "uint4", "zero_b": 8}, one=0x99),
    INT4._replace(name="bf16 by FP4", options={"b_dtype": "fp4"}, one=0x22),
    INT4._replace(name="`routed_linear`, bf16 by int4", build=ROUTED),
    Route("`grouped_linear`, bf16", BF16, BF16, 8, build=GROUPED),
    Route("`conv`, float16", HALF, HALF, 8 * TAPS, build=as_conv),
)


def draw_shape(draws: random.Random, multiple: int) -> tuple[int, int, int]:
    def spread(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    step = min(multiple, 16)
    n = draws.randint(1, MAX_N // step) * step
    return spread(1, MAX_M), n, spread(MIN_K, MAX_K) // multiple * multiple


def count_wrong(route: Route, products: int) -> tuple[dict[str, int], set[str]]:
    """How many products ran, how many we and torch.mm got wrong, and the steps that ran."""
    draws, counts, steps = random.Random(route.name), Counter[str](), set()
    for index in up_to(products):
        m, n, k = draw_shape(draws, route.multiple)
        call = route.call(m, n, k)
        counts["products"] += 1
        counts["ours"] += (call() != k).any()
        if route.has_peer:
            x, weight = call.args
            counts["torch"] += (torch.mm(x, weight.T, out_dtype=torch.float32) != k).any()
        if index < PLANS_SHOWN:
            plan = lt.plan_for(call.func, *call.args, **call.keywords)
            steps.add(" + ".join(step.kind for step in plan.steps))
    return {name: int(count) for name, count in counts.items()}, steps


def long_sums(options: Namespace) -> None:
    title = f"Sums of ones: M up to {MAX_M}, N up to {MAX_N}, K from {MIN_K:,} to {MAX_K:,}"
    table = Table(title, "route", "steps", "products", "wrong", "wrong in `torch.mm`", "target")
    with workers(len(ROUTES)) as processes:
        jobs = [processes.submit(count_wrong, x, 100 if options.quick else 50_000) for x in ROUTES]
        for route, job in zip(ROUTES, jobs, strict=True):
            with attempt(route.name):
                counts, steps = job.result()
                cells = counts["products"], counts["ours"], counts.get("torch", "")
                target = verdict("none", not counts["ours"])
                table.row(route.name, "; ".join(sorted(steps)), *cells, target)


# Each function's builder, and the processes that it gets.
CANCELLED = {
    "`linear`": (as_linear, 8),
    "`conv`": (as_conv, 4),
    "`grouped_linear`": (GROUPED, 2),
    "`routed_linear`": (ROUTED, 2),
}


def count_uncancelled(build: Builder, seed: int, products: int) -> Counter[tuple[bool, str]]:
    """By whether the shape is aligned: the products, and those that we and torch got wrong."""
    draws, counts = random.Random(seed), Counter[tuple[bool, str]]()
    choices: list[dict[str, int]] = [{"bias": 1}]
    if build in (as_linear, as_conv):
        choices += {"bias": 1}, {"addend": 1}, {"bias": 2, "addend": -1}
    for _ in up_to(products):
        aligned = draws.random() < (0.25 if build is as_linear else 0.75)
        m, n, k = (round(2 ** draws.uniform(*powers)) for powers in ((0, 8), (0, 10), (5, 13)))
        n, k = (x + -x % 8 if aligned else x for x in (n, k))
        aligned, k = n % 8 == k % 8 == 0, k * (TAPS if build is as_conv else 1)
        # The sum is `large` + 9, which the type cannot hold.
        dtype, large = draws.choice(((HALF, 2048), (BF16, 256)))
        x = torch.ones(m, k, device="cuda", dtype=dtype)
        weight = x.new_zeros(n, k) if draws.random() < 0.5 else x.new_zeros(k, n).T
        weight[:, 0], weight[:, -1] = large, 9
        shares = draws.choice(choices)
        terms = {
            name: x.new_full((m, n)[name == "bias" :], -large * shares[name]) for name in shares
        }
        results = {
            "ours": build(x, weight, epilogue=draws.choice((None, "relu", "gelu")), **terms)()
        }
        if build is as_linear and len(terms) == 1:
            results["torch"] = torch.addmm(*terms.values(), x, weight.T)
        for name, result in results.items():
            counts[aligned, name] += 1
            counts[aligned, f"{name} wrong"] += (result != 9).any()
    return Counter({key: int(count) for key, count in counts.items()})


def cancellation(options: Namespace) -> None:
    title = "float16 and bf16 sums that a bias or an addend cancels, with and without ReLU or GELU"
    table = Table(title, "call", "N and K", "products", "wrong", "wrong in `torch.addmm`", "target")
    share = 10 if options.quick else 2500
    with workers(sum(count for _, count in CANCELLED.values())) as processes:
        jobs = {
            name: [processes.submit(count_uncancelled, build, seed, share) for seed in range(count)]
            for name, (build, count) in CANCELLED.items()
        }
    for name, shares in jobs.items():
        with attempt(name):
            counts = sum((job.result() for job in shares), Counter())
            for aligned, label in ((True, "multiples of 8"), (False, "others")):
                wrong, tried = counts[aligned, "ours wrong"], counts[aligned, "torch"]
                peer = f"{counts[aligned, 'torch wrong']} of {tried}" if tried else ""
                target = verdict("none", not wrong)
                table.row(name, label, counts[aligned, "ours"], wrong, peer, target)


def main(options: Namespace) -> None:
    for part in (cancellation, long_sums):
        if wanted(options, part.__name__):
            with attempt(part.__name__):
                part(options)


if __name__ == "__main__":
    run("exactness")
