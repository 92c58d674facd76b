"""Calls with JAX's tracers and arrays: values, errors, and which route each takes."""

import contextlib

import numpy as np
import pytest
from support.inputs import DTYPES, two_to_a_byte
from support.processes import run_python
from support.reference import assert_within, expect, result_type
from support.traced import EXPECTED, made, split

import cublaslt_py as lt
from cublaslt_py import _native
from cublaslt_py._producers import jax as through_dlpack

A = np.arange(12, dtype=np.float32).reshape(3, 4)
B = np.arange(20, dtype=np.float32).reshape(4, 5)

X, STORED_N_K = ((5, 256), "bf16"), {"transpose_b": True}
EXPERTS = {"weight": ((4, 32, 64), "bf16"), "bias": ((4, 32), "bf16")}
# fmt: off
CALLS = {
    "the whole formula": (lt.matmul, {
        "a": ((2, 7, 33), "fp16"), "b": ((33, 10), "fp16"), "bias": ((10,), "fp32"),
        "addend": ((7, 1), "fp16"), "alpha": 0.5, "beta": -2, "dq_scale": ((), "fp32"),
        "scale_out": 4.0, "epilogue": "swiglu", "out_dtype": "fp32"}),
    "vectors": (lt.matmul, {"a": ((9,), "fp32"), "b": ((9,), "fp32")}),
    "complex": (lt.matmul, {"a": ((3, 8), "complex64"), "b": ((8, 4), "complex64"), "alpha": 2j}),
    "int8": (lt.matmul, {"a": ((32, 64), "int8"), "b": ((64, 16), "int8")}),
    "FP8": (lt.matmul, {
        "a": ((64, 256), "e4m3"), "b": ((128, 256), "e4m3"), "scale_a": ((64, 2), "fp32"),
        "scale_b": ((1, 2), "fp32"), **STORED_N_K}),
    "uint4": (lt.matmul, {
        "a": X, "b": ((48, 256), "uint4"), "scale_b": ((48, 2), "bf16"),
        "zero_b": ((48, 2), "uint4"), **STORED_N_K}),
    "MXFP4": (lt.matmul, {
        "a": X, "b": ((48, 256), "fp4"), "scale_b": ((48, 8), "e8m0"), **STORED_N_K}),
    "K of 0": (lt.matmul, {"a": ((3, 0), "fp32"), "b": ((0, 4), "fp32"), "bias": ((4,), "fp32")}),
    "no rows": (lt.matmul, {"a": ((0, 8), "bf16"), "b": ((8, 4), "bf16")}),
    "grouped": (lt.grouped_linear, {"x": ((20, 64), "bf16"), "offsets": ((4,), 24), **EXPERTS}),
    "routed": (lt.routed_linear, {
        "x": ((40, 64), "bf16"), "experts": ((40, 2), 5), "combine": ((40, 2), "fp32"), **EXPERTS}),
    "channels last": (lt.conv, {
        "x": ((2, 9, 8, 64), "bf16"), "weight": ((16, 64, 3, 3), "bf16"), "padding": "same",
        "channels_last": True, "bias": ((16,), "bf16"), "epilogue": "relu"}),
    "one channel": (lt.conv, {
        "x": ((2, 1, 9), "fp32"), "weight": ((6, 1, 3), "fp32"), "stride": [2]}),
}
# fmt: on


@contextlib.contextmanager
def without_dlpack():
    """Fails a call that exports a JAX array."""
    exported, export = [], through_dlpack.export_dlpack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(through_dlpack, "export_dlpack", lambda *x: exported.append(x) or export(*x))
        yield
    assert not exported


@pytest.mark.parametrize(("function", "call"), CALLS.values(), ids=CALLS)
def test_values_inside_jit_and_outside(jax, jax_device, inputs, function, call):
    call = made(inputs, call)
    of_arrays, arrays = split(function, call)
    arrays = jax.device_put(arrays)
    with without_dlpack():
        result, eager = jax.jit(of_arrays)(arrays), of_arrays(arrays)
    assert isinstance(eager, jax.Array)
    assert result.devices() == eager.devices() == {jax_device}
    assert result.dtype == DTYPES[result_type(call.get("a", call.get("x")), call)]
    assert_within(np.asarray(result), *EXPECTED[function](call))
    assert np.asarray(eager).tobytes() == np.asarray(result).tobytes()


