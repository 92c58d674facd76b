"""What XLA compiles for a call: on a GPU its plan, and elsewhere a call with NumPy's arrays."""

import atexit
import contextlib
import hashlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from .. import _faults, _native, _runtime, _tuning
from .._errors import ArgumentError, NotSupportedError
from .._model import dtypes
from .._model.strided import SCRATCH, Shape
from .._plan import Plan, build
from .._producers.jax import SHARDING_ADVICE
from .primitive import Call, like

_TARGET = "cublaslt_py"


def on_host(context: Any, *operands: Any, call: Call) -> Any:
    def evaluate(*values: Any) -> tuple[Any, ...]:
        slots = map(call.inputs(values).get, (*call.operation.inputs, "out"))
        results = _native.run(call.operation, call.options, None, *slots)
        return results if isinstance(results, tuple) else (results,)

    _refuse_gathering(context)
    _finish_before_exit()
    types = context.avals_in, context.avals_out
    emitted = mlir.emit_python_callback(
        context, evaluate, None, list(operands), *types, has_side_effect=False
    )
    return emitted[0]


@cache
def _finish_before_exit() -> None:
    """A callback that starts while Python is ending hangs the process, or aborts it."""

    @atexit.register
    def wait() -> None:
        for device in jax.local_devices(backend="cpu"):
            x = jax.device_put(np.ones((128, 128), "f"), device)  # a tiny one would skip the queue
            with contextlib.suppress(ValueError):  # a mesh is set
                (x @ x).block_until_ready()


def on_gpu(context: Any, *operands: Any, call: Call) -> Any:
    _refuse_gathering(context)
    _register_handler()
    results = context.avals_out
    if not any(x.size for x in results):  # there is nothing to launch
        return [mlir.ir_constant(np.empty(x.shape, x.dtype)) for x in results]
    arrays = zip(call.slots, operands, context.avals_in, strict=True)
    orders = [_order(call, *array) for array in arrays]
    plans = _plans(call, context.avals_in, orders)
    programs = {}
    for device, plan in plans.items():
        with _native.DeviceScope(device):
            programs[device] = plan._program()
    slots, types = [*call.slots, *call.operation.outputs[: len(results)]], list(results)
    if scratch := max(program.memory_bytes for program in programs.values()):
        slots.append(SCRATCH)
        types.append(like(results[0], (scratch + _native.XLA_SCRATCH_SLACK,), np.dtype("uint8")))

    places, numbers = call.operation.places, [0j] * _native.SCRATCH_SLOT
    for slot, number in call.numbers:
        numbers[places[slot]] = number
    shapes = [(x.shape, x.dtype) for x in context.avals_in]
    key = _key(call, shapes, orders, sorted(set(map(repr, plans.values()))), scratch)
    _native.add_xla_call(key, programs, [places[slot] for slot in slots], numbers)
    emit = jax.ffi.ffi_lowering(_TARGET, operand_layouts=[order[::-1] for order in orders])
    return emit(context.replace(avals_out=types), *operands, plan=np.int64(key))[: len(results)]


def _order(call: Call, slot: str, operand: Any, array: Any) -> Shape:
    """The axes from the slowest in memory. A weight such as w.T is read where w lies."""
    made_by = getattr(operand.owner, "operation", None)
    if slot == "b" and made_by and made_by.name == "stablehlo.transpose":
        order = tuple(np.argsort(list(made_by.attributes["permutation"])).tolist())
        row_bits = array.shape[order[-1]] * dtypes.parse(array.dtype, slot).bits
        if call.options.b_dtype is None and row_bits % 8 == 0:  # b_dtype means the last axis
            return order
    return tuple(range(array.ndim))


def _refuse_gathering(context: Any) -> None:
    """XLA cannot split a custom call, and would gather its operands on every device."""
    axes = context.module_context.axis_context
    devices = getattr(axes, "num_devices", 1)
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = math.prod(
            n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    if devices > 1:
        raise ArgumentError(
            f"A cublaslt_py call is sharded over {devices} devices, and XLA would gather all its "
            f"operands on each. {SHARDING_ADVICE}."
        )


@cache
def _register_handler() -> None:
    if _native.xla_handler is None:
        raise NotSupportedError(
            "cublaslt_py was built without XLA's header, so it cannot run inside jax.jit on a GPU. "
            "Install jaxlib, and then build it again."
        )
    _runtime.start()
    jax.ffi.register_ffi_target(_TARGET, _native.xla_handler, platform="CUDA")


def _plans(call: Call, types: Sequence[Any], orders: Sequence[Shape]) -> dict[int, Plan]:
    """For every GPU that can run the call: JAX lowers it before it says which will."""
    plans, refusals, pinned = {}, [], call.operation.pinned_algo(call.options)
    for device in (gpu.local_hardware_id for gpu in jax.local_devices(backend="gpu")):
        with _native.DeviceScope(device):
            _faults.warn_once(_runtime.card(device), False)
            try:
                plan = build(call.operation, call.problem_on(device, types, orders), pinned)
            except (ArgumentError, NotSupportedError) as refusal:
                refusals.append(refusal)
            else:
                plans[device] = plan if pinned else _tuning.choose(plan, capturing=False)
    if not plans:
        raise refusals[0]
    return plans


def _key(*described: object) -> int:
    """The same in every process, so that JAX's compilation cache can hold the program."""
    digest = hashlib.blake2b(repr(described).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
