"""The checks of the arguments that every product takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import ArgumentError
from .._model import dtypes, scales
from .._model.arguments import Arguments
from .._model.dtypes import COMPLEXES, FLOATS, FP4, FP8, HALVES, INT8, INT32, INTEGERS, DType
from .._model.problem import EPILOGUES, GATES, PRECISIONS
from .._model.scales import Scale, Zero
from .._model.strided import Shape, Strided

SCALES = ("scale_a", "scale_b", "dq_scale", "scale_out")
_NOT_TERMS = {"a", "b", "offsets", "experts", "out"}
_REALS = (float, np.integer, np.floating)


def whole_number(value: Any) -> int | None:
    """Plans are not kept by a number's value, so one that needs to know it takes an option."""
    if type(value) is int:
        return value
    return int(value) if isinstance(value, _REALS) and float(value).is_integer() else None


def is_number(array: Strided, on_host: bool) -> bool:
    if on_host and array.slot == "scale_a" and len(array.shape) >= 2:
        return False  # one row's scale is applied as many rows' are, for batch_invariant
    # An integer scale is left to be refused: it may be a mistaken e8m0.
    return array.slot in ("alpha", "beta") or (array.slot in SCALES and array.dtype.is_float)


def default_out_dtype(a: DType, plain: bool) -> DType:
    """`plain` says that no factor, term or epilogue is given."""
    if a is INT8:
        return INT32 if plain else dtypes.FLOAT32
    return dtypes.BFLOAT16 if a.bits <= 8 else a


def check_options(options: Any) -> None:
    for name, allowed in (("epilogue", EPILOGUES), ("precision", PRECISIONS)):
        value = getattr(options, name)
        if not isinstance(value, str | None) or value not in allowed:
            raise ArgumentError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}.")
    for name in ("transpose_a", "transpose_b", "channels_last", "batch_invariant"):
        value = getattr(options, name, False)
        if not isinstance(value, int | np.bool_):
            raise ArgumentError(f"{name} is {value!r}; use True or False.")


def check_types(a: DType, b: DType, epilogue: str | None) -> None:
    if not (
        (a is b and a in (*FLOATS, *COMPLEXES, INT8, FP4))
        or (a in FP8 and b in FP8)
        or (a in HALVES and b in (*INTEGERS, *FP8, FP4))
    ):
        raise ArgumentError(
            f"a is {a} and b is {b}, which cannot be multiplied. They must share one of float16, "
            "bfloat16, float32, float64, complex64 and complex128; or both be int8, FP8 or FP4; "
            "or a is float16 or bfloat16 and b is int8, uint8, int4, uint4, FP8 or FP4. Convert "
            "one of them, or use lt.view or b_dtype if its bytes are of another type."
        )
    if a.is_complex and epilogue:
        raise ArgumentError(f"epilogue is {epilogue!r}, but {a} takes no activation. Use None.")


def check_numbers(given: Arguments, dtype: DType) -> None:
    for slot in ("alpha", "beta"):
        if array := given.arrays.get(slot):
            raise ArgumentError(
                f"{slot} must be a host number, but is an array of shape "
                f"{array.shape}. Pass a float; a factor on the device goes in dq_scale."
            )
    for slot, number in given.numbers.items():
        if isinstance(number, complex) and (slot not in ("alpha", "beta") or not dtype.is_complex):
            raise ArgumentError(
                f"{slot} is {number}, but must be real: only alpha and beta of a "
                f"complex product may be complex, and a is {dtype}."
            )
    if given.numbers.get("beta") and "addend" not in given.arrays:
        raise ArgumentError(
            f"beta is {given.numbers['beta']}, but there is no addend for it to scale. "
            "To add to out, pass addend=out."
        )


def check_scales(given: Arguments, *slots: str) -> None:
    for values in filter(None, map(given.arrays.get, slots)):
        scales.check_type(values)


def result_width(n: int, epilogue: str | None) -> int:
    if epilogue not in GATES:
        return n
    if n % 2:
        raise ArgumentError(
            f"epilogue {epilogue!r} multiplies two halves of the columns, so N must be even; "
            f"it is {n}."
        )
    return n // 2


