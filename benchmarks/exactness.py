"""Random all-ones products with a long K, where every element must come out as exactly K."""

import math
import multiprocessing
import random
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from harness.operands import FP8
from harness.report import attempt, row, table, verdict
from harness.runner import run

MAX_M, MAX_N, MIN_K, MAX_K = 64, 128, 4096, 320_000
PLANS_SHOWN = 50  # the steps are listed for this many of a route's products


class Route(NamedTuple):
    name: str
    a: torch.dtype
    b: torch.dtype
    multiple: int  # of N and K; the faulty kernels only take aligned operands
    options: dict[str, Any]
    scaled: str = ""  # the operands that get a scale for each row
    b_is_k_by_n: bool = False

    @property
    def has_peer(self) -> bool:
        return self.a == self.b and self.a.itemsize == 2


HALF, BF16, INT8 = torch.float16, torch.bfloat16, torch.int8
ROUTES = (
    Route("float16, b stored (N, K)", HALF, HALF, 8, {}),
    Route("bf16, b stored (K, N)", BF16, BF16, 8, {}, b_is_k_by_n=True),
    Route("float16, any N and K", HALF, HALF, 1, {}),
    Route("bf16, SiLU", BF16, BF16, 8, {"epilogue": "silu"}),
    Route("bf16, batch_invariant", BF16, BF16, 8, {"batch_invariant": True}),
    Route("FP8", FP8, FP8, 16, {}),
    Route("FP8, row and column scales", FP8, FP8, 16, {}, "ab"),
    Route("int8 to int32", INT8, INT8, 16, {"out_dtype": torch.int32}),
    Route("int8, row and column scales", INT8, INT8, 16, {}, "ab"),
    Route("bf16 x int8, channel scales", BF16, INT8, 16, {}, "b"),
)


def draw_shape(draws: random.Random, multiple: int) -> tuple[int, int, int]:
    def spread(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    n = draws.randint(1, MAX_N // multiple) * multiple
    return spread(1, MAX_M), n, spread(MIN_K, MAX_K) // multiple * multiple


def count_wrong(route: Route, products: int) -> tuple[int, int | None, set[str]]:
    """How many products we got wrong, how many torch.mm did, and the steps that ran."""
    draws = random.Random(route.name)
    ones_a = torch.ones(MAX_M * MAX_K, device="cuda").to(route.a)
    ones_b = torch.ones(MAX_N * MAX_K, device="cuda").to(route.b)
    scales = torch.ones(max(MAX_M, MAX_N), device="cuda")
    wrong, peer_wrong = (torch.zeros((), dtype=torch.int64, device="cuda") for _ in range(2))
    steps = set()
    for product in range(products):
        m, n, k = draw_shape(draws, route.multiple)
        a = ones_a.as_strided((m, k), (k, 1))
        b = ones_b.as_strided((k, n), (n, 1) if route.b_is_k_by_n else (1, k))
        options = {"out_dtype": torch.float32, **route.options}
        if "a" in route.scaled:
            options["scale_a"] = scales[:m, None]
        if "b" in route.scaled:
            options["scale_b"] = scales[:n]
        wrong += (lt.matmul(a, b, **options) != k).any()
        if route.has_peer:
            peer_wrong += (torch.mm(a, b, out_dtype=torch.float32) != k).any()
        if product < PLANS_SHOWN:
            steps.add(" + ".join(step.kind for step in lt.plan(a, b, **options).steps))
    return int(wrong), int(peer_wrong) if route.has_peer else None, steps


def main(options: Namespace) -> None:
    products = 100 if options.quick else 50_000
    title = f"M up to {MAX_M}, N up to {MAX_N}, K from {MIN_K:,} to {MAX_K:,}"
    table(title, "route", "steps", "products", "wrong", "wrong in torch.mm", "target")
    # Every shape is new, so the time goes to planning on the host.
    with ProcessPoolExecutor(len(ROUTES), multiprocessing.get_context("spawn")) as processes:
        counts = [processes.submit(count_wrong, route, products) for route in ROUTES]
        for route, count in zip(ROUTES, counts, strict=True):
            with attempt(route.name):
                wrong, peer_wrong, steps = count.result()
                peer = "" if peer_wrong is None else peer_wrong
                target = verdict("none", wrong == 0)
                row(route.name, "; ".join(sorted(steps)), products, wrong, peer, target)


if __name__ == "__main__":
    run("exactness")
