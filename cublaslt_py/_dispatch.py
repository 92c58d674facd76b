"""The Python behind the native call: what it turns to on a cache miss, or off the GPU."""

from dataclasses import dataclass, field
from typing import Any

from . import _host, _native, _producers, _runtime, _tuning
from ._errors import ArgumentError
from ._native import Array
from ._planning import arguments, quantization
from ._planning.arguments import Operands, Options
from ._planning.plan import Plan, Result, bind, build
from ._planning.problem import Problem
from ._planning.quantization import Quantization, QuantizeOptions
from ._planning.strided import Slot
from ._status import status_error

run, prepare = _native.run, _native.prepare


@dataclass
class _QuantizePlan:
    """As much of a Plan as native code reads."""

    problem: Quantization
    _program: _native.Program
    _results: list[Result] = field(default_factory=list)
    _reusable: bool = True


def _describe(
    options: tuple[Any, ...], operands: Operands, overlaps: int = 0, addend_at_out: bool = False
) -> Problem | Quantization:
    if isinstance(options, QuantizeOptions):
        return quantization.describe(options, operands)
    return arguments.describe(Options(*options), operands, overlaps, addend_at_out)


def _make_plan(
    options: tuple[Any, ...],
    operands: Operands,
    overlaps: int,
    addend_at_out: bool,
    capturing: bool,
) -> Plan | _QuantizePlan:
    problem = _describe(options, operands, overlaps, addend_at_out)
    first = operands[Slot.a]
    assert isinstance(first, Array) and problem.device is not None
    plan: Plan | _QuantizePlan
    if isinstance(problem, Quantization):
        plan = _QuantizePlan(problem, bind(quantization.plan_steps(problem), problem.device))
    else:
        pinned = Options(*options).algo
        plan = build(problem, pinned)
        if pinned is None:
            plan = _tuning.choose(plan, capturing)
    if operands[Slot.out] is None:
        plan._results = [first.framework.result(x, problem.device) for x in problem.results]
    return plan


def _call_on_host(options: tuple[Any, ...], stream: Any, operands: Operands, launch: bool) -> Any:
    operands = _host.with_host_numbers(operands)
    native_call = run if launch else prepare
    arrays = [x for x in operands if isinstance(x, Array)]
    if isinstance(operands[Slot.a], Array) and all(x.on_gpu for x in arrays):
        return native_call(options, stream, *operands)
    problem = _describe(options, operands)
    if isinstance(problem, Problem):  # the GPU's copy of the result takes out's type
        options = tuple(Options(*options)._replace(out_dtype=problem.out.dtype.name))
    return _host.call(problem, operands, lambda x: native_call(options, stream, *x), launch)


_native.connect(
    classify=_producers.classify,
    stream_handle=_producers.stream_handle,
    start=_runtime.start,
    make_plan=_make_plan,
    call_on_host=_call_on_host,
    status_error=status_error,
    argument_error=ArgumentError,
)
