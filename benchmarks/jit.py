"""Sixteen layers with SiLU in one jax.jit, beside XLA's own products. The times include JAX's."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch

import cublaslt_py as lt
from harness.report import Table, attempt
from harness.runner import run, wanted
from harness.timing import Loop, check, host_times, kernel_time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the card
if find_spec("jax"):
    import jax
    import jax.numpy as jnp

LAYERS = 16
GROUP = 128
FLAX = "bf16, stored (K, N)"
Layer = Callable[..., Any]  # of x and one layer's arrays

# Each format's layer, as this library and XLA compute it. XLA is timed with both layouts of the
# weights, and the faster counts.
OURS: dict[str, Layer] = {
    "bf16": lambda x, w: lt.linear(x, w, epilogue="silu"),
    "FP8": lambda x, w, scale: lt.linear(x, w, scale_b=scale, epilogue="silu"),
    "int4": lambda x, w, scale: lt.linear(x, w, scale_b=scale, epilogue="silu"),
    FLAX: lambda x, w: lt.matmul(x, w, epilogue="silu"),
}
XLA: dict[str, Layer] = {
    "bf16": lambda x, w: jax.nn.silu(x @ w.T),
    "FP8": lambda x, w, scale: jax.nn.silu(x @ w.astype(x.dtype).T * scale.T.astype(x.dtype)),
    "int4": lambda x, w, scale: jax.nn.silu(x @ (w.astype(x.dtype) * scale.repeat(GROUP, 1)).T),
}


def weights(form: str, width: int) -> list[tuple[Any, ...]]:
    """With a gain that keeps the values' size from layer to layer."""

    @jax.jit
    def one(key: Any) -> tuple[Any, ...]:
        w = jax.random.normal(key, (width, width)) * 1.5 / width**0.5
        if form == "FP8":
            return lt.quantize(w, "fp8", block=(1, None))
        if form == "int4":
            scale = abs(w).reshape(width, -1, GROUP).max(-1) / 7
            return jnp.round(w / scale.repeat(GROUP, 1)).astype("int4"), scale.astype("bfloat16")
        return (w.astype("bfloat16"),)

    return [one(key) for key in jax.random.split(jax.random.key(0), LAYERS)]


def listed(layer: Layer, layers: list[tuple[Any, ...]]) -> Callable[[Any], Any]:
    def model(layers: list[tuple[Any, ...]], x: Any) -> Any:
        for arrays in layers:
            x = layer(x, *arrays)
        return x

    return partial(jax.jit(model), layers)


def scanned(
    layer: Layer, layers: list[tuple[Any, ...]], unroll: bool = False
) -> Callable[[Any], Any]:
    def model(stacked: tuple[Any, ...], x: Any) -> Any:
        x, _ = jax.lax.scan(lambda x, arrays: (layer(x, *arrays), None), x, stacked, unroll=unroll)
        return x

    return partial(jax.jit(model), jax.tree.map(lambda *x: jnp.stack(x), *layers))


@cache
def contenders(form: str, width: int, build: Callable[..., Any]) -> dict[str, Callable[[Any], Any]]:
    layers = weights(form, width)
    by_columns = jax.tree.map(jnp.transpose, layers)
    if form == FLAX:  # the same layers as bf16, whose peers have both layouts already
        return contenders("bf16", width, build) | {"ours": build(OURS[form], by_columns)}
    return {
        "ours": build(OURS[form], layers),
        "rows": build(XLA[form], layers),
        "columns": build(lambda x, *arrays: XLA[form](x, *(y.T for y in arrays)), by_columns),
    }


def looped(model: Callable[[Any], Any], x: Any, wait: bool) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            result = model(x)
            if wait:
                result.block_until_ready()
        result.block_until_ready()

    return loop


def compare(title: str, form: str, m: int, width: int, build: Callable[..., Any]) -> None:
    models, plain = (contenders(name, width, build) for name in (form, "bf16"))
    x = jax.random.normal(jax.random.key(1), (m, width), "bfloat16")
    check(
        *(torch.tensor(np.asarray(models[name](x), "float32")) for name in ("ours", "rows")), 0.05
    )
    quantized = form not in ("bf16", FLAX)
    timed = models | {f"bf16 {name}": plain[name] for name in ("rows", "columns") if quantized}
    for wait, manner in ((False, ""), (True, ", waiting for each call")):
        loops = {name: looped(model, x, wait) for name, model in timed.items()}
        times = host_times(loops, calls=8 if wait else max(8, 1600 // (m + 4)))
        peers = {"XLA": min(times["rows"], times["columns"])}
        if quantized:
            peers["XLA in bf16"] = min(times["bf16 rows"], times["bf16 columns"])
        table = Table(f"{title}{manner}, by M", "weights")
        table.compare(form, size=m, ours=times["ours"], peers=peers)


def sweep(
    title: str, build: Callable[..., Any], width: int, forms: Iterable[str], sizes: Iterable[int]
) -> None:
    for form, m in product(forms, sizes):
        with attempt(f"{title} {form} {m}"):
            compare(title, form, m, width, build)


def gpu_time_alone() -> None:
    """The profiler slows later launches, so this comes last."""
    table = Table("GPU time alone, 4x4096x4096", "weights")
    x = jax.random.normal(jax.random.key(1), (4, 4096), "bfloat16")
    for form in OURS:
        models = contenders(form, 4096, listed)
        for model in models.values():
            looped(model, x, wait=False)(4)  # XLA makes its graph in the second call
        ours, *xla = (kernel_time(partial(model, x)) for model in models.values())
        table.compare(form, ours=ours, peers={"XLA": min(xla)})


def main(options: Namespace) -> None:
    if not find_spec("jax"):
        print("JAX is not installed.", file=sys.stderr)
        return
    if wanted(options, "wide"):
        sweep("4096x4096 layers", listed, 4096, OURS, (1, 4, 64, 256, 2048, 4096))
    if wanted(options, "narrow"):
        sweep("256x256 layers", listed, 256, ("bf16", FLAX), (4, 256))
    if wanted(options, "scan"):
        unrolled = partial(scanned, unroll=True)
        for title, build in (("In a `scan`", scanned), ("In an unrolled `scan`", unrolled)):
            sweep(f"{title} of 4096x4096 layers", build, 4096, ("bf16", "FP8"), (8,))
    if wanted(options, "GPU time"):
        gpu_time_alone()
    contenders.cache_clear()


if __name__ == "__main__":
    run("jit")
