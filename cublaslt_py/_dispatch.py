"""How a call gets its plan, and the other hooks through which native code calls Python."""

from typing import Any

from . import _host, _native, _producers, _runtime, _tuning
from ._arguments import Given, described, viewed
from ._errors import ArgumentError
from ._model.algo import Algo
from ._native import Array
from ._operations import Operation
from ._operations.matmul import MATMUL
from ._operations.matmul.arguments import whole_number
from ._plan import Plan, build
from ._producers import Result
from ._status import status_error

# fmt: off


def plan(
    a: Any, b: Any, *, bias: Any = None, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False,
    transpose_b: bool = False, out: Any = None, out_dtype: Any = None, precision: str = "default",
    batch_invariant: bool = False, algo: Algo | None = None, stream: Any = None,
    b_dtype: Any = None, zero_b: Any = None,
) -> Plan:
    """What `matmul` would do with these arguments. It computes no result."""
    given = dict(locals(), whole_zero=whole_number(zero_b))
    options = tuple(given[name] for name in MATMUL.options._fields)
    made: Plan = _native.prepare(MATMUL, options, stream, *(given[x] for x in MATMUL.slots))
    return made


# fmt: on


def _make_plan(
    operation: Operation, values: tuple[Any, ...], given: Given, capturing: bool
) -> tuple[Plan, _native.Program | None, list[Result], bool]:
    options, first = operation.options(*values), given[operation.inputs[0]]
    assert isinstance(first, Array)
    problem = operation.describe(options, described(viewed(given, options)))
    pinned = getattr(options, "algo", None)
    made = build(operation, problem, pinned)
    if pinned is None:
        made = _tuning.choose(made, capturing)
    results = () if "out" in given else problem.results
    allocators = [first.framework.result(x, problem.device) for x in results]
    return made, made._program, allocators, made._reusable


_native.connect(
    classify=_producers.classify,
    stream_handle=_producers.stream_handle,
    start=_runtime.start,
    make_plan=_make_plan,
    call_on_host=_host.call,
    status_error=status_error,
    argument_error=ArgumentError,
)
