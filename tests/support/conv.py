"""What conv must give: torch's windows, through the dense reference group by group."""

import copy
import warnings

import numpy as np
import pytest

import cublaslt_py as lt
from support.inputs import poisoned
from support.reference import assert_within, expect, result_type, widen

GEOMETRY = ("stride", "padding", "dilation")


def in_memory(values, order, offset=0, padding=0, step=1):
    """(B, C, ...) inside a poisoned buffer, with its channels "first" or "last" there."""
    dense = np.moveaxis(values, 1, -1) if order == "last" else values
    *outer, inner = dense.shape
    rows, pitch = int(np.prod(outer)), inner * step + padding
    buffer = poisoned(offset + rows * pitch + 64, values.dtype)
    array = buffer[offset : offset + rows * pitch].reshape(*outer, pitch)[
        ..., : inner * step : step
    ]
    array[...] = dense
    return np.moveaxis(array, -1, 1) if order == "last" else array


def torch_conv(x, weight, **options):
    """In float64."""
    torch = pytest.importorskip("torch")
    operands = (torch.from_numpy(widen(array).copy()) for array in (x, weight))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        return getattr(torch, f"conv{weight.ndim - 2}d")(*operands, **options).numpy()


def _windows(x, taps, geometry):
    """(B, *windows, C, taps). torch says which pixel each tap sees, by convolving their numbers."""
    count, pixels = int(np.prod(taps)), x.shape[2:]
    numbers = 1 + np.arange(np.prod(pixels)).reshape(1, 1, *pixels)
    seen = torch_conv(numbers, np.eye(count).reshape(count, 1, *taps), **geometry)[0].astype(int)
    flat = x.reshape(*x.shape[:2], numbers.size)
    flat = np.concatenate([np.zeros((*x.shape[:2], 1), x.dtype), flat], -1)
    return np.moveaxis(flat[:, :, seen], (1, 2), (-2, -1))


def expect_conv(call):
    """The exact result and the bound on each element's error, with the call's own axes."""
    x, weight, groups = call["x"], call["weight"], call.get("groups", 1)
    missing, last, n = weight.ndim - x.ndim, call.get("channels_last"), len(weight)

    def channels_first(array):
        array = array.reshape((1,) * (weight.ndim - array.ndim) + array.shape)
        return np.moveaxis(array, -1, 1) if last else array

    geometry = {name: call[name] for name in GEOMETRY if name in call}
    windows = _windows(channels_first(x), weight.shape[2:], geometry)
    rows, k = windows.shape[:-2], int(np.prod(weight.shape[1:]))
    windows = windows.reshape(int(np.prod(rows)), groups, k)
    shared = "epilogue alpha beta scale_a dq_scale scale_out precision"
    parts = []
    for group, columns in enumerate(np.split(np.arange(n), groups)):
        own = {name: call.get(name) for name in shared.split()}
        for name in ("bias", "scale_b", "zero_b"):
            value = call.get(name)
            own[name] = value if np.size(value) == 1 else value.reshape(-1)[columns]
        if call.get("addend") is not None:
            addend = np.broadcast_to(np.moveaxis(channels_first(call["addend"]), 1, -1), (*rows, n))
            own["addend"] = addend.reshape(len(windows), n)[:, columns]
        operands = windows[:, group], weight.reshape(n, k)[columns]
        parts.append(expect(*operands, transpose_b=True, out_dtype=result_type(x, call), **own))

    def as_given(pieces):
        whole = np.hstack(pieces)
        whole = whole.reshape(*rows, whole.shape[1])
        return (whole if last else np.moveaxis(whole, -1, 1))[(0,) * missing]

    return tuple(map(as_given, zip(*parts, strict=True)))


def check(backend, out_order=None, others=True, **call):
    """Runs the call into `out`, or into poison, and compares each element.

    With `others`, cuBLASLt runs it too, where it is not the default.
    """
    exact, bound = expect_conv(call)
    if "out" not in call:
        out = poisoned(exact.shape, result_type(call["x"], call))
        call["out"] = in_memory(out, out_order or "first") if out.ndim > 1 else out
    out, before = call["out"], np.copy(call["out"])
    backend.run(call, function=lt.conv)
    assert_within(out, exact, bound)
    if others and backend.provider not in (None, "cublaslt") and not call.get("batch_invariant"):
        result, out[...] = np.copy(out), before
        copy.copy(backend).run(call, function=lt.conv, provider="cublaslt")
        assert_within(out, exact, bound)
        out[...] = result
    return out


def layer(inputs, shape, n, taps, order="last", dtype="bf16", weights=None, groups=1):
    """The arguments for x of (B, C, ...), with everything in one order in memory."""
    x = inputs.values(shape, dtype)
    weight = inputs.values((n, shape[1] // groups, *taps), weights or dtype)
    arrays = {"x": in_memory(x, order), "weight": in_memory(weight, order)}
    return arrays | {"groups": groups, "out_order": order}
