"""Calls with host arrays: copied to the GPU and back, or evaluated by NumPy if there is none."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _formula, _native, _runtime
from ._errors import NoGpuWarning
from ._native import Array
from ._planning.arguments import Operands
from ._planning.plan import Plan
from ._planning.problem import Problem
from ._planning.quantization import Quantization
from ._planning.steps import Recipe, Step
from ._planning.strided import Slot, Strided, layout_of
from ._producers import NUMPY, device_bytes
from ._tensor import Tensor, as_numpy, reinterpreted

_FACTORS = range(Slot.scale_a, Slot.beta + 1)


def with_host_numbers(operands: Operands) -> Operands:
    """A factor that is one element on the host becomes a number."""
    a = operands[Slot.a]
    on_host = isinstance(a, Array) and not a.on_gpu

    def number(slot: Slot, operand: Any) -> Any:
        if slot not in _FACTORS or not isinstance(operand, Array) or operand.on_gpu:
            return operand
        dtype, shape, _ = layout_of(operand, slot.name)
        if on_host and slot is Slot.scale_a and len(shape) >= 2:
            return operand  # one row's scale is applied as many rows' are, for batch_invariant
        # An integer scale is left for the planner to refuse: it may be a mistaken e8m0.
        is_number = dtype.is_float or slot in (Slot.alpha, Slot.beta)
        if math.prod(shape) != 1 or not is_number:
            return operand
        return as_numpy(operand).astype(complex if dtype.is_complex else float).item()

    return [number(slot, operand) for slot, operand in zip(Slot, operands, strict=False)]


def call(
    problem: Problem | Quantization,
    operands: Operands,
    on_gpu: Callable[[list[Any]], Any],
    launch: bool,
) -> Any:
    """`on_gpu` repeats the call with other operands. Without `launch`, the result is a plan."""
    if _runtime.has_gpu():
        # The result comes back dense, and is copied into `out` here.
        staged = [_upload(as_numpy(x)) if isinstance(x, Array) else x for x in operands[: Slot.out]]
        returned = on_gpu([*staged, None])
        if not launch:
            return returned
        values = [x.numpy() for x in (returned if isinstance(returned, tuple) else [returned])]
    else:
        _warn_once()
        if not launch:
            assert isinstance(problem, Problem)
            return Plan(problem, Recipe([Step("there is no GPU, so NumPy evaluates the formula")]))
        values = _evaluate(problem, operands)

    first, out = operands[Slot.a], operands[Slot.out]
    if isinstance(out, Array):
        as_numpy(out)[...] = values[0].reshape(out.shape)
        return None
    assert isinstance(first, Array)
    made = [_in_framework(first, *pair) for pair in zip(problem.results, values, strict=True)]
    return made[0] if len(made) == 1 else tuple(made)


def _upload(values: NDArray[Any]) -> Tensor:
    """A dense copy on the current GPU. It is there when this returns."""
    dense = values if values.flags.f_contiguous else np.require(values, requirements="C")
    source = NUMPY.export(dense, None)
    start, end = source.span
    device = _runtime.current_device()
    memory = device_bytes(device, end - start)
    if end > start:
        with _native.DeviceScope(device):
            _runtime.driver_call("cuMemcpyHtoDAsync", memory.address, start, end - start, 0)
            _runtime.driver_call("cuStreamSynchronize", 0)
    return Tensor(reinterpreted(memory, *layout_of(source, "the array")))


@functools.cache
def _warn_once() -> None:
    message = f"NumPy is standing in for the GPU, slowly. {_runtime.why_no_gpu()}"
    warnings.warn(message, NoGpuWarning, stacklevel=5)


def _evaluate(problem: Problem | Quantization, operands: Operands) -> list[NDArray[Any]]:
    def read(layout: Strided) -> NDArray[Any]:
        array = operands[layout.slot]
        assert isinstance(array, Array)
        return as_numpy(reinterpreted(array, layout.dtype, layout.shape, layout.strides))

    numbers = {s: x for s, x in zip(Slot, operands, strict=False) if isinstance(x, float | complex)}
    if isinstance(problem, Problem):
        return [_formula.evaluate(problem, read, numbers)]
    return _formula.quantize(problem, read, numbers)


def _in_framework(like: Array, layout: Strided, values: NDArray[Any]) -> Any:
    allocate, wrap = like.framework.result(layout, None)
    made = allocate()
    array = _native.read(made, "the result")
    assert isinstance(array, Array)
    view = reinterpreted(array, layout.dtype, layout.shape, layout.strides) if wrap else array
    as_numpy(view)[...] = values.reshape(layout.shape)
    return wrap(array, None) if wrap else made
