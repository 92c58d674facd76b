"""A call's arguments, from how native code has read them to how an operation sees them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import ArgumentError
from ._model import dtypes
from ._model.arguments import Arguments
from ._model.dtypes import DType
from ._model.strided import WIDEST_ALIGNMENT, Strided
from ._native import Array
from ._tensor import layout_of, viewed_as

Given = Mapping[str, Array | float | complex]  # by slot, in their order


def viewed(
    given: Mapping[str, Any], options: Any, view: Callable[[Any, DType, str], Any] = viewed_as
) -> dict[str, Any]:
    """An option such as b_dtype views the input that it names, as `lt.view` would."""
    changed = dict(given)
    for slot, x in given.items():
        option = f"{slot}_dtype"
        name = getattr(options, option, None)
        if name is not None and slot != "out" and not isinstance(x, float | complex):
            dtype = dtypes.parse(name, option)
            try:
                changed[slot] = view(x, dtype, slot)
            except ArgumentError as reason:
                raise ArgumentError(f"{option} is {dtype}, but {reason}") from None
    return changed


def described(given: Given) -> Arguments:
    """After the checks that hold for every operation."""
    held = {slot: x for slot, x in given.items() if isinstance(x, Array)}
    numbers = {slot: x for slot, x in given.items() if not isinstance(x, Array)}
    if not held:
        return Arguments(None, {}, numbers)
    leader, first = next(iter(held.items()))
    device = first.device
    for slot, x in held.items():
        if x.device != device and _place(x) != _place(first):
            raise ArgumentError(
                f"{slot} is on {_place(x)}, but {leader} is on {_place(first)}. "
                "Move all the arrays of a call to one device."
            )
    arrays, out = {slot: strided(x, slot) for slot, x in held.items()}, held.pop("out", None)
    if out:
        _check_writable(out, arrays["out"])
    # As in the plan cache's signature. A host's out is written from a copy.
    shared, at_out = [], []
    if out and out.on_gpu:
        start, end = out.span
        shared = [slot for slot, x in held.items() if max(x.span[0], start) < min(x.span[1], end)]
        at_out = [slot for slot in shared if held[slot].address == out.address]
    ordinal = device[1] if first.on_gpu else None
    return Arguments(ordinal, arrays, numbers, shared, at_out, first.framework.strides_scales)


def _place(array: Array) -> str:
    return f"GPU {array.device[1]}" if array.on_gpu else "the host"


def strided(x: Array, slot: str) -> Strided:
    array = Strided(slot, *layout_of(x, slot), math.gcd(x.address, WIDEST_ALIGNMENT))
    part = array.dtype.itemsize // (2 if array.dtype.is_complex else 1)
    if array.alignment < part and x.on_gpu and array.size:
        raise ArgumentError(
            f"{slot} starts at {x.address:#x}, inside a {array.dtype} element, "
            f"where a GPU cannot read. Start it at a multiple of {part} bytes."
        )
    return array


def _check_writable(given: Array, out: Strided) -> None:
    if given.framework.immutable:
        raise ArgumentError(
            f"out is a {given.framework.name} array, which is immutable. Use the returned array."
        )
    if given.read_only:
        raise ArgumentError("out is read-only. Pass a writable array, or use the returned one.")
    if out.overlaps_itself():
        raise ArgumentError(
            f"out has shape {out.shape} and strides {given.strides}, so its elements overlap, as "
            "in an expanded array. Pass an array with memory of its own for each element."
        )
