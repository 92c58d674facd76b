"""Derivatives of matmul and linear. Their products are XLA's, so it can transpose them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._errors import NotSupportedError
from .._model.dtypes import COMPLEXES, FLOATS
from .._model.problem import GATES
from .._operations.matmul import MATMUL
from .primitive import Call, Inputs, bind

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}
_FACTORS = ("alpha", "dq_scale", "scale_a", "scale_b")


def with_tangents(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: Call
) -> tuple[list[Any], list[Any]]:
    inputs = call.inputs([*map(jnp.asarray, operands)])
    problem = call.problem([*map(jax.typeof, operands)])
    if reason := _why_none(call, problem, inputs):
        raise NotSupportedError(
            f"This call has no gradient, as {reason}. Pass its arguments through "
            "jax.lax.stop_gradient, or give it a jax.custom_vjp."
        )
    pairs = zip(call.slots, tangents, strict=True)
    moving = {slot: x for slot, x in pairs if not isinstance(x, ad.Zero)}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _result_and_tangent(call.options, inputs, moving, problem.out.dtype.numpy)


def _result_and_tangent(
    options: Any, inputs: dict[str, Any], moving: Inputs, final: Any
) -> tuple[list[Any], list[Any]]:
    """`moving` has the tangents that are not known to be zero."""
    wide = jnp.result_type(inputs["a"], final, jnp.float32)
    point = {slot: inputs[slot] for slot in moving}
    _, change = jax.jvp(lambda x: _before_epilogue(options, wide, inputs | x), (point,), (moving,))
    if options.epilogue is None and "scale_out" not in inputs:
        return bind(MATMUL, options, inputs), [change.astype(final)]
    # The epilogue's derivative needs its argument, which a fused call does not keep.
    linear = {slot: x for slot, x in inputs.items() if slot != "scale_out"}
    (sums,) = bind(MATMUL, options._replace(epilogue=None, out_dtype=wide), linear)
    result, change = jax.jvp(
        lambda x, z: _epilogue(options.epilogue, inputs | x, z), (point, sums), (moving, change)
    )
    return [result.astype(final)], [change.astype(final)]


def refuse_transposing(*_: Any, call: Call) -> NoReturn:
    raise NotSupportedError("JAX cannot transpose a cublaslt_py call. Use jax.vjp in its place.")


def _why_none(call: Call, problem: Any, inputs: Inputs) -> str | None:
    if call.operation is not MATMUL:
        return "only matmul and linear have one"
    for array in (problem.a, problem.b, problem.out):
        if array.dtype not in FLOATS + COMPLEXES:
            return f"{array.slot} is {array.dtype}"
    for slot in _FACTORS:
        if math.prod(jnp.shape(inputs.get(slot, 1))[-2:]) != 1:
            return f"{slot} has more than one value for a matrix"
    return None if call.options.b_dtype is None else "b_dtype is given"


def _before_epilogue(options: Any, wide: Any, inputs: Inputs) -> Any:
    def operand(slot: str, transposed: bool) -> Any:
        x = inputs[slot]
        x = x.astype("float32") if x.dtype == "float16" else x  # or a product could overflow
        return x.mT if transposed and x.ndim > 1 else x

    a, b = operand("a", options.transpose_a), operand("b", options.transpose_b)
    # Left to itself, XLA rounds float32 operands to TF32, which holds any float16.
    exact = options.precision == "default" and inputs["a"].dtype.itemsize > 2
    x = jnp.matmul(a, b, precision="highest" if exact else "default").astype(wide)
    for factor in (jnp.asarray(inputs[slot], wide) for slot in _FACTORS if slot in inputs):
        batch = factor.shape[:-2] + (1,) * ((a.ndim > 1) + (b.ndim > 1))
        x = x * factor.reshape(batch if factor.size > 1 else ())
    if "addend" in inputs and inputs.get("beta") != 0:
        x = x + inputs.get("beta", 1) * inputs["addend"].astype(wide)
    if "bias" in inputs:
        x = x + jnp.reshape(inputs["bias"], (-1,) if b.ndim > 1 else ()).astype(wide)
    return x


def _epilogue(name: str | None, inputs: Inputs, x: Any) -> Any:
    if name in GATES:
        gate, x = jnp.split(x, 2, axis=-1)
        x = _ACTIVATIONS[GATES[name]](gate) * x
    else:
        x = _ACTIVATIONS[name](x)
    return x / jnp.asarray(inputs["scale_out"], x.dtype).reshape(()) if "scale_out" in inputs else x
