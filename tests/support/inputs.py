"""Seeded NumPy inputs of any type and layout. 4-bit values fill a byte until they are packed."""

import ml_dtypes
import numpy as np

DTYPES = {
    name: np.dtype(scalar)
    for name, scalar in {
        "fp16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "fp32": np.float32,
        "fp64": np.float64,
        "complex64": np.complex64,
        "complex128": np.complex128,
        "int8": np.int8,
        "int32": np.int32,
        "int64": np.int64,
        "uint8": np.uint8,
        "int4": ml_dtypes.int4,
        "uint4": ml_dtypes.uint4,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
        "e8m0": ml_dtypes.float8_e8m0fnu,
        "fp4": ml_dtypes.float4_e2m1fn,
    }.items()
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FP8 = ("e4m3", "e5m2")
FOUR_BITS = ("fp4", "int4", "uint4")
# The weights that may have a zero point.
CODES = {"int8": range(-128, 128), "uint8": range(256), "int4": range(-8, 8), "uint4": range(16)}
GATED = ("swiglu", "geglu")
EPILOGUES = (None, "relu", "gelu", "gelu_erf", "silu", *GATED)
POISON = 0xFF  # a NaN in every float type that has one


class Inputs:
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def values(self, shape, dtype="fp16"):
        """Values of both signs: about 1 in size, or over the whole range of an integer type."""
        if codes := CODES.get("int8" if dtype == "int32" else dtype):
            return self.generator.integers(codes.start, codes.stop, shape).astype(DTYPES[dtype])
        values = self.generator.standard_normal(shape, np.float64 if dtype == "fp64" else "f")
        if dtype.startswith("complex"):
            values = values + 1j * self.generator.standard_normal(shape)
        return np.asarray(values).astype(DTYPES[dtype])

    def scales(self, shape, dtype="fp32", around=1.0):
        """Spread over a factor of eight, so that a scale from the wrong place shows."""
        values = around * 2 ** self.generator.uniform(-2, 1, shape)
        return np.asarray(values).astype(DTYPES[dtype])

    def zeros(self, shape, dtype, weights):
        """Zero points from all over the range of the type `weights`. Floats have fractions."""
        codes = CODES[weights]
        held = CODES.get(dtype, codes)
        values = self.generator.uniform(max(codes[0], held[0]), min(codes[-1], held[-1]), shape)
        return np.asarray(np.rint(values) if "int" in dtype else values).astype(DTYPES[dtype])

    def weights(self, shape, dtype, block=None, scale="bf16", zero=None):
        """The arguments for a weight stored (N, K), with a scale of type `scale` for each `block`.

        `zero` is a host number, or the type of an array with one for each scale.
        Scaled integers are about 1 in size.
        """
        call = {"b": self.values(shape, dtype), "transpose_b": True}
        grid = (*shape[:-2], *scale_shape(shape, block)) if block else ()
        if block:
            around = 4 / len(CODES[dtype]) if dtype in CODES else 1
            call["scale_b"] = self.scales(grid, scale, around)
        if zero is not None:
            call["zero_b"] = self.zeros(grid, zero, dtype) if isinstance(zero, str) else zero
        return call


def two_to_a_byte(values):
    """4-bit values as uint8, in pairs along the last axis."""
    nibbles = values.view(np.uint8) & 15
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def poisoned(shape, dtype):
    array = np.empty(shape, DTYPES.get(dtype, dtype))
    array.reshape(-1).view(np.uint8)[:] = POISON
    return array


def laid_out(values, *, column_major=False, offset=0, padding=0, step=1, flipped=False):
    """The same values inside a larger, poisoned buffer.

    `offset` elements come first. The fastest axis has `step` and is followed by `padding`
    elements; `flipped` reverses the slowest axis.
    """
    axes = list(range(values.ndim))
    if column_major:
        axes[-2:] = axes[-2:][::-1]
    *outer, inner = values.transpose(axes).shape
    rows, pitch = int(np.prod(outer)), inner * step + padding
    buffer = poisoned(offset + rows * pitch + 64, values.dtype)
    array = buffer[offset : offset + rows * pitch].reshape(*outer, pitch)[
        ..., : inner * step : step
    ]
    array = (array[::-1] if flipped else array).transpose(axes)
    array[...] = values
    return array


def scale_shape(shape, block):
    """`block` is (rows, columns), with None for a whole axis."""
    return tuple(
        -(-size // edge) if edge else 1 for size, edge in zip(shape[-2:], block, strict=True)
    )
