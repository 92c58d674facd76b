"""vmap, scan, grad and shard_map around a call."""

import functools

import numpy as np
import pytest
from support.inputs import EPILOGUES
from support.reference import assert_within, expect
from support.traced import EXPECTED, made, primitives, split

import cublaslt_py as lt

X, W = ((8, 64), "bf16"), ((64, 16), "bf16")
VECTOR, STACK = ((64,), "bf16"), ((3, 64, 16), "bf16")
PRODUCT = {"a": X, "b": W}
CODES = {"a": X, "b": ((16, 64), "uint8"), "transpose_b": True}
TERMS = PRODUCT | {"bias": ((16,), "bf16"), "dq_scale": ((), "fp32"), "epilogue": "geglu"}
EXPERTS = {"x": X, "weight": ((3, 16, 64), "bf16")}
ROUTED = EXPERTS | {"experts": ((8, 2), 4), "combine": ((8, 2), "fp32")}
GROUPED = EXPERTS | {"offsets": ((3,), 11)}
IMAGES = {"x": ((2, 4, 6), "fp16"), "weight": ((8, 4, 3), "fp16")}
ONE, BY_ROW, BY_COLUMN, BLOCKS = (((*x,), "fp32") for x in ((), (8, 1), (16,), (16, 2)))

# The function, one example's call, the arguments that are mapped, and whether that needs a loop.
# fmt: off
MAPS = [
    (lt.matmul, PRODUCT, "a", False),
    (lt.matmul, PRODUCT, "b", False),
    (lt.matmul, PRODUCT, "a b", False),
    (lt.matmul, {"a": X, "b": STACK}, "a", False),
    (lt.matmul, {"a": ((3, 64, 8), "bf16"), "b": W, "transpose_a": True}, "b", False),
    (lt.matmul, {"a": VECTOR, "b": W, "transpose_a": True, "scale_a": ONE}, "a scale_a", False),
    (lt.matmul, {"a": VECTOR, "b": STACK, "addend": ((3, 16), "bf16")}, "a", False),
    (lt.matmul, {"a": X, "b": VECTOR}, "b", True),
    (lt.matmul, TERMS | {"beta": 0}, "a b bias dq_scale", False),
    (lt.matmul, TERMS, "bias", False),
    (lt.matmul, TERMS | {"addend": BY_ROW, "beta": 2}, "addend", False),
    (lt.matmul, TERMS | {"addend": BY_ROW}, "bias", True),
    (lt.matmul, TERMS | {"scale_a": 2.0}, "dq_scale", True),
    (lt.matmul, PRODUCT | {"scale_out": ONE}, "a scale_out", True),
    (lt.matmul, PRODUCT | {"scale_b": BY_COLUMN}, "scale_b", False),
    (lt.matmul, CODES | {"scale_b": BY_COLUMN, "zero_b": ((16,), "uint8")}, "b scale_b", False),
    (lt.matmul, CODES | {"scale_b": BLOCKS, "zero_b": ((), "uint8")}, "zero_b", False),
    (lt.matmul, CODES | {"scale_b": BLOCKS, "zero_b": 128}, "b scale_b", False),
    (lt.matmul, CODES | {"scale_b": BY_COLUMN, "zero_b": ((16,), "uint4")}, "scale_b", False),
    (lt.matmul, CODES | {"zero_b": ((), "uint8")}, "zero_b", True),
    (lt.routed_linear, ROUTED | {"scale_a": BY_ROW}, "x experts combine", False),
    (lt.routed_linear, ROUTED | {"x": ((8, 2, 64), "bf16"), "scale_a": ONE}, "scale_a", False),
    (lt.routed_linear, ROUTED, "weight", True),
    (lt.grouped_linear, GROUPED, "x offsets", False),
    (lt.grouped_linear, GROUPED, "x", False),
    (lt.grouped_linear, GROUPED, "offsets weight", True),
    (lt.conv, IMAGES | {"addend": ((2, 1, 4), "fp16")}, "x", False),
    (lt.conv, IMAGES | {"x": ((4, 6), "fp16"), "addend": ((8, 1), "fp16")}, "x addend", False),
    (lt.conv, IMAGES, "x weight", True),
]
# fmt: on


