"""conv as a call: its errors, its new results, its plans, and its life on a GPU."""

import numpy as np
import pytest
from support.backends import CARDS, planned
from support.conv import in_memory

import cublaslt_py as lt
from cublaslt_py import _slices
from cublaslt_py._kernels import compiler
from cublaslt_py._model.arguments import Arguments
from cublaslt_py._model.dtypes import parse
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.conv import CONV


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": ones(6, 4, 3, 9)}, r"\(2, 4, 5, 6\) and weight \(6, 4, 3, 9\).*padded input"),
        ({"dilation": 3}, r"spans \(7, 7\).*\(5, 6\)"),
        ({"groups": 3}, r"\(2, 4, 5, 6\) and weight \(6, 4, 3, 3\).*3 groups must divide"),
        ({"groups": 4, "weight": ones(6, 1, 3, 3)}, "4 groups must divide.*the 6 of the result"),
        ({"groups": 2}, "2 channels in each of 2 groups and weight takes 4"),
        ({"channels_last": True}, "with channels last.*x has 6 channels"),
        ({"channels_last": "yes"}, "channels_last is 'yes'"),
        ({"groups": 0}, "groups is 0"),
        ({"weight": ones(6, 4)}, r"weight \(6, 4\), but weight must be"),
        ({"x": ones(5, 6)}, r"x has shape \(5, 6\)"),
        ({"weight": ones(6, 4, 0, 3)}, "the filter is empty"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": (1, 1, 1)}, "each of the filter's 2 axes"),
        ({"dilation": 1.5}, "dilation is 1.5"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": [(1, 1), (1, 1)]}, "padding is"),
        ({"padding": None}, "padding is None"),
        ({"padding": "SAME"}, "use 'same', 'valid'"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"padding": 2**30}, "padded input is .*limit"),
        ({"padding": 2**20}, "M is .*limit"),
        ({"bias": ones(4)}, r"bias has shape \(4,\)"),
        ({"addend": ones(2, 6, 5, 6)}, r"does not broadcast.*\(2, 6, 3, 4\)"),
        ({"out": ones(2, 3, 4, 6)}, r"result has shape \(2, 6, 3, 4\)"),
        ({"scale_a": ones(4)}, "a window mixes"),
        ({"scale_b": ones(1, 6)}, r"\(6, 4, 3, 3\).*each channel of the result"),
        ({"weight": ones(6, 2, 3, 3), "groups": 2, "epilogue": "swiglu"}, "needs groups=1"),
        ({"weight": ones(6, 4, 3, 3, dtype="f")}, "cannot be multiplied"),
    ],
)
def test_an_error_names_its_cause(change, message):
    with pytest.raises(lt.ArgumentError, match=message):
        lt.conv(**{"x": ones(2, 4, 5, 6), "weight": ones(6, 4, 3, 3)} | change)


def test_4_bit_images_are_refused():
    x, weight = (lt.view(ones(2, 2, 4, dtype=np.uint8), "fp4") for _ in range(2))
    with pytest.raises(lt.ArgumentError, match="only the weight of conv may have 4 bits"):
        lt.conv(x, weight)


def test_a_new_result_is_in_the_order_of_x(inputs):
    x, weight = inputs.values((2, 4, 5, 6)), inputs.values((6, 4, 3, 3))
    first, last = (lt.conv(in_memory(x, order, step=2), weight) for order in ("first", "last"))
    moved = lt.conv(np.moveaxis(x, 1, -1), weight, channels_last=True)
    assert first.flags.c_contiguous
    assert np.moveaxis(last, 1, -1).flags.c_contiguous
    assert moved.flags.c_contiguous
    np.testing.assert_array_equal(last, first)
    np.testing.assert_array_equal(np.moveaxis(moved, -1, 1), first)


@pytest.mark.parametrize("height", [1, 3])
def test_torch_sees_that_order_too(torch, device, height):
    x = torch.ones(2, 4, height, 6, device=device).to(memory_format=torch.channels_last)
    result = lt.conv(x, torch.ones(8, 4, 3, 3, device=device), padding=1)
    assert result.stride() == torch.empty(result.shape, memory_format=torch.channels_last).stride()


def recipe_for(card, x, weight, types=("bf16", "bf16"), **options):
    operands = zip("ab", types, (x, weight), strict=True)
    arrays = {slot: Strided.dense(slot, parse(name, slot), shape) for slot, name, shape in operands}
    problem = CONV.describe(CONV.options(padding="same", **options), Arguments(0, arrays))
    return planned(CONV, problem, CARDS[card])[0]