@pytest.mark.parametrize("options", [{}, {"block": (1, 128)}, {"scale": 0.5}], ids=str)
def test_quantize(jax, jax_device, inputs, options):
    x = inputs.values((3, 5, 256), "bf16")
    q, scale = jax.jit(lambda x: lt.quantize(x, jax.numpy.float8_e4m3fn, **options))(x)
    expected, expected_scale = lt.quantize(x, "fp8", **options)
    assert (q.dtype, np.asarray(q).tobytes()) == (expected.dtype, expected.tobytes())
    assert np.array_equal(scale, expected_scale)


@pytest.mark.parametrize("held_as", ["uint8", "int32"])
def test_packed_weights(jax, jax_device, inputs, held_as):
    x, call = inputs.values((3, 128), "bf16"), inputs.weights((24, 128), "int4", (1, 64))
    packed = two_to_a_byte(call["b"]).view(held_as)
    linear = jax.jit(lambda x, w, scale: lt.linear(x, w, b_dtype="int4", scale_b=scale))
    assert_within(np.asarray(linear(x, packed, call["scale_b"])), *expect(x, **call))


def test_numpy_arrays_beside_a_tracer_are_constants(jax, jax_device):
    call = jax.jit(lambda b: lt.matmul(A, b, bias=B[0], alpha=np.array(2), dq_scale=np.float32(3)))
    assert np.array_equal(call(B), 6 * A @ B + B[0])


def test_calls_that_differ_only_in_a_number_do_not_share_a_plan(jax, jax_device):
    both = jax.jit(lambda a, b: [lt.matmul(a, b, alpha=alpha) for alpha in (2, 3)])
    assert np.array_equal(both(A, B), [2 * A @ B, 3 * A @ B])


def test_an_eager_call_inside_a_trace_joins_it(jax, jax_device):
    a, b = jax.device_put((A, B))
    assert np.array_equal(jax.jit(lambda x: x + lt.matmul(a, b))(1), A @ B + 1)
    assert np.array_equal(jax.jit(lambda x: x + lt.matmul(a, b, stream=0))(1), A @ B + 1)
    with jax.disable_jit():
        assert np.array_equal(lt.matmul(a, b), A @ B)


@pytest.mark.parametrize(
    "change",
    [
        {"b": B.T},
        {"b": B.astype("float16")},
        {"bias": A},
        {"epilogue": "tanh"},
        {"epilogue": ["relu"]},
        {"b_dtype": "complex64"},
        {"scale_a": np.ones(3, "f")},
        {"beta": 2},
        {"bias": 1.0},
        {"out_dtype": "bool"},
    ],
    ids=lambda change: " ".join(change),
)
def test_tracing_gives_the_usual_errors(jax, change):
    of_arrays, arrays = split(lt.matmul, {"a": A, "b": B} | change)
    messages = []
    for call in (
        lambda: of_arrays(arrays),
        lambda: of_arrays(jax.device_put(arrays)),
        lambda: jax.eval_shape(of_arrays, arrays),
    ):
        with pytest.raises((lt.ArgumentError, TypeError)) as caught:
            call()
        messages.append((caught.type, str(caught.value)))
    assert len(set(messages)) == 1, messages


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: lt.matmul(a, B, out=np.empty((3, 5), "f")), "out is given"),
        (lambda a: lt.matmul(a, B, stream=0), "stream is given"),
        (lambda a: lt.quantize(a, "fp8", stream=0), "stream is given"),
        (lambda a: lt.matmul(a, B, alpha=a[0, 0]), "alpha is a JAX tracer"),
        (lambda a: lt.matmul(A, B, addend=A @ B, beta=a[0, 0]), "beta is a JAX tracer"),
        (lambda a: lt.matmul(a, lt.view(B, "fp32")), "b is a Tensor.*b_dtype"),
        (lambda a: lt.view(a, "int32"), "tracer.*b_dtype"),
        (lambda a: lt.plan(a, B), "tracer"),
        (lambda a: lt.matmul(a, B, out_dtype="fp64"), "jax_enable_x64"),
        (
            lambda a: lt.matmul(a.astype("bfloat16"), np.ones((4, 5), DTYPES["int4"])),
            "inside a byte",
        ),
        (lambda a: lt.matmul(a.reshape((1,) * 15 + a.shape), B), "rank 17"),
    ],
)
def test_what_a_traced_call_refuses(jax, call, message):
    with pytest.raises(lt.Error, match=message):
        jax.eval_shape(call, A)


