"""The formula in float64, and how far from it each element of a right result may lie.

This shares no code with the library, whose own NumPy evaluation is one of the things it checks.
"""

import math

import ml_dtypes
import numpy as np

from support.inputs import DTYPES, FP8, GATED, NAMES

BLOCKS = (1, 16, 32, 64, 128, 256)
STEEPEST_SLOPE = 1.13  # of GELU; SiLU's is 1.10


def widen(array):
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):  # poison may be a signalling NaN
        return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def roundoff(name):
    """The largest relative error of one rounding to a float type."""
    return float(ml_dtypes.finfo(DTYPES[name]).eps) / 2


def largest(name):
    return 127.0 if name == "int8" else float(ml_dtypes.finfo(DTYPES[name]).max)


def saturate(values, name):
    if name == "int8":
        return np.clip(values, -128, 127)
    return np.clip(values, -largest(name), largest(name)) if name in FP8 else values


def narrow(values, name):
    """Rounded to nearest even, and saturated where the type does that."""
    values = saturate(values, name)
    with np.errstate(over="ignore", invalid="ignore"):
        return (np.rint(values) if name.startswith("int") else values).astype(DTYPES[name])


def _gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _silu(x):
    return x / 2 * (1 + np.tanh(x / 2))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)),
    "silu": _silu,
    "swiglu": _silu,
    "geglu": _gelu,
}


def activate(x, epilogue):
    if epilogue not in GATED:
        return ACTIVATIONS[epilogue](x)
    gate, up = np.split(x, 2, axis=-1)
    return ACTIVATIONS[epilogue](gate) * up


