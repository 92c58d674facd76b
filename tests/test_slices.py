"""A product that would need too much scratch is computed in parts."""

import pytest
from support.backends import CARDS, planned
from support.inputs import laid_out

import cublaslt_py as lt
from cublaslt_py import _native, _slices
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import problem_of
from cublaslt_py._operations.matmul import MATMUL

BOUND = 96 << 10


@pytest.fixture
def check(backend, monkeypatch):
    """Small products, with a bound to match."""
    monkeypatch.setattr(_slices, "MOST_BYTES", BOUND)
    _native.forget_plans()

    def check(a, b, **options):
        result = backend.check(a, b, "cublaslt", **options)
        assert backend.kinds.count("gemm") > 1
        assert backend.scratch_bytes <= BOUND
        return result

    yield check
    _native.forget_plans()


def test_rows_are_cut_and_the_weights_are_copied_once(check, backend, inputs):
    a, b = inputs.values((1001, 64), "bf16"), inputs.values((64, 192), "int8")
    terms = {"addend": inputs.values((1001, 192), "bf16"), "bias": inputs.values(192, "bf16")}
    check(a, b, scale_a=inputs.scales((1001, 1)), beta=0.5, epilogue="swiglu", **terms)
    assert backend.kinds.count("pack") == 1


def test_rows_are_cut_between_their_blocks_and_may_add_in_place(check, inputs):
    a, b, out = (
        inputs.values((700, 64), "e5m2"),
        inputs.values((64, 16), "e5m2"),
        inputs.values((700, 16), "fp32"),
    )
    check(a, b, scale_a=inputs.scales((22, 2)), addend=out, out=out)


def test_batches_are_cut(check, inputs):
    a, b = inputs.values((3, 5, 40, 64))[..., ::2], inputs.values((5, 32, 48))
    check(a, b, scale_b=inputs.scales((5, 1, 48)), addend=inputs.values((40, 48)), epilogue="silu")


@pytest.mark.parametrize("epilogue", [None, "swiglu"])
def test_batches_that_share_wide_weights_do_not_each_copy_them(check, backend, inputs, epilogue):
    x, weight = inputs.values((12, 5, 64), "bf16")[:, -2:], inputs.values((1024, 64), "int8")
    check(x, weight.T, alpha=0.01, epilogue=epilogue)
    copies = [
        step.source.rows
        for step in backend.steps
        if step.kind == "pack" and step.source.slot == "b"
    ]
    assert sum(copies) == 1024


@pytest.mark.parametrize("epilogue", [None, "swiglu"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("n", [512, 600], ids=["halves on a block's edge", "halves inside one"])
def test_wide_weights_are_cut_with_all_that_lies_along_them(check, inputs, dtype, epilogue, n):
    x, weight = inputs.values((150, 64), dtype), inputs.values((n, 64), "uint8")
    grid = (-(-n // 16), 2)
    terms = {"scale_b": inputs.scales(grid).T, "zero_b": inputs.values(grid, "uint8").T}
    terms |= {"bias": inputs.values(n, dtype), "addend": inputs.values((150, n), dtype)}
    check(x, weight.T, alpha=0.001, scale_out=2, epilogue=epilogue, **terms)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("fp16", {"epilogue": "geglu", "alpha": 0.01}), ("int8", {}), ("complex64", {}), ("fp64", {})],
    ids=str,
)
def test_a_long_k_is_cut_and_its_terms_count_once(check, inputs, dtype, options):
    a, b = inputs.values((2, 100_000), dtype)[:, ::2], inputs.values((50_000, 4), dtype)
    terms = {"bias": inputs.values(4, dtype), "addend": inputs.values((2, 4), dtype)}
    check(a, b, **options, **({} if dtype == "int8" else terms))


def test_the_tile_kernels_copy_of_a_is_cut(backend, inputs, monkeypatch):
    if not backend.is_hopper:
        pytest.skip("the tile kernel needs Hopper")
    monkeypatch.setattr(_slices, "MOST_BYTES", BOUND)
    x, weight = inputs.values((1003, 256))[:, ::2], laid_out(inputs.values((72, 128), "int8"))
    backend.check(x, weight.T, "tile", scale_b=inputs.scales(72))
    assert backend.kinds == ["pack", "tile"] * 3


def test_batch_invariant_weights_are_cut_alike_for_every_m():
    def widths(m):
        case = Case(m=m, n=28672, k=4096, weight_dtype="int8", scales="channel")
        recipe, _ = planned(MATMUL, problem_of(case, 0), CARDS["ampere"], "cublaslt")
        return {step.b.rows for step in recipe.steps if step.kind == "gemm"}

    assert widths(1) == widths(300) == widths(50_000)
    assert max(widths(1)) < 28672


@pytest.mark.parametrize("card", ["hopper", "ampere", "turing"])
@pytest.mark.parametrize(
    "case",
    [
        Case(m=65536, n=28672, k=4096, dtype="fp16", layout="kn", epilogue="swiglu"),
        Case(m=4096, n=50257, k=4096, layout="kn"),
        Case(
            m=9000,
            n=57344,
            k=8192,
            dtype="fp16",
            weight_dtype="int4",
            scales="block",
            epilogue="swiglu",
        ),
        Case(m=1, n=200_000_000, k=8, dtype="fp32", epilogue="silu"),
        Case(m=3, n=5, k=300_000_001, dtype="int8"),
        Case(m=512, n=512, k=77, batch=4000, dtype="fp8", scales="channel"),
    ],
    ids=str,
)
def test_no_product_takes_more_than_256_mib(card, case):
    recipe, _ = planned(MATMUL, problem_of(case, 0), CARDS[card], "cublaslt")
    assert recipe.scratch_bytes + _native.WORKSPACE_BYTES <= 256 << 20
    assert len(recipe.steps) < 1000


@pytest.mark.gpu
def test_a_last_part_that_is_unaligned_finds_a_sound_algorithm(torch):
    x, b = torch.ones(1, 4096, device="cuda").half(), torch.ones(4096, 50257, device="cuda").char()
    assert (lt.matmul(x, b, bias=x.new_full((50257,), -4000)) == 96).all()


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_a_large_gated_product_is_right_in_every_part(torch, weights):
    x = torch.randint(-2, 3, (9001, 2048), device="cuda").half()
    b = torch.randint(-2, 3, (2048, 30000), device="cuda").to(getattr(torch, weights))
    plan = lt.plan(x, b, alpha=1 / 64, epilogue="swiglu")
    assert plan.scratch_bytes < 256 << 20 < 4 * len(x) * b.shape[1]
    gate, up = (x @ b.half()).float().div(64).chunk(2, dim=1)
    expected = (torch.nn.functional.silu(gate) * up).half()
    torch.testing.assert_close(lt.matmul(x, b, alpha=1 / 64, epilogue="swiglu"), expected)
