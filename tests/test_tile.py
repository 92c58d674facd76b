"""The kernel for any number of rows on Hopper: what it computes."""

from dataclasses import replace

import numpy as np
import pytest
from support.backends import Gpu, Simulated
from support.inputs import DTYPES, EPILOGUES, laid_out, poisoned, scale_shape
from support.reference import widen

from cublaslt_py._providers.tile.settings import Settings
from cublaslt_py._providers.tile.table import TileTable


@pytest.fixture
def check_tile(backend):
    if not backend.is_hopper:
        pytest.skip("the tile kernel needs Hopper")
    return lambda x, **call: backend.check(x, provider="tile", **call)


def beside_nans(array):
    return laid_out(array, offset=32, padding=32 + -array.shape[-1] % 32)


@pytest.mark.parametrize(
    ("x_type", "weight_type", "block", "scale_type", "zero"),
    [
        ("fp16", "fp16", None, None, None),
        ("bf16", "bf16", (1, 64), "fp32", None),
        ("bf16", "int8", (1, None), "bf16", None),
        ("fp16", "uint8", (1, None), "fp16", "uint8"),
        ("bf16", "uint8", (1, 32), "fp32", 127.5),
        ("fp16", "e5m2", (None, None), "fp32", None),
        ("bf16", "e4m3", (128, 128), "fp32", None),
        ("fp16", "e4m3", (1, 32), "e8m0", None),
        ("fp16", "fp4", (1, 16), "e4m3", None),
        ("bf16", "fp4", (1, 32), "e8m0", None),
        ("bf16", "int4", (1, 128), "bf16", None),
        ("fp16", "int4", (1, 256), "fp16", "int8"),
        ("bf16", "uint4", (1, 64), "bf16", "bf16"),
        ("bf16", "uint4", (1, 16), "bf16", "uint4"),
        ("fp16", "uint4", (64, 64), "fp32", 8),
        ("fp16", "uint4", (1, 64), "fp16", "fp16"),
        ("fp16", "int4", (1, 128), "fp16", "int32"),
        ("fp16", "uint8", (1, None), "fp32", 127.3),
    ],
    ids=str,
)
def test_weights_of_every_kind(check_tile, inputs, x_type, weight_type, block, scale_type, zero):
    for m, n, k in ((33, 72, 2752), (97, 137, 362)):
        weights = inputs.weights((n, k), weight_type, block, scale_type, zero)
        weights["b"] = beside_nans(weights["b"])
        check_tile(beside_nans(inputs.values((m, k), x_type)), **weights, alpha=0.125)


@pytest.mark.parametrize(
    ("x_type", "weight_type", "x_block", "weight_block", "precision"),
    [
        ("e4m3", "e4m3", (1, 128), (128, 128), "default"),
        ("e4m3", "e4m3", (128, 128), (1, 128), "default"),
        ("e5m2", "e4m3", (1, 32), (1, 32), "default"),
        ("e4m3", "e5m2", (1, None), (1, None), "default"),
        ("e5m2", "e5m2", (None, None), (None, None), "fast"),
        ("int8", "int8", (1, None), (1, None), "default"),
        ("int8", "int8", (1, 256), (1, 64), "default"),
        ("bf16", "int4", (1, 128), (1, 32), "default"),
    ],
    ids=str,
)
def test_scaled_rows(check_tile, inputs, x_type, weight_type, x_block, weight_block, precision):
    for m, n, k, epilogue in ((257, 264, 1040, None), (33, 2 * 200, 416, "swiglu")):
        x, weights = (
            inputs.values((m, k), x_type),
            inputs.weights((n, k), weight_type, weight_block),
        )
        weights["b"] = beside_nans(weights["b"])
        scale_a = inputs.scales(scale_shape((m, k), x_block), around=1 / 64)
        options = {"epilogue": epilogue, "precision": precision, "out_dtype": "bf16"}
        check_tile(beside_nans(x), **weights, scale_a=scale_a, **options)


