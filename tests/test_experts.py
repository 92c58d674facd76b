"""The values of grouped_linear and routed_linear, on every backend."""

import numpy as np
import pytest
from support.backends import Simulated
from support.experts import check
from support.inputs import EPILOGUES, laid_out, poisoned, scale_shape

import cublaslt_py as lt

pytestmark = pytest.mark.parametrize(
    "backend", ["host", "simulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)

E, N, K = 5, 80, 384


def choices(inputs, tokens, count=2, experts=E, dtype=np.int32):
    return inputs.generator.integers(0, experts, (tokens, count)).astype(dtype)


def layer(inputs, dtype="bf16", block=None, scale="bf16", zero=None, shape=(E, N, K)):
    made = inputs.weights(shape, dtype, block, scale, zero)
    del made["transpose_b"]
    return {"weight": made.pop("b"), **made}


FORMATS = {
    # x, its scales' block, and the arguments of `layer`
    "bf16": ("bf16", None, "bf16"),
    "fp16": ("fp16", None, "fp16"),
    "fp32": ("fp32", (1, None), "fp32", (1, None), "fp32"),
    "fp64": ("fp64", None, "fp64", (1, 32), "fp64"),
    "complex64": ("complex64", None, "complex64"),
    "complex128": ("complex128", None, "complex128"),
    "FP8 weights": ("bf16", None, "e4m3", (1, None), "fp32"),
    "FP8, tensor scales": ("e4m3", (None, None), "e5m2", (None, None), "fp32"),
    "FP8, row scales": ("e4m3", (1, None), "e4m3", (1, None), "fp32"),
    "FP8 blocks": ("e4m3", (1, 128), "e4m3", (128, 128), "fp32"),
    "MXFP8": ("e4m3", (1, 32), "e4m3", (1, 32), "e8m0"),
    "int8 by int8": ("int8", (1, None), "int8", (1, None), "fp32"),
    "int8 to int32": ("int8", None, "int8"),
    "uint8, a host zero": ("fp16", None, "uint8", (1, None), "fp16", 128),
    "int4": ("bf16", None, "int4", (1, 128), "bf16"),
    "AWQ": ("fp16", None, "uint4", (1, 128), "fp16", "uint4"),
    "uint4 in 32s": ("fp16", None, "uint4", (1, 32), "fp16", "uint8"),
    "fractional zeros": ("bf16", None, "uint4", (1, 64), "bf16", "bf16"),
    "a scale for each weight": ("bf16", None, "int8", (1, 1), "fp32", "int8"),
    "MXFP4": ("bf16", None, "fp4", (1, 32), "e8m0"),
    "NVFP4 by NVFP4": ("fp4", (1, 16), "fp4", (1, 16), "e4m3"),
}


def operands(inputs, name, rows):
    x_type, block, *weights = FORMATS[name]
    call = {"x": inputs.values((*rows, K), x_type), **layer(inputs, *weights)}
    if block:
        shape = (*rows, *scale_shape((1, K), block)[1:]) if block[0] else ()
        kind = weights[2] if weights[2] in ("e8m0", "e4m3") else "fp32"
        call["scale_a"] = inputs.scales(shape, kind, 1 / 64 if x_type == "int8" else 1)
    return call


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_on_a_row_for_each_token(backend, inputs, name):
    check(backend, experts=choices(inputs, 37), **operands(inputs, name, (37,)))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_combined(backend, inputs, name):
    if isinstance(backend, Simulated) and name not in ("fp16", "FP8 blocks", "complex64"):
        pytest.skip("the steps are the same for the others, and compiling them takes long")
    weights = inputs.values((5, 3), "fp32")
    check(backend, experts=choices(inputs, 5, 3), combine=weights, **operands(inputs, name, (5, 3)))


@pytest.mark.parametrize("name", ["bf16", "fp32", "FP8 blocks", "int8 by int8", "AWQ"])
def test_groups(backend, inputs, name):
    check(backend, offsets=np.int32([3, 3, 70, 71, 99]), **operands(inputs, name, (100,)))


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_the_whole_formula(backend, inputs, epilogue):
    n = 2 * 67 if epilogue == "geglu" else 2 * 72
    check(
        backend,
        x=inputs.values((21, K), "bf16"),
        experts=choices(inputs, 21, dtype=np.int64),
        **layer(inputs, "int8", (1, None), "fp32", shape=(E, n, K)),
        bias=inputs.values((E, n), "fp32"),
        epilogue=epilogue,
        scale_a=inputs.scales((21, 1)),
        dq_scale=inputs.scales(E, around=1 / 16),
        alpha=0.5,
        scale_out=inputs.scales(()),
    )


@pytest.mark.parametrize("shape", [(), (E,), (E, 1), (E, N), (E, 1, 1), (E, N, 1)], ids=str)
def test_the_shapes_of_scale_b(backend, inputs, shape):
    weights = {"scale_b": inputs.scales(shape), "zero_b": inputs.zeros(shape, "int8", "int8")}
    x, ids = inputs.values((3, K), "fp16"), choices(inputs, 3)
    check(backend, x=x, experts=ids, **layer(inputs, "int8"), **weights, out_dtype="fp32")


@pytest.mark.parametrize("out_dtype", ["fp32", "fp64", "e4m3", "int8"])
def test_the_type_of_a_combined_result(backend, inputs, out_dtype):
    call = operands(inputs, "bf16", (9,)) | {"combine": inputs.values((9, 10), "bf16")}
    check(backend, experts=choices(inputs, 9, 10), out_dtype=out_dtype, **call)


def test_parts_that_overflow_float16_may_cancel(backend):
    weight = np.full((2, 16, 64), 32, np.float16)
    weight[1, :, 0] = 31
    x, ids = np.full((1, 64), 64, np.float16), np.int32([[0, 1]])
    call = {"combine": np.float32([[1, -1]]), "out": poisoned((1, 16), "fp16")}
    backend.run({"x": x, "weight": weight, "experts": ids, **call}, function=lt.routed_linear)
    assert (call["out"] == 64).all()


@pytest.mark.parametrize(
    "ends",
    [
        (0, 8, 8, 8, 40),
        (0,) * 5,
        (9, 4, -3, 20, 12),
        (10, 65, 30, 2**40, 64),
        (-(2**40), 2**32 + 1, 0, 0, 0),
    ],
    ids=["empty groups", "all 0", "falling", "past M", "past int32"],
)
def test_any_ends_are_clamped_and_later_rows_are_0(backend, inputs, ends):
    call = operands(inputs, "bf16", (64,)) | {"bias": inputs.values((E, N), "bf16")}
    out = check(backend, offsets=np.int64(ends), **call)
    assert not out[max(ends) :].any()


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("tokens", [4, 50])
def test_bad_ids_and_padding_tokens_give_zeros(backend, inputs, tokens, combined):
    call = operands(inputs, "bf16", (tokens,)) | {"bias": inputs.values((E, N), "bf16")}
    ids = choices(inputs, tokens, 4, dtype=np.int64)
    ids[0], ids[1], ids[2, ::2] = (-1, E, 2**40, -(2**40)), -1, 2**32 + 1
    call["x"][1] = np.nan
    if combined:
        call["combine"] = inputs.values(ids.shape, "fp32")
        call["combine"][1] = np.nan
    out = check(backend, experts=ids, **call)
    assert not out[:2].any() and out[3].all()


@pytest.mark.parametrize("tokens", [16, 2100])
def test_every_token_to_one_expert_twice(backend, inputs, tokens):
    call = {"x": inputs.values((tokens, 64), "bf16"), **layer(inputs, shape=(E, 16, 64))}
    check(backend, experts=np.full((tokens, 2), 3, np.int32), **call)


@pytest.mark.parametrize("combined", [False, True])
def test_a_wide_layer_with_busy_experts_has_its_rows_copied(backend, inputs, combined):
    rows = (230, 2) if combined else (230,)
    call = {"x": inputs.values((*rows, 72), "bf16"), **layer(inputs, shape=(2, 4096, 72))}
    call |= {"experts": choices(inputs, 230, 2, 3), "scale_a": inputs.scales((*rows, 1))}
    check(backend, **call, **{"combine": inputs.values((230, 2))} if combined else {})
    assert backend.provider != "tile" or backend.steps[0].copy


@pytest.mark.parametrize("width", [256, 200])
def test_a_gate_on_fp8_blocks_with_busy_experts(backend, inputs, width):
    call = operands(inputs, "FP8 blocks", (4000,))
    call |= layer(inputs, "e4m3", (128, 128), "fp32", shape=(20, 2 * width, K))
    ids = (20 * inputs.generator.random((4000, 1)) ** 2).astype(np.int32)
    check(backend, experts=ids, epilogue="swiglu", **call)


@pytest.mark.parametrize(("n", "out_dtype"), [(2432, "bf16"), (2349, "fp16"), (2440, "e4m3")])
def test_busy_experts_on_fp8_blocks_with_the_whole_formula(backend, inputs, n, out_dtype):
    call = operands(inputs, "FP8 blocks", (500,))
    call |= layer(inputs, "e5m2", (128, 128), "fp32", shape=(3, n, K))
    call |= {"bias": inputs.values((3, n)), "dq_scale": inputs.scales(3), "out_dtype": out_dtype}
    check(backend, experts=choices(inputs, 500, 2, 4), epilogue="relu", **call)
    if isinstance(backend, Simulated):
        assert backend.launches[1].parameters["SWAPPED"]


@pytest.mark.parametrize("experts", [1, 60, 512, 4096])
def test_any_number_of_experts(backend, inputs, experts):
    call = {"x": inputs.values((130, 64), "bf16"), **layer(inputs, shape=(experts, 16, 64))}
    check(backend, experts=choices(inputs, 130, 2, experts), **call)
    check(backend, offsets=np.sort(choices(inputs, 1, experts, 131)[0]), **call)


@pytest.mark.parametrize(
    ("tokens", "count", "shape"),
    [(0, 2, (E, N, K)), (3, 0, (E, N, K)), (3, 2, (0, N, K)), (3, 2, (E, 0, K)), (3, 2, (E, N, 0))],
    ids=["tokens", "choices", "experts", "N", "K"],
)
def test_an_empty_axis(backend, inputs, tokens, count, shape):
    call = {"x": inputs.values((tokens, shape[2]), "bf16"), **layer(inputs, shape=shape)}
    call["bias"], ids = inputs.values(shape[:2], "bf16"), choices(inputs, tokens, count)
    check(backend, experts=ids, **call)
    check(backend, experts=ids, combine=inputs.values(ids.shape, "fp32"), **call)
    check(backend, offsets=np.full(shape[0], 2, np.int32), **call)


LAYOUTS = {
    "padded": {"padding": 8},
    "unaligned": {"offset": 1, "padding": 3},
    "column-major": {"column_major": True},
    "stepped and flipped": {"step": 2, "flipped": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("combined", [False, True])
def test_layouts_of_all_but_the_weights(backend, inputs, layout, combined):
    call = operands(inputs, "FP8, row scales", (19, 3))
    call |= {"experts": choices(inputs, 19, 3, E + 1), "bias": inputs.values((E, N), "bf16")}
    call["out"] = poisoned((19, N) if combined else (19, 3, N), "bf16")
    if combined:
        call["combine"] = inputs.values((19, 3), "fp16")
    arrays = {name: laid_out(x, **LAYOUTS[layout]) for name, x in call.items() if name != "weight"}
    check(backend, **call | arrays)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_the_weights(backend, inputs, layout):
    call = operands(inputs, "bf16", (19,))
    call["weight"] = laid_out(call["weight"], **LAYOUTS[layout])
    check(backend, experts=choices(inputs, 19), **call)


@pytest.mark.parametrize(("n", "k"), [(1, 8), (33, 72), (264, 100), (7, 3)])
def test_odd_sizes(backend, inputs, n, k):
    x, weight = inputs.values((40, k), "fp16"), inputs.values((E, n, k), "fp16")
    weight = laid_out(weight, padding=-k % 8)
    check(backend, x=x, weight=weight, experts=choices(inputs, 40, 1, E + 1))


def test_a_transposed_x(backend, inputs):
    call = operands(inputs, "FP8 blocks", (20,))
    call |= {"x": call["x"].T.copy(), "scale_a": call["scale_a"].T.copy(), "transpose_a": True}
    check(backend, experts=choices(inputs, 20), **call)


def test_out_may_be_x(backend, inputs):
    x = inputs.values((40, 64), "bf16")
    call = {"experts": choices(inputs, 40), "combine": inputs.values((40, 2), "fp32")}
    check(backend, x=x, out=x, **layer(inputs, shape=(E, 64, 64)), **call)
