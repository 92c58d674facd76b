"""The values of conv, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
from support.conv import check, in_memory, layer
from support.inputs import EPILOGUES, poisoned

import cublaslt_py as lt
from cublaslt_py import _native, _slices
from cublaslt_py._providers.tile.settings import Settings
from cublaslt_py._providers.tile.table import TileTable

everywhere = pytest.mark.parametrize(
    "backend", ["host", "simulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
ORDERS = ("first", "last")


@pytest.fixture
def pin(backend, monkeypatch):
    """Makes a setting the default, on so few multiprocessors that a block takes many tiles."""

    def pin(settings):
        def on_few(table, step, problem, card):
            start(table, step, problem, replace(card, multiprocessors=6))

        monkeypatch.setattr(TileTable, "__init__", on_few)
        monkeypatch.setattr(TileTable, "suggestions", lambda table: iter([settings.algo]))
        _native.forget_plans()

    if not backend.is_hopper:
        pytest.skip("the tile kernel needs Hopper")
    start = TileTable.__init__
    yield pin
    _native.forget_plans()


def reads_in_place(backend):
    return any(getattr(step, "axes", ()) for step in backend.steps)


@everywhere
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("options", "side"), [({"stride": 2}, 2), ({"padding": 1}, 6), ({}, 4)])
def test_a_1x1_filter_keeps_its_stride_and_padding(backend, inputs, order, options, side):
    call = layer(inputs, (1, 2, 4, 4), 3, (1, 1), order, "fp32")
    assert check(backend, **call, **options).shape == (1, 3, side, side)


@everywhere
def test_strides_never_change_the_meaning(backend, inputs):
    x, weight = (np.rint(3 * inputs.values(x)) for x in ((1, 4, 4, 4), (4, 4, 3, 3)))
    results = [
        check(backend, x=in_memory(x, x_order), weight=in_memory(weight, weight_order))
        for x_order in ORDERS
        for weight_order in ORDERS
    ]
    last = check(backend, x=np.moveaxis(x, 1, -1).copy(), weight=weight, channels_last=True)
    for result in (*results, np.moveaxis(last, -1, 1)):
        np.testing.assert_array_equal(result, results[0])


WINDOWS = {
    # the image, the filter, the options, and whether Hopper reads many channels in place
    "a side that the stride does not divide": ((11, 8), (3, 2), {"stride": (3, 4)}, True),
    "padding wider than the filter": ((5, 4), (2, 3), {"padding": (4, 3)}, False),
    "an even filter, the same size": (
        (6, 7),
        (4, 2),
        {"padding": "same", "dilation": (1, 3)},
        True,
    ),
    "valid": ((6, 7), (3, 3), {"padding": "valid", "dilation": 2}, True),
    "a 1x1 filter that skips": ((7, 9), (1, 1), {"stride": 2}, True),
    "one window": ((3, 4), (3, 4), {"stride": 100}, False),
    "one row of windows": ((3, 9), (3, 2), {"stride": [5, 1], "padding": [0, 1]}, True),
    "an image smaller than the filter": ((1, 2), (3, 3), {"padding": 1}, True),
    "the longest stride of the copy engine": ((20, 18), (2, 2), {"stride": 8, "padding": 1}, True),
    "a longer stride": ((20, 19), (2, 2), {"stride": 9}, False),
    "its widest filter": ((2, 130), (1, 2), {"dilation": 127, "padding": (0, 127)}, True),
    "a wider filter": ((2, 130), (1, 2), {"dilation": 128}, False),
    "a sequence": ((301,), (5,), {"stride": 2, "padding": 2}, True),
    "a far dilation": ((700,), (3,), {"dilation": 300, "padding": 600}, True),
    "a volume": ((4, 5, 6), (3, 2, 3), {"stride": (1, 2, 3), "padding": (1, 0, 2)}, True),
    "its deepest filter": (
        (16, 2, 3),
        (2, 1, 2),
        {"dilation": (15, 1, 1), "padding": (15, 0, 1)},
        True,
    ),
    "a deeper filter": ((18, 2, 3), (2, 1, 2), {"dilation": (16, 1, 1)}, False),
}


@everywhere
@pytest.mark.parametrize(("channels", "order"), [(3, "first"), (72, "last")])
def test_windows_are_torchs(backend, inputs, channels, order):
    for name, (pixels, taps, options, in_place) in WINDOWS.items():
        call = layer(inputs, (3, channels, *pixels), 24, taps, order)
        check(backend, **call, **options, bias=inputs.values(24, "bf16"))
        if backend.steps and backend.is_hopper:
            assert reads_in_place(backend) == (in_place and channels > 3), name


@everywhere
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("channels", "groups", "n"), [(6, 6, 6), (5, 5, 15), (96, 3, 48)])
def test_groups(backend, inputs, order, channels, groups, n):
    call = layer(inputs, (2, channels, 7, 6), n, (3, 3), order, groups=groups)
    call |= {"bias": inputs.values(n, "bf16"), "scale_b": inputs.scales(n), "epilogue": "relu"}
    check(backend, **call, padding=1, addend=inputs.values((2, n, 7, 6), "bf16"))
    del call["scale_b"]
    check(backend, **call)


@everywhere
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("channels", [3, 40])
def test_a_nan_in_the_next_image_stays_there(backend, inputs, channels, order):
    x, weight = (
        inputs.values((3, channels, 5, 6), "bf16"),
        inputs.values((8, channels, 3, 3), "bf16"),
    )
    alone = check(backend, x=in_memory(x[1:2], order), weight=weight, padding=1)
    x[0] = x[2] = np.nan
    call = {"x": in_memory(x, order), "weight": weight, "out": poisoned((3, 8, 5, 6), "bf16")}
    with np.errstate(invalid="ignore"):
        backend.run(call | {"padding": 1}, function=lt.conv)
    np.testing.assert_allclose(call["out"][1:2].astype("f"), alone.astype("f"), rtol=2**-7)


@everywhere
@pytest.mark.parametrize("channels", [5, 144])
@pytest.mark.parametrize(
    ("x_type", "weight_type", "zero", "out_type"),
    [
        ("fp16", "fp16", None, "fp32"),
        ("fp32", "fp32", None, None),
        ("fp64", "fp64", None, None),
        ("complex64", "complex64", None, None),
        ("int8", "int8", None, "bf16"),
        ("e4m3", "e5m2", None, "e4m3"),
        ("bf16", "e4m3", None, None),
        ("fp16", "uint8", "uint8", None),
        ("bf16", "uint4", 7, None),
        ("fp16", "fp4", None, None),
    ],
    ids=str,
)
def test_types_and_scales(backend, inputs, channels, x_type, weight_type, zero, out_type):
    order = "last" if channels % 2 == 0 else "first"
    call = layer(inputs, (2, channels, 6, 5), 40, (3, 2), order, x_type, weight_type)
    call |= {"scale_a": inputs.scales((), around=0.1), "scale_b": inputs.scales((40, 1, 1, 1))}
    if zero is not None:
        call["zero_b"] = zero if zero == 7 else inputs.zeros((40, 1, 1, 1), zero, weight_type)
    check(backend, **call, padding=1, out_dtype=out_type, dq_scale=0.125)


@everywhere
@pytest.mark.parametrize("order", ORDERS)
def test_int8_sums_are_exact(backend, inputs, order):
    result = check(backend, **layer(inputs, (2, 64, 9), 24, (3,), order, "int8"), padding=1)
    assert result.dtype == np.int32


@everywhere
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_the_formula(backend, inputs, epilogue):
    call = layer(inputs, (2, 32, 9, 5), 48, (3, 3), dtype="fp16")
    call |= {"bias": inputs.values(48), "addend": in_memory(inputs.values((2, 48, 9, 5)), "last")}
    check(backend, **call, padding=1, alpha=0.1, beta=-2.0, scale_out=0.5, epilogue=epilogue)


@everywhere
@pytest.mark.parametrize("order", ORDERS)
def test_an_addend_may_broadcast_or_be_out_and_out_may_be_x(backend, inputs, order):
    call = layer(inputs, (2, 32, 5, 4), 32, (3, 3), order) | {"padding": 1}
    check(backend, **call, addend=inputs.values((2, 32, 1, 1), "fp32"))
    residual = in_memory(inputs.values((2, 32, 5, 4), "bf16"), order)
    check(backend, **call, addend=residual, out=residual)
    check(backend, **call, addend=call["x"], out=call["x"])


@everywhere
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_axis_of_images_is_optional(backend, inputs, channels_last):
    x, weight = inputs.values((6, 6, 6), "bf16"), inputs.values((8, 6, 3, 3), "bf16")
    result = check(backend, x=x, weight=weight, channels_last=channels_last)
    assert result.shape == ((4, 4, 8) if channels_last else (8, 4, 4))


@everywhere
def test_empty_arrays(backend, inputs):
    bias = inputs.values(8, "bf16")
    for x, weight, expected in [
        ((0, 4, 5), (8, 4, 3), (0, 8, 7)),
        ((2, 0, 5), (8, 0, 3), (2, 8, 7)),
        ((2, 64, 0), (8, 64, 3), (2, 8, 2)),
    ]:
        call = {"x": inputs.values(x, "bf16"), "weight": inputs.values(weight, "bf16")}
        out = poisoned(expected, "bf16")
        backend.run(call | {"bias": bias, "padding": 2, "out": out}, function=lt.conv)
        np.testing.assert_array_equal(out, np.broadcast_to(bias[:, None], expected))


@pytest.mark.parametrize(
    ("settings", "weight_type", "pixels", "epilogue"),
    [
        (Settings(48, 1, 1, 64, split=4), "bf16", (9, 7), None),
        (Settings(64, 2, 1, 64, share=2, persistent=True), "bf16", (25, 17), "swiglu"),
        (Settings(32, 2, 1, 64, share=2, persistent=True), "bf16", (77,), None),
        (Settings(32, 2, 1, 64, share=2, persistent=True), "bf16", (3, 4, 5), None),
        (Settings(32, 2, 1, 256, split=3), "int4", (9, 7), "geglu"),
    ],
    ids=str,
)
def test_every_kind_of_block_reads_windows(
    backend, inputs, pin, settings, weight_type, pixels, epilogue
):
    pin(settings)
    call = layer(inputs, (3, 288, *pixels), 272, (3,) * len(pixels), weights=weight_type)
    check(backend, **call, padding=1, stride=2, alpha=0.02, epilogue=epilogue, others=False)
    assert reads_in_place(backend)


@pytest.mark.parametrize(
    ("settings", "pixels", "out_type", "epilogue"),
    [
        (Settings(256, 1, 1, 64, persistent=True), (7, 7), "bf16", "relu"),
        (Settings(160, 2, 1, 64, persistent=True), (14, 14), "bf16", "gelu_erf"),
        (Settings(48, 2, 2, 64, share=2, persistent=True), (1, 2), "fp32", "swiglu"),
        (Settings(8, 1, 1, 64, persistent=True), (8, 5), "e4m3", None),
        (Settings(32, 2, 1, 64, split=3), (5, 3), "fp16", "geglu"),
    ],
    ids=str,
)
def test_a_result_with_its_channels_first_is_written_in_place(
    backend, inputs, pin, settings, pixels, out_type, epilogue
):
    pin(settings)
    call = layer(inputs, (37, 32, *pixels), 150, (3, 3)) | {"out_order": "first"}
    call |= {"bias": inputs.values(150), "out_dtype": out_type, "epilogue": epilogue}
    if epilogue != "relu":
        call["addend"] = inputs.values((37, 150, *pixels))
    check(backend, **call, padding=1, alpha=0.1, others=False)
    assert backend.kinds == ["tile"]


@pytest.mark.parametrize(
    ("shape", "groups", "padding"),
    [((7, 3, 12, 12), 1, 1), ((2, 32, 40, 9), 1, 2), ((1, 4, 2, 700), 2, 5)],
    ids=["images", "rows of pixels", "one row, some of it all padding"],
)
def test_windows_are_taken_in_parts(backend, inputs, monkeypatch, shape, groups, padding):
    bound = 28 << 10
    monkeypatch.setattr(_slices, "MOST_BYTES", bound)
    _native.forget_plans()
    call = layer(inputs, shape, 4, (3, 3), "first", groups=groups)
    call |= {"bias": inputs.values(4, "bf16"), "addend": inputs.values((4, 1, 1), "bf16")}
    check(backend, **call, padding=padding, stride=(2, 1), epilogue="silu")
    _native.forget_plans()
    assert sum(kind in ("tile", "gemm", "decode") for kind in backend.kinds) > 2
    assert backend.scratch_bytes <= bound


def test_every_part_gets_operands_that_its_provider_can_read(backend, inputs, monkeypatch):
    """A part with one pixel looks as if its channels came first, as the unaligned weight's do."""
    monkeypatch.setattr(_slices, "MOST_BYTES", 56 << 10)
    _native.forget_plans()
    x = in_memory(inputs.values((1, 64, 2, 1), "bf16"), "last")
    weight = in_memory(inputs.values((64, 64, 1, 3), "int8"), "first", offset=1)
    check(backend, x=x, weight=weight, padding=(0, 300), others=False)
    _native.forget_plans()
    assert backend.kinds.count("unfold") > 2
