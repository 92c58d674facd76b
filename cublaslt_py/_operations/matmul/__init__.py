"""matmul and linear. They forward positionally, which keeps a warm call cheap."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._model.algo import Algo
from ..._model.problem import Problem
from ..._model.rows import telling_rows
from ..._model.steps import Finish, Multiply, Pack, Recipe
from ..._native import run
from .. import Operation
from ..checks import SCALES, is_number, whole_number
from .arguments import Options, describe
from .reference import evaluate


def outline(problem: Problem) -> Recipe:
    recipe = Recipe()
    if problem.out.size == 0:
        return recipe
    problem = problem.simplified()
    out = problem.out
    if problem.aliased:
        problem = replace(problem, out=recipe.temporary(out.dtype, out.shape))
    if problem.k == 0:
        terms = replace(problem.terms, scale_a=None, scale_b=None)
        recipe.steps.append(Finish("K is 0, so the product is 0", 0.0, problem.out, terms))
    else:
        recipe.steps.append(Multiply("the product", problem))
    if problem.aliased:
        recipe.steps.append(Pack("out overlaps an input, so it is written last", problem.out, out))
    return recipe


def _resized(problem: Problem) -> Iterator[Problem]:
    for m in telling_rows(max(problem.n, problem.k)):
        yield from problem.with_rows(m)


_INPUTS = ("a", "b", "bias", "addend", *SCALES, "alpha", "beta", "zero_b")
MATMUL = Operation(_INPUTS, ("out",), Options, is_number, describe, outline, evaluate, _resized)

# fmt: off


def matmul(
    a: Any, b: Any, *, bias: Any = None, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False,
    transpose_b: bool = False, out: Any = None, out_dtype: Any = None, precision: str = "default",
    batch_invariant: bool = False, algo: Algo | None = None, stream: Any = None,
    b_dtype: Any = None, zero_b: Any = None,
) -> Any:
    """Multiplies two arrays of any DLPack producer, with the shapes of `numpy.matmul`.

        epilogue(alpha * dq_scale * (scale_a * a) @ (scale_b * (b - zero_b))
                 + beta * addend + bias) / scale_out

    A missing factor is 1. `epilogue` is None, "relu", "gelu", "gelu_erf", "silu", "swiglu" or
    "geglu". The work goes on the current stream of `a`'s framework, or on `stream`, and the result
    is an array of that framework, or `out`. `b_dtype` reads `b` as `view(b, b_dtype)` would.
    """
    result = run(
        MATMUL,
        (epilogue, transpose_a, transpose_b, out_dtype, precision, batch_invariant, algo,
         b_dtype, None if zero_b is None else whole_number(zero_b)),
        stream, a, b, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, zero_b,
        out,
    )
    return result if out is None else out


def linear(
    x: Any, weight: Any, bias: Any = None, *, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False, out: Any = None,
    out_dtype: Any = None, precision: str = "default", batch_invariant: bool = False,
    algo: Algo | None = None, stream: Any = None, b_dtype: Any = None, zero_b: Any = None,
) -> Any:
    """`matmul` with `transpose_b=True`: `weight` is stored (N, K), as in `torch.nn.Linear`."""
    result = run(
        MATMUL,
        (epilogue, transpose_a, True, out_dtype, precision, batch_invariant, algo,
         b_dtype, None if zero_b is None else whole_number(zero_b)),
        stream, x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, zero_b,
        out,
    )
    return result if out is None else out
