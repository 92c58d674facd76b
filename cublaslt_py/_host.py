"""Calls with host arrays: copied to the GPU and back, or evaluated by NumPy if there is none."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native, _runtime
from ._arguments import Given, described, strided, viewed
from ._errors import NoGpuWarning
from ._model.steps import Step
from ._model.strided import Strided
from ._native import Array
from ._operations import Operation
from ._plan import Plan
from ._producers import NUMPY, device_bytes
from ._tensor import Tensor, as_numpy, layout_of, reinterpreted


class Numpy(Step):
    """The whole call, where there is no GPU."""


def call(
    operation: Operation, chosen: tuple[Any, ...], stream: Any, given: Given, launch: bool
) -> Any:
    """Without `launch`, the result is a plan."""

    def on_gpu(moved: Mapping[str, Any]) -> Any:
        slots = map(moved.get, (*operation.inputs, "out"))
        return (_native.run if launch else _native.prepare)(operation, options, stream, *slots)

    def read(x: Strided) -> NDArray[Any]:
        return as_numpy(reinterpreted(arrays[x.slot], x.dtype, x.shape, x.strides))

    options = operation.options(*chosen)
    given = _with_numbers(operation, viewed(given, options))
    arguments = described(given)
    if arguments.device is not None and operation.inputs[0] in arguments.arrays:
        return on_gpu(given)
    problem = operation.describe(options, arguments)
    arrays = {slot: x for slot, x in given.items() if isinstance(x, Array)}
    if out := arrays.pop("out", None):  # the result comes back dense, and is copied into it
        options = options._replace(out_dtype=arguments.arrays["out"].dtype.name)
    if _runtime.has_gpu():
        uploaded = {slot: _upload(as_numpy(x)) for slot, x in arrays.items()}
        returned = on_gpu({**uploaded, **arguments.numbers})
        if not launch:
            return returned
        values = [x.numpy() for x in (returned if isinstance(returned, tuple) else [returned])]
    else:
        _warn_once()
        if not launch:
            reason = "there is no GPU, so NumPy evaluates the formula"
            return Plan(operation, problem, (Numpy(reason),))
        values = operation.evaluate(problem, read, arguments.numbers)

    if out:
        as_numpy(out)[...] = values[0].reshape(out.shape)
        return None
    first = arrays[operation.inputs[0]]
    made = [_in_framework(first, *pair) for pair in zip(problem.results, values, strict=True)]
    return made[0] if len(made) == 1 else tuple(made)


def _with_numbers(operation: Operation, given: Given) -> Given:
    """A factor that is one element on the host becomes a number."""
    first, changed = given.get(operation.inputs[0]), dict(given)
    on_host = isinstance(first, Array) and not first.on_gpu
    for slot, x in given.items():
        if isinstance(x, Array) and not x.on_gpu:
            array = strided(x, slot)
            if array.size == 1 and operation.is_number(array, on_host):
                changed[slot] = (complex if array.dtype.is_complex else float)(as_numpy(x).item())
    return changed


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
    warnings.warn(message, NoGpuWarning, stacklevel=4)


def _in_framework(like: Array, layout: Strided, values: NDArray[Any]) -> Any:
    allocate, wrap = like.framework.result(layout, None)
    made = allocate()
    array = _native.read(made, "the result")
    assert isinstance(array, Array)
    view = reinterpreted(array, layout.dtype, layout.shape, layout.strides) if wrap else array
    as_numpy(view)[...] = values.reshape(layout.shape)
    return wrap(array, None) if wrap else made
