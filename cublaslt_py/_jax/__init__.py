"""Calls as part of JAX's programs: with tracers, and eagerly through a cached jit."""

import functools
import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import ad, batching, mlir

from .. import _native
from .._errors import ArgumentError, NotSupportedError
from .._operations import Operation
from . import batches, gradients, lowering
from .primitive import PRIMITIVE
from .tracing import HOST_NUMBERS, check_traceable, traced

batching.primitive_batchers[PRIMITIVE] = batches.mapped
ad.primitive_jvps[PRIMITIVE] = gradients.with_tangents
ad.primitive_transposes[PRIMITIVE] = gradients.refuse_transposing
mlir.register_lowering(PRIMITIVE, lowering.on_host)
# A lowering that JAX caches cannot see where its operands come from.
_CACHES = "cacheable" in inspect.signature(mlir.register_lowering).parameters
mlir.register_lowering(
    PRIMITIVE, lowering.on_gpu, "cuda", **{"cacheable": False} if _CACHES else {}
)

# Host numbers are compiled in, so a factor that changes at each call would compile at each call.
_MOST_SETS_OF_NUMBERS = 64


class _Pattern(NamedTuple):
    """What the types of a call's arguments say. The first two are positions among its slots."""

    arrays: tuple[int, ...]
    numbers: tuple[int, ...]
    has_tracer: bool
    foreign: bool  # there is an `out`, or an array that cannot be an operand of XLA's


def run(operation: Operation, options: tuple[Any, ...], stream: Any, *slots: Any) -> Any:
    """`_native.run` for a call with a JAX array. NotImplemented leaves the call to DLPack."""
    pattern = _pattern_of(operation, *map(type, slots))
    if pattern.has_tracer:
        check_traceable(operation, stream, slots)
        return traced(operation, options, dict(zip(operation.inputs, slots, strict=False)))
    arrays = [slots[i] for i in pattern.arrays]
    if pattern.foreign or stream is not None or not all(map(_suits_xla, arrays)):
        return NotImplemented
    try:
        numbers, met = tuple([slots[i] for i in pattern.numbers]), _numbers_met(options, pattern)
        if numbers not in met and len(met) >= _MOST_SETS_OF_NUMBERS:
            return NotImplemented
        met.add(numbers)
        results = _jitted(operation, options, pattern, _native.plan_epoch(), *numbers)(*arrays)
    except ArgumentError:
        raise
    except (NotSupportedError, OverflowError, TypeError, ValueError):
        # DLPack takes some calls that XLA cannot, and refuses the rest in the usual words.
        return NotImplemented
    # A call with host arrays blocks.
    return jax.block_until_ready(results) if _is_on_cpu(arrays[0]) else results


@functools.lru_cache(1024)
def _pattern_of(operation: Operation, *kinds: type) -> _Pattern:
    given = {i: kind for i, kind in enumerate(kinds) if kind is not type(None)}
    operands = (i for i in given if operation.slots[i] not in (*HOST_NUMBERS, "out"))
    arrays = tuple(i for i in operands if issubclass(given[i], jax.Array))
    numbers = tuple(i for i, kind in given.items() if issubclass(kind, Number | np.number))
    has_tracer = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
    foreign = len(kinds) - 1 in given or len(arrays) + len(numbers) < len(given)
    return _Pattern(arrays, numbers, has_tracer, foreign)


def _suits_xla(array: Any) -> bool:
    """from_dlpack takes a misaligned array, which XLA would refuse only after a call returns."""
    try:
        # On a CPU, asking would wait for the array while holding the GIL, which its maker may need.
        return _is_on_cpu(array) or not array.unsafe_buffer_pointer() % _native.XLA_ALIGNMENT
    except (RuntimeError, ValueError):  # it is deleted or sharded
        return False


def _is_on_cpu(array: Any) -> bool:
    return bool(next(iter(array.devices())).platform == "cpu")


@functools.lru_cache(1024)
def _numbers_met(options: tuple[Any, ...], pattern: _Pattern) -> set[tuple[Any, ...]]:
    return set()


@functools.lru_cache(1024, typed=True)
def _jitted(
    operation: Operation, options: tuple[Any, ...], pattern: _Pattern, epoch: int, *numbers: Any
) -> Callable[..., Any]:
    """A new `epoch` compiles it again, with the tuning results that have come since."""
    names = [operation.inputs[i] for i in (*pattern.arrays, *pattern.numbers)]

    def cublaslt_py(*arrays: Any) -> Any:
        return traced(operation, options, dict(zip(names, (*arrays, *numbers), strict=True)))

    jitted: Callable[..., Any] = jax.jit(cublaslt_py)
    return jitted
