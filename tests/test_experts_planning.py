"""The experts' errors, their routes on each card, and their kernels as ptxas builds them."""

import re

import numpy as np
import pytest
from support.backends import CARDS, Simulated, planned
from support.experts import check

import cublaslt_py as lt
from cublaslt_py import _runtime, _slices
from cublaslt_py._kernels import compiler
from cublaslt_py._model import dtypes
from cublaslt_py._model.arguments import Arguments
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.experts import ROUTED
from cublaslt_py._plan import build

X, WEIGHT = np.ones((6, 32), np.float16), np.ones((4, 16, 32), np.float16)
IDS, ENDS = np.zeros((6, 2), np.int32), np.int32([1, 2, 3, 6])


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": WEIGHT[0]}, r"\(6, 32\) and weight \(16, 32\).*\(E, N, K\)"),
        ({"weight": WEIGHT.swapaxes(1, 2)}, r"K is 32 in one and 16.*stored \(E, K, N\)"),
        ({"weight": np.ones((4, 16, 16), np.uint8)}, "name their type in b_dtype"),
        ({"weight": np.broadcast_to(WEIGHT[0], (4097, 16, 32))}, "limit is 4096 experts"),
        ({"weight": ones(4, 16, 32)}, "cannot be multiplied"),
        ({"experts": ones(6, 2)}, "experts is float32, but must be int32 or int64"),
        ({"experts": IDS[:, 0]}, r"experts has shape \(6,\).*\(T, S\)"),
        ({"x": np.ones((6, 3, 32), np.float16)}, r"\(6, 2\), but x has shape \(6, 3, 32\)"),
        ({"experts": np.broadcast_to(IDS[:, :1], (6, 1 << 28))}, "limit is 2.30"),
        ({"combine": ones(6)}, r"combine is float32 of shape \(6,\)"),
        ({"combine": IDS}, "combine is int32"),
        ({"bias": ones(16)}, r"bias has shape \(16,\).*must be \(4, 16\)"),
        ({"scale_b": ones(16)}, r"scale_b has shape \(16,\).*each expert"),
        ({"scale_b": ones(4, 2)}, "Block scales have three"),
        ({"dq_scale": ones(3)}, r"dq_scale has shape \(3,\).*\(4,\)"),
        ({"out": np.ones((6, 16), np.float16)}, r"result has shape \(6, 2, 16\)"),
        ({"epilogue": "tanh"}, "epilogue is 'tanh'"),
        (
            {"x": np.tile(X, (4, 1)), "experts": np.tile(IDS, (4, 1)), "scale_a": ones(2, 1)},
            "blocks are 16 rows high",
        ),
    ],
)
def test_a_bad_routed_call(changes, message):
    with pytest.raises(lt.ArgumentError, match=message):
        lt.routed_linear(**{"x": X, "weight": WEIGHT, "experts": IDS} | changes)


def test_a_bad_grouped_call():
    with pytest.raises(lt.ArgumentError, match=r"offsets has shape \(5,\).*no 0 in front"):
        lt.grouped_linear(X, WEIGHT, np.int32([0, *ENDS]))
    with pytest.raises(lt.ArgumentError, match=r"must be \(M, K\)"):
        lt.grouped_linear(X[None], WEIGHT, ENDS)
    with pytest.raises(TypeError, match="offsets"):
        lt.grouped_linear(X, WEIGHT, [1, 2, 3, 6])
    for option in ("addend", "beta", "combine"):
        with pytest.raises(TypeError, match=option):
            lt.grouped_linear(X, WEIGHT, ENDS, **{option: 1})


def test_packed_weights_by_b_dtype():
    packed = np.full((4, 16, 16), 0xF2, np.uint8)  # 2 and -1
    assert (lt.routed_linear(X, packed, IDS, b_dtype="int4") == 16).all()


@pytest.mark.parametrize(
    ("card", "tokens", "kinds"),
    [
        ("hopper", 2, ["decode", "combine"]),
        ("hopper", 90, ["sort", "tile", "combine"]),
        ("ampere", 2, ["decode", "combine"]),
        ("ampere", 90, ["sort", "decode", "combine"]),
        ("blackwell-geforce", 90, ["sort", "decode", "combine"]),
        ("turing", 90, ["sort", "plain", "combine"]),
    ],
)
def test_each_cards_route(inputs, card, tokens, kinds):
    backend, ids = Simulated(card), inputs.generator.integers(-1, 4, (tokens, 2))
    weights = {"weight": inputs.values((4, 16, 128), "int4"), "scale_b": inputs.scales((4, 16))}
    x, combine = inputs.values((tokens, 128)), inputs.values((tokens, 2))
    check(backend, x=x, experts=ids, combine=combine, **weights)
    assert backend.kinds == kinds


