"""plan_for and warm_up, and the batch sizes that share a choice."""

import functools
import random

import numpy as np
import pytest
from support.backends import CARDS, planned

import cublaslt_py as lt
from cublaslt_py import _neighbours
from cublaslt_py._kernels import compiler
from cublaslt_py._model import dtypes
from cublaslt_py._model.arguments import Arguments
from cublaslt_py._model.rows import typical_rows
from cublaslt_py._model.strided import Strided
from cublaslt_py._model.windows import channels_moved
from cublaslt_py._operations.conv import CONV
from cublaslt_py._operations.matmul import MATMUL
from cublaslt_py._operations.quantize import QUANTIZE
from cublaslt_py._tuning import results, state

N, K = 4096, 2048


def array(slot, dtype, *shape, by_columns=False):
    made = Strided.dense(slot, dtypes.parse(dtype, slot), shape[::-1] if by_columns else shape)
    return made.transposed() if by_columns else made


def linear(*arrays, **options):
    given = Arguments(0, {x.slot: x for x in arrays})
    return MATMUL, MATMUL.describe(MATMUL.options(transpose_b=True, **options), given)


def quantizing(m, block):
    given = Arguments(0, {"x": array("x", "bf16", m, K)})
    return QUANTIZE, QUANTIZE.describe(QUANTIZE.options("fp8", block), given)


