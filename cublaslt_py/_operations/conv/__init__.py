"""conv: a product whose rows are windows."""

from collections.abc import Iterator
from typing import Any

from ..._model.algo import Algo
from ..._model.arguments import MAX_EXTENT
from ..._model.rows import telling_rows
from ..._model.strided import ceil_div
from ..._model.windows import ConvProblem
from ..._native import run
from .. import Operation
from ..checks import is_number, whole_number
from ..matmul import MATMUL, outline
from .arguments import Options, describe
from .reference import evaluate


def _resized(problem: ConvProblem) -> Iterator[ConvProblem]:
    each = problem.m // problem.out.shape[0]
    rows = telling_rows(max(problem.n, problem.k))
    # A group of rows may end between two batch sizes, so the ones on both sides are tried.
    counts = {count for m in rows for count in (m // each, ceil_div(m, each))} | {2}
    for count in sorted(counts):
        if 0 < count * each <= MAX_EXTENT:
            yield from problem.with_images(count)


CONV = Operation(MATMUL.inputs, ("out",), Options, is_number, describe, outline, evaluate, _resized)

# fmt: off


def conv(
    x: Any, weight: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1, channels_last: bool = False, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, out: Any = None, out_dtype: Any = None,
    precision: str = "default", batch_invariant: bool = False, algo: Algo | None = None,
    stream: Any = None, b_dtype: Any = None, zero_b: Any = None,
) -> Any:
    """torch's `conv1d`, `conv2d` or `conv3d`, by the rank of `weight`, with `linear`'s formula.

    `x` is (B, C, *pixels), with B optional, and `weight` (N, C / groups, *taps). With
    `channels_last`, the channel axis of `x`, `addend` and the result is the last. Scales are for a
    whole tensor, but `scale_b` and `zero_b` may have a value for each of the N channels.
    """
    result = run(
        CONV,
        (tuple(stride) if type(stride) is list else stride,
         tuple(padding) if type(padding) is list else padding,
         tuple(dilation) if type(dilation) is list else dilation,
         groups, channels_last, epilogue, out_dtype, precision, batch_invariant, algo, b_dtype,
         None if zero_b is None else whole_number(zero_b)),
        stream, x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, zero_b,
        out,
    )
    return result if out is None else out