@pytest.mark.parametrize("card", ["hopper", "turing"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((512, 3, 224, 224), (64, 3, 7, 7), {}),
        ((1, 128, 2048, 2048), (128, 128, 3, 3), {}),
        ((1, 64, 20_000_000), (64, 64, 3), {}),
        ((64, 512, 56, 56), (512, 1, 3, 3), {"groups": 512}),
        ((2, 2560, 64, 64), (1280, 2560, 3, 3), {}),
        ((4, 8192, 8, 8), (8192, 8192, 3, 3), {}),
        ((8, 3200, 64, 64), (3200, 3200, 3, 3), {"types": ("bf16", "fp4")}),
    ],
    ids=str,
)
def test_scratch_is_bounded(card, x, weight, options):
    recipe = recipe_for(card, x, weight, epilogue="silu", **options)
    assert 0 < recipe.scratch_bytes <= _slices.MOST_BYTES


def test_many_images_are_summed_as_one_is_where_the_operands_are_widened():
    def sizes(images):
        shapes = (images, 3, 224, 224), (64, 3, 7, 7)
        steps = recipe_for("ampere", *shapes, ("fp8", "fp8"), batch_invariant=True).steps
        return {step.b.shape for step in steps if step.kind == "gemm"}

    assert sizes(32) == sizes(1) == {(64, 160)}


def integers(torch, *shape):
    """Small ones keep every sum exact."""
    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.float16)


def stored_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def torchs(torch, x, weight, **geometry):
    return torch.conv2d(x.double(), weight.double(), **geometry).half()


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [8, 64])
def test_each_providers_algorithms_can_be_pinned(torch, channels):
    x, weight = integers(torch, 1, channels, 9, 9), integers(torch, 72, channels, 3, 3)
    algorithms = lt.plan_for(lt.conv, x, weight, padding=1).algorithms()
    last = {algo.provider: algo for algo in algorithms}
    assert {"cublaslt", "decode"} <= set(last)
    for algo in last.values():
        assert lt.plan_for(lt.conv, x, weight, padding=1, algo=algo).algo == algo
        result = lt.conv(x, weight, padding=1, algo=algo)
        assert torch.equal(result, torchs(torch, x, weight, padding=1))


@pytest.mark.gpu
def test_a_graph_follows_new_values_and_needs_no_compiler_after_warm_up(torch, monkeypatch):
    x, weight = integers(torch, 5, 64, 96, 96), integers(torch, 64, 64, 3, 3)
    lt.warm_up(lt.conv, x[:1], weight, padding=1)
    monkeypatch.setattr(
        compiler, "cubin", lambda kernel, _: pytest.fail(f"{kernel} was not loaded")
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = lt.conv(x, weight, padding=1)
    x.copy_(integers(torch, *x.shape))
    graph.replay()
    assert torch.equal(result, torchs(torch, x, weight, padding=1))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps"), [(3, 3), (64, 3), (64, 1)])
def test_batch_invariant_gives_an_image_the_same_bits(torch, channels, taps):
    x = stored_last(torch.randn(40, channels, 12, 12, device="cuda", dtype=torch.bfloat16))
    weight = torch.randn(64, channels, taps, taps, device="cuda", dtype=torch.bfloat16)
    options = {"padding": "same", "batch_invariant": True, "out_dtype": "fp32"}
    assert torch.equal(lt.conv(x, weight, **options)[7:8], lt.conv(x[7:8], weight, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["cupy", "jax"])
def test_other_frameworks_get_their_own_arrays(request, inputs, framework):
    module = request.getfixturevalue(framework)
    module = module.numpy if framework == "jax" else module
    x, weight = (np.rint(inputs.values(shape)) for shape in ((2, 6, 5, 64), (8, 64, 3, 3)))
    on_device = module.asarray(x)
    result = lt.conv(on_device, module.asarray(weight), channels_last=True)
    assert type(result) is type(on_device)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (1, 2))
    assert result.tolist() == np.tensordot(windows, weight, [(3, 4, 5), (1, 2, 3)]).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "n", "last"),
    [((2100, 64, 128, 128), 64, True), ((1, 2, 5800, 5800), 64, False)],
    ids=["in place", "in parts"],
)
def test_results_past_2_to_the_31_elements(torch, shape, n, last):
    x, weight = integers(torch, *shape), torch.zeros(n, shape[1], 3, 3, device="cuda").half()
    x = stored_last(x) if last else x
    weight[:, -1, 2, 0] = 1  # each channel of the result is x's last, moved by a pixel each way
    result = lt.conv(x, weight, padding=1)
    expected = torch.nn.functional.pad(x[:, -1, 1:, :-1], (1, 0, 0, 1))
    assert all(torch.equal(result[:, channel], expected) for channel in (0, 31, n - 1))
    del x, result, expected
    torch.cuda.empty_cache()
    lt.release()
