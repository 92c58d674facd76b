"""Every check of matmul's arguments. What passes becomes a Problem."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._errors import ArgumentError
from ..._model import scales
from ..._model.arguments import Arguments, check_extents
from ..._model.problem import Problem
from ..._model.scales import Scale
from ..._model.strided import Shape, Strided
from ..checks import (
    addend_of,
    bias_of,
    check_numbers,
    check_options,
    check_scales,
    check_types,
    is_aliased,
    one_element,
    out_of,
    result_width,
    shared_fields,
    zero_of,
)


class Options(NamedTuple):
    epilogue: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    out_dtype: Any = None
    precision: str = "default"
    batch_invariant: bool = False
    algo: Any = None
    b_dtype: Any = None  # already applied to the b that `describe` is given
    whole_zero: int | None = None  # whole_number(zero_b)


def describe(options: Options, given: Arguments) -> Problem:
    check_options(options)
    given.require_arrays("a", "b", optional=("bias", "addend", "out"))
    arrays = given.arrays
    a = _as_matrix(arrays["a"], options.transpose_a)
    b = _as_matrix(arrays["b"], not options.transpose_b)
    check_types(a.dtype, b.dtype, options.epilogue)
    check_numbers(given, a.dtype)
    batch = _batch_of(a, b, arrays, options)
    m, n, k = a.rows, b.rows, a.columns
    width = result_width(n, options.epilogue)
    a_is_vector, b_is_vector = len(arrays["a"].shape) == 1, len(arrays["b"].shape) == 1

    def as_given(columns: int) -> Shape:
        return (*batch, *([] if a_is_vector else [m]), *([] if b_is_vector else [columns]))

    def as_matrices(array: Strided) -> Strided:
        array = array.with_axis(-1) if b_is_vector else array
        return array.with_axis(-2) if a_is_vector else array

    def over_b(values: Strided | None) -> Scale | None:
        return _grid(values, b, not options.transpose_b, b_is_vector, batch)

    check_scales(given, "scale_a", "scale_b")
    out = as_matrices(out_of(given, options, as_given(width), a.dtype))
    addend = addend_of(given, as_given(n), a.dtype)
    addend = addend and as_matrices(addend)

    return Problem(
        result_shape=as_given(width),
        a=a.broadcast((*batch, m, k)),
        b=b.broadcast((*batch, n, k)),
        out=out,
        bias=bias_of(arrays.get("bias"), n, a.dtype),
        addend=addend,
        scale_a=_grid(arrays.get("scale_a"), a, options.transpose_a, a_is_vector, batch),
        scale_b=over_b(arrays.get("scale_b")),
        zero_b=zero_of(given, a.dtype, b.dtype, options.whole_zero, over_b),
        dq_scale=one_element(arrays.get("dq_scale")),
        **shared_fields(options, given),
        beta=given.factors("beta") if addend else (),
        aliased=is_aliased(given, addend, out),
    )


def _as_matrix(array: Strided, transpose: bool) -> Strided:
    if not array.shape:
        raise ArgumentError(f"{array.slot} has shape (); an operand needs at least one axis.")
    if len(array.shape) == 1:
        return array.with_axis(-2)
    return array.transposed() if transpose else array


def _batch_of(a: Strided, b: Strided, arrays: Mapping[str, Strided], options: Options) -> Shape:
    def shapes() -> str:
        return " and ".join(
            f"{slot} has shape {arrays[slot].shape}{', transposed' if transposed else ''}"
            for slot, transposed in (("a", options.transpose_a), ("b", options.transpose_b))
        )

    if a.columns != b.columns:
        hint = "Check the shapes."
        if b.dtype.bits == 8 and b.dtype.is_integer and a.columns == 2 * b.columns:
            hint = "If each byte of b holds two 4-bit values, name their type in b_dtype."
        elif a.columns == b.rows and options.transpose_b:  # linear has no such option
            hint = "If b is stored (K, N), call matmul without transpose_b."
        elif a.columns == b.rows:
            hint = "If b is stored (N, K), pass transpose_b=True or call linear."
        if options.b_dtype is not None:
            hint += " b's shape counts values of b_dtype, packed along its unit-stride axis."
        raise ArgumentError(
            f"{shapes()}, so K is {a.columns} in a and {b.columns} in b; they must be equal. {hint}"
        )
    check_extents(M=a.rows, N=b.rows, K=a.columns)
    if not a.batch or not b.batch:
        return a.batch or b.batch
    try:
        return np.broadcast_shapes(a.batch, b.batch)
    except ValueError:
        raise ArgumentError(f"{shapes()}, whose batch axes do not broadcast.") from None


def _grid(
    values: Strided | None, operand: Strided, swapped: bool, is_vector: bool, batch: Shape
) -> Scale | None:
    """A scale or a zero point. `swapped` says that the operand was passed as (K, rows)."""
    if values is None:
        return None
    is_b = operand.slot == "b"
    swapped = is_b if is_vector else swapped  # as in numpy.matmul, a 1-D b is a column
    if len(values.shape) == 1 and is_b:
        if values.size not in (1, operand.rows):
            raise ArgumentError(
                f"scale_b has shape {values.shape}, but a 1-D scale_b has one value for each of "
                f"the product's {operand.rows} columns. Block scales are 2-D."
            )
        values = values.with_axis(-2 if swapped else -1)
    passed = (operand.columns, operand.rows) if swapped else (operand.rows, operand.columns)
    scale = scales.fit(values, passed, batch)
    return scale.transposed() if swapped else scale
