"""From the command's options to cases, and from a case to its problem and plan."""

import math
from argparse import Namespace

from .. import _runtime
from .._errors import ArgumentError, NotSupportedError
from .._model import dtypes
from .._model.arguments import Arguments
from .._model.dtypes import BFLOAT16, E4M3, E8M0, FLOAT32, HALVES, INT32, DType
from .._model.problem import Problem
from .._model.strided import Shape, Strided, ceil_div
from .._operations import Operation, checks
from .._operations.experts import GROUPED, ROUTED
from .._operations.matmul import MATMUL
from .._plan import Plan, build
from .cases import GROUPS, OPTIONS, Case, expand, parse_sweep
from .model_config import model_cases
from .problem_list import read_problem_list

_MAX_ELEMENTS = 2**48


def select_cases(options: Namespace) -> list[Case]:
    given = {name: getattr(options, name) for name in OPTIONS}
    sweeps = {name: parse_sweep(name, ",".join(texts)) for name, texts in given.items() if texts}
    if options.model:
        return model_cases(options.model, options.tp or 1, sweeps)
    if options.tp:
        raise ArgumentError("--tp splits a model's layers, so it needs --model.")
    if not options.problems and not sweeps.keys() >= set("mnk"):
        raise ArgumentError("Give --m, --n and --k; or --problems; or --model.")
    cases = expand(read_problem_list(options.problems) if options.problems else [{}], sweeps)
    if not cases:
        raise ArgumentError(f"{options.problems} has no problems. It needs a header, then rows.")
    return cases


def check_device(device: int) -> None:
    if reason := _runtime.why_no_gpu():
        raise NotSupportedError(f"{reason} Only --dry-run works without a GPU.")
    count = _runtime.driver_call("cuDeviceGetCount")
    if not 0 <= device < count:
        raise ArgumentError(f"--device is {device}, but the GPUs here are 0 to {count - 1}.")


def plan_of(case: Case, device: int) -> Plan:
    return build(_operation(case), problem_of(case, device))


def _operation(case: Case) -> Operation:
    return ROUTED if case.top_k else GROUPED if case.experts else MATMUL


def problem_of(case: Case, device: int) -> Problem:
    """What the call would make of dense arrays of this description. It needs no GPU."""
    a, b = (dtypes.parse(name or case.dtype, "dtype") for name in (case.dtype, case.weight_dtype))
    batch = (case.batch,) if case.batch > 1 else ()
    each = (case.experts,) if case.experts else ()  # an expert has its own bias and scales too
    shapes = _routing(case)
    rows = shapes["combine"][1] if case.combine else (case.m,)
    shapes |= {"a": (a, (*batch, *rows, case.k)), "b": (b, (*batch, *each, case.n, case.k))}
    products = case.batch * case.m * (case.top_k or 1) * case.n
    if max(products, *(math.prod(shape) for _, shape in shapes.values())) > _MAX_ELEMENTS:
        raise ArgumentError("An array would have over 2^48 elements.")
    if case.bias:
        shapes["bias"] = (_bias_type(a, case.out_dtype), (*each, case.n))
    if case.scales and a.bits <= 8:
        usual, grid = _scale(case.scales, a, a, rows[-1], case.k, block_rows=1)
        shapes["scale_a"] = usual, grid if case.scales == "tensor" else (*rows[:-1], *grid)
    if case.scales and b.bits <= 8:
        usual, grid = _scale(case.scales, b, a, case.n, case.k, block_rows=128)
        shapes["scale_b"] = dtypes.parse(case.scale_dtype or usual, "scale_dtype"), (*each, *grid)
    # As in the tuner, a host number is 1: a result serves every whole zero point that is in range.
    numbers = {"zero_b": 1.0} if case.zero_points == "number" else {}
    if case.zero_points and not numbers:
        grid = shapes["scale_b"][1] if "scale_b" in shapes else (1, 1)
        shapes["zero_b"] = dtypes.parse(case.zero_points, "zero_points"), grid

    arrays = {}
    for slot, (dtype, shape) in shapes.items():
        transposed = case.layout == "kn" and slot in ("b", "scale_b", "zero_b")
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if dtype.bits * shape[-1] % 8:
            raise ArgumentError(
                f"{slot} has rows of {shape[-1]} {dtype} values, which do not fill whole bytes."
            )
        array = Strided.dense(slot, dtype, shape)
        # The calls for experts have no transpose_b, and take a view.
        arrays[slot] = array.transposed() if transposed and case.experts else array
    operation = _operation(case)
    options = operation.options(
        **({} if case.experts else {"transpose_b": case.layout == "nk"}),
        epilogue=case.epilogue,
        out_dtype=case.out_dtype,
        precision=case.precision,
        whole_zero=checks.whole_number(numbers.get("zero_b")),
    )
    problem: Problem = operation.describe(options, Arguments(device, arrays, numbers))
    return problem


def _routing(case: Case) -> dict[str, tuple[DType, Shape]]:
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
    choices = case.m, case.top_k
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
