"""quantize: the values and scales that a product of 8 bits takes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._model.arguments import Arguments
from ..._model.rows import telling_rows
from ..._model.scales import WHOLE
from ..._model.strided import Strided
from ..._native import run
from .. import Operation
from .arguments import Options, Quantization, describe
from .reference import evaluate
from .steps import outline


def _resized(problem: Quantization) -> Iterator[Quantization]:
    scale, block = problem.scale, None
    if scale and problem.dynamic and problem.results[1].shape:
        block = tuple(None if x == WHOLE else x for x in scale.block)
    for rows in telling_rows(problem.x.columns):
        x = problem.x.with_rows(rows)
        givens = [Arguments(problem.device, {"x": x}, {} if scale else {"scale": 1.0})]
        if scale and not problem.dynamic:
            layouts = (each.values for each in scale.for_rows(problem.x, x))
            givens = [Arguments(problem.device, {"x": x, "scale": values}) for values in layouts]
        for given, strided in itertools.product(givens, (True, False)):
            options = Options(problem.out.dtype, block)
            yield describe(options, replace(given, strides_scales=strided))


def _is_number(array: Strided, on_host: bool) -> bool:
    return array.slot == "scale" and array.dtype.is_float


_INPUTS, _OUTPUTS = ("x", "scale"), ("out", "new scale")
QUANTIZE = Operation(_INPUTS, _OUTPUTS, Options, _is_number, describe, outline, evaluate, _resized)


def quantize(
    x: Any, dtype: Any, *, block: Any = None, scale: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """Returns (q, scale) with q = x / scale, rounded and saturated to int8 or FP8.

    A given `scale` is used as it is. Otherwise each `block` of (rows, columns), with None for a
    whole axis, gets its largest magnitude over the type's: (1, None) is per row, None per tensor.
    """
    options = (dtype, tuple(block) if isinstance(block, list) else block)
    result = run(QUANTIZE, options, stream, x, scale, None)
    pair: tuple[Any, Any] = result if scale is None else (result, scale)
    return pair
