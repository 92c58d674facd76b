"""The routing that experts are tuned with, the check of their results, and their cold weights."""

import math
from dataclasses import replace

import numpy as np
import pytest
from tuning_samples import problem

from cublaslt_py._model.dtypes import FLOAT32, INT32, INT64
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.experts.reference import evaluate
from cublaslt_py._tuning.bench import rotation
from cublaslt_py._tuning.inputs import RandomInputs
from cublaslt_py._tuning.routing import Routing, expected_tiles

FORMS = {"grouped": {}, "routed": {"top_k": 3}, "combined": {"top_k": 3, "combine": True}}
KINDS = [
    {},
    {"dtype": "fp16", "bias": True, "epilogue": "gelu", "layout": "kn"},
    {"bias": True, "epilogue": "swiglu"},
    {"dtype": "fp32", "bias": True},
    {"dtype": "int8", "scales": "channel", "epilogue": "geglu"},
    {"dtype": "fp8", "scales": "tensor", "out_dtype": "fp8"},
    {"dtype": "fp8", "scales": "block"},
    {"weight_dtype": "fp4", "scales": "1x32"},
    {"weight_dtype": "uint4", "scales": "1x64", "zero_points": "uint8"},
    {"weight_dtype": "uint4", "scales": "block", "zero_points": "number"},
]
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def small(**options):
    return problem(**{"m": 21, "n": 160, "k": 256, "experts": 7} | options)


def evaluated(inputs, run=None, **changes):
    """The sampled elements of NumPy's result, with the arrays of some slots changed."""

    def read(array):
        return changes.get(array.slot, np.asarray)(inputs.whole(array))

    [result] = evaluate(run or inputs.problem, read, {"zero_b": 1})
    return result[np.ix_(*inputs.sample)]


@each_form
@pytest.mark.parametrize("m", [1, 21])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))
def test_a_right_result_passes_and_an_unwritten_last_row_does_not(kind, m, form):
    inputs = RandomInputs(small(m=m, **form, **kind))
    sampled = evaluated(inputs)
    assert inputs.matches(sampled)
    assert inputs.sample[0][-1] == m - 1
    sampled[-1, -1] = np.full(sampled.itemsize, 0xFF, np.uint8).view(sampled.dtype)
    assert not inputs.matches(sampled)


@each_form
def test_a_neighbours_value_in_any_array_is_caught(form):
    whole = small(**form, dtype="fp8", scales="block", bias=True)
    integers = small(**form, weight_dtype="uint4", scales="block", zero_points="uint8")
    per_expert = Strided.dense("dq_scale", FLOAT32, (7, 1, 1))
    for case in (replace(whole, dq_scale=per_expert), integers):
        inputs = RandomInputs(case)
        assert inputs.matches(evaluated(inputs))
        for slot in {array.slot for array in case.arrays} - {"out", "offsets"}:
            wrong = evaluated(inputs, **{slot: lambda x: np.roll(x, 1, axis=0)})
            assert not inputs.matches(wrong), slot


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_groups_end_that_is_one_row_off_is_caught(shift):
    inputs = RandomInputs(small(m=3000, n=16, k=32))
    moved = evaluated(inputs, offsets=lambda ends: ends + shift * (ends < 3000))
    assert not inputs.matches(moved)


def test_a_sum_rounded_before_an_experts_bias_is_caught():
    whole = small(top_k=3, bias=True)
    inputs = RandomInputs(whole)
    tokens, _, columns = inputs.sample
    bias = inputs.whole(whole.bias)[inputs.whole(whole.indices)[tokens, :, 0], 0][..., columns]
    assert not inputs.matches(evaluated(inputs, replace(whole, bias=None)) + bias)


