"""How close untuned calls come to the best of many algorithms. `--record` keeps every time."""

import collections
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache, lru_cache, partial
from statistics import mean
from typing import Any

import cublaslt_py as lt
from cublaslt_py._kernels import compiler
from harness.cells import H200, Cell, write_record
from harness.memory import Memory
from harness.operands import (
    FP8_ROWS,
    FP8_TENSOR,
    INT8_ROWS,
    LLAMA_LAYERS,
    QWEN_LAYERS,
    Format,
    Operand,
    cold_copies,
    our_call,
    plan_of,
    random_operand,
)
from harness.processes import CORES, workers
from harness.report import Table, attempt
from harness.runner import run, wanted
from harness.timing import check, gpu_times
from quantized import FORMATS, WEIGHT_ONLY

_ALIKE = {"int8 by int8": INT8_ROWS, "FP8, tensor scales": FP8_TENSOR, "FP8, row scales": FP8_ROWS}
KINDS = FORMATS | {name: (form, form) for name, form in _ALIKE.items()}
LAYERS = (*LLAMA_LAYERS, *QWEN_LAYERS, (1024, 4096), (2304, 768))
ODD_LAYERS = ((9728, 896), (896, 4864), (50257, 768))  # in bf16 alone
BATCH_SIZES = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 4096)
TILE_SETTINGS = 6  # that are timed in each cell
VARIETY = 1.007  # on a setting's estimate, for each trait of each one that is already chosen

operand = cache(random_operand)


@lru_cache(1)
def copies(n: int, k: int, form: Format) -> list[Operand]:
    Memory.after_release()  # torch keeps dead graphs' memory, and cannot free it while capturing
    return cold_copies(operand(n, k, form))[:100]


def varied(tiles: Any) -> list[lt.Algo]:
    """The likeliest, and so that the model's mistakes show, others with other traits."""
    seen: collections.Counter[object] = collections.Counter()
    traits = {}
    for algo in tiles.algorithms(None)[:250]:
        x = tiles.settings[algo]
        shape, cluster = (x.groups, x.tiles, x.blocks), (x.split, x.share, x.persistent)
        traits[algo] = list(enumerate((x.tokens, shape, x.step, cluster)))
    chosen = []
    for _ in range(min(TILE_SETTINGS, len(traits))):
        best = min(
            traits, key=lambda x: tiles.cycles(x) * VARIETY ** sum(seen[t] for t in traits[x])
        )
        seen.update(traits.pop(best))
        chosen.append(best)
    return chosen


def contenders(cell: Cell, start_compiling: Callable[..., Future]) -> dict[lt.Algo, Future]:
    found = {}
    for name in ("tile", "decode"):
        if listed := cell.table(name):
            algos = varied(listed) if name == "tile" else listed.suggestions()
            found |= {algo: start_compiling(listed.launch(algo)[1].kernel) for algo in algos}
    return found


def time_cell(cell: Cell, ours: Iterable[lt.Algo]) -> dict[lt.Algo, float]:
    """The default comes first."""
    inputs, form = KINDS[cell.kind]
    x, weight = operand(cell.m, cell.k, inputs), operand(cell.n, cell.k, form)
    enough = None if cell.m <= 256 else 1 + 4096**3 // (cell.m * cell.n * cell.k)
    calls = [our_call(x, copy) for copy in copies(cell.n, cell.k, form)[:enough]]
    plan = plan_of(calls[0])
    theirs = next(algo for algo in plan._suggestions() if algo.provider == "cublaslt")
    algos = dict.fromkeys([plan.algo, theirs, *ours])
    expected = x.real().bfloat16() @ weight.real().bfloat16().T
    for algo in algos:
        check(calls[0](algo=algo).bfloat16(), expected)
    pinned = ([partial(call, algo=algo) for call in calls] for algo in algos)
    return dict(zip(algos, gpu_times(*pinned, rounds=3), strict=True))


def cells_of(kind: str) -> Iterator[Cell]:
    """The weight-only kinds are so alike that each takes every other cell, in turns."""
    layers = LAYERS + ODD_LAYERS * (kind == "bf16")
    for (i, (n, k)), (j, m) in itertools.product(enumerate(layers), enumerate(BATCH_SIZES)):
        if kind not in WEIGHT_ONLY or (i + j + WEIGHT_ONLY.index(kind)) % 2:
            yield Cell(kind, m, n, k)


def main(options: Namespace) -> None:
    cells = [cell for kind in KINDS if wanted(options, kind) for cell in cells_of(kind)]
    table = Table("The default's time over the best", "operands", "cells", "mean", "worst", "where")
    with workers(CORES - 1) as pool:
        start_compiling = cache(lambda x: pool.submit(compiler.cubin, x, H200.capability))
        jobs = {cell: contenders(cell, start_compiling) for cell in cells}
        for kind, group in itertools.groupby(cells, key=lambda cell: cell.kind):
            ratios = {}
            for cell in group:
                with attempt(str(cell)):
                    for job in jobs[cell].values():
                        job.result()
                    times = time_cell(cell, jobs[cell])
                    ratios[cell] = next(iter(times.values())) / min(times.values())
                    if options.record:
                        write_record(options.record, cell, times)
            worst = max(ratios, key=ratios.get)
            figures = (f"{x:.3f}x" for x in (mean(ratios.values()), ratios[worst]))
            table.row(kind, len(ratios), *figures, "x".join(map(str, worst[1:])))


if __name__ == "__main__":
    run("defaults")
