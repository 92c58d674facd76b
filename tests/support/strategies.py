"""Hypothesis strategies for whole calls: shapes, strides, offsets, types, scales and epilogues."""

import numpy as np
from hypothesis import strategies as st

from support.inputs import (
    CODES,
    EPILOGUES,
    FOUR_BITS,
    GATED,
    Inputs,
    laid_out,
    poisoned,
    scale_shape,
)
from support.memory import place
from support.reference import expect, result_type

PAIRS = [
    *[(name, name) for name in ("fp16", "bf16", "e4m3", "int8", "fp32", "fp64", "complex64")],
    ("e4m3", "e5m2"),
    ("e5m2", "e5m2"),
    ("fp4", "fp4"),
    ("fp16", "int8"),
    ("bf16", "e4m3"),
    ("bf16", "fp4"),
    ("bf16", "uint4"),
    ("fp16", "int4"),
    ("bf16", "uint8"),
]
SIZES = [32, 16, 1, 2, 3, 7, 8, 17, 24, 63, 64, 128, 130, 256, 0]
BATCHES = [((), ())] * 9 + [
    ((3,), ()),
    ((), (2,)),
    ((2,), (2,)),
    ((1,), (3,)),
    ((2, 1), (3,)),
    ((2, 3), (2, 3)),
    ((2, 3), (2, 1)),
]
BLOCKS = [(None, None), (1, None), (None, 1), (1, 128), (128, 128), (1, 16), (1, 32), (32, 16)]
BLOCKS += [(1, 64), (64, 256)]
LAYOUTS = [{}] * 8 + [
    {"offset": 1},
    {"offset": 4},
    {"offset": 16},
    {"padding": 1},
    {"padding": 16},
    {"step": 2},
    {"flipped": True},
]


class Call(dict):
    """Shows layouts in place of values, which is what a failure depends on."""

    def __repr__(self):
        placed = place(self)
        return "\n".join(f"{name}={placed.get(name, value)!r}" for name, value in self.items())


class _Drawer:
    def __init__(self, draw):
        self.draw, self.inputs = draw, Inputs(draw(st.integers(0, 99)))

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def one_in(self, count):
        return self.pick(*[False] * (count - 1), True)

    def lay_out(self, values, column_major=None):
        if values.ndim == 0:
            return values
        if column_major is None:
            column_major = self.one_in(4)
        return laid_out(
            values, column_major=column_major and values.ndim > 1, **self.pick(*LAYOUTS)
        )

    def operand(self, shape, dtype, transposed):
        """`shape` ends in (rows or columns, K). Most often K is the fastest axis."""
        values = self.inputs.values(shape, dtype)
        if dtype not in FOUR_BITS:
            values = self.lay_out(values)
        elif self.one_in(3):
            values = laid_out(values, **self.pick({"offset": 2}, {"padding": 6}, {"padding": 32}))
        if dtype not in FOUR_BITS and values.size and self.one_in(12):
            values = np.broadcast_to(values[:1], values.shape)
        return values.swapaxes(-1, -2) if transposed else values

    def factor(self):
        return self.pick(0.75, np.float32([1.5]).reshape(()))

    def scale(self, operand, block, transposed):
        if block == (None, None) or operand.ndim == 1 or not operand.size:
            return self.factor()
        shape = scale_shape(operand.shape, block[::-1] if transposed else block)
        batch = self.pick(operand.shape[:-2], ())
        dtype = self.pick("fp32", "fp32", "fp32", "bf16", "e4m3", "e8m0")
        return self.lay_out(self.inputs.scales((*batch, *shape), dtype))

    def zero(self, scale, weights):
        dtype = self.pick(None, "uint8", "int8", "int32", "fp16", "uint4")
        if dtype is None:
            return self.pick(8, 2.5, -1000)
        values = self.inputs.zeros(self.pick(*[np.shape(scale)] * 3, ()), dtype, weights)
        return values if dtype in FOUR_BITS else self.lay_out(values)


