"""Every check of the arguments of grouped_linear and routed_linear."""

from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._model import scales
from ..._model.arguments import Arguments, check_extents
from ..._model.dtypes import INT32, INT64, DType
from ..._model.experts import MAX_EXPERTS, MAX_PAIRS, ExpertProblem
from ..._model.scales import WHOLE, Scale
from ..._model.strided import Shape, Strided
from ..checks import (
    check_numbers,
    check_options,
    check_scales,
    check_term,
    check_types,
    out_of,
    result_width,
    shared_fields,
    zero_of,
)


class Options(NamedTuple):
    epilogue: str | None = None
    transpose_a: bool = False
    out_dtype: Any = None
    precision: str = "default"
    batch_invariant: bool = False
    algo: Any = None
    b_dtype: Any = None  # already applied to the b that `describe` is given
    whole_zero: int | None = None  # whole_number(zero_b)


def describe(routing: str, options: Options, given: Arguments) -> ExpertProblem:
    """`routing` is the slot of the indices: "offsets" or "experts"."""
    check_options(options)
    given.require_arrays("a", "b", routing, optional=("bias", "combine", "out"))
    arrays, grouped = given.arrays, routing == "offsets"
    x, b = _operands(arrays["a"], arrays["b"], options, grouped)
    check_types(x.dtype, b.dtype, options.epilogue)
    check_numbers(given, x.dtype)
    indices, combine = arrays[routing], arrays.get("combine")
    _check_indices(indices, x, b, grouped)
    if combine:
        _check_combine(combine, indices)
    check_scales(given, "scale_a", "scale_b", "dq_scale")

    def over_b(values: Strided | None) -> Scale | None:
        return values and _over_weights(values, b)

    rows = x.shape[:1] if grouped or combine else indices.shape
    shape = (*rows, result_width(b.rows, options.epilogue))
    out = out_of(given, options, shape, x.dtype)
    return ExpertProblem(
        result_shape=shape,
        a=_by_token(x),
        b=b,
        out=_by_token(out),
        bias=_bias(arrays.get("bias"), b, x.dtype),
        addend=None,
        scale_a=_over_rows(arrays.get("scale_a"), x, options.transpose_a),
        scale_b=over_b(arrays.get("scale_b")),
        zero_b=zero_of(given, x.dtype, b.dtype, options.whole_zero, over_b),
        dq_scale=_dq_scale(arrays.get("dq_scale"), b.shape[0]),
        **shared_fields(options, given),
        beta=(),
        aliased=bool(given.overlapping),
        indices=indices.with_axis(-2 if grouped else -1),
        grouped=grouped,
        combine=combine and combine.with_axis(-1),
    )


def _by_token(array: Strided) -> Strided:
    return array if len(array.shape) == 3 else array.with_axis(-2)


def _operands(a: Strided, b: Strided, options: Options, grouped: bool) -> tuple[Strided, Strided]:
    shapes = f"x has shape {a.shape}{', transposed,' * options.transpose_a} and weight {b.shape}"
    if len(a.shape) not in ((2,) if grouped else (2, 3)) or len(b.shape) != 3:
        wanted = "(M, K)" if grouped else "(T, K) or (T, S, K)"
        raise ArgumentError(f"{shapes}, but they must be {wanted}, and (E, N, K).")
    x = a.transposed() if options.transpose_a else a
    if x.columns != b.columns:
        hint = "Check the shapes."
        if options.b_dtype is not None:
            hint = "The weight's shape counts values of b_dtype."
        elif b.dtype.bits == 8 and b.dtype.is_integer and x.columns == 2 * b.columns:
            hint = "If each byte of the weight holds two 4-bit values, name their type in b_dtype."
        elif x.columns == b.rows:
            hint = "If the weight is stored (E, K, N), swap its last two axes."
        raise ArgumentError(
            f"{shapes}, so K is {x.columns} in one and {b.columns} in the other. {hint}"
        )
    check_extents(N=b.rows, K=b.columns)
    if b.shape[0] > MAX_EXPERTS:
        raise ArgumentError(f"{shapes}; the limit is {MAX_EXPERTS} experts. Split the call.")
    return x, b