def spread(scale, shape):
    """One scale for each element of an operand of this shape."""
    scale = widen(scale)
    if scale.size == 1:
        return scale.reshape(())
    for axis in (-2, -1):
        if scale.shape[axis] != 1:
            block = next(b for b in BLOCKS if -(-shape[axis] // b) == scale.shape[axis])
            scale = np.take(scale, np.arange(shape[axis]) // block, axis)
    return scale


def _laid_over(grid, shape, transposed):
    """A scale or a zero point, for each element of an operand of this shape."""
    if np.ndim(grid) == 1 and np.size(grid) > 1:
        return widen(grid)[:, None] if transposed else widen(grid)[None]
    return spread(grid, shape)


def _real_operand(operand, scale, zero, transposed, is_b):
    """An operand's real values as (..., M, K) or (..., K, N), and whether they may be rounded."""
    values = widen(operand)
    if values.ndim == 1:
        values, transposed = (values[:, None] if is_b else values[None]), False
    if zero is not None:
        values = values - _laid_over(zero, values.shape, transposed)
    too_fine = zero is not None and bool((widen(narrow(values, "bf16")) != values).any())
    # Any other scale can wait until after the product.
    rows, columns = values.shape[-2:]
    per_line = (1, columns) if transposed != is_b else (rows, 1)
    has_blocks = np.ndim(scale) > 1 and scale.shape[-2:] not in ((1, 1), per_line)
    if scale is not None:
        values = values * _laid_over(scale, values.shape, transposed)
    return values.swapaxes(-1, -2) if transposed else values, has_blocks or too_fine


def _product_error(left, right, a_type, out_type, precision, may_round):
    magnitudes = abs(left) @ abs(right)
    unit = roundoff("fp64" if a_type in ("fp64", "complex128") else "fp32")
    # Tensor cores truncate, and those for FP8 keep only about 14 bits.
    error = 2 * unit * (8 + math.sqrt(left.shape[-1])) * magnitudes
    if a_type in FP8:
        error += 2.0 ** (-8 if precision == "fast" else -10) * magnitudes

    if may_round and max(DTYPES[a_type].itemsize, DTYPES[out_type].itemsize) <= 2:
        # A real value is rounded before the product: to TF32 for a float16 result.
        operand_error = 2.0**-10 if DTYPES[out_type] == np.float16 else roundoff("bf16")
    elif precision != "default" and (may_round or a_type in ("fp32", "complex64")):
        operand_error = 2.0**-10  # TF32
    else:
        return error
    # Those roundings are independent, so in a long sum they add up like a random walk.
    walk = np.sqrt(abs(left) ** 2 @ abs(right) ** 2)
    return error + operand_error * np.minimum(2 * magnitudes, 5 * walk)


def _activation_error(x, error, epilogue, unit):
    if epilogue in (None, "relu"):
        return error
    # The hardware's tanh, which cuBLASLt's GELU uses, is good to 11 bits.
    own = 2.0**-11 if epilogue in ("gelu", "geglu") and unit > roundoff("fp64") else 32 * unit
    if epilogue not in GATED:
        return STEEPEST_SLOPE * error + own * abs(x)
    (gate, up), (gate_error, up_error) = np.split(x, 2, axis=-1), np.split(error, 2, axis=-1)
    gate_error = STEEPEST_SLOPE * gate_error + own * abs(gate)
    return gate_error * (abs(up) + up_error) + abs(ACTIVATIONS[epilogue](gate)) * up_error


def result_type(a, options):
    if options.get("out_dtype") or options.get("out") is not None:
        return options.get("out_dtype") or NAMES[options["out"].dtype]
    name = NAMES[a.dtype]
    if name == "int8":
        terms = "alpha beta scale_a scale_b dq_scale scale_out bias addend epilogue"
        return "int32" if all(options.get(term) is None for term in terms.split()) else "fp32"
    return "bf16" if name in (*FP8, "fp4") else name


def expect(a, b, **options):
    """The exact result, and a bound on the error of each element."""

    def number(name):
        return 1.0 if options.get(name) is None else widen(options[name]).item()

    a_type, out_type = NAMES[a.dtype], result_type(a, options)
    epilogue = options.get("epilogue")
    left, a_rounds = _real_operand(
        a, options.get("scale_a"), None, bool(options.get("transpose_a")), False
    )
    right, b_rounds = _real_operand(
        b, options.get("scale_b"), options.get("zero_b"), bool(options.get("transpose_b")), True
    )
    factor = number("alpha") * number("dq_scale")
    x = factor * (left @ right)
    precision = options.get("precision", "default")
    error = abs(factor) * _product_error(
        left, right, a_type, out_type, precision, a_rounds or b_rounds
    )
    dropped = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    x, error = x.squeeze(dropped), error.squeeze(dropped)
    if out_type == "int32":
        return x, np.zeros_like(x)

    unit = roundoff("fp64" if a_type in ("fp64", "complex128") else "fp32")
    # What goes into a narrow result may first be rounded to a 16-bit type.
    carrier = "bf16" if DTYPES[out_type].itemsize == 1 else out_type
    carried = 4 * unit + roundoff(carrier)
    error = error + carried * abs(x)
    for name, weight in (("addend", number("beta")), ("bias", 1)):
        if options.get(name) is not None and weight != 0:
            term = weight * widen(options[name])
            term = term.reshape(term.shape[max(term.ndim - x.ndim, 0) :])
            x, error = x + term, error + carried * abs(term)
    error = _activation_error(x, error, epilogue, unit) / abs(number("scale_out"))
    exact = saturate(activate(x, epilogue) / number("scale_out"), out_type)
    if out_type == "int8":
        return exact, error + 4 * unit * abs(exact) + 0.5
    tiniest = float(ml_dtypes.finfo(DTYPES[out_type]).smallest_subnormal)
    return exact, error + (roundoff(out_type) + 4 * unit) * (abs(exact) + error) + tiniest / 2


def assert_within(result, exact, bound):
    assert result.shape == exact.shape
    distance = abs(widen(result) - exact)
    wrong = ~(distance <= bound)  # a NaN is wrong
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; at {first}, {result[first]} is not "
            f"within {np.broadcast_to(bound, wrong.shape)[first]:.3g} of {exact[first]}"
        )