def test_symbolic_shapes_are_refused(jax):
    from jax import export

    a = jax.ShapeDtypeStruct(export.symbolic_shape("m, 4"), "float32")
    with pytest.raises(lt.ArgumentError, match="symbolic"):
        jax.eval_shape(lt.matmul, a, B)


def test_eager_calls_that_xla_cannot_take_still_work(jax, jax_device, torch, device):
    a, b = jax.device_put((A, B))
    for result in (lt.matmul(a, b, stream=0), lt.matmul(a, torch.from_numpy(B).to(device))):
        assert isinstance(result, jax.Array)
        assert result.devices() == {jax_device}
        assert np.array_equal(result, A @ B)
    out = torch.empty(3, 5, device=device)
    assert lt.matmul(a, b, out=out) is out
    assert out.tolist() == (A @ B).tolist()
    assert np.array_equal(lt.matmul(lt.view(a, "fp32"), b), A @ B)
    wide = lt.matmul(a, b, out_dtype="fp64")
    assert isinstance(wide, lt.Tensor)
    assert np.array_equal(wide.numpy(), A @ B)
    with pytest.raises(lt.ArgumentError, match="out is a JAX array"):
        lt.matmul(a, b, out=jax.device_put(A @ B))


def test_4_bit_integers_also_go_through_dlpack(jax, jax_device, inputs):
    call = {"a": inputs.values((3, 64), "bf16"), **inputs.weights((8, 64), "int4", (1, 32))}
    of_arrays, arrays = split(lt.matmul, call | {"stream": 0})
    assert_within(np.asarray(of_arrays(jax.device_put(arrays))), *expect(**call))


def test_a_deleted_array_is_named(jax, jax_device):
    a, b = jax.device_put((A, B))
    b.delete()
    with pytest.raises(lt.ArgumentError, match="b cannot be read"):
        lt.matmul(a, b)


def test_eager_calls_compile_once_and_not_for_every_number(jax, jax_device, monkeypatch):
    from cublaslt_py import _jax

    _jax._numbers_met.cache_clear()
    monkeypatch.setattr(_jax, "_MOST_SETS_OF_NUMBERS", 2)
    traces, traced = [], _jax.traced
    monkeypatch.setattr(_jax, "traced", lambda *call: traces.append(call) or traced(*call))
    _native.outdate_plans()
    a, b = jax.device_put((A, B))
    for alpha in 2 * [None, 1, 2, 3, 4]:
        assert np.array_equal(lt.matmul(a, b, alpha=alpha), (alpha or 1) * A @ B)
    assert [call[2].get("alpha") for call in traces] == [None, 1, 2]


def test_xla_accepts_the_handler(jax):
    """Registering asks it for its version. On a CPU it then gets as far as asking for a stream."""
    jax.ffi.register_ffi_target("handshake", _native.xla_handler, platform="cpu")
    call = jax.ffi.ffi_call("handshake", jax.ShapeDtypeStruct((), "float32"))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="GPU context"):
        call().block_until_ready()


CALLS_UNDER_WAY = """
import cublaslt_py as lt, jax, jax.numpy as jnp, time

def late(x):
    return jax.pure_callback(lambda x: time.sleep(0.05) or x, jax.typeof(x), x @ x)

x = jnp.eye(700)
for _ in range(3):
    x = lt.matmul(jax.jit(late)(x), x)
with jax.default_device(jax.devices("cpu")[0]):
    x, slow = jnp.eye(1000), jax.jit(lambda x: lt.matmul(x @ x @ x, x))
    for _ in range(5):
        slow(x @ x)
"""


def test_calls_under_way_hold_up_neither_a_call_nor_the_exit(jax, device):
    finished = run_python("-c", CALLS_UNDER_WAY, JAX_PLATFORMS=",".join({device: 1, "cpu": 1}))
    assert finished.returncode == 0, finished.stderr
