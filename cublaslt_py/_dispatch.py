"""How a call gets its plan, and the other hooks through which native code calls Python."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _faults, _host, _native, _producers, _runtime, _tuning
from ._arguments import Given, described, viewed
from ._errors import ArgumentError, CublasError, CudaError, Error
from ._native import Array
from ._neighbours import default_plan
from ._operations import Operation
from ._plan import Plan, build
from ._producers import Framework, Result, memory
from ._status import status_error


class Recorder:
    """Passed as a call's stream, it gets what the call hands to native code, and nothing runs."""

    arguments: tuple[Any, ...] = ()

    def __call__(self, *arguments: Any) -> None:
        self.arguments = arguments


def problem_of(operation: Operation, values: tuple[Any, ...], given: Given) -> Any:
    options = operation.options(*values)
    return operation.describe(options, described(viewed(given, options)))


def _framework(operation: Operation, given: Given) -> Framework:
    first = given[operation.inputs[0]]
    assert isinstance(first, Array)
    return first.framework


def _make_plan(
    operation: Operation,
    values: tuple[Any, ...],
    given: Given,
    capturing: bool,
    launching: bool,
    has_run: bool,
) -> tuple[Plan, _native.Program, list[Result], bool]:
    problem, framework = problem_of(operation, values, given), _framework(operation, given)
    _faults.warn_once(_runtime.card(problem.device), capturing)
    pinned = operation.pinned_algo(values)
    quickly = launching and pinned is None
    made = default_plan(operation, problem) if quickly else build(operation, problem, pinned)
    if pinned is None:
        made = _tuning.choose(made, capturing, launching, has_run)
    try:
        program = made._program()
    except CudaError as error:  # a kernel's code needs memory too
        if capturing or not memory.is_out_of_memory(error):
            raise
        framework.free_cache()
        program = made._program()
    results = () if "out" in given else problem.results
    return made, program, [framework.result(x, problem.device) for x in results], made._reusable


def _explained(
    error: BaseException, operation: Operation, values: tuple[Any, ...], given: Given
) -> BaseException:
    error = memory.for_both_handlers(error, _framework(operation, given))
    if isinstance(error, CudaError | CublasError):
        with contextlib.suppress(Error, TypeError):  # the failure came before the checks
            message = f"{error} The call was: {problem_of(operation, values, given)}."
            error.args = message, *error.args[1:]
    return error


@functools.cache
def _through_jax() -> Callable[..., Any]:
    if sys.modules["jax"].__version_info__ < _producers.jax.OLDEST_TRACED:
        return lambda *_: NotImplemented
    from ._jax import run

    return run


_native.connect(
    classify=_producers.classify,
    stream_handle=_producers.stream_handle,
    start=_runtime.start,
    make_plan=_make_plan,
    call_on_host=_host.call,
    call_compiled=lambda *arguments: _through_jax()(*arguments),
    allocate_scratch=memory.allocate_scratch,
    status_error=status_error,
    explained=_explained,
    argument_error=ArgumentError,
    recorder_type=Recorder,
)
