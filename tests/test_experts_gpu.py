"""The experts' calls in what only a device has: graphs, algorithms, repeatable bits and size."""

import numpy as np
import pytest
from support.frameworks import Torch

import cublaslt_py as lt
from cublaslt_py._kernels import compiler

pytestmark = pytest.mark.gpu


@pytest.fixture
def normal(torch):
    return lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.fixture
def integers(torch):
    """With values this small, every sum is exact."""
    return lambda low, high, *shape, dtype=torch.bfloat16: torch.randint(
        low, high, shape, device="cuda", dtype=dtype
    )


def by_torch(x, weight, ids):
    out = x.new_zeros((*ids.shape, weight.shape[1]))
    for expert, own in enumerate(weight):
        tokens, choices = (ids == expert).nonzero().T
        out[tokens, choices] = x[tokens] @ own.to(x.dtype).T
    return out


@pytest.mark.parametrize("tokens", [1, 8, 300, 3000])
def test_a_graph_follows_new_routing_with_the_bits_of_an_eager_call(
    torch, normal, integers, tokens
):
    x, up, down, weights = (
        normal(tokens, 256),
        normal(12, 256, 256),
        normal(12, 256, 128),
        normal(tokens, 4),
    )
    ids, ends = integers(0, 12, tokens, 4, dtype=torch.int64), integers(0, 1, 12, dtype=torch.int32)

    def layer():
        hidden = lt.routed_linear(x, up, ids, epilogue="swiglu")
        return lt.routed_linear(hidden, down, ids, combine=weights), lt.grouped_linear(x, up, ends)

    seen = [layer()[0]]
    results, replay = Torch().capture(layer)
    for highest in (12, 1, 24):
        ids.copy_(integers(-1, highest, tokens, 4, dtype=torch.int64))
        ends.copy_(integers(0, tokens + 1, 12, dtype=torch.int32).sort()[0])
        replay()
        assert all(map(torch.equal, results, layer()))
        seen.append(results[0].clone())
    assert not torch.equal(seen[0], seen[1])


def test_ids_that_the_kernel_before_writes_are_waited_for(torch, normal):
    """A product's int32 result serves as the ids, so that our own kernel writes them."""
    x, weight = normal(4, 512), normal(8, 256, 512)
    ones, ids = torch.ones(4, 1 << 16, device="cuda").char(), torch.zeros(4, 2, device="cuda").int()
    sums = torch.zeros(8, 1, 2, 1 << 16, device="cuda").char()
    for expert in range(8):
        sums[expert, ..., :expert] = 1
    ends, results = torch.full((1,), 4, device="cuda"), []
    for each in sums:
        lt.grouped_linear(ones, each, ends, out=ids)
        results.append(lt.routed_linear(x, weight, ids))
    for expert, result in enumerate(results):
        assert torch.equal(result, lt.routed_linear(x, weight, torch.full_like(ids, expert)))


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
def test_each_size_of_tile_on_uneven_experts(torch, integers, weights):
    """The experts have from 0 to over 2048 rows, which meets every height of a tile."""
    counts = torch.tensor([*range(0, 300, 7), 2500], device="cuda")
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))].view(-1, 1)
    x, weight = integers(-2, 3, len(ids), 208), integers(-2, 3, len(counts), 328, 208)
    weight, expected = weight.to(getattr(torch, weights)), by_torch(x, weight, ids)
    algorithms = lt.plan_for(lt.routed_linear, x, weight, ids).algorithms()
    by_height = {(a.provider, a.tile.split("x")[1]): a for a in reversed(algorithms)}
    assert len(by_height) >= 3
    for algo in list(by_height.values())[weights == "int8" :: 2]:
        assert torch.equal(lt.routed_linear(x, weight, ids, algo=algo), expected), algo


