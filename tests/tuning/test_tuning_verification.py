"""The sampled check of a winner, against plans carried out in NumPy on the same bytes."""

from dataclasses import replace

import numpy as np
import pytest
from support.reference import activate
from tuning_samples import problem, simulate

from cublaslt_py._tuning.inputs import RandomInputs

KINDS = [
    {},
    {"dtype": "fp16", "bias": True, "epilogue": "gelu", "layout": "kn", "batch": 3},
    {"bias": True, "epilogue": "swiglu"},
    {"dtype": "fp32", "epilogue": "gelu_erf"},
    {"dtype": "fp64", "epilogue": "silu"},
    {"dtype": "complex64", "bias": True},
    {"dtype": "int8"},
    {"dtype": "int8", "scales": "channel", "out_dtype": "fp16", "epilogue": "geglu"},
    {"dtype": "fp8", "scales": "tensor", "out_dtype": "fp8"},
    {"dtype": "fp8", "scales": "block"},
    {"weight_dtype": "fp4", "scales": "block"},
    {"weight_dtype": "int4", "scales": "block"},
    {"weight_dtype": "uint4", "scales": "1x64", "zero_points": "uint8"},
    {"weight_dtype": "uint4", "scales": "1x256", "zero_points": "uint4"},
    {"weight_dtype": "uint8", "scales": "channel", "zero_points": "bf16"},
    {"weight_dtype": "uint4", "scales": "block", "zero_points": "number"},
    {"out_dtype": "int8"},
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))
def test_a_right_result_passes_and_an_unwritten_last_row_does_not(kind):
    inputs = RandomInputs(problem(m=40, n=288, k=1024, **kind))
    sampled = simulate(inputs)
    assert inputs.matches(sampled)
    assert inputs.sample[1][-1] == 39
    sampled[-1, -1] = np.full(sampled.itemsize, 0xFF, np.uint8).view(sampled.dtype)
    assert not inputs.matches(sampled)


@pytest.mark.parametrize("kind", [x for x in KINDS if "batch" not in x], ids=str)
def test_the_rounding_of_experts_parts_is_allowed_for(kind):
    inputs = RandomInputs(problem(m=9, n=96, k=512, experts=10, top_k=8, combine=True, **kind))
    assert inputs.matches(simulate(inputs))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("epilogue", [None, "relu", "gelu"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_sum_rounded_before_the_bias_is_caught(dtype, epilogue, m):
    whole = problem(m=m, n=384, k=1310, dtype=dtype, bias=True, epilogue=epilogue)
    inputs = RandomInputs(whole)
    assert inputs.matches(simulate(inputs))
    rounded = simulate(inputs, replace(whole, bias=None, epilogue=None))
    bias = inputs.whole(whole.bias)[0, inputs.sample[2]].astype(float)
    late = activate(rounded.astype(float) + bias, epilogue)
    assert not inputs.matches(late.astype(rounded.dtype))


def test_reversed_rows_and_a_broadcast_addend_are_followed():
    plain = problem(m=40, n=64, k=128)
    a = replace(plain.a, strides=(-128, 1), alignment=16)
    addend = replace(plain.out, slot="addend", strides=(0, 1))
    inputs = RandomInputs(replace(plain, a=a, addend=addend))
    assert inputs.matches(simulate(inputs))
    whole = [inputs.whole(x).astype(float) for x in (a, plain.b, addend)]
    exact = (whole[0] @ whole[1].T + whole[2])[None][np.ix_(*inputs.sample)]
    np.testing.assert_allclose(inputs.expected, exact, atol=1e-12)


@pytest.mark.parametrize("zero_points", ["uint8", "number"])
def test_a_forgotten_zero_point_is_caught(zero_points):
    whole = problem(m=4, n=64, k=512, weight_dtype="uint4", scales="block", zero_points=zero_points)
    inputs = RandomInputs(whole)
    assert not inputs.matches(simulate(inputs, replace(whole, zero_b=None)))


@pytest.mark.parametrize("out_dtype", ["fp32", "fp16"])
def test_a_dropped_tail_of_k_is_caught(out_dtype):
    whole = problem(m=1, n=16, k=12104, dtype="fp16", out_dtype=out_dtype)
    short = replace(whole, a=whole.a.sliced(1, 0, 12096), b=whole.b.sliced(1, 0, 12096))
    inputs = RandomInputs(whole)
    assert inputs.matches(simulate(inputs))
    assert not inputs.matches(simulate(inputs, short))
