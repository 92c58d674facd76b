"""Geometries, layouts, types and terms, drawn together, beside torch in float64."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.backends import Gpu, Host, Simulated
from support.conv import check, expect_conv, in_memory, torch_conv
from support.inputs import EPILOGUES, GATED, Inputs, poisoned
from support.reference import result_type
from support.strategies import Call

from cublaslt_py._runtime import has_gpu

PAIRS = [("bf16", "bf16")] * 4 + [(x, x) for x in ("fp16", "fp32", "fp64", "int8", "e4m3")]
PAIRS += [("fp16", "int8"), ("bf16", "e4m3")]
LAYOUTS = [{}] * 5 + [{"offset": 1}, {"offset": 8, "padding": 8}, {"padding": 3}, {"step": 2}]


@st.composite
def calls(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    def each_axis(*choices):
        return tuple(pick(*choices) for _ in range(axes))

    def laid_out(values, is_input=True):
        array = in_memory(values, pick(order, order, order, "first", "last"), **pick(*LAYOUTS))
        change = pick(*[None] * 10, "flip", "repeat") if is_input else None
        if change == "flip":
            return np.flip(array, pick(*range(array.ndim)))
        return np.broadcast_to(array[..., :1], array.shape) if change else array

    def as_given(array):
        return (np.moveaxis(array, 1, -1) if last else array)[(0,) * unbatched]

    inputs, axes, order = Inputs(draw(st.integers(0, 99))), pick(2, 1, 3), pick("last", "first")
    (x_type, weight_type), last, unbatched = pick(*PAIRS), pick(False, True), pick(*[0] * 5, 1)
    taps, dilation = each_axis(3, 1, 2, 4), each_axis(1, 1, 2, 3)
    stride, padding = each_axis(1, 1, 2, 3, 5), each_axis(1, 0, 0, 2, 4)
    pixels = [
        max((t - 1) * d + 1 - 2 * p, 1) + pick(3, 0, 1, 18 // axes)
        for t, d, p in zip(taps, dilation, padding, strict=True)
    ]
    groups, epilogue = pick(1, 1, 1, 2, 3), pick(None, None, *EPILOGUES)
    channels, n = pick(64, 1, 3, 8, 36, 80), groups * pick(16, 1, 6, 72)
    if epilogue in GATED and (groups > 1 or n % 2):
        epilogue = "silu"
    images = 1 if unbatched else pick(2, 1, 3)
    x = laid_out(inputs.values((images, groups * channels, *pixels), x_type))
    call = Call(x=as_given(x), weight=laid_out(inputs.values((n, channels, *taps), weight_type)))
    call |= {"stride": stride, "dilation": dilation, "groups": groups, "channels_last": last}
    call["padding"] = "same" if max(stride) == 1 and pick(False, True) else padding
    geometry = {name: call[name] for name in ("stride", "padding", "dilation", "groups")}
    product = torch_conv(x, call["weight"], **geometry)
    # The reference of every other test is itself held to torch's convolution here.
    bare = expect_conv(call | {"out_dtype": "fp64"})[0]
    np.testing.assert_allclose(bare, as_given(product), rtol=0, atol=1e-9)

    terms = {
        "bias": inputs.values(n, pick("bf16", "fp32")),
        "scale_b": inputs.scales(pick(n, ())),
        "scale_a": pick(0.5, inputs.scales(())),
        "addend": as_given(laid_out(inputs.values(product.shape, "bf16"))),
    }
    call |= {name: value for name, value in terms.items() if pick(False, False, True)}
    call["epilogue"] = epilogue
    if weight_type == "int8":
        call["alpha"] = 1 / 256
    shape = (images, n // 2 if epilogue in GATED else n, *product.shape[2:])
    call["out"] = as_given(laid_out(poisoned(shape, result_type(x, call)), is_input=False))
    return call


@pytest.mark.parametrize(("card", "examples"), [("hopper", 40), ("ampere", 15)])
def test_simulated(card, examples):
    @settings(max_examples=examples)
    @given(call=calls())
    def run(call):
        check(Simulated(card), **call)

    run()


@pytest.mark.gpu
@settings(max_examples=25, phases=[Phase.generate])
@given(call=calls())
def test_on_the_gpu(call):
    check(Gpu(), **call)


@settings(max_examples=3 if has_gpu() else 150, phases=[Phase.generate])
@given(call=calls())
def test_host_arrays(call):
    check(Host(), **call)