CALLS = {
    "int8 weights, with a residual": lambda m: linear(
        array("a", "bf16", m, K),
        array("b", "int8", N, K),
        array("scale_b", "fp32", N),
        array("addend", "bf16", m, N),
    ),
    "FP8 in blocks": lambda m: linear(
        array("a", "fp8", m, K),
        array("b", "fp8", N, K),
        array("scale_a", "fp32", m, K // 128, by_columns=True),
        array("scale_b", "fp32", N // 128, K // 128),
    ),
    "FP8 in square blocks": lambda m: linear(
        array("a", "fp8", m, K),
        array("b", "fp8", N, K),
        array("scale_a", "fp32", -(-m // 128), K // 128),
        array("scale_b", "fp32", N // 128, K // 128),
    ),
    "FP8 by token": lambda m: linear(
        array("a", "fp8", m, K),
        array("b", "fp8", N, K),
        array("scale_a", "fp32", m, 1),
        array("scale_b", "fp32", N),
    ),
    "an odd K, gated": lambda m: linear(
        array("a", "fp16", m, 1001), array("b", "fp16", N, 1001), epilogue="swiglu"
    ),
    "sequences": lambda m: linear(array("a", "bf16", 1, m, K), array("b", "bf16", 1000, K)),
    "quantize by token": lambda m: quantizing(m, (1, None)),
    "quantize in blocks": lambda m: quantizing(m, (1, 128)),
    "quantize the tensor": lambda m: quantizing(m, None),
}


def default_kernels(card, operation, problem):
    launches = planned(operation, problem, CARDS[card], every_route=False)[1]
    return {launch.kernel for launch in launches}


@pytest.mark.parametrize(("card", "example"), [("hopper", 1), ("hopper", 24), ("ada", 3)])
@pytest.mark.parametrize("call", CALLS)
def test_the_sizes_that_warm_up_tries_meet_every_kernel(card, example, call):
    kernels = functools.partial(default_kernels, card)
    operation, problem = CALLS[call](example)
    met = set().union(*(kernels(operation, x) for x in (problem, *operation.resized(problem))))
    draws = random.Random(0)
    for m in (*range(1, 300), *(round(2 ** draws.uniform(8, 18)) for _ in range(300))):
        assert kernels(*CALLS[call](m)) <= met, m


@pytest.mark.parametrize(("card", "example"), [("hopper", 1), ("hopper", 3), ("ampere", 1)])
@pytest.mark.parametrize(
    ("pixels", "channels", "taps", "last"),
    [
        ((14, 14), 256, 3, True),
        ((57, 28), 64, 1, False),
        ((99,), 80, 3, False),
        ((64, 64), 3, 7, True),
    ],
    ids=str,
)
def test_those_that_it_tries_for_a_convolution_do_too(card, example, pixels, channels, taps, last):
    def image(slot, count, sides):
        if last:
            return channels_moved(array(slot, "bf16", count, *sides, channels), False)
        return array(slot, "bf16", count, channels, *sides)

    def problem(images):
        arrays = image("a", images, pixels), image("b", 256, [taps] * len(pixels))
        if taps == 1:  # an addend that all images share
            arrays += (array("addend", "bf16", 256, 1, 1),)
        given = Arguments(0, {x.slot: x for x in arrays})
        return CONV.describe(CONV.options(padding="same"), given)

    kernels = functools.partial(default_kernels, card, CONV)
    met = set().union(*map(kernels, CONV.resized(problem(example))))
    for images in (*range(1, 70), *random.Random(0).sample(range(70, 1500), 40)):
        assert kernels(problem(images)) <= met, images


@pytest.mark.parametrize("card", ["hopper", "ampere"])
@pytest.mark.parametrize("call", ["int8 weights, with a residual", "FP8 by token", "sequences"])
def test_a_launch_taken_from_a_neighbour_is_the_one_that_planning_gives(monkeypatch, card, call):
    def build(operation, problem):
        built.append(problem.simplified().m)
        recipe, launches = planned(operation, problem, CARDS[card])
        if len(launches) != len(recipe.steps):  # cuBLASLt, which needs the card
            return lt.Plan(operation, problem, ())
        return lt.Plan(operation, problem, tuple(recipe.steps), 0, launches[0].kernel, launches)

    def native(launch):
        maps = [(i, x.slot, x.offset, rest) for i, (x, rest) in launch.tensor_maps.items()]
        return launch.kernel, launch.grid, launch.block, list(launch.words.items()), maps

    monkeypatch.setattr(_neighbours, "build", build)
    monkeypatch.setattr(_neighbours, "_plans_of", functools.cache(lambda *_: {}))
    built, sizes = [], [*range(1, 700), *range(4000, 4200)]
    random.Random(0).shuffle(sizes)
    taken = [_neighbours.default_plan(*CALLS[call](m)) for m in sizes]
    assert len(built) < len(sizes) or (card, call) == ("ampere", "sequences")
    for m, plan in zip(sizes, taken, strict=True):
        fresh = build(*CALLS[call](m))
        assert list(map(native, plan._launches)) == list(map(native, fresh._launches)), m


def test_a_batch_shares_the_choice_of_one_that_is_barely_larger():
    assert all(m <= typical_rows(m) < m + 8 for m in range(1, 8193))
    assert all(m <= typical_rows(m) < 1.032 * m for m in range(8193, 1 << 17))


def test_plan_for_takes_any_of_the_functions_and_computes_nothing():
    x, weight, out = np.ones((24, 32), "e"), np.ones((40, 32), "e"), np.zeros((24, 40), "e")
    plan = lt.plan_for(lt.linear, x, weight, weight[:, 0], epilogue="relu", out=out)
    same = lt.plan(x, weight, transpose_b=True, bias=weight[:, 0], epilogue="relu", out=out)
    assert plan.problem == same.problem
    assert "quantize" in str(lt.plan_for(lt.quantize, x, "int8", block=[1, None]).problem)
    assert lt.warm_up(lt.matmul, x, b=weight.T, out=out) is None
    assert not out.any()


@pytest.mark.parametrize("prepare", [lt.plan_for, lt.warm_up])
def test_what_cannot_be_prepared_is_refused(prepare):
    x = np.ones((8, 8), "e")
    for other in (np.matmul, lambda *_: pytest.fail("it was called"), "linear"):
        with pytest.raises(lt.ArgumentError, match=r"such as lt\.linear"):
            prepare(other, x, x)
    with pytest.raises(lt.ArgumentError, match="K is 8 in a and 3 in b"):
        prepare(lt.linear, x, x[:, :3])
    with pytest.raises(TypeError, match="transpose_b"):
        prepare(lt.linear, x, x, transpose_b=True)


@pytest.mark.gpu
def test_after_warm_up_no_batch_size_loads_a_kernel(torch):
    x = torch.ones(3000, 256, device="cuda").bfloat16()
    weight, scale = lt.quantize(x[:136], "int8", block=(1, None))
    out = x.new_zeros(5, 136)
    lt.warm_up(lt.linear, x[:5], weight, scale_b=scale, epilogue="relu", out=out)
    assert not out.any()
    loaded = len(compiler._loaded)
    for m in (*range(1, 70), *range(70, 3000, 37)):
        assert (lt.linear(x[:m], weight, scale_b=scale, epilogue="relu") == 256).all()
    assert len(compiler._loaded) == loaded


def test_an_empty_example_is_refused():
    with pytest.raises(lt.ArgumentError, match="empty"):
        lt.warm_up(lt.linear, np.ones((0, 1, 8), "e"), np.ones((8, 8), "e"))


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", ["pinned", "stored"])
def test_warm_up_loads_an_algorithm_that_is_not_the_default(torch, tmp_path, monkeypatch, chosen):
    monkeypatch.setattr(state, "_known", {})
    x, weight = (torch.ones(rows, 320, device="cuda").half() for rows in (7, 40))
    options = {"epilogue": "gelu_erf" if chosen == "pinned" else "silu"}
    plan = lt.plan_for(lt.linear, x, weight, **options)
    other = [algo for algo in plan.algorithms() if algo.provider == "decode"][-1]
    if chosen == "pinned":
        options["algo"] = other
    else:
        finding = results.Finding(*results.key_of(plan.problem), other, 5.0, plan.algo, 10.0)
        results.merge(tmp_path / "tuning.json", [finding])
        lt.load_tuning(tmp_path / "tuning.json")
    lt.warm_up(lt.linear, x[:2], weight, **options)
    loaded = len(compiler._loaded)
    assert lt.plan_for(lt.linear, x, weight, **options).algo == other != plan.algo
    assert len(compiler._loaded) == loaded


@pytest.mark.gpu
def test_thousands_of_batch_sizes_stay_planned_and_right(torch):
    x, b = torch.ones(6000, 72, device="cuda").half(), torch.ones(72, 88, device="cuda").half()
    wrong = sum((lt.matmul(x[:m], b) != 72).any() for m in range(1, 6001))
    misses = lt.stats()["plan_misses"]
    for m in range(1, 6001):
        lt.matmul(x[:m], b)
    assert (int(wrong), lt.stats()["plan_misses"]) == (0, misses)
