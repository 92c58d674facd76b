"""vmap: one larger call where the operation has an axis for it, and otherwise a loop."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .._model.strided import Shape
from .._operations import Operation
from .._operations.conv import CONV
from .._operations.experts import GROUPED, ROUTED
from .._operations.matmul import MATMUL
from .._operations.quantize import QUANTIZE
from .primitive import Call, bind, is_array


@dataclass
class _Batch:
    """A call whose `mapped` inputs have the examples as their first axis."""

    operation: Operation
    options: Any
    inputs: dict[str, Any]
    mapped: set[str]
    size: int

    def shape(self, slot: str) -> Shape:
        """That of one example."""
        return tuple(jnp.shape(self.inputs[slot])[slot in self.mapped :])

    def is_array(self, slot: str) -> bool:
        return slot in self.inputs and is_array(self.inputs[slot])

    def reshape(self, slot: str, shape: Shape, rank: int = 0) -> None:
        """Each example, with axes of size 1 in front up to `rank`."""
        shape = (1,) * (rank - len(shape)) + shape
        self.inputs[slot] = jnp.reshape(
            self.inputs[slot], (self.size,) * (slot in self.mapped) + shape
        )

    def align(self, slot: str, rank: int) -> None:
        """Gives each example that rank. One of a single element may have had more."""
        shape = self.shape(slot)
        self.reshape(slot, shape if math.prod(shape) != 1 else (), rank)

    def repeat(self, slot: str, shape: Shape) -> None:
        """Makes an input a mapped one whose examples have that shape."""
        self.align(slot, len(shape))
        self.inputs[slot] = jnp.broadcast_to(self.inputs[slot], (self.size, *shape))
        self.mapped.add(slot)

    def move(self, slot: str, other: str) -> None:
        self.inputs[other] = self.inputs.pop(slot)
        self.mapped ^= {slot, other}


def mapped(
    operands: Sequence[Any], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int]]:
    own = {
        slot: jnp.moveaxis(x, axis, 0)
        for slot, x, axis in zip(call.slots, operands, axes, strict=True)
        if axis is not None
    }
    inputs, size = call.inputs([*map(jnp.asarray, operands)]) | own, len(next(iter(own.values())))
    batch = _Batch(call.operation, call.options, dict(inputs), set(own), size)
    example = [jax.ShapeDtypeStruct(batch.shape(x), jnp.result_type(inputs[x])) for x in call.slots]
    wanted = call.problem(example).results
    if size and _JOINS.get(call.operation, lambda _: False)(batch):
        results = bind(batch.operation, batch.options, batch.inputs)
    else:
        results = jax.lax.map(lambda x: bind(call.operation, call.options, inputs | x), own)
    shaped = [x.reshape(size, *each.shape) for x, each in zip(results, wanted, strict=True)]
    return shaped, [0] * len(shaped)


def _join_products(batch: _Batch) -> bool:
    """The examples become the first batch axis, which the planner merges into M if b is shared."""
    inputs, mapped = batch.inputs, batch.mapped
    if len(batch.shape("b")) == 1:
        return False
    if len(batch.shape("a")) == 1:
        batch.options = batch.options._replace(transpose_a=False)
        batch.align("a", 2)
        if "addend" in inputs and (shape := batch.shape("addend")):
            batch.reshape("addend", (*shape[:-1], 1, shape[-1]))
    # These two have no batch axes, but each has a sibling that does.
    if "bias" in mapped and "addend" not in inputs:
        batch.move("bias", "addend")
        inputs.pop("beta", None)
    if "dq_scale" in mapped and "scale_a" not in inputs:
        batch.move("dq_scale", "scale_a")
    if mapped & {"bias", "dq_scale", "scale_out"} or not _join_weight_scales(batch):
        return False
    if not mapped & {"a", "b"}:
        batch.repeat("a", batch.shape("a"))
    rank = max(len(batch.shape("a")), len(batch.shape("b")))
    for slot in mapped:
        batch.align(slot, rank)
    return True


def _join_weight_scales(batch: _Batch) -> bool:
    """They get two axes, and zero_b gets scale_b's shape unless it is one value for all."""
    grids = [slot for slot in ("scale_b", "zero_b") if batch.is_array(slot)]
    if not batch.mapped.intersection(grids):
        return True
    if "scale_b" not in grids:
        return False
    for slot in grids:
        if len(shape := batch.shape(slot)) == 1 and batch.options.transpose_b:
            batch.reshape(slot, (*shape, 1))
    if "zero_b" in grids and jnp.size(batch.inputs["zero_b"]) != 1:
        for slot in grids:
            batch.repeat(slot, batch.shape("scale_b"))
    return True


def _join_quantizations(batch: _Batch) -> bool:
    shape = batch.shape("x")
    if batch.options.block is None and "scale" not in batch.inputs:  # one scale for each example
        batch.options = batch.options._replace(block=(None, None))
        shape = (math.prod(shape[:-1]), *shape[-1:])
    batch.reshape("x", shape, 2)
    batch.repeat("x", batch.shape("x"))
    if "scale" in batch.mapped:
        batch.align("scale", len(batch.shape("x")))
    return True


def _join_first_axes(batch: _Batch, whole: Collection[str], broadcast: str) -> bool:
    """For shared weights: the examples' tokens or images follow one another."""
    if batch.mapped - {*whole, broadcast}:
        return False
    items, *others = batch.shape("a")
    slots = [slot for slot in whole if slot in batch.inputs]
    if batch.is_array(broadcast):
        batch.align(broadcast, 1 + len(others))
        if broadcast in batch.mapped or batch.shape(broadcast)[0] != 1:
            slots.append(broadcast)
    for slot in slots:
        each = batch.shape(slot)[1:]
        batch.repeat(slot, (items, *each))
        batch.inputs[slot] = batch.inputs[slot].reshape(batch.size * items, *each)
    return True


def _join_images(batch: _Batch) -> bool:
    batch.align("a", len(batch.shape("b")))
    return _join_first_axes(batch, ["a"], "addend")


def _join_tokens(batch: _Batch) -> bool:
    per_token = "a", "experts", "combine"
    return not batch.options.transpose_a and _join_first_axes(batch, per_token, "scale_a")


def _join_groups(batch: _Batch) -> bool:
    """Joined, an expert's rows are no longer together, so each row is routed to its own."""
    batch.repeat("offsets", batch.shape("offsets"))
    ends = jax.lax.cummax(batch.inputs["offsets"], axis=1)
    rows = jnp.arange(batch.shape("a")[0], dtype=ends.dtype)
    passed = ends[:, None, None, :] <= rows[None, :, None, None]
    batch.operation, batch.inputs["offsets"] = ROUTED, passed.sum(-1, dtype=jnp.int32)
    batch.move("offsets", "experts")
    return _join_tokens(batch)


# Each rewrites a batch as one call, or says that it cannot.
_JOINS: dict[Operation, Callable[[_Batch], bool]] = {
    MATMUL: _join_products,
    QUANTIZE: _join_quantizations,
    CONV: _join_images,
    ROUTED: _join_tokens,
    GROUPED: _join_groups,
}
