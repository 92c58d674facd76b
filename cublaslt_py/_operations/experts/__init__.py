"""grouped_linear and routed_linear: a mixture of experts' products."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..._model.algo import Algo
from ..._model.dtypes import BFLOAT16, FP4
from ..._model.experts import MAX_PAIRS, ExpertProblem
from ..._model.problem import Terms
from ..._model.rows import telling_rows
from ..._model.scales import is_exact_in_16_bits
from ..._model.steps import Finish, Multiply, Pack, Recipe
from ..._native import run
from .. import Operation
from ..checks import SCALES, is_number, whole_number
from .arguments import Options, describe
from .reference import evaluate


def _outline(problem: ExpertProblem) -> Recipe:
    recipe, out = Recipe(), problem.out
    if out.size == 0:
        return recipe
    if not problem.experts or not problem.choices:
        recipe.steps.append(Finish("no row has an expert", 0.0, out, Terms()))
        return recipe
    if problem.k == 0:
        problem = replace(problem, scale_a=None, scale_b=None, zero_b=None)
    elif problem.a.dtype is FP4:
        problem = _widened(problem, recipe)
    if problem.aliased:
        problem = replace(problem, out=recipe.temporary(out.dtype, out.shape))
    recipe.steps.append(Multiply("the product", problem))
    if problem.aliased:
        recipe.steps.append(Pack("out overlaps an input, so it is written last", problem.out, out))
    return recipe


def _widened(problem: ExpertProblem, recipe: Recipe) -> ExpertProblem:
    a, scale = problem.a, problem.scale_a
    folded = scale if is_exact_in_16_bits(a, scale) else None
    wide = recipe.temporary(BFLOAT16, a.shape)
    recipe.steps.append(Pack("the kernels take 4-bit weights, but not rows", a, wide, folded))
    return replace(problem, a=wide, scale_a=None if folded else scale)


def _resized(problem: ExpertProblem) -> Iterator[ExpertProblem]:
    for m in telling_rows(problem.choices * max(problem.n, problem.k)):
        if m * problem.choices <= MAX_PAIRS:
            yield from problem.with_rows(m)


def _operation(routing: str, *more: str) -> Operation:
    inputs = ("a", "b", routing, "bias", *SCALES, "alpha", "zero_b", *more)
    parts = is_number, partial(describe, routing), _outline, evaluate, _resized
    return Operation(inputs, ("out",), Options, *parts)


GROUPED, ROUTED = _operation("offsets"), _operation("experts", "combine")

# fmt: off


def grouped_linear(
    x: Any, weight: Any, offsets: Any, bias: Any = None, *, epilogue: str | None = None,
    alpha: Any = None, scale_a: Any = None, scale_b: Any = None, dq_scale: Any = None,
    scale_out: Any = None, transpose_a: bool = False, out: Any = None, out_dtype: Any = None,
    precision: str = "default", batch_invariant: bool = False, algo: Algo | None = None,
    stream: Any = None, b_dtype: Any = None, zero_b: Any = None,
) -> Any:
    """`linear` with `weight[e]` for the rows of `x` from `offsets[e - 1]` up to `offsets[e]`.

    `x` is (M, K), `weight` (E, N, K), `offsets` (E,) and `bias` (E, N). `scale_b` and `zero_b` have
    a leading E, and `dq_scale` may. Each end is clamped between the one before and M, and rows past
    the last are 0.
    """
    result = run(
        GROUPED,
        (epilogue, transpose_a, out_dtype, precision, batch_invariant, algo, b_dtype,
         None if zero_b is None else whole_number(zero_b)),
        stream, x, weight, offsets, bias, scale_a, scale_b, dq_scale, scale_out, alpha, zero_b, out,
    )
    return result if out is None else out


def routed_linear(
    x: Any, weight: Any, experts: Any, bias: Any = None, *, combine: Any = None,
    epilogue: str | None = None, alpha: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False, out: Any = None,
    out_dtype: Any = None, precision: str = "default", batch_invariant: bool = False,
    algo: Algo | None = None, stream: Any = None, b_dtype: Any = None, zero_b: Any = None,
) -> Any:
    """`linear` of each token with each of its experts: `weight[experts[t, s]]`.

    `experts` is (T, S), and `x` is (T, K), or (T, S, K) with a row for each choice. The result is
    (T, S, N), or with `combine`, (T, S), the weighted sum over S. An expert outside 0 to E - 1
    gives zeros. The other arguments are as in `grouped_linear`.
    """
    result = run(
        ROUTED,
        (epilogue, transpose_a, out_dtype, precision, batch_invariant, algo, b_dtype,
         None if zero_b is None else whole_number(zero_b)),
        stream, x, weight, experts, bias, scale_a, scale_b, dq_scale, scale_out, alpha, zero_b,
        combine, out,
    )
    return result if out is None else out
