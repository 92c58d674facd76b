"""Random operands on the device, and one product as this library and as torch would run it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from harness.report import Table, attempt
from harness.timing import Call, duel

FP8 = torch.float8_e4m3fn
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# What each code of a 4-bit type stands for.
NIBBLES = {
    "fp4": (*FP4_MAGNITUDES, *(-x for x in FP4_MAGNITUDES)),
    "int4": (*range(8), *range(-8, 0)),
    "uint4": tuple(range(16)),
}

# N x K, with q, k and v in one layer and gate and up in another, as servers run them.
LLAMA_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN_LAYERS = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))


class Format(NamedTuple):
    """How a matrix is stored. `block` is the rows and columns one scale covers, None being all."""

    dtype: torch.dtype | str  # a name from NIBBLES, for a type that is packed into bytes
    block: tuple[int | None, int | None] | None = None
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False


BF16 = Format(torch.bfloat16)
FP16 = Format(torch.float16)
FP8_TENSOR = Format(FP8, (None, None))
FP8_ROWS = Format(FP8, (1, None))
INT8_ROWS = Format(torch.int8, (1, None))
FP8_GROUPS = Format(FP8, (1, 128))
FP8_BLOCKS = Format(FP8, (128, 128))
NVFP4 = Format("fp4", (1, 16), FP8)
MXFP4 = Format("fp4", (1, 32), torch.float8_e8m0fnu)
INT4 = Format("int4", (1, 128), torch.bfloat16)
UINT4 = Format("uint4", (1, 128), torch.bfloat16, zero_points=True)


class Operand(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None = None
    zero: torch.Tensor | None = None
    packed: str | None = None  # the 4-bit type that `values` holds in pairs

    def real(self) -> torch.Tensor:
        """The float32 values that the operand stands for."""
        values = _unpack(self.values, self.packed) if self.packed else self.values.float()
        if self.scale is None:
            return values
        rows, columns = self.scale.shape
        blocks = values.view(rows, len(values) // rows, columns, -1)
        if self.zero is not None:
            blocks.sub_(self.zero[:, None, :, None])
        return blocks.mul_(self.scale.float()[:, None, :, None]).view_as(values)

    def clone(self) -> "Operand":
        return Operand(*(x.clone() if isinstance(x, torch.Tensor) else x for x in self))


def _unpack(pairs: torch.Tensor, dtype: str) -> torch.Tensor:
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    table = torch.tensor(NIBBLES[dtype], dtype=torch.float32, device=pairs.device)
    return table.index_select(0, codes.flatten().int()).view_as(codes)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def random_operand(rows: int, columns: int, form: Format) -> Operand:
    if form.block is None:
        return Operand(normal(rows, columns, dtype=form.dtype))
    packed = form.dtype if isinstance(form.dtype, str) else None
    if packed:
        spread = 2
        values = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device="cuda")
    else:
        spread = 32
        values = normal(rows, columns).mul_(spread).clamp_(-127, 127).to(form.dtype)
    height, width = form.block
    scale = torch.rand(rows // (height or rows), columns // (width or columns), device="cuda")
    zero = torch.randint_like(scale, 5, 11, dtype=torch.uint8) if form.zero_points else None
    scale = ((scale + 0.5) / spread).to(form.scale_dtype)
    if form == FP8_GROUPS:  # in aligned columns, as quantizers make them and the products want them
        scale = scale.new_zeros(scale.shape[1], rows + -rows % 4).T[:rows].copy_(scale)
    return Operand(values, scale, zero, packed)


def cold_count(size: int) -> int:
    """Enough reads of this many bytes that each has left the L2 cache when its turn comes again."""
    return math.ceil(10 * torch.cuda.get_device_properties(0).L2_cache_size / size)


def cold_copies(weight: Operand) -> list[Operand]:
    return [weight.clone() for _ in range(cold_count(weight.values.nbytes))]


def our_call(x: Operand, weight: Operand, **options: Any) -> partial[Any]:
    values = lt.view(weight.values, weight.packed) if weight.packed else weight.values
    if x.scale is not None:
        options = {"scale_a": x.scale, "out_dtype": torch.bfloat16, **options}
    if weight.zero is not None:
        options["zero_b"] = weight.zero
    return partial(lt.linear, x.values, values, scale_b=weight.scale, **options)


def plan_of(call: partial[Any]) -> lt.Plan:
    """The plan of a call of `lt.linear`. Making it compiles the call's kernels."""
    return lt.plan(*call.args, transpose_b=True, **call.keywords)


def steps_of(call: partial[Any]) -> str:
    return " + ".join(step.kind for step in plan_of(call).steps)


def pinned(call: partial[Any], provider: str) -> partial[Any]:
    """A call of `lt.linear` on that provider's first algorithm."""
    for algo in plan_of(call).algorithms():
        if algo.provider == provider:
            return partial(call, algo=algo)
    raise LookupError(f"the {provider} provider cannot run this call")


def torch_product(x: Operand, weight: Operand) -> torch.Tensor:
    if x.scale is None or weight.scale is None:
        return torch.mm(x.values, weight.values.T)
    if x.values.dtype == torch.int8:
        product = torch._int_mm(x.values, weight.values.T)
        return (product * x.scale * weight.scale.T).to(torch.bfloat16)
    return torch._scaled_mm(
        x.values, weight.values.T, x.scale, weight.scale.T, out_dtype=torch.bfloat16
    )


Product = Callable[[Operand, Operand], torch.Tensor]


def compiled(product: Product) -> Product:
    torch.compiler.reset()  # or it stops compiling after a few shapes
    # The timer captures its own graph.
    return torch.compile(product, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)


class Layer:
    """An (N, K) weight in cold copies. torch gets it in the activations' format."""

    def __init__(self, n: int, k: int, inputs: Format, weights: Format | None = None) -> None:
        self.k = k
        self.format = inputs
        weight = random_operand(n, k, weights or inputs)
        self.weights = cold_copies(weight)
        if weights not in (None, inputs):
            weight = Operand(weight.real().to(inputs.dtype))
        # Not shared: streaming loads evict little, and would hit what the peer left in the L2.
        self.peer_weights = cold_copies(weight)

    def activations(self, m: int) -> Operand:
        return random_operand(m, self.k, self.format)

    def ours(self, x: Operand, **options: Any) -> list[partial[Any]]:
        return [our_call(x, weight, **options) for weight in self.weights]

    def peer(self, x: Operand, product: Product = torch_product) -> list[Call]:
        return [partial(product, x, weight) for weight in self.peer_weights]

    def sweep(self, table: Table, batch_sizes: Sequence[int], *cells: object) -> None:
        """One row of duels with torch."""
        name = "`torch.mm`" if self.format.block is None else "`torch._scaled_mm`"
        for m in batch_sizes:
            with attempt(f"{cells}, M = {m}"):
                x = self.activations(m)
                ours, peer = duel(self.ours(x), self.peer(x))
                table.compare(*cells, size=m, ours=ours, peers={name: peer})