@pytest.mark.parametrize("call", ["gathered", "grouped"])
def test_each_shape_of_block_on_fp8_with_block_scales(torch, integers, call):
    counts = torch.tensor([0, 5, 33, 97, 150, 300, 411] * 3, device="cuda")
    ids = torch.repeat_interleave(counts).view(-1, 1)
    x, weight = integers(-2, 3, len(ids), 384), integers(-2, 3, len(counts), 2304, 384)
    scale_a, scale_b = (
        2 ** integers(0, 3, *shape, 3, dtype=torch.float32) for shape in [(len(ids),), (21, 18)]
    )
    real_x, real_weight = (
        x * scale_a.repeat_interleave(128, 1),
        weight * scale_b.repeat_interleave(128, 1).repeat_interleave(128, 2),
    )
    expected = by_torch(real_x, real_weight, ids).bfloat16()
    function, indices = lt.routed_linear, ids
    if call == "grouped":
        function, indices, expected = lt.grouped_linear, counts.cumsum(0), expected[:, 0]
    arrays = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn), indices
    scales = {"scale_a": scale_a, "scale_b": scale_b}
    listed = lt.plan_for(function, *arrays, **scales).algorithms()
    shapes = {(a.tile.split("x")[0], a.inner_shape, a.cluster): a for a in reversed(listed)}
    swapped = [a for a in listed if (a.tile, a.inner_shape) == ("256x128", 2)]
    for algo in [*shapes.values()][-8:] + swapped:
        assert torch.equal(function(*arrays, **scales, algo=algo), expected), algo


def test_cublaslt_is_refused_by_name(normal, integers, torch):
    x, weight, ids = normal(64, 64), normal(2, 64, 64), integers(0, 2, 64, 1, dtype=torch.int32)
    with pytest.raises(lt.ArgumentError, match="cublaslt needs one weight matrix"):
        lt.routed_linear(x, weight, ids, algo=lt.Algo("cublaslt"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_batch_invariant_tokens_keep_their_bits(torch, normal, integers, dtype):
    x, weight = (
        array.to(getattr(torch, dtype)) for array in (normal(700, 1024), normal(6, 96, 1024))
    )
    ids, weights = integers(0, 6, 700, 2, dtype=torch.int32), normal(700, 2)

    def first(count):
        own = {"experts": ids[:count], "combine": weights[:count], "out_dtype": "fp32"}
        return lt.routed_linear(x[:count], weight, batch_invariant=True, **own)

    whole = first(700)
    assert all(torch.equal(first(count), whole[:count]) for count in (1, 17, 100))


def test_after_warm_up_no_number_of_tokens_compiles(torch, normal, integers, monkeypatch):
    x, weight = normal(2000, 128), normal(256, 48, 128)
    ids = integers(0, 256, 2000, 3, dtype=torch.int32)
    lt.warm_up(lt.routed_linear, x[:2], weight, ids[:2])
    monkeypatch.setattr(compiler, "_load", None)
    for tokens in (1, 11, 99, 500, 2000):
        result = lt.routed_linear(x[:tokens], weight, ids[:tokens])
    torch.testing.assert_close(result, by_torch(x, weight, ids), atol=0.1, rtol=0.02)


def test_cupy_and_jax(cupy, jax):
    x, weight = np.ones((40, 64), np.float16), np.ones((3, 16, 64), np.float16)
    weight *= np.float16([1, 2, 3])[:, None, None]
    ids, ends = np.arange(80, dtype=np.int32).reshape(40, 2) % 3, np.int32([5, 5, 30])
    for convert in (cupy.asarray, jax.numpy.asarray):
        routed = lt.routed_linear(*map(convert, (x, weight, ids)))
        grouped = lt.grouped_linear(*map(convert, (x, weight, ends)))
        assert type(routed) is type(grouped) is type(convert(x))
        assert routed[..., 0].tolist() == (64 * (ids + 1)).tolist()
        assert grouped[:, 0].tolist() == [64] * 5 + [192] * 25 + [0] * 10


@pytest.mark.full_card
def test_448000_routed_rows_are_right_to_the_last(torch, integers):
    x, weight = integers(-2, 3, 56_000, 64), integers(-2, 3, 16, 7168, 64)
    ids = integers(-1, 16, 56_000, 8, dtype=torch.int64)
    out = lt.routed_linear(x, weight, ids, out=x.new_full((56_000, 8, 7168), torch.nan))
    summed = lt.routed_linear(x, weight, ids, combine=torch.ones_like(ids, dtype=torch.float32))
    for part in torch.arange(56_000, device="cuda").split(8000):
        expected = by_torch(x[part], weight, ids[part])
        assert torch.equal(out[part], expected)
        assert torch.equal(summed[part], expected.float().sum(1).bfloat16())
    rows, ends = x.repeat_interleave(8, 0), torch.arange(1, 17, device="cuda") * 27_999
    grouped = lt.grouped_linear(rows, weight, ends, out=out.view(-1, 7168))
    assert torch.equal(grouped[419_985:447_984], rows[419_985:447_984] @ weight[15].T)
    assert not grouped[447_984:].any()
    del out, grouped, summed, expected
    torch.cuda.empty_cache()