def _check_indices(indices: Strided, x: Strided, b: Strided, grouped: bool) -> None:
    name, shape = indices.slot, indices.shape
    if indices.dtype not in (INT32, INT64):
        raise ArgumentError(f"{name} is {indices.dtype}, but must be int32 or int64.")
    if grouped and shape != b.shape[:1]:
        raise ArgumentError(
            f"offsets has shape {shape}, but weight has shape {b.shape}, so it must be "
            f"{b.shape[:1]}: where each expert's rows end, with no 0 in front."
        )
    if not grouped and (len(shape) != 2 or shape[: len(x.shape) - 1] != x.shape[:-1]):
        raise ArgumentError(
            f"experts has shape {shape}, but x has shape {x.shape}. For an x of (T, K) or "
            "(T, S, K), it must be (T, S): the S experts of each token."
        )
    if (pairs := x.rows if grouped else indices.size) > MAX_PAIRS:
        raise ArgumentError(f"There are {pairs} routed rows; the limit is 2^30. Split the call.")


def _check_combine(combine: Strided, experts: Strided) -> None:
    if combine.shape != experts.shape or not combine.dtype.is_float or combine.dtype.bits < 8:
        raise ArgumentError(
            f"combine is {combine.dtype} of shape {combine.shape}, but must have a float type and "
            f"the shape of experts, {experts.shape}."
        )


def _bias(bias: Strided | None, b: Strided, a: DType) -> Strided | None:
    if bias is None:
        return None
    check_term(bias, a)
    if bias.shape != b.shape[:2]:
        raise ArgumentError(
            f"bias has shape {bias.shape}, but weight has shape {b.shape}, so it must be "
            f"{b.shape[:2]}."
        )
    return bias.with_axis(-2)


def _dq_scale(values: Strided | None, experts: int) -> Strided | None:
    if values is None:
        return None
    if values.size != 1 and values.shape != (experts,):
        raise ArgumentError(
            f"dq_scale has shape {values.shape}, but must be one value, or ({experts},) with one "
            "for each expert."
        )
    return _repeated(values.reshaped((values.size, 1, 1), (sum(values.strides), 0, 0)), (experts,))


def _repeated(array: Strided, leading: Shape) -> Strided:
    """With leading axes of one element stretched."""
    return array.reshaped((*leading, *array.shape[len(leading) :]), array.strides)


def _over_weights(values: Strided, b: Strided) -> Scale:
    """(E,) is a value for each expert, and (E, N) one for each column, as (N,) is in `linear`."""
    if values.size != 1 and (len(values.shape) > 3 or values.shape[0] != b.shape[0]):
        raise ArgumentError(
            f"{values.slot} has shape {values.shape}, but weight has shape {b.shape}. Pass one "
            "value, or one entry for each expert: (E,), (E, N) or (E, blocks of N, blocks of K)."
        )
    if len(values.shape) == 2 and values.shape[1] not in (1, b.rows):
        raise ArgumentError(
            f"{values.slot} has shape {values.shape}, but with two axes it has one value for each "
            f"of an expert's {b.rows} columns. Block scales have three."
        )
    while len(values.shape) < 3:
        values = values.with_axis(-1)
    return scales.fit(values, b.shape[1:], b.batch)


def _over_rows(values: Strided | None, x: Strided, transposed: bool) -> Scale | None:
    if values is None:
        return None
    scale = scales.fit(values, (x.transposed() if transposed else x).shape[-2:], x.batch)
    scale = scale.transposed() if transposed else scale
    if scale.block[0] not in (1, WHOLE):
        raise ArgumentError(
            f"scale_a has shape {values.shape}, so its blocks are {scale.block[0]} rows high. "
            "Rows go to different experts, so give each its own scales."
        )
    return Scale(_by_token(_repeated(scale.values, x.shape[:-1])), (1, scale.block[1]))
