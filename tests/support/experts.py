"""What grouped_linear and routed_linear must give, from the dense reference expert by expert."""

import copy

import numpy as np

import cublaslt_py as lt
from support.inputs import DTYPES, GATED, laid_out, poisoned
from support.reference import assert_within, expect, result_type, roundoff, saturate, widen


def experts_of_groups(ends, rows):
    """Each row's, or -1."""
    experts, start = np.full(rows, -1), 0
    for expert, end in enumerate(ends.tolist()):
        end = min(max(end, start), rows)
        experts[start:end], start = expert, end
    return experts


def _own(name, value, expert):
    """An expert's part of an option."""
    if name not in ("bias", "scale_b", "zero_b", "dq_scale") or not isinstance(value, np.ndarray):
        return value
    return value.reshape(()) if value.size == 1 and name != "bias" else value[expert]


def _out_type(call):
    terms = {"alpha": 1} if call.get("combine") is not None else {}
    return result_type(call["x"], call | terms)


def _by_pair(call, ids, out_type):
    """As (T, S, N), with its bound."""
    x, weight, scale = call["x"], call["weight"], call.get("scale_a")
    if call.get("transpose_a"):
        x, scale = x.swapaxes(-1, -2), scale.swapaxes(-1, -2) if np.ndim(scale) > 1 else scale

    def of_pairs(array):
        array = np.broadcast_to(array, (*x.shape[:-1], array.shape[-1]))
        return np.broadcast_to(
            array if x.ndim == 3 else array[:, None], (*ids.shape, array.shape[-1])
        )

    used = "epilogue alpha bias scale_a scale_b zero_b dq_scale scale_out precision"
    width = weight.shape[1] // (2 if call.get("epilogue") in GATED else 1)
    exact, bound = np.zeros((*ids.shape, width), widen(x).dtype), np.zeros((*ids.shape, width))
    for expert in set(ids.ravel().tolist()) & set(range(len(weight))):
        own = {name: _own(name, call.get(name), expert) for name in used.split()}
        rows = ids == expert
        if np.ndim(scale) > 1:
            own["scale_a"] = of_pairs(scale)[rows]
        operands = of_pairs(x)[rows], weight[expert]
        exact[rows], bound[rows] = expect(*operands, transpose_b=True, out_dtype=out_type, **own)
    return exact, bound


def expect_experts(call):
    out_type = _out_type(call)
    if "offsets" in call:
        ids = experts_of_groups(call["offsets"], call["x"].shape[bool(call.get("transpose_a"))])
        return tuple(x[:, 0] for x in _by_pair(call, ids[:, None], out_type))
    ids, weights = call["experts"], call.get("combine")
    if weights is None:
        return _by_pair(call, ids, out_type)
    parts, bounds = _by_pair(call, ids, out_type if DTYPES[out_type].itemsize > 1 else "bf16")
    weights = np.where((ids >= 0) & (ids < len(call["weight"])), widen(weights), 0)[..., None]
    exact, sizes = saturate((weights * parts).sum(1), out_type), abs(weights * parts).sum(1)
    unit = roundoff("fp64" if out_type in ("fp64", "complex128") else "fp32")
    error = (abs(weights) * bounds).sum(1) + ids.shape[1] * unit * sizes
    if out_type == "int8":
        return exact, error + 0.5
    tiniest = 2.0**-10 if DTYPES[out_type].itemsize == 1 else 2.0**-25 * (out_type == "fp16")
    return exact, error + roundoff(out_type) * (abs(exact) + error) + tiniest * (sizes > 0)


def check(backend, **call):
    """Runs the call into `out`, or into poison, and compares each element.

    Where the tile kernel is the default, the decode kernel runs too, and the other way round.
    """
    function = lt.grouped_linear if "offsets" in call else lt.routed_linear
    exact, bound = expect_experts(call)
    out = call.setdefault("out", laid_out(poisoned(exact.shape, _out_type(call))))
    before = np.copy(out)
    backend.run(call, function=function)
    assert_within(out, exact, bound)
    if backend.provider and backend.is_hopper and not call.get("batch_invariant"):
        result, out[...] = np.copy(out), before
        other = "decode" if backend.provider == "tile" else "tile"
        copy.copy(backend).run(call, function=function, provider=other)
        assert_within(out, exact, bound)
        out[...] = result
    return out
