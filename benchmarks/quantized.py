"""Quantized products at every batch size, untuned, beside bf16 torch.mm, Humming and DeepGEMM."""

import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch

from harness.memory import MIB, Memory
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
    steps_of,
    torch_product,
)
from harness.processes import CORES
from harness.report import at_least, attempt, row, table, verdict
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

BATCH_SIZES = (1, 16, 32, 64, 128, 256, 1024, 4096)
MIDDLE = (32, 64, 128, 256, 1024)
AWKWARD = (48, 96, 192, 384, 512)
FP8_BATCH_SIZES = (1, 16, 64, 128, 512, 4096)


class Sheet(NamedTuple):
    title: str
    layers: Sequence[tuple[int, int]]
    batch_sizes: Sequence[int]
    names: Sequence[str]
    with_peers: bool = False

    def cells(self) -> Iterator[Cell]:
        for name, m, (n, k) in product(self.names, self.batch_sizes, self.layers):
            yield Cell(FORMATS[name], m, n, k)


LLAMA = Sheet("Llama-3-8B", LLAMA_LAYERS, BATCH_SIZES, ("bf16", *WEIGHT_ONLY), with_peers=True)
BLOCKS = Sheet("Block scales", LLAMA_LAYERS, FP8_BATCH_SIZES, ("FP8 by FP8",), with_peers=True)
SHEETS = (
    LLAMA,
    BLOCKS,
    Sheet("Qwen2.5-7B", QWEN_LAYERS, BATCH_SIZES, LLAMA.names),
    Sheet("Awkward M", LLAMA_LAYERS, AWKWARD, LLAMA.names),
)

# A geometric mean over Llama's layers and these batch sizes, and its target.
MEANS = (
    (LLAMA, "FP8", MIDDLE, 1.17),
    (LLAMA, "int8", MIDDLE, 1.17),
    (LLAMA, "MXFP4", MIDDLE, 1.17),
    (LLAMA, "NVFP4", MIDDLE, 1.13),
    (LLAMA, "int4", MIDDLE, 1.25),
    (LLAMA, "int4", (1,), 2.4),
    (LLAMA, "int4", (16,), 1.8),
    (BLOCKS, "FP8 by FP8", FP8_BATCH_SIZES, 1.7),
)


class Timing(NamedTuple):
    sheet: Sheet
    name: str
    cell: Cell
    steps: str
    scratch_bytes: int
    torch: float
    ours: float
    peer: float | None  # the fastest of a specialist's ways

    def __str__(self) -> str:
        return f"{self.name} {self.cell.m}x{self.cell.n}x{self.cell.k} ({self.steps})"


operand = cache(random_operand)


def operands(cell: Cell) -> tuple[Operand, Operand]:
    inputs, weights = cell.formats
    return operand(cell.m, cell.k, inputs), operand(cell.n, cell.k, weights)


def compile_ahead(sheets: Sequence[Sheet]) -> Mapping[Cell, Specialist]:
    """Compiles every kernel on all cores before anything is timed, and gives each cell's peer."""
    start = time.perf_counter()
    contested = [cell for sheet in sheets if sheet.with_peers for cell in sheet.cells()]
    with rehearsals(contested) as peers, ThreadPoolExecutor(CORES) as threads:
        pairs = [operands(cell) for sheet in sheets for cell in sheet.cells()]
        random.Random(0).shuffle(pairs)  # neighbours would compile the same variant at once
        for pair in pairs:  # an error comes again when the cell is timed, and is reported then
            threads.submit(lambda pair=pair: plan_of(our_call(*pair)))
    names = " and ".join(sorted({peer.name for peer in peers.values()})) or "none"
    print(f"\nCompiling took {time.perf_counter() - start:.0f} s. Peers: {names}.")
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


def time_layer(sheet: Sheet, n: int, k: int, peers: Mapping[Cell, Specialist]) -> Iterator[Timing]:
    """At each M, torch and every format's contenders take turns in one series of replays."""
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
                if sheet.with_peers and cell in peers:
                    with attempt(f"{peers[cell].name}, {name} {m}x{n}x{k}"):
                        entries[name] += weight.theirs(x, peers[cell])
        contenders = [calls for entry in entries.values() for calls in entry]
        times = iter(gpu_times(baseline, *contenders, rounds=9 if m < 1024 else 5))
        plain_time = next(times)
        for name, entry in entries.items():
            ours, *theirs = (next(times) for _ in entry)
            cell, call = Cell(FORMATS[name], m, n, k), entry[0][0]
            route = steps_of(call), plan_of(call).scratch_bytes
            yield Timing(sheet, name, cell, *route, plain_time, ours, min(theirs, default=None))


