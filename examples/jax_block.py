"""A SwiGLU block inside jax.jit, with bfloat16, FP8 and int4 weights, beside XLA's float32."""

from typing import Any

import jax
import jax.numpy as jnp

import cublaslt_py as lt

TOKENS, WIDTH, HIDDEN, GROUP = 8, 512, 1024, 128
Layer = dict[str, Any]  # linear's arguments for a weight stored (N, K)


def as_bfloat16(weight: jax.Array) -> Layer:
    return {"weight": weight.astype(jnp.bfloat16)}


def as_fp8(weight: jax.Array) -> Layer:
    codes, scale = lt.quantize(weight, "fp8", block=(1, None))
    return {"weight": codes, "scale_b": scale}


def as_int4(weight: jax.Array) -> Layer:
    groups = weight.reshape(len(weight), -1, GROUP)
    scale = (abs(groups).max(-1) / 7).astype(jnp.bfloat16)
    codes = jnp.round(groups / scale[..., None]).astype(jnp.int4)
    return {"weight": codes.reshape(weight.shape), "scale_b": scale}


@jax.jit
def block(x: jax.Array, gate_up: Layer, down: Layer) -> jax.Array:
    hidden = lt.linear(x, **gate_up, epilogue="swiglu")
    return lt.linear(hidden, **down, addend=x)


@jax.jit
def plain_block(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    gate, up = jnp.split(x @ gate_up.T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ down.T


def main() -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (TOKENS, WIDTH), jnp.bfloat16)
    gate_up = jax.random.normal(keys[1], (2 * HIDDEN, WIDTH)) / WIDTH**0.5  # the gate's rows first
    down = jax.random.normal(keys[2], (WIDTH, HIDDEN)) / HIDDEN**0.5
    exact = plain_block(x, gate_up, down)
    for name, stored in {"bfloat16": as_bfloat16, "fp8": as_fp8, "int4": as_int4}.items():
        y = block(x, *map(jax.jit(stored), (gate_up, down)))
        error = jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact)
        print(f"{name}: relative error {error:.4f} on {y.device}")


if __name__ == "__main__":
    main()
