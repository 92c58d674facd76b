"""The decode kernel, for a few rows: when it can take a problem, and when it should."""

import math

from ..._model.card import Card
from ..._model.dtypes import E4M3, FP4, FP8, HALVES, INT8
from ..._model.problem import Problem
from ..._model.scales import Scale, is_exact_in_16_bits
from ..._model.steps import Recipe
from ..._model.strided import VECTOR_BYTES, Strided
from ..provider import Provider
from .table import Decode, DecodeTable

MAX_ROWS = 128


def _can_run(problem: Problem, card: Card) -> bool:
    a, b = problem.a, problem.b
    scale_a, scale_b = problem.block_scales
    values_per_load = VECTOR_BYTES * 8 // b.dtype.bits
    return (
        card.capability >= (8, 0)
        and not problem.batch_invariant
        and not a.batch
        and problem.m <= MAX_ROWS
        and a.dtype in (*HALVES, *FP8)
        and (b.dtype is INT8 or not b.dtype.is_integer)
        and problem.zero_b is None
        and problem.k % values_per_load == 0
        and _has_aligned_rows(a)
        and _has_aligned_rows(b)
        and (scale_a is None or scale_a.block[1] >= 128)
        and (scale_b is None or scale_b.block[1] >= 128 or _takes_small_blocks(problem, scale_b))
    )


def _is_faster(problem: Problem, card: Card) -> bool:
    """Measured on Hopper only."""
    m, n, k = problem.m, problem.n, problem.k
    small = m * n * max(k, 512) <= 10**8
    if problem.a.dtype.bits != problem.b.dtype.bits:  # cuBLASLt needs them dequantized first
        return card.is_hopper and (m <= 96 or small)
    if not card.is_hopper or (n < 1536 and k > 6144):  # K is not split between multiprocessors
        return False
    # Past 8 rows, large weights win only if their tiles keep most multiprocessors busy to the end.
    waves = n / 16 / card.multiprocessors
    return small or m <= 8 or (m <= 16 and (n * k <= 10**7 or waves / math.ceil(waves) >= 0.8))


def _add_steps(problem: Problem, card: Card, recipe: Recipe) -> None:
    reason = "few rows, so the time goes into reading the weights"
    operands, (scale_a, scale_b) = (problem.a, problem.b, problem.out), problem.block_scales
    recipe.steps.append(Decode(reason, *operands, problem.terms, scale_a, scale_b, problem.zero_b))


def _has_aligned_rows(matrix: Strided) -> bool:
    return matrix.strides[-1] == 1 and matrix.row_alignment >= VECTOR_BYTES


def _takes_small_blocks(problem: Problem, scale: Scale) -> bool:
    """The kernel multiplies these into the weights in 16 bits, and reads FP4's in pairs."""
    values = scale.values
    lies_in_pairs = values.strides[-1] == 1 and values.row_alignment >= 2 * values.dtype.itemsize
    if problem.b.dtype is FP4 and scale.block[1] == 16 and not lies_in_pairs:
        return False
    precise_enough = problem.out.dtype.bits <= 16 or is_exact_in_16_bits(problem.b, scale)
    # It may split them in two parts, where e5m2's infinities would become NaN.
    return problem.b.dtype in (INT8, E4M3, FP4) and scale.block[1] >= 16 and precise_enough


_NEEDS = "few rows, no batch_invariant, and aligned weights stored (N, K)"
PROVIDER = Provider("decode", _add_steps, DecodeTable, _can_run, _is_faster, _NEEDS)
