"""Sizes that overflow a grid dimension or a 32-bit index. Small integers keep every sum exact."""

import pytest

import cublaslt_py as lt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("route", ["direct", "pack and finish"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3_000_000, 10), (10, 10)), ((70_000, 8, 8), (70_000, 8, 8)), ((65_600, 8), (8, 32_768))],
    ids=["rows", "batches", "past 2^31 elements"],
)
def test_right_to_the_last_element(torch, a_shape, b_shape, route):
    def integers(*shape):
        return torch.randint(-4, 5, shape, device="cuda", dtype=torch.float16)

    a, b, bias = integers(*a_shape), integers(*b_shape), integers(b_shape[-1])
    options = {}
    if route != "direct":
        a = a.repeat_interleave(2, -1)[..., ::2]
        options = {"scale_out": torch.ones((), device="cuda")}
        steps = lt.plan(a, b, bias=bias, **options).steps
        assert {"pack", "finish"} <= {step.kind for step in steps}
    out = torch.full((*a_shape[:-1], b_shape[-1]), torch.nan, device="cuda", dtype=torch.float16)
    lt.matmul(a, b, bias=bias, out=out, **options)

    rows = max(2**28 // out[0].numel(), 1)
    for a_part, out_part in zip(a.split(rows), out.split(rows), strict=True):
        assert torch.equal(out_part, a_part @ b + bias)
    del out, out_part
    torch.cuda.empty_cache()
    lt.release()


@pytest.mark.parametrize(("m", "n", "k"), [(65_600, 32_768, 16), (20, 262_400, 8192)])
def test_quantized_weights_past_2_to_the_31_elements(torch, m, n, k):
    x = torch.randint(-1, 2, (m, k), device="cuda", dtype=torch.float16)
    weight = torch.randint(-1, 2, (n, k), device="cuda", dtype=torch.int8)
    out = lt.linear(x, weight, out=x.new_full((m, n), torch.nan))
    for part, out_part in zip(weight.split(4096), out.split(4096, dim=1), strict=True):
        assert torch.equal(out_part, x @ part.half().T)
    del weight, part, out, out_part
    torch.cuda.empty_cache()


def test_a_leading_dimension_past_2_to_the_31_bytes(torch):
    storage = torch.empty(2, 2**30 + 64, device="cuda", dtype=torch.float16)
    a = storage[:, :256].copy_(torch.randint(-4, 5, (2, 256), device="cuda"))
    b = torch.randint(-4, 5, (256, 64), device="cuda", dtype=torch.float16)
    assert torch.equal(lt.matmul(a, b), a.contiguous() @ b)
    assert torch.equal(lt.matmul(b.T, a.T), b.T @ a.contiguous().T)
    del storage, a
    torch.cuda.empty_cache()