def case_id(value):
    return value if isinstance(value, str) else getattr(value, "__name__", "")


# The rules are the same on any device, so a GPU runs one case in three, and the first three.
ON_DEVICES = [("cpu", *case) for case in MAPS] + [
    pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in MAPS[:3] + MAPS[3::3]
]


@pytest.mark.parametrize(("device", "function", "call", "names", "loops"), ON_DEVICES, ids=case_id)
def test_vmap_equals_a_loop(jax, jax_device, inputs, function, call, names, loops):
    shared = made(inputs, call)
    examples = [shared | made(inputs, {x: call[x] for x in names.split()}) for _ in range(10)]
    of_arrays, arrays = split(function, shared)
    stacked = {x: np.stack([example[x] for example in examples], -1) for x in names.split()}
    mapped = jax.vmap(lambda own, others: of_arrays(others | own), in_axes=(-1, None))
    traced = jax.jit(mapped).trace(stacked, arrays)
    used = primitives(traced.jaxpr)
    assert (used.count("cublaslt_py"), "scan" in used) == (not loops, loops)
    results = np.asarray(traced.lower().compile()(stacked, arrays))
    for result, example in zip(results, examples, strict=True):
        assert_within(result, *EXPECTED[function](example))


@pytest.mark.parametrize(
    ("shape", "block", "scale"),
    [
        ((2, 3, 32), None, None),
        ((32,), (1, 16), None),
        ((), None, None),
        ((2, 3, 32), None, (3, 1)),
    ],
    ids=str,
)
def test_vmap_quantizes_each_example_by_itself(jax, jax_device, inputs, shape, block, scale):
    def quantize(x, scale):
        return lt.quantize(x, "int8", block=block, scale=scale)

    x, scales = inputs.values((4, *shape), "fp32"), scale and inputs.scales((4, *scale), around=0.1)
    results = jax.jit(jax.vmap(quantize))(x, scales)
    for i in range(4):
        expected = quantize(x[i, ...], scale and scales[i])
        assert all(np.array_equal(y[i], z) for y, z in zip(results, expected, strict=True))


def test_vmap_nests_and_needs_no_jit(jax, jax_device, inputs):
    x, w = inputs.values((3, 64), "bf16"), inputs.values((2, 16, 64), "bf16")
    each_with_each = jax.vmap(jax.vmap(lt.linear, (0, None)), (None, 0))
    assert_within(np.asarray(each_with_each(x, w)), *expect(x, w, transpose_b=True))
    assert each_with_each(x[:0], w).shape == (2, 0, 16)


def test_scan_over_stacked_layers(jax, jax_device, inputs):
    def layer(x, arrays):
        y = lt.linear(x, arrays[0], scale_b=arrays[1], epilogue="silu")
        return y, y

    x = inputs.values((3, 66), "bf16")  # so that most layers do not start at a multiple of 16 bytes
    stacked = inputs.values((4, 66, 66), "e4m3"), inputs.scales((4, 66), around=0.2)
    _, results = jax.jit(functools.partial(jax.lax.scan, layer))(x, stacked)
    for y, w, scale in zip(np.asarray(results), *stacked, strict=True):
        assert_within(y, *expect(x, w, transpose_b=True, scale_b=scale, epilogue="silu"))
        x = y


