"""A call's NumPy arrays as raw buffers, offsets and strides: what a device would hold."""

from dataclasses import dataclass, field

import numpy as np

from support.inputs import FOUR_BITS, NAMES, two_to_a_byte


@dataclass(eq=False)
class Buffer:
    """One allocation. Arrays that share memory in NumPy share it here."""

    source: np.ndarray  # the bytes of the NumPy array that owns the memory
    has_4_bits: bool

    def packed(self):
        if not self.has_4_bits:
            return self.source.copy()
        return two_to_a_byte(np.append(self.source, np.zeros(self.source.size % 2, np.uint8)))


@dataclass
class Placed:
    buffer: Buffer = field(repr=False)
    offset: int  # in bytes of the packed buffer
    shape: tuple
    strides: tuple  # in elements
    dtype: str


def place(arguments):
    """A Placed for each array among the arguments, by name."""
    buffers, placed = {}, {}
    for name, array in arguments.items():
        if not isinstance(array, np.ndarray):
            continue
        root = array
        while getattr(root, "base", None) is not None:
            root = root.base
        dtype = NAMES[array.dtype]
        if id(root) not in buffers:
            flat = root.ravel("K")
            buffers[id(root)] = Buffer(flat.view(np.uint8), dtype in FOUR_BITS)
        offset = array.ctypes.data - root.ctypes.data if array.size else 0
        if dtype in FOUR_BITS:
            assert offset % 2 == 0, "a 4-bit array starts on a byte"
            offset //= 2
        strides = tuple(stride // array.itemsize for stride in array.strides)
        placed[name] = Placed(buffers[id(root)], offset, array.shape, strides, dtype)
    return placed


def copy_back(out, placed, final_bytes):
    """Takes `out` from the buffers' final bytes. Not one other byte may have changed."""
    if out.size:
        result = placed["out"]
        out[...] = np.ndarray(
            out.shape, out.dtype, final_bytes[result.buffer], result.offset, out.strides
        )
    for name, array in placed.items():
        changed = np.flatnonzero(final_bytes[array.buffer] != array.buffer.packed())
        assert not changed.size, f"bytes {changed[:8]} in the buffer of {name} were overwritten"