def time_sheet(sheet: Sheet, peers: Mapping[Cell, Specialist]) -> list[Timing]:
    title = f"{sheet.title}: our time, the initials of our steps, and the peer's time"
    table(title, "N x K", "weights", *(f"M = {m}" for m in sheet.batch_sizes))
    timings: list[Timing] = []
    for n, k in sheet.layers:
        with attempt(f"{sheet.title}, {n}x{k}"):
            Memory.after_release()
            layer = {(t.name, t.cell.m): t for t in time_layer(sheet, n, k, peers)}
            plain = {m: t.torch for (_, m), t in layer.items()}
            row(f"{n}x{k}", "torch.mm", *(plain.get(m, "") for m in sheet.batch_sizes))
            for name in sheet.names:
                row("", name, *(_times(layer.get((name, m))) for m in sheet.batch_sizes))
            timings += layer.values()
    return timings


def _times(timing: Timing | None) -> str:
    if timing is None:
        return "failed"
    initials = "".join(step[0] for step in timing.steps.split(" + "))
    return f"{timing.ours:.1f} {initials}" + (f" {timing.peer:.1f}" if timing.peer else "")


def time_int8() -> tuple[float, float]:
    """The product with scales, and the faster of ours and torch's without."""
    layer = Layer(14336, 4096, INT8_ROWS)
    x = layer.activations(4096)
    scaled = layer.ours(x)
    unscaled = [our_call(Operand(x.values), Operand(w.values)) for w in layer.peer_weights]
    torchs = layer.peer(x, lambda x, weight: torch._int_mm(x.values, weight.values.T))
    check(scaled[0](), layer.peer(x)[0]())
    check(unscaled[0](), torchs[0](), 0)
    ours, *others = gpu_times(scaled, unscaled, torchs)
    return ours, min(others)


class Results(list[Timing]):
    def mean(self, sheet: Sheet, name: str, sizes: Sequence[int], who: str) -> float | None:
        """The speed of "ours" or "peer" over torch's, or None unless every cell was measured."""
        ratios = [
            t.torch / getattr(t, who)
            for t in self
            if t.sheet is sheet and t.name == name and t.cell.m in sizes and getattr(t, who)
        ]
        return geometric_mean(ratios) if len(ratios) == len(sizes) * len(sheet.layers) else None

    def print_means(self, sheet: Sheet) -> None:
        title = f"{sheet.title}: multiples of bf16 torch.mm, and the peer's in brackets"
        table(title, "weights", *(f"M = {m}" for m in sheet.batch_sizes), "worst cell")
        for name in sheet.names:
            cells = []
            for m in sheet.batch_sizes:
                ours, peer = (self.mean(sheet, name, (m,), who) for who in ("ours", "peer"))
                cells.append((f"{ours:.2f}" if ours else "") + (f" ({peer:.2f})" if peer else ""))
            ratios = [t.torch / t.ours for t in self if t.sheet is sheet and t.name == name]
            row(name, *cells, f"{min(ratios):.2f}" if ratios else "")

    def print_targets(self, sheets: Sequence[Sheet]) -> None:
        for sheet, name, sizes, target in MEANS:
            if sheet in sheets:
                ours, peer = (self.mean(sheet, name, sizes, who) for who in ("ours", "peer"))
                label = f"{name}, M = {', '.join(map(str, sizes))}"
                cells = at_least(ours, target) if ours else ("incomplete", "")
                row(label, *cells, f"peer: {peer:.3f}x" if peer else "")
        symmetric, zeros = (self.mean(LLAMA, x, MIDDLE, "ours") for x in ("int4", "uint4, zeros"))
        if symmetric and zeros:
            cost = symmetric / zeros - 1
            row("cost of zero points", f"{cost:.1%}", verdict("under 5%", cost < 0.05), "")
        for label, names, target in (("weight-only", WEIGHT_ONLY, 0.85), ("bf16", ("bf16",), 0.97)):
            if timings := [t for t in self if t.name in names]:
                worst = min(timings, key=lambda t: t.torch / t.ours)
                under = sum(t.torch / t.ours < target for t in timings)
                note = f"{worst}; {under} of {len(timings)} are under"
                row(f"worst {label} cell", *at_least(worst.torch / worst.ours, target), note)
        if timings := [t for t in self if t.name in WEIGHT_ONLY]:
            most = max(timings, key=_scratch_share)
            met = verdict("less than the weight", _scratch_share(most) < 1)
            row("most weight-only scratch", f"{most.scratch_bytes / MIB:.1f} MiB", met, most)


def _scratch_share(timing: Timing) -> float:
    return timing.scratch_bytes / operands(timing.cell)[1].values.nbytes


def main(options: Namespace) -> None:
    sheets = [sheet for sheet in SHEETS if wanted(options, sheet.title)]
    peers = compile_ahead(sheets)
    results = Results(timing for sheet in sheets for timing in time_sheet(sheet, peers))
    int8, label = None, "int8 with scales, 4096x14336x4096"
    if wanted(options, label):
        with attempt(label):
            int8 = time_int8()
    for sheet in sheets:
        results.print_means(sheet)
    table("Targets", "case", "ours", "target", "note")
    results.print_targets(sheets)
    if int8:
        scaled, unscaled = int8
        met = verdict("within 1.1x", scaled <= 1.1 * unscaled)
        row(label, f"{scaled / unscaled:.3f}x", met, f"{scaled:.1f}, and {unscaled:.1f} unscaled")
    operand.cache_clear()


if __name__ == "__main__":
    run("quantized")
