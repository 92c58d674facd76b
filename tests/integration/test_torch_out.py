"""out= under torch.compile, torch.export and autocast."""

import io
import re

import pytest
from torch_support import assert_same, normal, on_each_device, torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt

pytestmark = pytest.mark.usefixtures("fresh_compiler", "quick_inductor")

E, N, K, CAPACITY = 3, 64, 128, 24
PRODUCTS = ["linear", "packed", "grouped", "routed"]


class Product(torch.nn.Module):
    """Writes a (rows, N) result to the part of `buffer` that `place` picks."""

    def __init__(self, kind, place):
        super().__init__()
        self.kind, self.place = kind, place
        self.register_buffer("weight", normal(E, N, K, device="cpu", dtype=torch.bfloat16))
        self.register_buffer("matrix", self.weight[0].clone())
        self.register_buffer("packed", torch.randint(256, (N, K // 2), dtype=torch.uint8))
        self.register_buffer("offsets", torch.tensor([1, 3, CAPACITY]))

    def forward(self, x, experts, shares, buffer):
        out = self.place(buffer, x.shape[0])
        if self.kind == "linear":
            return ltt.linear(x, self.matrix, out=out)
        if self.kind == "packed":
            return ltt.linear(x, self.packed, b_dtype="uint4", zero_b=8, out=out)
        if self.kind == "grouped":
            return ltt.grouped_linear(x, self.weight, self.offsets, out=out)
        return ltt.routed_linear(x, self.weight, experts, combine=shares, out=out)


def inputs(rows, device):
    experts = (torch.arange(2 * rows).view(rows, 2) % E).to(device)
    x = normal(rows, K, device=device, dtype=torch.bfloat16)
    return x, experts, normal(rows, 2, device=device)


def first_rows(buffer, rows):
    return buffer[:rows]


def assert_writes_as_eager(traced, product, rows, device, width=N, part=first_rows):
    """`part` of a larger tensor is passed, and all of that tensor is compared."""
    whole, expected = (torch.full((CAPACITY + 8, width), 7.0, device=device) for _ in range(2))
    result = traced(*inputs(rows, device), part(whole, CAPACITY))
    view = product(*inputs(rows, device), part(expected, CAPACITY))
    assert_same(whole, expected)
    assert (whole != 7).any()
    assert_same(result, view)
    assert result.data_ptr() - whole.data_ptr() == view.data_ptr() - expected.data_ptr()


@on_each_device
@pytest.mark.parametrize("kind", PRODUCTS)
@torch.inference_mode()
def test_inductor_writes_a_slice_in_place_for_any_rows(device, kind):
    from torch._inductor.utils import run_and_get_code

    product = Product(kind, first_rows).to(device)
    compiled = torch.compile(product, fullgraph=True, dynamic=True)
    _, [code] = run_and_get_code(assert_writes_as_eager, compiled, product, 5, device)
    assert not re.search(r"empty_strided\w*\(|copy_\(|cpp_fused|triton_poi", code)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (9, CAPACITY):
            assert_writes_as_eager(compiled, product, rows, device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("width", "place"),
    [
        (N, lambda buffer, rows: buffer),
        (N, lambda buffer, rows: buffer[2:]),
        (2 * N, lambda buffer, rows: buffer[:, 8 : 8 + N]),
        (2 * N, lambda buffer, rows: buffer[2:, ::2]),
        (N, lambda buffer, rows: buffer.view(-1)[16 : 16 + rows * N].view(N, rows).T),
    ],
    ids=["whole", "rows", "columns", "strided", "transposed"],
)
def test_a_view_of_an_input_that_is_itself_a_slice(backend, dynamic, width, place):
    product = Product("linear", place)
    rows = len(place(torch.empty(CAPACITY, width), 5))
    compiled = torch.compile(product, fullgraph=True, dynamic=dynamic, backend=backend)
    for start in (4, 8, 0):  # a static graph is not guarded on the offset

        def part(whole, count, start=start):
            return whole[start : start + count]

        assert_writes_as_eager(compiled, product, rows, "cpu", width, part)


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("functional", [False, True])
def test_an_exported_program_writes_out(kind, functional):
    product, file = Product(kind, first_rows), io.BytesIO()
    rows = {0: torch.export.Dim("rows", max=CAPACITY - 1)}
    example = *inputs(5, "cpu"), torch.zeros(CAPACITY, N)
    program = torch.export.export(product, example, dynamic_shapes=(rows, rows, rows, None))
    torch.export.save(program.run_decompositions() if functional else program, file)
    file.seek(0)
    written, expected = torch.zeros(CAPACITY, N), torch.zeros(CAPACITY, N)
    result = torch.export.load(file).module()(*inputs(9, "cpu"), written)
    assert_same(result, product(*inputs(9, "cpu"), expected))
    assert_same(written, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_writes_a_static_buffer():
    product = Product("routed", first_rows).cuda()
    buffer, expected = (torch.zeros(CAPACITY, N, device="cuda") for _ in range(2))
    torch._dynamo.mark_static_address(buffer)

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def step(x, experts, shares):
        product(x, experts, shares, buffer)
        return ltt.linear(x, product.matrix, out_dtype="fp32")

    counters = torch._dynamo.utils.counters["inductor"]
    skipped = counters["cudagraph_skips"]
    x, experts, shares = inputs(5, "cuda")
    for factor in (1, -2, 3, -4):  # warms up, records, then replays
        torch.compiler.cudagraph_mark_step_begin()
        step(x * factor, experts, shares)
        product(x * factor, experts, shares, expected)
        assert_same(buffer, expected)
    assert counters["cudagraph_skips"] == skipped


def test_out_may_be_an_input_and_is_read_in_order():
    weight = normal(K, K, device="cpu")

    def step(x):
        before = ltt.linear(x, weight)
        ltt.linear(x, weight, out=x)
        ltt.linear(before, weight, addend=x, beta=2.0, out=x)
        return ltt.linear(x, weight, addend=before)

    x, expected = (normal(5, K, device="cpu") for _ in range(2))
    assert_same(torch.compile(step, fullgraph=True)(x), step(expected))
    assert_same(x, expected)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
@pytest.mark.parametrize("kind", ["complex", "e8m0"])
def test_types_that_inductor_cannot_write_in_place_are_copied(kind):
    dtype = torch.complex64 if kind == "complex" else torch.bfloat16
    x, weight = (normal(rows, K, device="cpu", dtype=dtype) for rows in (5, N))
    scale = torch.full((N, K // 32), 0.5).to(torch.float8_e8m0fnu)
    options = {} if kind == "complex" else {"scale_b": scale}

    @torch.compile(fullgraph=True)
    def step(out):
        ltt.linear(x, weight, out=out, **options)

    out = torch.zeros(5, N, dtype=torch.promote_types(dtype, torch.float32))
    step(out)
    assert torch.equal(out, lt.linear(x, weight, out_dtype=out.dtype, **options))
    with pytest.raises(Exception, match=r"but the result is .* of shape \(5, 64\)"):
        step(out.repeat(2, 1, 1))


def test_autocast_leaves_out_and_a_sum_in_it_alone():
    x, weight, out = (normal(*shape, device="cpu") for shape in [(5, K), (N, K), (5, N)])
    expected = lt.linear(x.bfloat16(), weight.bfloat16(), addend=out, out_dtype="fp32")
    with torch.autocast("cpu", torch.bfloat16):
        assert ltt.linear(x, weight, addend=out, out=out) is out
    assert_same(out, expected)


def test_the_plain_call_runs_between_graphs_when_the_compiler_is_kept_out():
    x, weight, out = normal(5, K, device="cpu"), normal(N, K, device="cpu"), torch.zeros(8, N)
    linear = torch.compiler.disable(lt.linear)
    torch.compile(lambda: linear(-x, weight, out=out[1:6]), backend="aot_eager")()
    assert_same(out[1:6], lt.linear(-x, weight))
