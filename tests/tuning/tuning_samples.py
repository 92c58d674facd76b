"""Algorithms, entries and problems to test with, and their plans carried out in NumPy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from command_helpers import cases
from support.backends import CARDS, planned
from support.simulator import Memory, Simulator

from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import problem_of
from cublaslt_py._model.windows import ConvProblem
from cublaslt_py._operations.conv import CONV
from cublaslt_py._operations.experts import ROUTED
from cublaslt_py._operations.matmul import MATMUL
from cublaslt_py._tuning import results

VERSION_1 = Path(__file__).parent / "data" / "version-1.json"
ENTRY = results.read(VERSION_1)[0]
DEFAULT, WINNER = ENTRY.default, ENTRY.algo


def algo(**fields):
    return replace(DEFAULT, **fields)


def entry(**fields):
    return replace(ENTRY, **fields)


def problem(m=300, n=4096, k=4096, **options):
    return problem_of(Case(m=m, n=n, k=k, **options), device=0)


def conv_problem(*lines):
    """A small one, with the options in `lines` in place of its own."""
    small = "--images 3 --image-size 9x11 --in-channels 32 --out-channels 48 --kernel-size 3"
    parts = " ".join([small, "--padding 1", *lines]).split("--")[1:]
    latest = {part.split()[0]: f"--{part}" for part in parts}
    [case] = cases(*" ".join(latest.values()).split())
    return problem_of(case, device=0)


def simulate(inputs, run=None):
    """The sampled elements of the result of `run`, which is the inputs' problem by default."""
    slots = {}
    for array in inputs.problem.arrays:
        before, size = (-(-count * array.dtype.bits // 8) for count in array.reach)
        block = np.uint8([0xFF]) if array.slot == "out" else inputs.block_bytes(array)
        slots[array.slot] = np.resize(block, size), before
    operation = ROUTED if inputs.routing else MATMUL
    operation = CONV if isinstance(inputs.problem, ConvProblem) else operation
    recipe, _ = planned(operation, run or inputs.problem, CARDS["hopper"])
    memory = Memory(slots, recipe.scratch_bytes)
    with np.errstate(over="ignore"):
        Simulator(memory, CARDS["hopper"], {"zero_b": 1}).run(recipe.steps)
    out = memory.array(inputs.problem.out)
    return out.reshape(-1, *out.shape[-2:])[np.ix_(*inputs.sample)]
