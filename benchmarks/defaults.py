"""How close untuned calls come to the best of many algorithms. `--record` keeps every time."""

import collections
import itertools
import json
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from cublaslt_py._kernels import compiler
from harness.cells import H200, Cell
from harness.operands import (
    BF16,
    FP8_ROWS,
    INT8_ROWS,
    LLAMA_LAYERS,
    QWEN_LAYERS,
    Operand,
    cold_copies,
    our_call,
    plan_of,
    random_operand,
    torch_product,
)
from harness.processes import CORES, workers
from harness.report import attempt, summary_row, summary_table
from harness.runner import run, wanted
from harness.timing import check, gpu_times
from quantized import FORMATS

KINDS = FORMATS | {"int8 by int8": (INT8_ROWS, INT8_ROWS), "FP8, row scales": (FP8_ROWS, FP8_ROWS)}
SMALL_LAYERS = ((1024, 4096), (2304, 768), (896, 4864))
ALL_LAYERS = (*LLAMA_LAYERS, *QWEN_LAYERS, *SMALL_LAYERS)
SOME_LAYERS = (*LLAMA_LAYERS, (1024, 4096), (2304, 768))
# Kinds, layers, batch sizes, and how many of the tile kernel's settings are timed for each.
SHEETS = (
    (("int4",), (*LLAMA_LAYERS, *QWEN_LAYERS, *SMALL_LAYERS[:2]), (16, 32, 64, 128, 256, 512, 1024), 8),
    (("bf16",), ALL_LAYERS, (1, 8, 16, 32, 64, 128), 4),
    (("FP8 by FP8",), SOME_LAYERS, (1, 16, 64, 128, 256, 512), 7),
    (("int8 by int8", "FP8, row scales"), SOME_LAYERS, (1, 8, 16, 64, 128, 512), 4),
    (("MXFP4", "NVFP4"), (*LLAMA_LAYERS, QWEN_LAYERS[0]), (8, 16, 32, 64, 128, 256, 1024), 7),
    (("int8", "uint4, zeros", "float16 by int4"), LLAMA_LAYERS, (8, 16, 32, 64, 128, 256, 1024), 5),
    (("bf16", "int8 by int8"), (LLAMA_LAYERS[0], (14336, 4096), (2304, 768)), (1024, 4096), 8),
    (("int4",), (*LLAMA_LAYERS, *QWEN_LAYERS), (4, 8), 3),
)
VARIETY = 1.007  # on a setting's estimate, for each trait of each one that is already chosen

operand = cache(random_operand)


def operands(cell: Cell) -> tuple[Operand, Operand]:
    inputs, weights = KINDS[cell.kind]
    return operand(cell.m, cell.k, inputs), operand(cell.n, cell.k, weights)


def varied(table: Any, count: int) -> list[lt.Algo]:
    """The likeliest, and so that the model's mistakes show, others with other traits."""
    seen: collections.Counter[object] = collections.Counter()
    traits = {}
    for algo in table.algorithms(None)[:250]:
        x = table.settings[algo]
        traits[algo] = x.tokens, (x.groups, x.tiles, x.blocks), str(x.step), (x.split, x.share, x.persistent, 0)
    chosen = []
    for _ in range(min(count, len(traits))):
        best = min(traits, key=lambda x: table.cycles(x) * VARIETY ** sum(seen[t] for t in traits[x]))
        seen.update(traits.pop(best))
        chosen.append(best)
    return chosen


def compiling(pool: Executor) -> Any:
    return cache(lambda kernel: pool.submit(compiler.cubin, kernel, H200.capability))


def contenders(cell: Cell, count: int, submit: Any) -> dict[lt.Algo, Future[bytes]]:
    found = {}
    for name in ("tile", "decode"):
        if not (table := cell.table(name)):
            continue
        if name == "tile":
            algos = varied(table, count)
        elif cell.m == 8 and cell.kind == "bf16" and (cell.n, cell.k) in QWEN_LAYERS:
            algos = table.algorithms(None)
        else:
            algos = list(table.suggestions()) * (cell.m <= 16)
        found |= {algo: submit(table.launch(algo)[1].kernel) for algo in algos}
    return found


def time_cell(cell: Cell, algos: list[lt.Algo], copies: Any) -> Iterator[tuple[Any, float]]:
    x, weight = operands(cell)
    inputs, form = KINDS[cell.kind]
    few = slice(None if cell.m <= 256 else 1 + 4096 * 4096 * 4096 // (cell.m * cell.n * cell.k))
    ours = [our_call(x, copy) for copy in copies(cell.n, cell.k, form)[few]]
    plain = operand(cell.m, cell.k, BF16)
    calls: dict[Any, Any] = {"torch": [partial(torch_product, plain, w) for w in copies(cell.n, cell.k, BF16)[few]]}
    if inputs.dtype == form.dtype:
        algo = plan_of(partial(ours[0], algo=algos[0]))._suggestions()
        algo = next(x for x in algo if x.provider == "cublaslt")
        calls["cublaslt"] = [partial(call, algo=algo) for call in ours]
    real = x.real().bfloat16() @ weight.real().bfloat16().T
    for algo in algos:
        with attempt(f"{cell}, {algo}"):
            check(ours[0](algo=algo).bfloat16(), real)
            calls[algo] = [partial(call, algo=algo) for call in ours]
    return zip(calls, gpu_times(*calls.values(), rounds=3), strict=True)


def main(options: Namespace) -> None:
    counts = {
        Cell(kind, m, n, k): count
        for kinds, layers, sizes, count in SHEETS
        for kind, (n, k), m in itertools.product(kinds, layers, sizes)
        if wanted(options, kind)
    }
    copies = lru_cache(2)(lambda *layer: cold_copies(operand(*layer))[:100])
    with workers(CORES - 1) as pool:
        submit = compiling(pool)
        jobs = {cell: contenders(cell, count, submit) for cell, count in counts.items()}
        for cell, compiled in jobs.items():
            with attempt(str(cell)):
                for job in compiled.values():
                    job.exception()
                times = time_cell(cell, list(compiled), copies)
                with options.record.open("a") as file:
                    print(json.dumps([*cell, {str(algo): round(t, 2) for algo, t in times}]), file=file)


if __name__ == "__main__":
    run("defaults")
