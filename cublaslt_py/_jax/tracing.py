"""From a caller's arguments to the primitive's."""

from typing import Any

import jax
import numpy as np

from .._errors import ArgumentError
from .._model import dtypes
from .._model.strided import Strided
from .._operations import Operation
from .._producers import classify
from .primitive import bind

HOST_NUMBERS = ("alpha", "beta")


def check_traceable(operation: Operation, stream: Any, slots: tuple[Any, ...]) -> None:
    if slots[-1] is not None:
        raise ArgumentError("out is given, but a call with JAX tracers has none. Use its result.")
    if stream is not None:
        raise ArgumentError("stream is given, but a call with JAX tracers runs on XLA's stream.")
    for slot, x in zip(operation.inputs, slots, strict=False):
        if slot in HOST_NUMBERS and isinstance(x, jax.core.Tracer):
            raise ArgumentError(
                f"{slot} is a JAX tracer, but must be a host number. Make it a static argument; "
                "a traced factor of the product goes in dq_scale."
            )


def traced(operation: Operation, options: tuple[Any, ...], given: dict[str, Any]) -> Any:
    inputs = {slot: _input(operation, slot, x) for slot, x in given.items() if x is not None}
    results = bind(operation, operation.options(*options), inputs)
    return results[0] if len(results) == 1 else tuple(results)


def _input(operation: Operation, slot: str, x: Any) -> Any:
    """A JAX array or a Python number. NumPy's arrays are constants, as they are to JAX."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ndarray):
        described = Strided.dense(slot, dtypes.parse(x.dtype.name, slot), x.shape)
        if x.size != 1 or not operation.is_number(described, False):
            return jax.numpy.asarray(x)
        x = x.reshape(())[()]
    kind = classify(x, slot)
    if not isinstance(kind, type):
        raise ArgumentError(
            f"{slot} is a {type(x).__name__}, but beside JAX tracers an array must be JAX's or "
            "NumPy's. jax.dlpack.from_dlpack converts one, and b_dtype stands in for lt.view."
        )
    return kind(x)
