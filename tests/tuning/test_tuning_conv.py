"""The sampled check of a convolution, against NumPy's whole result and against its plans."""

import time
from dataclasses import replace

import numpy as np
import pytest
from tuning_samples import algo, conv_problem, entry, simulate

from cublaslt_py._model.dtypes import FLOAT32
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.conv import CONV
from cublaslt_py._tuning.bench import Rotation, rotation
from cublaslt_py._tuning.buckets import serves
from cublaslt_py._tuning.inputs import RandomInputs

GEOMETRIES = [
    "",
    "--images 1 --image-size 300 --kernel-size 5 --stride 3 --padding 4",
    "--image-size 5x6x7 --kernel-size 2x3x1 --padding same --dilation 1x2x1",
    "--image-size 19x12 --kernel-size 3x2 --stride 2x3 --dilation 3x1 --padding 0x2",
    "--image-size 2x3 --padding 9",
    "--image-size 3x3 --padding valid",
    "--kernel-size 1 --stride 2 --padding 0",
    "--in-channels 1 --out-channels 1",
    "--groups 4",
    "--in-channels 80 --out-channels 80 --groups 80",
]
KINDS = [
    "--dtype fp16 --bias --epilogue gelu --groups 2",
    "--bias --epilogue swiglu",
    "--dtype fp32 --bias",
    "--dtype complex64",
    "--dtype int8",
    "--dtype int8 --scales channel --epilogue geglu",
    "--dtype fp8 --scales tensor --out-dtype fp8",
    "--weight-dtype uint4 --scales channel --zero-points uint8 --kernel-size 2 --groups 2",
    "--weight-dtype int8 --scales channel --zero-points number",
]
each_format = pytest.mark.parametrize("memory", ["--memory-format nchw", "--memory-format nhwc"])


def evaluated(inputs, run=None, **changes):
    """The sampled elements of NumPy's result, with the arrays of some slots changed."""

    def read(array):
        return changes.get(array.slot, np.asarray)(inputs.whole(array))

    [result] = CONV.evaluate(
        replace(run or inputs.problem, channels_last=True), read, {"zero_b": 1}
    )
    return result.reshape(-1, *result.shape[-2:])[np.ix_(*inputs.sample)]


@each_format
@pytest.mark.parametrize("line", GEOMETRIES + KINDS)
def test_a_right_result_passes_and_an_unwritten_last_window_does_not(line, memory):
    inputs = RandomInputs(conv_problem(line, memory))
    sampled = evaluated(inputs)
    assert inputs.matches(sampled)
    assert inputs.matches(simulate(inputs))
    sampled[-1, -1] = np.full(sampled.itemsize, 0xFF, np.uint8).view(sampled.dtype)
    assert not inputs.matches(sampled)


@each_format
@pytest.mark.parametrize("line", GEOMETRIES)
def test_the_expected_values_are_exact(line, memory):
    inputs = RandomInputs(conv_problem(line, memory, "--dtype fp64 --bias"))
    np.testing.assert_allclose(inputs.expected, evaluated(inputs), atol=1e-12)


@pytest.mark.parametrize("addend", [(1, 99, 9, 297), (0, 0, 0, 1), (11, 0, -1, 0)], ids=str)
def test_reversed_and_spaced_operands_and_any_addend_are_followed(addend):
    plain = conv_problem("--dtype fp64 --groups 2")
    inputs = RandomInputs(
        replace(
            plain,
            a=replace(plain.a, strides=(-9000, 70, -800, 2)),
            b=replace(plain.b, strides=(1, -3 * 16 * 48, 16 * 48, 48)),
            addend=replace(plain.out, slot="addend", strides=addend),
        )
    )
    np.testing.assert_allclose(inputs.expected, evaluated(inputs), atol=1e-12)


@each_format
def test_a_neighbours_value_along_any_axis_of_any_array_is_caught(memory):
    integers = "--weight-dtype uint8 --scales channel --zero-points uint8 --bias --groups 2"
    case = conv_problem(integers, memory, "--epilogue relu")
    plain = conv_problem(memory)
    for whole in (
        case,
        replace(plain, addend=replace(plain.out, slot="addend")),
    ):
        inputs = RandomInputs(whole)
        assert inputs.matches(evaluated(inputs))
        for array in set(whole.arrays) - {whole.out}:
            for axis in np.flatnonzero(array.strides):
                shifted = {array.slot: lambda x, axis=axis: np.roll(x, 1, axis)}
                assert not inputs.matches(evaluated(inputs, **shifted)), (array.slot, axis)


