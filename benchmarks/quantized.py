"""Quantized products at every batch size, untuned, beside bf16 torch.mm, Humming and DeepGEMM."""

import random
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch

from figures.tables import verdict
from harness.memory import Memory
from harness.operands import (
    BF16,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    FP16,
    INT4,
    INT8_ROWS,
    LLAMA_LAYERS,
    MXFP4,
    NVFP4,
    QWEN_LAYERS,
    UINT4,
    Format,
    Layer,
    Operand,
    cold_copies,
    our_call,
    plan_of,
    random_operand,
    torch_product,
)
from harness.processes import CORES
from harness.report import Table, attempt
from harness.runner import run, wanted
from harness.specialists import TOLERANCE, Cell, Specialist, rehearsals
from harness.timing import Call, check, gpu_times

# The formats of the activations and of the weights.
FORMATS = {
    "bf16": (BF16, BF16),
    "FP8": (BF16, FP8_ROWS),
    "int8": (BF16, INT8_ROWS),
    "MXFP4": (BF16, MXFP4),
    "NVFP4": (BF16, NVFP4),
    "int4": (BF16, INT4),
    "uint4, zeros": (BF16, UINT4),
    "float16 by int4": (FP16, INT4._replace(scale_dtype=torch.float16)),
    "FP8 by FP8": (FP8_GROUPS, FP8_BLOCKS),
}
WEIGHT_ONLY = tuple(name for name in FORMATS if name not in ("bf16", "FP8 by FP8"))

BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256, 1024, 4096)
AWKWARD = (48, 96, 192, 384, 512)
FP8_BATCH_SIZES = (1, 16, 64, 128, 512, 4096)


class Sheet(NamedTuple):
    title: str
    layers: Sequence[tuple[int, int]]
    batch_sizes: Sequence[int]
    names: Sequence[str]
    contested: Sequence[str] = ()  # those that a specialist runs too, if it takes them

    def cells(self, names: Sequence[str]) -> Iterator[Cell]:
        for name, m, (n, k) in product(names, self.batch_sizes, self.layers):
            yield Cell(FORMATS[name], m, n, k)


SHEETS = (
    Sheet("Llama-3-8B", LLAMA_LAYERS, BATCH_SIZES, ("bf16", *WEIGHT_ONLY), WEIGHT_ONLY),
    Sheet("Block scales", LLAMA_LAYERS, FP8_BATCH_SIZES, ("FP8 by FP8",), ("FP8 by FP8",)),
    Sheet("Qwen2.5-7B", QWEN_LAYERS, BATCH_SIZES, ("bf16", *WEIGHT_ONLY), ("FP8", "int4")),
    Sheet("Awkward batch sizes", LLAMA_LAYERS, AWKWARD, ("bf16", *WEIGHT_ONLY)),
)

operand = cache(random_operand)


def operands(cell: Cell) -> tuple[Operand, Operand]:
    inputs, weights = cell.formats
    return operand(cell.m, cell.k, inputs), operand(cell.n, cell.k, weights)


def compile_ahead(sheets: Sequence[Sheet]) -> Mapping[Cell, Specialist]:
    """Compiles every kernel on all cores before anything is timed, and gives each cell's peer."""
    contested = [cell for sheet in sheets for cell in sheet.cells(sheet.contested)]
    with rehearsals(contested) as peers, ThreadPoolExecutor(CORES) as threads:
        pairs = [operands(cell) for sheet in sheets for cell in sheet.cells(sheet.names)]
        random.Random(0).shuffle(pairs)  # neighbours would compile the same variant at once
        for pair in pairs:  # an error comes again when the cell is timed, and is reported then
            threads.submit(lambda pair=pair: plan_of(our_call(*pair)))
    return peers


