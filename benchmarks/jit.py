"""Sixteen layers with SiLU in one jax.jit, beside XLA's own products. The times include JAX's."""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import cublaslt_py as lt
from harness.report import at_least, attempt, row, table
from harness.runner import run, wanted
from harness.timing import Loop, host_times, kernel_time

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
    FLAX: lambda x, w: jax.nn.silu(x @ w),
}
# (format, rows, width): the target beside XLA in that format, and beside XLA in bf16.
TARGETS = {
    ("bf16", 4, 4096): (1.1, None),
    ("FP8", 4, 4096): (None, 1.6),
    ("bf16", 4, 256): (0.95, None),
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


def compare(form: str, m: int, width: int, models: dict[str, Any], plain: dict[str, Any]) -> None:
    x = jax.random.normal(jax.random.key(1), (m, width), "bfloat16")
    ours, theirs = (np.asarray(models[name](x), np.float32) for name in ("ours", "rows"))
    if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) < 0.05:
        raise AssertionError(f"differs from XLA's result by {error:.3g}")
    timed = models | {f"bf16 {name}": plain[name] for name in ("rows", "columns") if form != "bf16"}
    cells = []
    for wait in (False, True):
        loops = {name: looped(model, x, wait) for name, model in timed.items()}
        times = host_times(loops, calls=8 if wait else max(8, 1600 // (m + 4)))
        xla = min(times["rows"], times["columns"])
        bf16 = min(times.get("bf16 rows", xla), times.get("bf16 columns", xla))
        cells.append((times["ours"], xla, bf16))
    (us, xla, bf16), waited = cells
    own_target, bf16_target = TARGETS.get((form, m, width), (None, None))
    ratios = *at_least(xla / us, own_target), *at_least(bf16 / us, bf16_target)
    row(
        form, f"{m}x{width}x{width}", us, xla, *ratios, *waited[:2], f"{waited[1] / waited[0]:.3f}x"
    )


def sweep(
    title: str, build: Callable[..., Any], width: int, rows: dict[str, tuple[int, ...]]
) -> None:
    columns = "ours", "XLA", "ratio", "target", "beside XLA's bf16", "target"
    table(title, "weights", "layer", *columns, "ours, waiting for each", "XLA, the same", "ratio")
    plain = contenders("bf16", width, build)
    for form, sizes in rows.items():
        models = contenders(form, width, build)
        for m in sizes:
            with attempt(f"{form} {m}x{width}"):
                compare(form, m, width, models, plain)


def gpu_time_alone() -> None:
    """The profiler slows later launches, so this comes last."""
    table("4x4096x4096, GPU time alone", "weights", "ours", "XLA", "ratio", "beside XLA's bf16")
    x, best = jax.random.normal(jax.random.key(1), (4, 4096), "bfloat16"), {}
    for form in OURS:
        models = contenders(form, 4096, listed)
        for model in models.values():
            looped(model, x, wait=False)(4)  # XLA makes its graph in the second call
        us, *xla = (kernel_time(partial(model, x)) for model in models.values())
        best[form] = min(xla)
        row(form, us, best[form], f"{best[form] / us:.3f}x", f"{best['bf16'] / us:.3f}x")


def main(options: Namespace) -> None:
    if not find_spec("jax"):
        print("JAX is not installed.")
        return
    if wanted(options, "wide"):
        sweep("Wide layers", listed, 4096, dict.fromkeys(OURS, (1, 4, 64, 256, 2048, 4096)))
    if wanted(options, "narrow"):
        sweep("Narrow layers", listed, 256, {"bf16": (4, 256), FLAX: (4, 256)})
    if wanted(options, "scan"):
        rows = {"bf16": (8,), "FP8": (8,)}
        sweep("Wide layers in a scan", scanned, 4096, rows)
        sweep("In an unrolled scan", partial(scanned, unroll=True), 4096, rows)
    if wanted(options, "GPU time"):
        gpu_time_alone()
    contenders.cache_clear()


if __name__ == "__main__":
    run("jit")
