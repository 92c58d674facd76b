"""The steps around a product with experts, which are the same for every provider."""

from collections.abc import Callable
from dataclasses import replace

from .._model.dtypes import BFLOAT16, FLOAT32, INT32, DType
from .._model.experts import ExpertProblem, most_tiles
from .._model.scales import Scale, is_coarse
from .._model.steps import Combine, Pack, ProviderStep, Recipe, Routes, Sort
from .._model.strided import Strided

_LEAST_HEIGHT = 8  # of any kernel's tile


def add_routed(
    kind: type[ProviderStep],
    reason: str,
    problem: ExpertProblem,
    recipe: Recipe,
    is_readable: Callable[[Strided], bool],
    *,
    sorts: bool = True,
    copies: bool = False,
) -> None:
    """The provider's step has a row of out for each pair. `is_readable` is asked of a's rows.

    If it `copies`, the sort also puts those in its order.
    """
    a = _as_rows(problem.a, recipe, is_readable)
    scale_a = problem.scale_a
    scale_a = scale_a and Scale(_as_rows(scale_a.values, recipe), scale_a.block)
    out, parts = problem.out.merged(0), None
    if problem.combine or out is None:
        shape = problem.m, problem.choices, problem.out.columns
        parts = recipe.temporary(_type_of_parts(problem), shape)
        out = _merged(parts)

    routes = Routes(problem.experts, problem.choices // problem.a.rows, ids=problem.indices)
    if sorts:
        count = most_tiles(problem.pairs, problem.experts, _LEAST_HEIGHT)
        tiles = recipe.temporary(INT32, (1 + count, 4))
        order = None if problem.grouped else recipe.temporary(INT32, (1, problem.pairs))
        routes = replace(routes, tiles=tiles, order=order)
        unrouted = None if problem.combine else out
        sort = Sort("each expert's rows, in tiles", routes, problem.pairs, unrouted)
        if copies:
            copy = recipe.temporary(a.dtype, (problem.pairs, problem.k))
            sort, a = replace(sort, x=a, copy=copy), copy
        recipe.steps.append(sort)
        routes = replace(routes, ids=None, copied=copies)
    recipe.steps.append(kind.of(reason, problem.plain(a=a, out=out, scale_a=scale_a), routes))

    if problem.combine:
        arrays = out, problem.combine, _merged(problem.out)
        choices = Routes(problem.experts, ids=problem.indices)
        recipe.steps.append(Combine("the weighted sum of each token's choices", choices, *arrays))
    elif parts:
        recipe.steps.append(Pack("out's rows are not evenly spaced", parts, problem.out))


def _merged(array: Strided) -> Strided:
    rows = array.merged(0)
    assert rows
    return rows


def _as_rows(
    array: Strided, recipe: Recipe, is_readable: Callable[[Strided], bool] = lambda _: True
) -> Strided:
    rows = array.merged(0)
    if rows and is_readable(rows):
        return rows
    source = rows or array
    copy = recipe.temporary(array.dtype, source.shape)
    reason = f"the kernel needs {array.slot}'s rows dense, aligned and evenly spaced"
    recipe.steps.append(Pack(reason, source, copy))
    return copy if rows else _merged(copy)


def _type_of_parts(problem: ExpertProblem) -> DType:
    """A part could overflow float16, though the weighted sum does not."""
    out = problem.out.dtype
    if not problem.combine:
        return out
    if is_coarse(BFLOAT16, out):
        return BFLOAT16
    return max(FLOAT32, out, problem.a.dtype, key=lambda dtype: dtype.bits)
