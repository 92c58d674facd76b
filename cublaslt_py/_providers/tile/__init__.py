"""The tile kernel, for any number of rows on Hopper: when it can take a problem."""

from dataclasses import replace

from ..._model.card import Card
from ..._model.dtypes import FLOAT16, FP8, HALVES, INT8, INT32
from ..._model.experts import ExpertProblem
from ..._model.problem import LONGEST_INT8_SUM, Problem
from ..._model.scales import is_coarse
from ..._model.steps import Recipe
from ..._model.strided import VECTOR_BYTES, Strided
from ..._model.windows import ConvProblem
from ..experts import add_routed
from ..provider import Provider
from .form import Tile
from .table import TileTable
from .windows import add_windowed, fits_copy_engine

_MOST_VALUES = 1 << 30  # along an axis; the kernel counts bytes and tiles in 32 bits
_MOST_BATCH_AXES = 8  # each takes a word of the kernel's arguments for every array


def _can_run(problem: Problem, card: Card) -> bool:
    return (
        _can_multiply(problem, card)
        and (not isinstance(problem, ExpertProblem) or _can_gather(problem))
        and _is_readable(problem.b)
        and (not problem.batch_invariant or _keeps_rows_invariant(problem))
        and len(problem.a.batch) <= _MOST_BATCH_AXES
    )


def _can_multiply(problem: Problem, card: Card) -> bool:
    a, b, out, zero = problem.a, problem.b, problem.out.dtype, problem.zero_b
    grids = filter(None, (*problem.block_scales, zero and zero.array))
    if a.dtype in HALVES:
        multiplies = b.dtype is a.dtype or b.dtype.bits <= 8
    elif a.dtype is INT8:
        multiplies = b.dtype is INT8 and not zero and problem.k <= LONGEST_INT8_SUM
    else:
        multiplies = a.dtype in FP8 and b.dtype in FP8
    may_round = is_coarse(a.dtype, out) or (a.dtype is FLOAT16 and out.bits <= 16)
    return (
        card.is_hopper
        and multiplies
        and out.bits <= 32
        and out is not INT32
        and max(problem.m, problem.n, problem.k, problem.out.size // 512) < _MOST_VALUES
        and all(grid.block[1] * a.dtype.bits >= 256 for grid in grids)  # one wgmma's K
        and (not zero or zero.subtracts_exactly(b.dtype, a.dtype) or may_round)
    )


def _keeps_rows_invariant(problem: Problem) -> bool:
    """Whether batches of weights can be read depends on the batches of a."""
    if isinstance(problem, ExpertProblem):
        return True
    scale_a = problem.block_scales[0]
    return not any(problem.b.strides[:-2]) and not (scale_a and 1 < scale_a.block[0] < problem.m)


def _add_steps(problem: Problem, card: Card, recipe: Recipe) -> None:
    a, reason = problem.a, "the whole formula, on weights as they are stored"
    if isinstance(problem, ExpertProblem):
        copies = _copying_pays(problem)
        return add_routed(Tile, reason, problem, recipe, _is_readable, copies=copies)
    if not _is_readable(a):
        why = f"the copy engine needs {a.slot}'s rows dense and aligned to 16 bytes"
        problem = replace(problem, a=recipe.packed(why, a, a.dtype, a.shape[-2:]))
    recipe.steps.append(Tile.of(reason, problem))


def _is_readable(matrix: Strided) -> bool:
    """By the copy engine, which takes no negative stride and repeats no row."""
    flat = matrix.flattened(3)
    if flat is None or min(flat.strides) < 0 or not flat.has_aligned_rows:
        return False
    return flat.strides[-2] > 0 or flat.rows == 1


def _can_gather(problem: ExpertProblem) -> bool:
    return problem.k > 0 and problem.k * problem.a.dtype.itemsize % VECTOR_BYTES == 0


def _copying_pays(problem: ExpertProblem) -> bool:
    """Gathering takes shared memory's time from products that read both their operands there."""
    large = problem.rows_per_expert >= 192 and problem.n >= 4096
    return large and problem.a.dtype.bits == problem.b.dtype.bits and not problem.grouped


def _can_read_windows(problem: Problem, card: Card) -> bool:
    return (
        isinstance(problem, ConvProblem)
        and fits_copy_engine(problem)
        and _can_multiply(problem, card)
    )


_NEEDS = (
    "Hopper, operands of up to 16 bits, aligned weights stored (N, K), and for a result finer than "
    "a, whole zero points"
)
PROVIDER = Provider("tile", _add_steps, TileTable, _can_run, needs=_NEEDS, takes_experts=True)
ON_WINDOWS = Provider(
    "tile", add_windowed, TileTable, _can_read_windows, needs=_NEEDS, takes_windows=True
)
