"""The decode kernel, for a few rows: when it can take a problem, and when it should."""

import math

from ..._model.card import Card
from ..._model.dtypes import BFLOAT16, E5M2, FLOAT16, FP8, HALVES, INT4, INT8, INT32, UINT4
from ..._model.experts import ExpertProblem
from ..._model.problem import Problem
from ..._model.scales import Scale, Zero, is_exact_in_16_bits
from ..._model.steps import Recipe
from ..._model.strided import VECTOR_BYTES
from ..experts import add_routed
from ..provider import Provider
from .table import Decode, DecodeTable, Plain, half_for, small_blocks

MAX_ROWS = 128
MOST_UNSORTED_ROWS = 32  # one for each lane of a warp


def _can_run(problem: Problem, card: Card) -> bool:
    a = problem.a
    return isinstance(problem, ExpertProblem) or (
        not problem.batch_invariant
        and not a.batch
        and problem.m <= MAX_ROWS
        and a.dtype is not INT8  # whose sums are exact on the other routes
        and a.has_aligned_rows
        and _fits_tensor_cores(problem, card)
    )


def _fits_tensor_cores(problem: Problem, card: Card) -> bool:
    b, (small_a, small_b) = problem.b, map(small_blocks, problem.block_scales)
    values_per_load = VECTOR_BYTES * 8 // b.dtype.bits
    return (
        card.capability >= (8, 0)
        and problem.a.dtype in (*HALVES, *FP8, INT8)
        and problem.out.dtype is not INT32
        and problem.k > 0
        and problem.k % values_per_load == 0
        and b.has_aligned_rows
        and not small_a
        and (not small_b or _takes_small_blocks(problem, small_b))
        and (problem.zero_b is None or _takes_zero(problem, problem.zero_b, values_per_load))
    )


def _is_faster(problem: Problem, card: Card) -> bool:
    if isinstance(problem, ExpertProblem):
        return _beats_routed_tiles(problem, card)
    return _beats_tiles(problem, card) if card.is_hopper else _beats_cublaslt(problem, card)


def _beats_cublaslt(problem: Problem, card: Card) -> bool:
    """Which must first copy quantized weights to 16 bits. Measured on Hopper, as an Ampere."""
    if problem.b.dtype.bits > 8:
        return False
    copied = problem.a.dtype in HALVES or not card.has_fp8 or any(problem.block_scales)
    most_if_copied = 64 if problem.b.dtype.bits == 8 else 48
    return problem.m <= (most_if_copied if copied else 8)


def _beats_tiles(problem: Problem, card: Card) -> bool:
    m, n, k = problem.typical_m, problem.n, problem.k
    bits = problem.a.dtype.bits, problem.b.dtype.bits
    tiny = max(m, 8) * n * max(k, 512) <= 10**7  # where the host's time is what counts
    waves = n / 16 / card.multiprocessors
    # It does not split K between multiprocessors, so long rows need them all busy to the end.
    spreads = k * bits[1] <= 8 * 4096 or waves / math.ceil(waves) >= 0.8
    takes_16 = (bits == (16, 8) and waves <= 3) or (bits == (16, 16) and (waves > 8 or k <= 1024))
    most_rows = 16 if takes_16 else 8
    is_slow = problem.block_scales[0] or _splits_both_operands(problem)
    return tiny or (spreads and m <= most_rows and not is_slow)


def _splits_both_operands(problem: Problem) -> bool:
    """Small groups of integers beside float16 take four bfloat16 products, and twice the time."""
    is_small = bool(small_blocks(problem.block_scales[1]))
    return is_small and problem.a.dtype is FLOAT16 and problem.b.dtype in (INT4, UINT4)


def _beats_routed_tiles(problem: ExpertProblem, card: Card) -> bool:
    a, b, scale = problem.a.dtype, problem.b.dtype, problem.block_scales[1]
    if problem.batch_invariant or a is INT8 or not _fits_tensor_cores(problem, card):
        return False
    if _splits_both_operands(problem):
        return False
    each, row_bytes = problem.rows_per_expert, problem.k * b.bits // 8
    if small_blocks(scale):  # it decodes these slower than they are read
        return each <= 3 and (problem.pairs <= MOST_UNSORTED_ROWS or row_bytes >= 1024)
    return each <= (8 if b.bits == 16 and row_bytes <= 2048 else 4)


def _add_steps(problem: Problem, card: Card, recipe: Recipe) -> None:
    if isinstance(problem, ExpertProblem):
        return _add_routed_steps(problem, card, recipe)
    reason = "few rows, so the time goes into reading the weights"
    recipe.steps.append(Decode.of(reason, problem))


def _add_routed_steps(problem: ExpertProblem, card: Card, recipe: Recipe) -> None:
    sorts = problem.grouped or problem.pairs > MOST_UNSORTED_ROWS
    if _fits_tensor_cores(problem, card):
        reason = "each expert's rows, a few at a time"
        add_routed(Decode, reason, problem, recipe, lambda a: a.has_aligned_rows, sorts=sorts)
    else:
        reason = "slowly, as tensor cores cannot take these types, scales or strides here"
        add_routed(Plain, reason, problem, recipe, lambda _: True, sorts=sorts)


def _takes_small_blocks(problem: Problem, scale: Scale) -> bool:
    """The kernel multiplies these into the weights in 16 bits. Two for one load come as a pair."""
    values, weights = scale.values, problem.b.dtype
    lies_in_pairs = values.strides[-1] == 1 and values.row_alignment >= 2 * values.dtype.itemsize
    if weights.bits == 4 and scale.block[1] == 16 and not lies_in_pairs:
        return False
    precise_enough = problem.out.dtype.bits <= 16 or is_exact_in_16_bits(problem.b, scale)
    # It may split them in two parts, where e5m2's infinities would become NaN.
    return weights.bits <= 8 and weights is not E5M2 and scale.block[1] >= 16 and precise_enough


def _takes_zero(problem: Problem, zero: Zero, values_per_load: int) -> bool:
    """The kernel reads one for each load of weights, and subtracts it in 16 bits."""
    if zero.array and (zero.array.block[1] < values_per_load or zero.array.values.dtype.bits < 8):
        return False
    codes, half = problem.b.dtype, half_for(problem.a, problem.b, problem.scale_b)
    # An integer that bfloat16 rounds is so far from any 4-bit code that nothing cancels.
    rounds_as_the_result = zero.whole and codes.bits == 4 and half is problem.out.dtype is BFLOAT16
    return rounds_as_the_result or zero.subtracts_exactly(codes, half)


_NEEDS = "few rows, no batch_invariant, whole zero points, and aligned weights stored (N, K)"
PROVIDER = Provider(
    "decode", _add_steps, DecodeTable, _can_run, _is_faster, _NEEDS, takes_experts=True
)
# Experts that no other provider takes.
AT_ANY_SIZE = PROVIDER._replace(should_run=lambda problem, _: isinstance(problem, ExpertProblem))
