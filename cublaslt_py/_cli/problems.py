"""From a case to its problem and plan."""

from typing import Any

from .._errors import ArgumentError
from .._model import dtypes
from .._model.arguments import Arguments
from .._model.dtypes import BFLOAT16, E4M3, E8M0, FLOAT32, HALVES, INT32, DType
from .._model.problem import Problem
from .._model.strided import Shape, Strided, ceil_div
from .._model.windows import channels_moved
from .._operations import Operation, checks
from .._operations.conv import CONV
from .._operations.experts import GROUPED, ROUTED
from .._operations.matmul import MATMUL
from .._plan import Plan, build
from . import convolution
from .cases import Case
from .options import GROUPS

_MAX_ELEMENTS = 2**48
_Shapes = dict[str, tuple[DType, Shape]]  # by slot
_Given = tuple[dict[str, Strided], dict[str, Any]]  # arrays by slot, and the call's own options


def plan_of(case: Case, device: int) -> Plan:
    return build(_operation(case), problem_of(case, device))


def _operation(case: Case) -> Operation:
    if case.is_conv:
        return CONV
    return ROUTED if case.top_k else GROUPED if case.experts else MATMUL


def problem_of(case: Case, device: int) -> Problem:
    """What the call would make of dense arrays of this description. It needs no GPU."""
    a, b = (dtypes.parse(name or case.dtype, "dtype") for name in (case.dtype, case.weight_dtype))
    arrays, own = (_conv_arguments if case.is_conv else _product_arguments)(case, a, b)
    # As in the tuner, a host number is 1: a result serves every whole zero point that is in range.
    numbers = {"zero_b": 1.0} if case.zero_points == "number" else {}
    operation = _operation(case)
    options = operation.options(
        **own,
        epilogue=case.epilogue,
        out_dtype=case.out_dtype,
        precision=case.precision,
        whole_zero=checks.whole_number(numbers.get("zero_b")),
    )
    problem: Problem = operation.describe(options, Arguments(device, arrays, numbers))
    if max(array.size for array in problem.arrays) > _MAX_ELEMENTS:
        raise ArgumentError("An array would have over 2^48 elements.")
    return problem


def _product_arguments(case: Case, a: DType, b: DType) -> _Given:
    m, n, k = case.sizes
    batch = (case.batch,) if case.batch > 1 else ()
    each = (case.experts,) if case.experts else ()
    shapes = _routing(case, m)
    rows = shapes["combine"][1] if case.combine else (m,)
    shapes |= {"a": (a, (*batch, *rows, k)), "b": (b, (*batch, *each, n, k))}
    arrays = {}
    for slot, (dtype, shape) in (shapes | _terms(case, a, b, rows, (*each, n, k))).items():
        transposed = case.layout == "kn" and slot in ("b", "scale_b", "zero_b")
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        array = _dense(slot, dtype, shape)
        # The calls for experts have no transpose_b, and take a view.
        arrays[slot] = array.transposed() if transposed and case.experts else array
    return arrays, {} if case.experts else {"transpose_b": case.layout == "nk"}


def _conv_arguments(case: Case, a: DType, b: DType) -> _Given:
    x, weight = convolution.operand_shapes(case)
    terms = _terms(case, a, b, (1,), (weight[0], 1))  # x has one scale, as one row would
    arrays = {slot: _dense(slot, *term) for slot, term in terms.items()}
    for slot, dtype, (outer, channels, *sides) in (("a", a, x), ("b", b, weight)):
        # With one pixel or tap, both formats have the channels side by side.
        if case.memory_format == "channels_last" or max(sides) == 1:
            arrays[slot] = channels_moved(_dense(slot, dtype, (outer, *sides, channels)), False)
        else:
            arrays[slot] = _dense(slot, dtype, (outer, channels, *sides))
    return arrays, convolution.geometry(case)


def _dense(slot: str, dtype: DType, shape: Shape) -> Strided:
    if dtype.bits * shape[-1] % 8:
        raise ArgumentError(
            f"{slot} has rows of {shape[-1]} {dtype} values, which do not fill whole bytes."
        )
    return Strided.dense(slot, dtype, shape)


def _terms(case: Case, a: DType, b: DType, rows: Shape, weight: Shape) -> _Shapes:
    """The bias, scales and zero points, for a weight of (N, K), or one for each expert."""
    *each, n, k = weight
    shapes: _Shapes = {}
    if case.bias:
        shapes["bias"] = (_bias_type(a, case.out_dtype), (*each, n))
    if case.scales and a.bits <= 8:
        usual, grid = _scale(case.scales, a, a, rows[-1], k, block_rows=1)
        shapes["scale_a"] = usual, grid if case.scales == "tensor" else (*rows[:-1], *grid)
    if case.scales and b.bits <= 8:
        usual, grid = _scale(case.scales, b, a, n, k, block_rows=128)
        shapes["scale_b"] = dtypes.parse(case.scale_dtype or usual, "scale_dtype"), (*each, *grid)
    if case.zero_points and case.zero_points != "number":
        grid = shapes["scale_b"][1] if "scale_b" in shapes else (1, 1)
        shapes["zero_b"] = dtypes.parse(case.zero_points, "zero_points"), grid
    return shapes


def _routing(case: Case, m: int) -> _Shapes:
    """The arrays that send rows to experts. Their types are no part of a tuning key."""
    if case.combine and not case.top_k:
        raise ArgumentError("--combine adds up a token's choices, so it needs --top-k.")
    if not case.experts:
        if case.top_k:
            raise ArgumentError("--top-k chooses among experts, so it needs --experts.")
        return {}
    if case.batch > 1:
        raise ArgumentError("--experts takes no --batch. Count all the tokens in --m.")
    if not case.top_k:
        return {"offsets": (INT32, (case.experts,))}
    if case.top_k > case.experts:
        raise ArgumentError(f"--top-k is {case.top_k}, but there are only {case.experts} experts.")
    choices = m, case.top_k
    return {"experts": (INT32, choices)} | ({"combine": (FLOAT32, choices)} if case.combine else {})


def _bias_type(a: DType, out: str | None) -> DType:
    dtype = dtypes.parse(out, "out_dtype") if out else checks.default_out_dtype(a, plain=False)
    return dtype if dtype.bits >= 16 else BFLOAT16


def _scale(
    kind: str, dtype: DType, a: DType, rows: int, k: int, block_rows: int
) -> tuple[DType, Shape]:
    """The type and shape that checkpoints usually give the scale of an operand of `dtype`."""
    if kind in ("tensor", "channel"):
        return FLOAT32, (rows if kind == "channel" else 1, 1)
    if dtype.bits > 4:
        height, width = (1, GROUPS[kind]) if kind in GROUPS else (block_rows, 128)
        return FLOAT32, (ceil_div(rows, height), ceil_div(k, width))
    if dtype.is_integer:
        return a if a in HALVES else FLOAT32, (rows, ceil_div(k, GROUPS.get(kind, 128)))
    width = GROUPS.get(kind, 16)
    return E8M0 if width == 32 else E4M3, (rows, ceil_div(k, width))
