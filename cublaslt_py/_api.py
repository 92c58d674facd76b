"""The public functions. They forward positionally, which keeps a warm call cheap."""

from typing import Any

from . import _dtypes, _native
from ._algorithms.algo import Algo
from ._dispatch import prepare, run
from ._planning.plan import Plan
from ._planning.quantization import QuantizeOptions
from ._planning.strided import layout_of, resized
from ._tensor import Tensor, reinterpreted

# fmt: off


def matmul(
    a: Any, b: Any, *, bias: Any = None, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False,
    transpose_b: bool = False, out: Any = None, out_dtype: Any = None, precision: str = "default",
    batch_invariant: bool = False, algo: Algo | None = None, stream: Any = None,
) -> Any:
    """Multiplies two arrays of any DLPack producer, with the shapes of `numpy.matmul`.

        epilogue(alpha * dq_scale * (scale_a * a) @ (scale_b * b) + beta * addend + bias)
        / scale_out

    A missing factor is 1. `epilogue` is None, "relu", "gelu", "gelu_erf", "silu", "swiglu" or
    "geglu". The work goes on the current stream of `a`'s framework, or on `stream`, and the result
    is an array of that framework, or `out`.
    """
    result = run(
        (epilogue, transpose_a, transpose_b, out_dtype, precision, batch_invariant, algo), stream,
        a, b, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, out,
    )
    return result if out is None else out


def linear(
    x: Any, weight: Any, bias: Any = None, *, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False, out: Any = None,
    out_dtype: Any = None, precision: str = "default", batch_invariant: bool = False,
    algo: Algo | None = None, stream: Any = None,
) -> Any:
    """`matmul` with `transpose_b=True`: `weight` is stored (N, K), as in `torch.nn.Linear`."""
    result = run(
        (epilogue, transpose_a, True, out_dtype, precision, batch_invariant, algo), stream,
        x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, out,
    )
    return result if out is None else out


def plan(
    a: Any, b: Any, *, bias: Any = None, epilogue: str | None = None, addend: Any = None,
    alpha: Any = None, beta: Any = None, scale_a: Any = None, scale_b: Any = None,
    dq_scale: Any = None, scale_out: Any = None, transpose_a: bool = False,
    transpose_b: bool = False, out: Any = None, out_dtype: Any = None, precision: str = "default",
    batch_invariant: bool = False, algo: Algo | None = None, stream: Any = None,
) -> Plan:
    """What `matmul` would do with these arguments. It computes no result."""
    made: Plan = prepare(
        (epilogue, transpose_a, transpose_b, out_dtype, precision, batch_invariant, algo), stream,
        a, b, bias, addend, scale_a, scale_b, dq_scale, scale_out, alpha, beta, out,
    )
    return made


# fmt: on


def quantize(
    x: Any, dtype: Any, *, block: Any = None, scale: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """Returns (q, scale) with q = x / scale, rounded and saturated to int8 or FP8.

    A given `scale` is used as it is. Otherwise each `block` of (rows, columns), with None for a
    whole axis, gets its largest magnitude over the type's: (1, None) is per row, None per tensor.
    """
    options = QuantizeOptions(dtype, tuple(block) if isinstance(block, list) else block)
    result = run(options, stream, x, None, None, None, None, None, None, scale, None, None, None)
    pair: tuple[Any, Any] = result if scale is None else (result, scale)
    return pair


def view(x: Any, dtype: Any) -> Tensor:
    """The same bytes as another dtype. If the sizes differ, the unit-stride axis changes length."""
    array = _native.read(x, "x")
    if not isinstance(array, _native.Array):
        raise TypeError(f"x must be an array, not {x!r}.")
    (old, shape, strides), new = layout_of(array, "x"), _dtypes.parse(dtype, "dtype")
    viewed = Tensor(reinterpreted(array, new, *resized(shape, strides, old.bits, new.bits, "x")))
    viewed._ready = x._ready if isinstance(x, Tensor) else None
    return viewed