@pytest.mark.parametrize("dtype", [INT32, INT64], ids=str)
@pytest.mark.parametrize("strides", [(4, 1), (1, 2000), (300, 1), (-8, -2)], ids=str)
def test_tokens_choose_distinct_experts_evenly_whatever_the_layout(dtype, strides):
    indices = Strided("experts", dtype, (2000, 4, 1), (*strides, 0))
    inputs = RandomInputs(replace(small(m=2000, n=8, k=8, experts=16, top_k=4), indices=indices))
    chosen = inputs.whole(indices)[..., 0]
    assert chosen.dtype == dtype.numpy
    assert (np.diff(np.sort(chosen)) > 0).all()
    assert np.bincount(chosen.ravel()) == pytest.approx([500] * 16, rel=0.2)
    assert len(np.unique(chosen, axis=0)) > 1000
    assert inputs.matches(evaluated(inputs))


@pytest.mark.parametrize(("shape", "strides"), [((21, 3), (0, 1)), ((21, 9), (9, 1))])
def test_choices_that_are_shared_or_outnumber_the_experts_are_followed(shape, strides):
    indices = Strided("experts", INT32, (*shape, 1), (*strides, 0))
    case = small(top_k=3, combine=False)
    out = Strided.dense("out", case.out.dtype, (*shape, 160))
    inputs = RandomInputs(replace(case, indices=indices, out=out))
    assert set(inputs.whole(indices).ravel()) <= set(range(7))
    assert inputs.matches(evaluated(inputs))


@pytest.mark.parametrize("step", [1, -3])
def test_groups_are_uneven_and_cover_every_row(step):
    indices = Strided("offsets", INT64, (1, 16), (0, step))
    inputs = RandomInputs(replace(small(m=8000, n=8, k=8, experts=16), indices=indices))
    sizes = np.diff(inputs.whole(indices)[0], prepend=0)
    assert sizes.sum() == 8000
    assert sizes == pytest.approx([500] * 16, rel=0.2)
    assert sizes.std() > 5


@each_form
def test_turns_do_equal_work_on_other_experts(form):
    case = small(m=5, experts=64, **form)
    routing = Routing(case)
    memories = [routing.memory(turn) for turn in range(routing.turns)]
    rows = np.array(
        [np.diff(x, prepend=0) if case.grouped else np.bincount(x, minlength=64) for x in memories]
    )
    assert routing.turns >= 4
    assert (np.count_nonzero(rows, axis=0) <= 1).all()
    assert (np.sort(rows) == np.sort(rows[0])).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"m": 1, "experts": 256, "top_k": 8, "k": 7168}, (1, 1, False)),  # 470 MB of 15 GB
        ({"m": 1, "experts": 128, "top_k": 8, "n": 1536, "k": 2048}, (9, 1, False)),
        ({"m": 1, "experts": 32, "top_k": 8, "n": 1536, "k": 2048}, (4, 3, False)),
        ({"m": 1, "experts": 3, "top_k": 2, "n": 8192, "k": 8192}, (1, 2, False)),
        ({"m": 999, "experts": 32, "top_k": 8, "n": 1536, "k": 2048}, (1, 3, False)),
        ({"m": 1, "experts": 16, "top_k": 2, "n": 64, "k": 64}, (8, 8, True)),
        ({"m": 1}, (1, 13, False)),
    ],
)
def test_weights_are_copied_only_where_other_experts_cannot_clear_the_l2(options, expected):
    assert rotation(RandomInputs(problem(**options)), cold_bytes=400 << 20) == expected


@pytest.mark.parametrize(("tokens", "height"), [(1, 8), (9, 1), (100, 16), (700, 128), (900, 256)])
def test_the_expected_tiles_are_the_binomials(tokens, height):
    chances = (math.comb(tokens, x) * 3 ** (tokens - x) / 4**tokens for x in range(tokens + 1))
    exact = sum(math.ceil(rows / height) * chance for rows, chance in enumerate(chances))
    assert expected_tiles(small(experts=8, top_k=2), tokens, height) == pytest.approx(exact)