FORMATS = {  # x, the weights, their scales' type and block, and whether x has block scales
    "bf16": ("bf16", "bf16", None, None, False),
    "FP8 by FP8": ("fp8", "fp8", "fp32", (128, 128), True),
    "FP8, no blocks": ("fp8", "fp8", None, None, False),
    "int4": ("bf16", "int4", "bf16", (1, 128), False),
    "MXFP4": ("bf16", "fp4", "e8m0", (1, 32), False),
}


def product(kind, tokens, down, experts=128, top=8, hidden=2048, inner=768, **options):
    """One of the two calls of a layer, described for a GPU."""
    x, weights, scales, block, scales_x = FORMATS.get(kind, kind)
    rows, n, k = ((tokens, top), hidden, inner) if down else ((tokens,), 2 * inner, hidden)
    shapes = {"a": (x, *rows, k), "b": (weights, experts, n, k), "experts": ("int32", tokens, top)}
    if scales:
        shapes["scale_b"] = (scales, experts, n // block[0], k // block[1])
    if scales_x:
        shapes["scale_a"] = ("fp32", *rows, k // 128)
    if down:
        shapes["combine"] = ("fp32", tokens, top)
    arrays = {
        slot: Strided.dense(slot, dtypes.parse(dtype, slot), tuple(shape))
        for slot, (dtype, *shape) in shapes.items()
    }
    options = ROUTED.options(epilogue=None if down else "swiglu", **options)
    return ROUTED.describe(options, Arguments(0, arrays))


@pytest.mark.parametrize(("tokens", "down"), [(256, True), (4096, False)])
@pytest.mark.parametrize("kind", FORMATS)
def test_an_experts_default_keeps_its_wgmmas_in_flight(kind, tokens, down):
    launch = planned(ROUTED, product(kind, tokens, down), CARDS["hopper"])[1][1]
    assert launch.path.stem == "tile"
    log = compiler._compile(launch.kernel, (9, 0), b"-Xptxas=-v")[1]
    assert not re.search(r"C75\d\d", log), log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 96, log


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("tokens", [4096, 40_960, 409_600])
def test_scratch_is_at_most_the_bound_and_one_copy_of_the_routed_rows(tokens, dtype):
    problem = product((dtype, dtype, None, None, False), tokens, down=True)
    recipe, _ = planned(ROUTED, problem, CARDS["hopper"])
    assert recipe.scratch_bytes <= (256 << 20) + tokens * 8 * 2048 * 2
    assert sum(step.out.rows for step in recipe.steps if step.kind == "combine") == tokens
    assert dtype == "fp16" or len(recipe.steps) == 3


def test_each_part_is_sorted_for_its_own_tiles_with_any_algorithm(monkeypatch):
    monkeypatch.setattr(_runtime, "card", lambda device: CARDS["hopper"])
    sizes = {"experts": 160, "hidden": 5120, "inner": 1536}
    plan = build(ROUTED, product(("fp16", "fp16", None, None, False), 4872, True, **sizes))
    for algo in plan.algorithms():
        launches = plan._with(algo)._launches
        heights = [x.words["height"] for x in launches if x.path.stem == "sort"]
        assert heights == [int(algo.tile.split("x")[1])] * 2
        tiles = [x.parameters["TOKENS"] for x in launches if x.path.stem == "tile"]
        assert tiles == heights or algo.provider == "decode"


def test_tokens_in_parts(backend, inputs, monkeypatch):
    monkeypatch.setattr(_slices, "MOST_BYTES", 4096)
    call = {"x": inputs.values((101, 3, 64)), "scale_a": inputs.scales((101, 3, 1))}
    call |= {
        "experts": inputs.generator.integers(-1, 4, (101, 3)),
        "weight": inputs.values((4, 88, 64)),
    }
    check(backend, combine=inputs.values((101, 3)), **call)
    assert backend.kinds.count("combine") > 1


@pytest.mark.parametrize("card", ["hopper", "ampere"])
def test_resizing_meets_every_kernel_of_any_number_of_tokens(card):
    def kernels(problem):
        return {launch.kernel for launch in planned(ROUTED, problem, CARDS[card])[1]}

    warmed = set().union(*map(kernels, ROUTED.resized(product("FP8 by FP8", 1, down=True))))
    for tokens in (2, 5, 17, 33, 131, 777, 1500, 4099, 20_011):
        assert kernels(product("FP8 by FP8", tokens, down=True)) <= warmed, tokens