@pytest.mark.parametrize("forgotten", ["bias", "scale_a", "scale_b", "dq_scale", "epilogue"])
def test_a_forgotten_term_is_caught(forgotten):
    case = conv_problem("--dtype fp32 --bias --epilogue relu --groups 2")
    scaled = conv_problem("--dtype fp8 --scales channel")
    scales = {"scale_a": scaled.scale_a, "scale_b": scaled.scale_b}
    whole = replace(case, dq_scale=Strided.dense("dq_scale", FLOAT32, (1, 1)), **scales)
    inputs = RandomInputs(whole)
    assert inputs.matches(evaluated(inputs))
    assert not inputs.matches(evaluated(inputs, replace(whole, **{forgotten: None})))


@pytest.mark.parametrize("padding", [1, 40])
def test_each_corner_of_the_first_and_last_image_is_checked(padding):
    line = f"--images 9 --image-size 50x60 --in-channels 1 --out-channels 4 --padding {padding}"
    inputs = RandomInputs(conv_problem(line))
    assert inputs.matches(evaluated(inputs))
    for corner in np.ndindex(2, 2, 2):
        error = np.zeros(inputs.problem.a.shape)
        error[tuple(-np.array(corner))] = 5
        assert not inputs.matches(evaluated(inputs, a=error.__add__)), corner


def test_the_middle_and_wrongly_filled_padding_are_checked():
    whole = conv_problem("--images 9 --image-size 20x30 --in-channels 4 --out-channels 4")
    inputs = RandomInputs(whole)
    middle = np.pad(np.ones((7, 14, 24, 4)), [(1, 1), (3, 3), (3, 3), (0, 0)])
    assert not inputs.matches(evaluated(inputs, a=middle.__add__))

    padded = replace(whole, axes=tuple(axis._replace(before=0) for axis in whole.axes))
    sides = [(0, 0), (1, 1), (1, 1), (0, 0)]
    assert inputs.matches(evaluated(inputs, padded, a=lambda x: np.pad(x, sides)))
    assert not inputs.matches(evaluated(inputs, padded, a=lambda x: np.pad(x, sides, "wrap")))


def test_a_sum_rounded_before_the_bias_is_caught():
    whole = conv_problem("--bias")
    inputs = RandomInputs(whole)
    bias = inputs.whole(whole.bias)[0, inputs.sample[2]]
    assert not inputs.matches(evaluated(inputs, replace(whole, bias=None)) + bias)


@pytest.mark.parametrize("groups", [1, 32, 2048])
def test_a_huge_convolution_is_cheap_to_check(groups):
    line = "--images 64 --image-size 64x256x256 --in-channels 2048 --out-channels 2048 --bias"
    start = time.process_time()
    inputs = RandomInputs(conv_problem(line, f"--groups {groups}"))
    assert time.process_time() - start < 3
    assert 100 < inputs.expected.size < 5000


def test_slow_calls_on_small_weights_make_short_graphs():
    turns = rotation(RandomInputs(conv_problem()), cold_bytes=400 << 20)
    assert turns == (1, 64, True)
    assert [turns.calls_in_a_graph(wanted) for wanted in (0.01, 1, 500)] == [1, 8, 64]
    unswept = Rotation(1, 13, False)
    assert [unswept.calls_in_a_graph(wanted) for wanted in (0.01, 14, 500)] == [13, 26, 52]


@each_format
@pytest.mark.parametrize(("images", "expected"), [(33, True), (39, True), (40, False)])
def test_a_winner_serves_other_batches_on_the_same_grid(memory, images, expected):
    tuned, other = (conv_problem(f"--images {x} --image-size 13x1", memory) for x in (33, images))
    timed = {"algo": algo(tile="64x256"), "default": algo(tile="64x512")}
    assert (tuned.m, tuned.key("M")) == (33 * 13, other.key("M"))
    assert serves(entry(m=tuned.m, **timed), other, timed["default"]) is expected
