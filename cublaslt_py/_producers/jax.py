"""JAX's arrays in calls that XLA does not run: with `stream`, or beside another framework's."""

import functools
import sys
from typing import Any

from .._model.dtypes import DType
from .._model.strided import Strided, round_up
from .._tensor import view
from .framework import Framework, Result, in_bytes
from .protocols import export_dlpack

OLDEST_TRACED = (0, 6, 2)
SHARDING_ADVICE = "Call this inside jax.shard_map, with all of the mesh's axes manual"


def can_hold(dtype: DType) -> bool:
    """64-bit types may be switched off."""
    return bool(sys.modules["jax"].dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy)


@functools.cache
def framework() -> Framework:
    jax = sys.modules["jax"]

    def export(array: Any, stream: int | None) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise ValueError(
                "it is a JAX tracer. Only the products and quantize take those, with JAX "
                f"{'.'.join(map(str, OLDEST_TRACED))} or newer. In place of lt.view, use b_dtype "
                "or the array's own .view()"
            )
        if len(array.devices()) > 1:
            raise ValueError(f"it is sharded over several devices. {SHARDING_ADVICE}")
        if stream == -1:  # which JAX refuses
            stream = None
        if array.dtype.name not in ("int4", "uint4"):
            return export_dlpack(array, stream)
        with jax.ensure_compile_time_eval():  # JAX exports 4 bits only as FP4, which takes a copy
            as_fp4 = jax.lax.bitcast_convert_type(array, "float4_e2m1fn")
        return view(export_dlpack(as_fp4, stream), array.dtype)._array

    @functools.cache
    def zeros_on(device: int | None) -> Any:
        devices = jax.local_devices(backend="cpu" if device is None else "gpu")
        place = next(d for d in devices if device in (None, d.local_hardware_id))
        sharding = jax.device_put(0, place).sharding
        return jax.jit(jax.numpy.zeros, static_argnums=(0, 1), out_shardings=sharding)

    def result(result: Strided, device: int | None) -> Result:
        def allocate(size: int) -> Any:
            # JAX's own memory, as it usually holds most of the GPU. It compiles for each size,
            # so sizes are rounded up by as much as an eighth.
            rounded = round_up(size, max(1 << size.bit_length() >> 4, 256))
            with jax.ensure_compile_time_eval():  # the caller may be tracing something else
                return zeros_on(device)(rounded, "uint8")

        if not can_hold(result.dtype):
            return in_bytes(result, allocate)
        return in_bytes(result, allocate, jax.dlpack.from_dlpack)

    return Framework(
        "JAX",
        export,
        result,
        takes_stream=True,
        compiles=True,
        immutable=True,
        strides_scales=False,
    )