class Weight:
    """One layer in one format: our cold copies, its peer's, and its values for checking."""

    def __init__(self, n: int, k: int, formats: tuple[Format, Format]) -> None:
        inputs, self.form = formats
        self.stored = operand(n, k, self.form)
        self.copies = cold_copies(self.stored)
        self.real = self.stored.real().to(torch.float16 if inputs == FP16 else torch.bfloat16)
        self.peer: Callable[[Operand], list[list[Call]]] | None = None

    def expected(self, x: Operand) -> torch.Tensor:
        return x.real().to(self.real.dtype) @ self.real.T

    def ours(self, x: Operand) -> list[Call]:
        calls: list[Call] = [our_call(x, copy) for copy in self.copies]
        check(calls[0](), self.expected(x))
        return calls

    def theirs(self, x: Operand, specialist: Specialist) -> list[list[Call]]:
        self.peer = self.peer or specialist.contenders(self.stored, self.form)
        ways = self.peer(x)
        for calls in ways:
            check(calls[0](), self.expected(x), TOLERANCE)
        return ways


def time_layer(sheet: Sheet, n: int, k: int, peers: Mapping[Cell, Specialist]) -> None:
    """At each M, torch and every format's contenders take turns in one series of replays."""
    table = Table(f"{sheet.title}, by M", "weights", "N x K")
    plain = cold_copies(operand(n, k, BF16))
    weights = {name: Weight(n, k, FORMATS[name]) for name in sheet.names}
    for m in sheet.batch_sizes:
        baseline: list[Call] = [partial(torch_product, operand(m, k, BF16), w) for w in plain]
        entries: dict[str, list[list[Call]]] = {}  # ours first, then the peer's ways
        for name, weight in weights.items():
            cell = Cell(FORMATS[name], m, n, k)
            x, _ = operands(cell)
            with attempt(f"{name} {m}x{n}x{k}"):
                entries[name] = [weight.ours(x)]
                if cell in peers:
                    entries[name] += weight.theirs(x, peers[cell])
        contenders = [calls for entry in entries.values() for calls in entry]
        times = iter(gpu_times(baseline, *contenders, rounds=9))
        plain_time = next(times)
        for name, entry in entries.items():
            ours, *ways = (next(times) for _ in entry)
            theirs = {"bf16 `torch.mm`": plain_time}
            if ways:
                theirs[peers[Cell(FORMATS[name], m, n, k)].name] = min(ways)
            table.compare(name, f"{n}x{k}", size=m, ours=ours, peers=theirs)


def time_int8() -> None:
    layer = Layer(14336, 4096, INT8_ROWS)
    x = layer.activations(4096)
    scaled = layer.ours(x)
    unscaled = [our_call(Operand(x.values), Operand(w.values)) for w in layer.peer_weights]
    torchs = layer.peer(x, lambda x, weight: torch._int_mm(x.values, weight.values.T))
    check(scaled[0](), layer.peer(x)[0]())
    check(unscaled[0](), torchs[0](), 0)
    ours, *others = gpu_times(scaled, unscaled, torchs)
    peers = {"the faster of ours and `torch._int_mm`, unscaled": min(others)}
    table = Table("int8 by int8, with row and column scales", "M x N x K")
    table.compare("4096x14336x4096", ours=ours, peers=peers)


def count_scratch(sheets: Sequence[Sheet]) -> None:
    cells = [cell for x in sheets for cell in x.cells([y for y in x.names if y in WEIGHT_ONLY])]
    taking = sum(plan_of(our_call(*operands(cell))).scratch_bytes > 0 for cell in cells)
    table = Table("Scratch", "calls with quantized weights", "that take scratch", "target")
    table.row(len(cells), taking, verdict("none", not taking))


def main(options: Namespace) -> None:
    sheets = [sheet for sheet in SHEETS if wanted(options, sheet.title)]
    peers = compile_ahead(sheets)
    for sheet in sheets:
        for n, k in sheet.layers:
            with attempt(f"{sheet.title}, {n}x{k}"):
                Memory.after_release()
                time_layer(sheet, n, k, peers)
    count_scratch(sheets)
    operand.cache_clear()
    if wanted(options, "int8 by int8"):
        time_int8()


if __name__ == "__main__":
    run("quantized")
