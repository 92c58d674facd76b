"""The one JAX primitive, which stands for any operation, and the checks that tracing makes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import xla

from .._arguments import viewed
from .._errors import ArgumentError, NotSupportedError
from .._model import dtypes
from .._model.arguments import Arguments
from .._model.dtypes import DType
from .._model.strided import Shape, Strided, dense_strides, resized
from .._native import MAX_RANK, XLA_ALIGNMENT
from .._operations import Operation
from .._producers.jax import SHARDING_ADVICE, can_hold

Inputs = Mapping[str, Any]  # by slot: JAX arrays, and Python's float or complex


@dataclass(frozen=True, repr=False)
class Call:
    """All of a call but its arrays, which are the primitive's operands."""

    operation: Operation
    options: Any
    slots: tuple[str, ...]  # of the operands
    numbers: tuple[tuple[str, float | complex], ...]

    def __repr__(self) -> str:
        defaults = self.options._field_defaults
        chosen = (x for x in self.options._asdict().items() if x not in defaults.items())
        named = (f"{name}={value!r}" for name, value in (*self.numbers, *chosen))
        return f"({', '.join([*self.slots, *named])})"

    def inputs(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.slots, operands, strict=True)) | dict(self.numbers)

    def problem(self, types: Sequence[Any]) -> Any:
        """The checks, for operands of these shapes and dtypes."""
        return self._described([*map(_dense, self.slots, types)], None)

    def problem_on(self, device: int, types: Sequence[Any], orders: Sequence[Shape]) -> Any:
        """With the operands' axes in those orders in memory, and the result as XLA gives it."""
        new = self.problem(types).results[0]
        out = Strided("out", new.dtype, new.shape, dense_strides(new.shape), XLA_ALIGNMENT)
        operands = map(_in_order, map(_dense, self.slots, types), orders)
        return self._described([*operands, out], device)

    def _described(self, arrays: Sequence[Strided], device: int | None) -> Any:
        by_slot = viewed({x.slot: x for x in arrays}, self.options, _view)
        arguments = Arguments(device, by_slot, dict(self.numbers), strides_scales=False)
        return self.operation.describe(self.options, arguments)


def _dense(slot: str, array: Any) -> Strided:
    dtype, shape = dtypes.parse(array.dtype, slot), array.shape
    if not all(isinstance(extent, int) for extent in shape):
        raise ArgumentError(f"{slot} has the symbolic shape {shape}, but a plan needs its sizes.")
    if len(shape) > MAX_RANK:
        raise ArgumentError(
            f"{slot} has rank {len(shape)}; the limit is {MAX_RANK}. Merge some batch axes first."
        )
    if dtype.bits == 4 and len(shape) > 1 and shape[-1] % 2:
        raise NotSupportedError(
            f"{slot} is {dtype} of shape {shape}, so XLA starts some of its rows inside a byte. "
            "Give its last axis an even length, or convert it to a wider type."
        )
    return Strided(slot, dtype, shape, dense_strides(shape), XLA_ALIGNMENT)


def _in_order(x: Strided, order: Shape) -> Strided:
    """Dense, with `order` listing its axes from the slowest."""
    steps = dense_strides(tuple(x.shape[axis] for axis in order))
    return x.reshaped(x.shape, [steps[order.index(axis)] for axis in range(len(order))])


def _view(x: Strided, dtype: DType, slot: str) -> Strided:
    layout: tuple[Shape, Shape] = x.shape, dense_strides(x.shape)
    return Strided(slot, dtype, *resized(*layout, x.dtype.bits, dtype.bits, slot), x.alignment)


def is_array(value: Any) -> bool:
    """Of one of the Inputs."""
    return type(value) not in (float, complex)


def bind(operation: Operation, options: Any, inputs: Inputs) -> list[Any]:
    ordered = [(slot, inputs[slot]) for slot in operation.inputs if slot in inputs]
    numbers = tuple((slot, x) for slot, x in ordered if not is_array(x))
    arrays = {slot: _in_whole_bytes(slot, x) for slot, x in ordered if is_array(x)}
    call = Call(operation, options, tuple(arrays), numbers)
    # The checks come before JAX can object, as it would to an unhashable option.
    _result_types(*map(jax.typeof, arrays.values()), call=call)
    return list(PRIMITIVE.bind(*_varying_alike([*arrays.values()]), call=call))


def _in_whole_bytes(slot: str, x: Any) -> Any:
    """A small array of 4-bit integers is widened, where a weight like it would be refused."""
    is_odd = x.ndim > 1 and x.shape[-1] % 2 and x.dtype.name in ("int4", "uint4")
    return x.astype("int8") if is_odd and slot in ("zero_b", "bias", "addend") else x


def _varying_alike(arrays: list[Any]) -> list[Any]:
    """Inside shard_map, a primitive's operands must vary over the same axes of the mesh."""
    types = map(jax.typeof, arrays)
    own = [x.manual_axis_type.varying if hasattr(x, "manual_axis_type") else x.vma for x in types]
    lacking = [tuple(frozenset().union(*own) - axes) for axes in own]
    return [_varying(x, axes) if axes else x for x, axes in zip(arrays, lacking, strict=True)]


def _varying(x: Any, axes: tuple[Any, ...]) -> Any:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(x, axes, to="varying")
    return jax.lax.pvary(x, axes)


def _result_types(*types: Any, call: Call) -> list[Any]:
    results = call.problem(types).results
    for slot, x in zip(call.slots, types, strict=True):
        if any(x.sharding.spec) and x.sharding.mesh.size > 1:
            raise ArgumentError(f"{slot} is sharded as {x.sharding.spec}. {SHARDING_ADVICE}.")
    for result in results:
        if not can_hold(result.dtype):
            raise NotSupportedError(
                f"The result is {result.dtype}, which JAX holds only with jax_enable_x64."
            )
    return [like(types[0], result.shape, result.dtype.numpy) for result in results]


def like(array: Any, shape: Shape, dtype: Any) -> Any:
    """An array's type with another shape and dtype, on the same mesh."""
    whole = jax.sharding.NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec())
    return array.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


PRIMITIVE = Primitive("cublaslt_py")
PRIMITIVE.multiple_results = True
PRIMITIVE.def_abstract_eval(_result_types)
PRIMITIVE.def_impl(functools.partial(xla.apply_primitive, PRIMITIVE))
