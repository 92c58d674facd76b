"""The choice of provider and setting, beside times that were recorded on an H200."""

import re
import runpy
from pathlib import Path
from statistics import mean

import pytest
from support.backends import CARDS

from cublaslt_py._kernels import compiler
from cublaslt_py._model import dtypes
from cublaslt_py._model.arguments import Arguments
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.matmul import MATMUL
from cublaslt_py._providers import decode

CELLS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "harness" / "cells.py"))
RECORD = list(CELLS["read_record"](CELLS["RECORDED"]))
# Cells that default to cuBLASLt, though its pick is poor there and the tile kernel far faster.
POOR_PICKS = {("FP8, tensor scales", 192, 37888, 3584), ("FP8, row scales", 1024, 4608, 3584)}


def cublaslt_time(times):
    return next(time for algo, time in times.items() if algo.provider == "cublaslt")


def chosen_time(cell, times):
    """Of the default provider's recorded algorithms, the one that it would put first."""
    table = cell.table()
    if table is None:
        return cublaslt_time(times)
    default = next(table.suggestions())
    listed = [default, *table.algorithms(None)]
    return next((times[algo] for algo in listed if algo in times), None)


@pytest.mark.parametrize("kind", sorted({cell.kind for cell, _ in RECORD}))
def test_defaults_come_close_to_the_best_that_was_recorded(kind):
    losses = [
        (time / min(times.values()), cell)
        for cell, times in RECORD
        if cell.kind == kind and (time := chosen_time(cell, times))
    ]
    assert len(losses) >= 100
    assert mean(loss for loss, _ in losses) < 1.04
    assert {cell for loss, cell in losses if loss >= 1.4} <= POOR_PICKS


def test_a_16_bit_default_is_never_slower_than_cublaslt():
    for cell, times in RECORD:
        if cell.kind == "bf16":
            assert cublaslt_time(times) / chosen_time(cell, times) >= 0.97, cell


@pytest.mark.parametrize("m", [16, 64, 128, 1024])
@pytest.mark.parametrize("kind", CELLS["KINDS"])
def test_a_default_keeps_its_sums_in_registers_and_its_wgmmas_in_flight(kind, m):
    """ptxas only warns when it has to make each wgmma wait for the one before."""
    table = CELLS["Cell"](kind, m, 28672, 4096).table("tile")
    default = next(table.suggestions())
    log = compiler._compile(table.launch(default)[1].kernel, (9, 0), b"-Xptxas=-v")[1]
    assert not re.search(r"C75\d\d", log), log
    # NVRTC 13.5 spills the schedule's counters here, mostly in the producer, and no sums.
    spills_counters = kind == "FP8 by FP8" and compiler._nvrtc("nvrtcVersion") > [13, 0]
    allowed = 96 if spills_counters and table.settings[default].persistent else 0
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= allowed, log


@pytest.mark.parametrize("kind", ["bf16", "FP8", "FP8, row scales", "int8 by int8"])
def test_every_size_of_tile_is_one_that_wgmma_has(kind):
    table = CELLS["Cell"](kind, 4096, 4096, 4096).table("tile")
    for algo in {x.tokens: algo for algo, x in table.settings.items() if x.split == 1}.values():
        assert compiler._compile(table.launch(algo)[1].kernel, (9, 0))[0], algo


@pytest.mark.parametrize(
    ("kind", "m", "n", "provider"),
    [
        ("bf16", 1, 4096, "decode"),
        ("bf16", 16, 4608, "tile"),
        ("bf16", 16, 9728, None),
        ("bf16", 32, 28672, None),
        ("bf16", 256, 1024, "tile"),
        ("bf16", 256, 4096, None),
        ("bf16", 4096, 4096, None),
        ("bf16", 4096, 4097, "tile"),
        ("FP8", 16, 4096, "decode"),
        ("FP8", 8192, 128256, "tile"),
        ("FP8, tensor scales", 64, 4096, "tile"),
        ("FP8, tensor scales", 16, 18432, None),
        ("FP8, tensor scales", 256, 4096, None),
        ("FP8, row scales", 256, 4096, "tile"),
        ("FP8, row scales", 192, 28672, "tile"),
        ("FP8, row scales", 256, 28672, None),
        ("FP8 by FP8", 1, 4096, "tile"),
        ("FP8 by FP8", 4096, 4096, None),
        ("int8 by int8", 4096, 4096, "tile"),
    ],
)
def test_who_runs_what(kind, m, n, provider):
    table = CELLS["Cell"](kind, m, n, 4096).table()
    assert (table and table.step.kind) == provider


@pytest.mark.parametrize("m", [1024, 4096])
def test_an_odd_n_gets_a_setting_that_is_quick_to_write(m):
    odd = CELLS["Cell"]("bf16", m, 50257, 768)
    default = next(odd.table().suggestions())
    passes = [times for cell, times in RECORD if cell == odd]
    assert mean(times[default] / min(times.values()) for times in passes) < 1.02


@pytest.mark.parametrize(
    ("half", "group", "provider"),
    [("fp16", 64, "tile"), ("fp16", 128, "decode"), ("bf16", 64, "decode")],
)
def test_small_groups_beside_float16_leave_the_decode_kernel(half, group, provider):
    shapes = {
        "a": (half, 1, 4096),
        "b": ("int4", 4096, 4096),
        "scale_b": (half, 4096, 4096 // group),
    }
    arrays = {
        slot: Strided.dense(slot, dtypes.parse(dtype, slot), tuple(shape))
        for slot, (dtype, *shape) in shapes.items()
    }
    problem = MATMUL.describe(MATMUL.options(transpose_b=True), Arguments(0, arrays))
    assert decode.PROVIDER.should_run(problem, CARDS["hopper"]) == (provider == "decode")