@st.composite
def calls(draw):
    """The arguments of one valid matmul, as NumPy arrays."""
    drawer = _Drawer(draw)
    pick, one_in, values = drawer.pick, drawer.one_in, drawer.inputs.values
    # Left to chance, few calls would be tidy enough for the decode kernel or cuBLASLt's FP8 modes.
    is_layer = one_in(2)
    a_type, b_type = pick(*PAIRS, *[("e4m3", "e4m3")] * (8 if is_layer else 0))
    is_complex = a_type.startswith("complex")
    epilogue = None if is_complex else pick(None, None, *EPILOGUES)
    m, n, k = pick(*SIZES), pick(*SIZES), pick(*SIZES)
    if is_layer:
        m, n, k = pick(4, 1, 13, 132, 144), pick(144, 24, 256), pick(256, 160, 384)
    n += n % 2 * (epilogue in GATED)
    k += k % 2 * (b_type in FOUR_BITS)

    a_batch, b_batch = pick(*BATCHES)
    a_shape, b_shape = (*a_batch, m, k), (*b_batch, n, k)
    if is_layer:
        call = {"epilogue": epilogue, "transpose_b": True}
        a, b = values(a_shape, a_type), values(b_shape, b_type)
    else:
        call = {"epilogue": epilogue, "transpose_a": one_in(4), "transpose_b": not one_in(3)}
        a = drawer.operand(a_shape, a_type, call["transpose_a"])
        b = drawer.operand(b_shape, b_type, not call["transpose_b"])
    if one_in(15):
        a, call["transpose_a"] = values(k, a_type), False
    if epilogue not in GATED and one_in(15):
        b, call["transpose_b"] = values(k, b_type), False
    product_shape = expect(a, b, **{**call, "epilogue": None})[0].shape

    if not one_in(3) if b.itemsize == 1 else one_in(6):
        a_block = pick(*BLOCKS, *[(1, None), (1, 128)] * 3)
        b_block = pick((128, 128) if a_block == (1, 128) else a_block, pick(*BLOCKS))
        if not one_in(4):
            call["scale_a"] = drawer.scale(a, a_block, call.get("transpose_a"))
        if not one_in(6):
            call["scale_b"] = drawer.scale(b, b_block, not call["transpose_b"])
    if a_type != "int8" and b_type in CODES and not one_in(3):
        call["zero_b"] = drawer.zero(call.get("scale_b"), b_type)
    call.update({name: drawer.factor() for name in ("dq_scale", "scale_out") if one_in(6)})
    if a_type == "fp16" and b_type in CODES:
        call["alpha"] = 2**-10  # or a gate overflows float16
    elif one_in(3):
        call["alpha"] = 0.5 - 1j if is_complex else -0.3
    if not is_complex and one_in(3):
        call["out_dtype"] = pick("fp32", "bf16", "e4m3", "int8", "fp64")
    if one_in(6):
        call["precision"] = pick("fast", "tf32")
    if np.ndim(call.get("scale_a")) == 0 and one_in(8):
        call["batch_invariant"] = True

    usual = result_type(a, {**call, "alpha": 1})
    usual = "bf16" if usual in ("e4m3", "int8") else usual
    if b.ndim > 1 and one_in(2):
        call["bias"] = drawer.lay_out(values(n, pick(usual, usual, "fp32")))
    if one_in(3):
        shape = pick(product_shape, product_shape[-2:], product_shape[-1:])
        call["addend"] = drawer.lay_out(values(shape, pick(usual, usual, "fp32")))
        call["beta"] = pick(None, 0, 2.5)

    out_type, out_shape = result_type(a, call), expect(a, b, **call)[0].shape
    if "addend" in call and epilogue not in GATED and one_in(3):
        call["addend"] = call["out"] = drawer.lay_out(values(out_shape, out_type))
    elif one_in(2):
        call["out"] = drawer.lay_out(poisoned(out_shape, out_type))
    return Call(a=a, b=b, **call)