@pytest.mark.parametrize("epilogue", [None, "swiglu"])
@pytest.mark.parametrize(
    ("m", "n", "k", "group"), [(33, 4612, 2752, 64), (97, 72, 10944, 128), (257, 4612, 2752, 128)]
)
def test_edges(check_tile, inputs, m, n, k, group, epilogue):
    weights = inputs.weights((n, k), "uint4", (1, group), zero="uint8")
    weights |= {name: beside_nans(weights[name]) for name in ("b", "scale_b", "zero_b")}
    out = beside_nans(poisoned((m, n // 2 if epilogue else n), "bf16"))
    check_tile(beside_nans(inputs.values((m, k), "bf16")), **weights, epilogue=epilogue, out=out)


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_everything_is_fused(backend, check_tile, inputs, epilogue):
    weights = inputs.weights((2 * 76, 512), "int8", (1, None))
    terms = {"bias": inputs.values(152, "fp32"), "addend": inputs.values((70, 152), "bf16")}
    factors = {"alpha": 0.1, "beta": -2, "dq_scale": inputs.scales(()), "scale_out": 0.5}
    x, scale_a = inputs.values((70, 512), "bf16"), inputs.scales((70, 1))
    check_tile(x, **weights, scale_a=scale_a, epilogue=epilogue, **terms, **factors)
    assert (backend.kinds, backend.scratch_bytes) == (["tile"], 0)


@pytest.mark.parametrize("out_type", ["fp32", "fp16", "e4m3", "int8"])
@pytest.mark.parametrize("layout", [{}, {"column_major": True, "offset": 1, "padding": 3}], ids=str)
def test_output_casts_into_any_layout(check_tile, inputs, out_type, layout):
    out = laid_out(poisoned((40, 52), out_type), **layout)
    weights = inputs.weights((52, 512), "int4", (1, 128))
    check_tile(inputs.values((40, 512), "bf16"), **weights, out=out)


@pytest.fixture
def pin_persistent(monkeypatch):
    """Fixes the setting, and the number of clusters as a function of the usual one."""

    def pin(tile, clusters, share=1):
        algo, launch = Settings(*tile, share=share, persistent=True).algo, TileTable.launch

        def on_fewer_blocks(table, algo):
            algo, launched = launch(table, algo)
            blocks = clusters(launched.grid[0] // share) * share
            return algo, replace(launched, grid=(blocks, 1, 1))

        monkeypatch.setattr(TileTable, "suggestions", lambda table: iter([algo]))
        monkeypatch.setattr(TileTable, "launch", on_fewer_blocks)

    return pin


@pytest.mark.parametrize(
    ("tile", "out_type", "layout", "width", "epilogue"),
    [
        ((256, 2, 1, 64), "bf16", {}, 328, None),
        ((96, 2, 2, 128), "fp16", {"offset": 8, "padding": 16}, 328, "swiglu"),
        ((160, 3, 1, 128), "bf16", {"offset": 3, "padding": 2}, 323, "relu"),
        ((80, 1, 1, 128), "fp16", {"offset": 1}, 321, "geglu"),
        ((48, 2, 2, 128), "fp32", {"offset": 1, "padding": 2}, 327, None),
        ((64, 4, 1, 128), "fp32", {}, 324, "swiglu"),
        ((8, 2, 1, 128), "bf16", {"column_major": True, "padding": 3}, 330, "gelu"),
        ((112, 2, 1, 128), "e4m3", {}, 336, "swiglu"),
        ((32, 2, 1, 128), "int8", {"offset": 5, "padding": 4}, 329, None),
    ],
    ids=str,
)
def test_a_block_writes_one_tile_while_it_multiplies_the_next(
    pin_persistent, check_tile, inputs, tile, out_type, layout, width, epilogue
):
    pin_persistent(tile, lambda usual: 2)
    m, n = 301, width * (2 if epilogue in ("swiglu", "geglu") else 1)
    call = inputs.weights((n, 384), "int4", (1, None))
    call |= {"bias": inputs.values(n, "fp32"), "addend": inputs.values((2, m, n), "bf16")}
    call |= {"scale_a": inputs.scales((2, m, 1), "fp16"), "alpha": 0.1, "epilogue": epilogue}
    out = laid_out(poisoned((2, m, width), out_type), **layout)
    check_tile(inputs.values((2, m, 384), "bf16"), **call, out=out)


@pytest.mark.parametrize("left", [1, 3])
@pytest.mark.parametrize(
    ("tile", "share", "scale_type", "out_type", "epilogue"),
    [
        ((128, 2, 1, 128), 2, "fp64", "bf16", None),
        ((96, 3, 1, 128), 2, "fp32", "e4m3", "swiglu"),
        ((64, 4, 1, 128), 1, "bf16", "fp32", "gelu"),
    ],
    ids=str,
)
def test_idle_blocks_share_the_last_tiles(
    pin_persistent, check_tile, inputs, tile, share, scale_type, out_type, epilogue, left
):
    pin_persistent(tile, lambda usual: usual - left, share)
    call = inputs.weights((1064, 384), "int8", (1, None))
    call |= {"scale_a": inputs.scales((401, 1), scale_type), "out_dtype": out_type}
    check_tile(inputs.values((401, 384), "bf16"), **call, alpha=0.1, epilogue=epilogue)


@pytest.mark.parametrize("shared", ["nothing", "a", "b"])
@pytest.mark.parametrize("batch", [(3,), (2, 3)], ids=str)
def test_batches(check_tile, inputs, batch, shared):
    call = inputs.weights((*batch, 72, 256), "uint4", (1, 128), zero="uint8")
    call["a"] = inputs.values((*batch, 20, 256), "bf16")
    if shared in call:
        call[shared] = call[shared][(0,) * len(batch)]
    out = poisoned((*batch[::-1], 20, 72), "bf16").swapaxes(0, len(batch) - 1)
    check_tile(call.pop("a"), **call, out=out)


@pytest.mark.parametrize(
    "layout", [{"offset": 1}, {"column_major": True}, {"flipped": True}], ids=str
)
def test_rows_that_the_copy_engine_cannot_read_are_packed(backend, check_tile, inputs, layout):
    x = laid_out(inputs.values((40, 256), "bf16"), **layout)
    check_tile(x, **inputs.weights((72, 256), "int4", (1, 128)))
    assert (backend.kinds, backend.scratch_bytes) == (["pack", "tile"], x.nbytes)


@pytest.mark.parametrize("weight_type", ["e4m3", "int8", "fp4", "int4"])
@pytest.mark.parametrize("m", [1, 40, 130, 1000])
def test_weights_are_never_dequantized_into_scratch(inputs, weight_type, m):
    backend, weights = Simulated(), inputs.weights((256, 512), weight_type, (1, 128))
    backend.check(inputs.values((m, 512), "bf16"), **weights)
    assert backend.scratch_bytes == 0


def test_scales_past_float16_do_not_overflow(check_tile):
    x, weight = np.full((40, 256), 2.0**-14, "e"), np.full((64, 256), 7, DTYPES["int4"])
    result = check_tile(x, b=weight, transpose_b=True, scale_b=np.full((64, 2), 2.0**15, "e"))
    assert (result == 256 * 14).all()


@pytest.mark.parametrize("tile", [None, (48, 2, 2, 128)], ids=str)
@pytest.mark.parametrize(("zero", "group"), [(None, 32), (255, 128), ("uint8", 64)])
def test_huge_float16_scales_spoil_no_tiny_ones_beside_them(
    pin_persistent, check_tile, inputs, zero, group, tile
):
    if tile:
        pin_persistent(tile, lambda usual: 1)
    weights = inputs.weights((136, 1024), "uint4" if zero else "int4", (1, group), "fp16", zero)
    weights["scale_b"] = inputs.scales((136, 1024 // group), "fp16", around=2.0**-14)
    weights["scale_b"][::7, 1], weights["scale_b"][3, 2], weights["scale_b"][70, 6] = (
        9e3,
        65504,
        -3e4,
    )
    x = inputs.values((70, 1024))
    x[:, group : 3 * group] *= 2.0**-12
    x[:, 6 * group : 7 * group] *= 2.0**-12
    x[::2, group : 3 * group] = 0
    assert np.isfinite(check_tile(x, **weights, alpha=1 / 16)).all()


@pytest.mark.parametrize("zero", [None, "uint8", "fp16"])
@pytest.mark.parametrize("scale", [2.0**-20, 0.01, 300])
def test_float16_scales_of_any_size(check_tile, inputs, scale, zero):
    weights = inputs.weights((136, 512), "uint4", (1, 128), zero=zero)
    weights["scale_b"] = inputs.scales((136, 4), "fp16", around=scale)
    check_tile(inputs.values((70, 512)), **weights, alpha=0.01 / scale)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 2048])
@pytest.mark.parametrize(
    ("x_type", "weight_type", "scale_type", "group"),
    [
        ("bf16", "e4m3", None, None),
        ("fp16", "e5m2", None, None),
        ("bf16", "e5m2", None, None),
        ("bf16", "fp4", "e4m3", 16),
        ("fp16", "fp4", "e4m3", 16),
        ("bf16", "fp4", "e8m0", 32),
    ],
    ids=str,
)
def test_every_byte_means_the_same_on_every_route(x_type, weight_type, scale_type, group, m):
    """Each weight row has one value, so that a NaN spoils no other."""
    codes = np.arange(4096) % (16 if group else 256)
    weight = np.zeros((4096, 128), np.uint8)
    weight[np.arange(4096), np.arange(4096) % 127] = codes
    call = {"a": np.ones((m, 128), DTYPES[x_type]), "b": weight.view(DTYPES[weight_type])}
    with np.errstate(invalid="ignore", over="ignore"):
        expected = widen(call["b"]).sum(axis=1)
        if group:
            scales = (np.arange(4096) // 16).astype(np.uint8).view(DTYPES[scale_type])
            call["scale_b"] = np.tile(scales[:, None], 128 // group)
            expected = expected * widen(scales)
        expected = np.tile(expected.astype("f"), (m, 1))
    backend = Gpu()
    for provider in ["cublaslt"] + ["decode"] * (m == 2) + ["tile"] * backend.is_hopper:
        out = np.full((m, 4096), 7, "f")
        backend.run({**call, "transpose_b": True, "out": out}, provider)
        np.testing.assert_array_equal(out, expected, provider)