def out_of(given: Arguments, options: Any, shape: Shape, a: DType) -> Strided:
    out, terms = given.arrays.get("out"), given.numbers or given.arrays.keys() - _NOT_TERMS
    plain = not (options.epilogue or terms)
    dtype = out.dtype if out else default_out_dtype(a, plain)
    if options.out_dtype is not None:
        dtype = dtypes.parse(options.out_dtype, "out_dtype")
    allowed = COMPLEXES if a.is_complex else (*FLOATS, *FP8, INT8)
    if dtype not in allowed and not (dtype is INT32 and a is INT8 and plain):
        source = "out" if options.out_dtype is None else "out_dtype"
        raise ArgumentError(
            f"{source} is {dtype}, but this product of {a} gives "
            f"{', '.join(map(str, allowed))}. int32 is only for an int8 product with no factor, "
            "term or epilogue."
        )
    if out is None:
        return Strided.dense("out", dtype, shape)
    if out.dtype is not dtype:
        raise ArgumentError(f"out is {out.dtype}, but out_dtype is {dtype}. Leave out_dtype out.")
    if out.shape != shape:
        raise ArgumentError(f"out has shape {out.shape}, but the result has shape {shape}.")
    return out


def check_term(term: Strided, a: DType) -> None:
    if term.dtype.is_complex and not a.is_complex:
        raise ArgumentError(f"{term.slot} is {term.dtype}, but a is {a}; it must be real.")


def bias_of(bias: Strided | None, n: int, a: DType) -> Strided | None:
    if bias is None:
        return None
    check_term(bias, a)
    if bias.shape not in ((n,), (1, n)):
        raise ArgumentError(
            f"bias has shape {bias.shape}, but the product has {n} columns, so it must be ({n},) "
            f"or (1, {n}). A term of any other shape goes in addend."
        )
    return bias.broadcast((1, n))


def addend_of(given: Arguments, shape: Shape, a: DType) -> Strided | None:
    """With a beta of 0 it is never read."""
    addend = given.arrays.get("addend")
    if addend is None:
        return None
    check_term(addend, a)
    if not scales.broadcasts(addend.shape, shape):
        raise ArgumentError(
            f"addend has shape {addend.shape}, which does not broadcast to the product's {shape}."
        )
    return addend.broadcast(shape) if given.numbers.get("beta") != 0 else None


def is_aliased(given: Arguments, addend: Strided | None, out: Strided) -> bool:
    """Whether out overlaps an input, other than by being the addend."""
    overlapping = set(given.overlapping)
    if addend is None or ("addend" in given.starting_at_out and _same_elements(addend, out)):
        overlapping.discard("addend")
    return bool(overlapping)


def _same_elements(x: Strided, y: Strided) -> bool:
    return (x.dtype, x.shape, x.strides) == (y.dtype, y.shape, y.strides)


def zero_of(
    given: Arguments,
    a: DType,
    b: DType,
    whole: int | None,
    over_b: Callable[[Strided], Scale | None],
) -> Zero | None:
    values, scale, host = (
        given.arrays.get("zero_b"),
        given.arrays.get("scale_b"),
        given.factors("zero_b"),
    )
    if not (values or host):
        return None
    if a not in HALVES or b not in INTEGERS:
        raise ArgumentError(
            f"zero_b is given, but a is {a} and b is {b}. A zero point is for int8, uint8, int4 or "
            "uint4 weights, with an a of float16 or bfloat16."
        )
    if values is None:
        return Zero(None, host, whole is not None and scales.differences_fit(b, (whole, whole)))
    if values.dtype.is_complex:
        raise ArgumentError(f"zero_b is {values.dtype}, but must have an integer or float type.")
    if values.size != 1 and not (scale and scale.shape == values.shape):
        found = f"scale_b has shape {scale.shape}" if scale else "scale_b is not such an array"
        raise ArgumentError(
            f"zero_b has shape {values.shape}, but {found}. Pass one value, or an array of "
            "scale_b's shape."
        )
    return Zero(over_b(values), (), values.dtype.is_integer)


def shared_fields(options: Any, given: Arguments) -> dict[str, Any]:
    """Those of a Problem that mean the same in every product."""
    return {
        "device": given.device,
        "scale_out": one_element(given.arrays.get("scale_out")),
        "host_factor": given.factors("scale_a", "scale_b", "dq_scale", "alpha"),
        "host_scale_out": given.factors("scale_out"),
        "epilogue": options.epilogue,
        "precision": options.precision,
        "batch_invariant": bool(options.batch_invariant),
    }


def one_element(values: Strided | None) -> Strided | None:
    if values is None:
        return None
    scales.check_type(values)
    if values.size != 1:
        raise ArgumentError(
            f"{values.slot} has shape {values.shape}, but must be a number or one element. "
            "Scales for rows, columns or blocks go in scale_a and scale_b."
        )
    return values.reshaped((1, 1), (0, 0))
