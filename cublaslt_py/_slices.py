"""Keeps a product's scratch within a bound, by computing it in parts that reuse the same memory."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ._model.dtypes import BFLOAT16, FLOAT32
from ._model.experts import ExpertProblem
from ._model.problem import GATES, Problem
from ._model.scales import WHOLE
from ._model.steps import Finish, Pack, Recipe, Step, Unfold
from ._model.strided import SCRATCH, Strided, ceil_div
from ._model.windows import ConvProblem
from ._native import WORKSPACE_BYTES
from ._windows import around_product

MOST_BYTES = (256 << 20) - WORKSPACE_BYTES  # an algorithm's workspace comes on top
_TILE = 256  # parts are multiples of this where they are long enough

AddSteps = Callable[[Problem, Recipe], None]
Cut = tuple[int, int]

# Where M, N and K lie in the arrays that have them.
_M = {"a": -2, "scale_a": -2, "addend": -2, "out": -2}
_N = {"b": -2, "scale_b": -2, "zero_b": -2, "bias": -1, "addend": -1, "out": -1}
_K = {"a": -1, "scale_a": -1, "b": -1, "scale_b": -1, "zero_b": -1}


def add_bounded(add: AddSteps, problem: Problem, recipe: Recipe, in_place: bool = False) -> None:
    """Adds the steps that `add` would, with no more than MOST_BYTES of new scratch.

    Experts get one copy of the routed rows on top, since each part reads all their weights again.
    A convolution's windows are unfolded for `add`, unless it reads them `in_place`.
    """
    previous: list[Step] = []
    base = recipe.scratch_bytes
    if isinstance(problem, ExpertProblem):
        copy = problem.pairs * max(x.columns * x.dtype.itemsize for x in (problem.a, problem.out))
        parts = _by_tokens(add, problem, base, MOST_BYTES + max(copy - base, 0))
    elif isinstance(problem, ConvProblem):
        parts = _by_windows(add, problem, base, in_place)
    else:
        parts = _fitting(add, problem, base, MOST_BYTES)
    for part in parts:
        # A copy that the part before made in the same place is still there.
        recipe.steps += (x for x in part.steps if not (x in previous and _copies_an_input(x)))
        recipe.scratch_bytes, previous = max(recipe.scratch_bytes, part.scratch_bytes), part.steps


def _copies_an_input(step: Step) -> bool:
    return isinstance(step, Pack | Unfold) and step.source.slot != SCRATCH


def _by_tokens(add: AddSteps, problem: ExpertProblem, base: int, most: int) -> Iterator[Recipe]:
    whole = Recipe([], base)
    add(problem, whole)
    cuts = _cuts(problem.m, ceil_div(whole.scratch_bytes - base, most) or 1, 1)
    if len(cuts) == 1 or problem.grouped:  # groups need no more than a copy of a
        yield whole
        return
    for cut in cuts:
        yield from _by_tokens(add, problem.tokens(*cut), base, most)


def _by_windows(add: AddSteps, problem: ConvProblem, base: int, in_place: bool) -> Iterator[Recipe]:
    """Images are cut first, and then their axes.

    Of the bound, the input and the result get 4/7, the product 2/7, and the weights the rest.
    """
    outline = around_product(problem, in_place, base)
    steps, end = outline.steps, outline.scratch_bytes
    copies = (x.out for x in steps if isinstance(x, Unfold) and x.source.slot == problem.b.slot)
    count = ceil_div(end - base - sum(x.span_bytes for x in copies), MOST_BYTES * 4 // 7)
    axis = next((i for i, size in enumerate(problem.out.shape[:-1]) if size > 1), None)
    if count > 1 and axis is not None:
        for cut in _cuts(problem.out.shape[axis], count, 1):
            yield from _by_windows(add, problem.part(axis, *cut), base, in_place)
        return
    at, product = steps.index(outline.multiply), outline.multiply.problem
    parts = list(_fitting(add, product, end, MOST_BYTES * 2 // 7))
    parts[0].steps[:0] = steps[:at]
    parts[-1].steps += steps[at + 1 :]
    yield from parts


def _fitting(add: AddSteps, problem: Problem, base: int, most: int) -> Iterator[Recipe]:
    """Parts whose scratch starts at `base`. Wide weights are cut whatever M is, for invariance."""
    whole = Recipe([], base)
    add(problem, whole)
    total, weights = whole.scratch_bytes - base, 0
    if total > most // 2:
        packs = (x for x in whole.steps if isinstance(x, Pack))
        start = problem.b.slot, problem.b.offset  # both operands may be in scratch
        weights = sum(x.out.span_bytes for x in packs if (x.source.slot, x.source.offset) == start)
    too_wide = weights > most // 2
    if total <= most and not too_wide:
        yield whole
        return

    count = ceil_div(2 * weights, most) if too_wide else ceil_div(total - weights, most - weights)
    columns = _cuts(problem.out.columns, count, _least(problem, _N))
    depths = _cuts(problem.k, 2 * count, _least(problem, _K))
    by_columns = len(columns) > 1 and (too_wide or problem.n > problem.k)
    # Fewer rows would not make a copy of the weights any smaller, unless each batch has its own.
    own_weights = any(any(x.strides[:-2]) for x in _weight_arrays(problem))
    parts = (
        _fewer_rows(problem, count) if not too_wide or (own_weights and problem.batches > 1) else []
    )
    if len(parts) < 2 and by_columns and problem.epilogue not in GATES:
        parts = [_sliced(problem, _N, cut) for cut in columns]
    if len(parts) > 1:
        for part in parts:
            yield from _fitting(add, part, base, most)
    elif by_columns:
        for cut in columns:
            yield from _staged(add, problem, cut, [(0, problem.k)], base, most)
    elif len(depths) > 1:
        yield from _staged(add, problem, (0, problem.out.columns), depths, base, most)
    else:
        yield whole


def _weight_arrays(problem: Problem) -> list[Strided]:
    return [problem.b, *(grid.values for name, grid in problem.grids.items() if name in _N)]


def _fewer_rows(problem: Problem, count: int) -> list[Problem]:
    for axis, size in enumerate(problem.a.batch, -len(problem.a.shape)):
        if size > 1:
            biased = ["bias"] if problem.bias and problem.bias.batch else []
            axes = dict.fromkeys({*_M, *_K, *biased}, axis)
            return [_sliced(problem, axes, cut) for cut in _cuts(size, count, 1)]
    return [_sliced(problem, _M, cut) for cut in _cuts(problem.m, count, _least(problem, _M))]


def _staged(
    add: AddSteps, problem: Problem, columns: Cut, depths: list[Cut], base: int, most: int
) -> Iterator[Recipe]:
    """Columns that need several products before their epilogue: a gate's halves, or parts of K."""
    (left, right), final = columns, problem.final or problem.out.dtype
    wide = max(problem.a.dtype, problem.out.dtype, FLOAT32, key=lambda dtype: dtype.bits)
    dtype = BFLOAT16 if problem.out.dtype is BFLOAT16 and len(depths) == 1 else wide
    starts = [left, left + problem.out.columns] if problem.epilogue in GATES else [left]
    # A second half that starts inside a block starts early instead, and the first overwrites that.
    margin, width = _least(problem, _N), right - left
    length = margin + len(starts) * width
    count = ceil_div(2 * problem.batches * problem.m * length * dtype.itemsize, most)
    if len(parts := _fewer_rows(problem, count)) > 1:
        for part in parts:
            yield from _staged(add, part, columns, depths, base, most)
        return

    own = Recipe([], base)
    sums = own.temporary(dtype, (*problem.out.shape[:-1], length))
    linear = replace(problem, epilogue=None, scale_out=None, host_scale_out=(), final=final)
    for half, start in reversed(list(enumerate(starts))):
        early, end = start % margin, margin + (half + 1) * width
        out = sums.sliced(-1, end - width - early, end)
        piece = replace(_sliced(linear, _N, (start - early, start + width)), out=out)
        for depth in depths:
            yield from _fitting(add, _sliced(piece, _K, depth), own.scratch_bytes, most // 2)
            piece = replace(piece, bias=None, addend=out, beta=())
    arrays = sums.sliced(-1, margin, length), problem.out.sliced(-1, left, right)
    own.steps.append(Finish("the product came in parts", *arrays, problem.terms.tail))
    yield own


def _least(problem: Problem, axes: Mapping[str, int]) -> int:
    """What a cut must be a multiple of: two blocks, since 4-bit values come in pairs."""
    blocks = (grid.block[axes[name]] for name, grid in problem.grids.items() if name in axes)
    return max([2 if axes is _M else 32, *(2 * size for size in blocks if size != WHOLE)])


def _cuts(extent: int, count: int, least: int) -> list[Cut]:
    """About `count` even parts, and never one alone if there could be two."""
    step = max(least, _TILE if extent >= 8 * _TILE * count else 1)
    steps = ceil_div(extent, step)
    edges = {min(steps * i // count * step, extent) for i in range(count + 1)}
    return list(itertools.pairwise(sorted(edges)))


def _sliced(problem: Problem, axes: Mapping[str, int], cut: Cut) -> Problem:
    arrays = ((name, getattr(problem, name), axis) for name, axis in axes.items())
    return replace(problem, **{name: x.sliced(axis, *cut) for name, x, axis in arrays if x})