def assert_derivatives(jax, call, dtype="fp32", tolerance=1e-4):
    """Along a random direction, beside central differences of the float64 reference."""
    of_arrays, arrays = split(lt.matmul, call)
    generator = np.random.default_rng(1)
    direction = {name: generator.normal(size=x.shape).astype(x.dtype) for name, x in arrays.items()}

    def moved(step):
        wide = np.result_type(np.float64, np.complex64 if "complex" in dtype else np.float64)
        changed = {x: arrays[x].astype(wide) + step * direction[x].astype(wide) for x in arrays}
        return expect(**call | changed | {"out_dtype": None})[0]

    @jax.jit
    def both_modes(arrays, direction):
        result, pull_back = jax.vjp(of_arrays, arrays)
        return result, jax.jvp(of_arrays, (arrays,), (direction,))[1], pull_back(result)[0]

    slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
    result, forward, backward = jax.device_get(both_modes(arrays, direction))
    assert_within(result, *expect(**call))
    assert np.abs(forward - slope).max() <= tolerance * np.abs(slope).max()
    assert {x: y.dtype for x, y in backward.items()} == {x: y.dtype for x, y in arrays.items()}
    along = sum((backward[x].astype(slope.dtype) * direction[x]).sum() for x in arrays)
    assert abs(along - (result * slope).sum()) <= tolerance * np.abs(result * slope).sum()


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_gradients_of_the_whole_formula(jax, inputs, epilogue):
    shapes = {"a": (2, 5, 7), "b": (6, 7), "bias": (1, 6), "addend": (5, 1), "dq_scale": ()}
    call = made(inputs, {name: (shape, "fp32") for name, shape in shapes.items()})
    call |= {"scale_out": inputs.scales((1,)), "alpha": 0.5, "beta": -2, "scale_a": 1.5}
    with jax.default_device(jax.devices("cpu")[0]):
        assert_derivatives(jax, call | {"transpose_b": True, "epilogue": epilogue})


@pytest.mark.parametrize(
    ("a", "b", "dtype", "options"),
    [
        ((7,), (2, 7, 6), "fp32", {"transpose_a": True}),
        ((7, 5), (7,), "fp32", {"transpose_a": True, "bias": ((1,), "fp32")}),
        ((5, 7), (7, 6), "complex64", {"alpha": 1j}),
        ((32, 64), (64, 16), "bf16", {"epilogue": "gelu", "out_dtype": "fp32"}),
    ],
    ids=str,
)
def test_gradients_of_other_operands(jax, jax_device, inputs, a, b, dtype, options):
    call = made(inputs, {"a": (a, dtype), "b": (b, dtype), **options})
    assert_derivatives(jax, call, dtype, 2e-2 if dtype == "bf16" else 1e-4)


def test_float16_gradients_have_the_range_of_their_result(jax, jax_device):
    def total(a, factor):
        return lt.matmul(a, b, dq_scale=factor).astype("float32").sum()

    b = np.full((256, 2), 20, "float16")
    for_a, for_factor = jax.jit(jax.grad(total, (0, 1)))(b.T, np.float32(2**-10))
    assert (np.unique(for_a), for_factor) == (40 / 2**10, 4 * 256 * 400)


def test_a_gradient_through_vmap_with_a_scale_for_each_example(jax, inputs):
    def gradients(layer):
        return jax.grad(lambda x: (jax.vmap(layer, (0, 0, None))(*x) ** 2).sum())(arrays)

    arrays = [inputs.values(shape, "fp32") for shape in ((3, 4), (3,), (4, 5))]
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("raise"):
        ours = gradients(lambda x, scale, w: lt.matmul(x, w, dq_scale=scale, bias=w[0]))
        expected = gradients(lambda x, scale, w: x @ w * scale + w[0])
    assert all(np.allclose(x, y, 1e-4, 1e-4) for x, y in zip(ours, expected, strict=True))


def test_transposing_a_call_is_refused(jax):
    w = np.ones((4, 4), "f")
    with pytest.raises(lt.NotSupportedError, match=r"jax\.vjp"):
        jax.linear_transpose(lambda x: lt.matmul(x, w), w)(w)


def test_gradients_compose(jax, inputs):
    def derivatives(layer):
        def loss(w, x):
            return (layer(x, w) ** 2).sum()

        return jax.jit(jax.vmap(jax.hessian(jax.checkpoint(loss)), (None, 0)))(w, x)

    x, w = inputs.values((4, 3), "fp32"), inputs.values((2, 3), "fp32")
    with jax.default_device(jax.devices("cpu")[0]):
        ours = derivatives(functools.partial(lt.linear, epilogue="silu"))
        assert np.allclose(ours, derivatives(lambda x, w: jax.nn.silu(w @ x)), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("function", "call", "reason"),
    [
        (lt.matmul, CODES, "b is uint8"),
        (lt.matmul, PRODUCT | {"out_dtype": "e4m3"}, "out is float8_e4m3fn"),
        (lt.matmul, PRODUCT | {"scale_b": BY_COLUMN}, "scale_b has more than one value"),
        (lt.conv, IMAGES, "only matmul and linear"),
        (lt.routed_linear, ROUTED, "only matmul and linear"),
        (lambda x: lt.quantize(x, "fp8")[1], {"x": X}, "only matmul and linear"),
    ],
    ids=case_id,
)
def test_other_gradients_are_refused_by_name(jax, inputs, function, call, reason):
    of_arrays, arrays = split(function, made(inputs, call))
    name = next(iter(arrays))

    def loss(x, through):
        return of_arrays({name: through(x)}).astype("float32").sum()

    with pytest.raises(lt.NotSupportedError, match=f"no gradient, as {reason}"):
        jax.eval_shape(jax.grad(functools.partial(loss, through=lambda x: x)), arrays[name])
    stopped = jax.grad(functools.partial(loss, through=jax.lax.stop_gradient))
    assert jax.eval_shape(stopped, arrays[name]).shape == arrays[name].shape


