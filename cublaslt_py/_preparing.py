"""Getting a call ready without running it: plan, plan_for and warm_up."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import _native, _runtime, _tuning
from ._dispatch import Recorder, problem_of
from ._errors import ArgumentError, NotSupportedError
from ._kernels.launch import Launch
from ._model.algo import Algo
from ._neighbours import default_plan
from ._operations import Operation
from ._operations.matmul import matmul
from ._plan import Plan, build
from ._slices import MOST_BYTES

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
    return plan_for(matmul, **locals())


# fmt: on


def plan_for(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Plan:
    """What `function(*arguments, **options)` would do. It computes no result."""
    made: Plan = _native.prepare(*_recorded(function, arguments, options))
    return made


def warm_up(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> None:
    """Compiles and loads every kernel that this call needs at any number of rows."""
    recorded = _recorded(function, arguments, options)
    operation, values, _, *passed = recorded
    read = ((slot, _native.read(x, slot)) for slot, x in zip(operation.slots, passed, strict=False))
    given = {slot: x for slot, x in read if x is not None}
    arrays = [x for x in given.values() if isinstance(x, _native.Array)]
    if arrays and all(x.on_gpu for x in arrays):
        _runtime.start()
        problem = problem_of(operation, values, given)
    else:
        problem = _native.prepare(*recorded).problem
    if not problem.results[0].size:
        raise ArgumentError("The example's result is empty. Pass one with a few rows.")
    if problem.device is None:
        return

    def load(launch: Launch) -> None:
        with _native.DeviceScope(problem.device):
            launch.function(problem.device)

    pool, loading = ThreadPoolExecutor(len(os.sched_getaffinity(0))), {}
    try:
        for made in _plans(operation, problem, operation.pinned_algo(values)):
            for launch in made._launches:
                if isinstance(launch, Launch) and launch.kernel not in loading:
                    loading[launch.kernel] = pool.submit(load, launch)
        for job in loading.values():
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _plans(operation: Operation, problem: Any, pinned: Algo | None) -> Iterator[Plan]:
    yield build(operation, problem, pinned)
    fewest_steps: dict[str | None, int] = {}
    for other in itertools.chain([problem], operation.resized(problem)):
        try:
            default = build(operation, other, pinned) if pinned else default_plan(operation, other)
        except (ArgumentError, NotSupportedError):  # as the call itself would at that size
            continue
        yield default
        if pinned is None:
            yield from _tuning.winners(default)
        provider, steps = default.algo and default.algo.provider, len(default.steps)
        fewest_steps[provider] = min(fewest_steps.get(provider, steps), steps)
        if default.scratch_bytes > MOST_BYTES // 2 and steps > 3 * fewest_steps[provider] + 6:
            return  # its rows are cut into parts, and more rows only make more of the same


def _recorded(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments of `_native.run` for this call."""
    recorder, code = Recorder(), getattr(function, "__code__", None)
    if code and "stream" in inspect.getargs(code).args:
        function(*arguments, **options | {"stream": recorder})
    if not recorder.arguments:
        raise ArgumentError(f"function is {function!r}; pass one such as lt.linear or lt.quantize.")
    operation, values, _, *slots = recorder.arguments
    return operation, values, options.get("stream"), *slots