def mesh_of(jax, device, kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    return jax.sharding.Mesh(np.array(jax.devices(device)[:2]), ("x",), axis_types=kinds)


def sharded(jax, mesh, values, *axes):
    return jax.device_put(
        values, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shard_map_leaves_each_shard_on_its_device(jax, device, inputs, kind):
    mesh, spec = mesh_of(jax, device, kind), jax.sharding.PartitionSpec
    x, w = inputs.values((8, 64), "bf16"), inputs.values((64, 10), "bf16")
    arguments = sharded(jax, mesh, x, "x"), sharded(jax, mesh, w)
    layer = functools.partial(lt.matmul, epilogue="swiglu")
    by_rows = jax.shard_map(layer, mesh=mesh, in_specs=(spec("x"), spec()), out_specs=spec("x"))
    compiled = jax.jit(by_rows).lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    for result in (compiled(*arguments), by_rows(*arguments)):
        shards = result.addressable_shards
        assert [shard.device for shard in shards] == list(mesh.devices)
        for shard, rows in zip(shards, np.split(x, mesh.size), strict=True):
            assert_within(np.asarray(shard.data), *expect(rows, w, epilogue="swiglu"))


def test_a_tensor_parallel_block_and_its_gradients(jax, inputs):
    def block(linear, x, up, down):
        return linear(jax.nn.relu(linear(x, up)), down)

    def parallel(*arrays):
        return jax.lax.psum(block(lt.linear, *arrays), "x")

    def value_and_gradients(function):
        return jax.jit(jax.value_and_grad(lambda x: (function(*x) ** 2).sum()))(arrays)

    spec = jax.sharding.PartitionSpec
    arrays = [inputs.values(shape, "fp32") for shape in ((4, 6), (8, 6), (5, 8))]
    specs = {"in_specs": (spec(), spec("x"), spec(None, "x")), "out_specs": spec()}
    with jax.default_device(jax.devices("cpu")[0]):
        ours = value_and_gradients(jax.shard_map(parallel, mesh=mesh_of(jax, "cpu"), **specs))
        expected = value_and_gradients(functools.partial(block, lambda x, w: x @ w.T))
    for x, y in zip(*map(jax.tree.leaves, (ours, expected)), strict=True):
        assert np.allclose(x, y, 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("jitted", [False, True])
def test_sharded_arrays_are_never_gathered(jax, kind, jitted):
    a = sharded(jax, mesh_of(jax, "cpu", kind), np.ones((4, 4), "f"), "x")
    with pytest.raises(lt.ArgumentError, match=r"sharded.*jax\.shard_map"):
        (jax.jit(lt.matmul) if jitted else lt.matmul)(a, a)


def test_an_axis_that_shard_map_leaves_automatic_is_refused(jax):
    mesh = jax.sharding.Mesh(np.array([jax.devices("cpu")[:2]]), ("y", "x"))
    whole = jax.sharding.PartitionSpec()
    partly = jax.shard_map(lt.matmul, mesh=mesh, in_specs=whole, out_specs=whole, axis_names={"y"})
    a = sharded(jax, mesh, np.ones((4, 4), "f"), "x")
    with pytest.raises(lt.ArgumentError, match="sharded over 2 devices"):
        jax.jit(partly)(a, a)
