"""A whole layer of experts, untuned, beside torch._grouped_mm, Humming and recorded figures.

`--only` is matched against each cell's part, model, format and tokens, such as
"uniform Mixtral int4 16". The parts are uniform, skewed, long, growth, grouped and Ampere.
"""

import ctypes
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby, product
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from harness import cards, native
from harness.expert_peers import Peer, peer_for
from harness.memory import MIB, Memory
from harness.mixtures import Copies, Model, Turn, Weights, cold_turns, random_weights, reference
from harness.operands import BF16, FP8_BLOCKS, INT4, MXFP4, Format, Operand, normal
from harness.processes import CORES, workers
from harness.report import Table, attempt, entries_of, keep
from harness.runner import on_h200, run, wanted
from harness.specialists import TOLERANCE
from harness.timing import Call, capture, check, gpu_times

QWEN = Model("Qwen3-30B-A3B", experts=128, choices=8, hidden=2048, inner=768)
MIXTRAL = Model("Mixtral", experts=8, choices=2, hidden=4096, inner=14336)
GPT_OSS = Model("gpt-oss-20b", experts=32, choices=4, hidden=2880, inner=2880)
DEEPSEEK = Model("DeepSeek-V3", experts=256, choices=8, hidden=7168, inner=2048)

FORMATS = {"bf16": BF16, "FP8": FP8_BLOCKS, "int4": INT4, "MXFP4": MXFP4}  # FP8 is by FP8
TOKENS = (1, 16, 128, 1024, 4096)
FP8_TOLERANCE = 4e-2  # a slightly different h rounds to other FP8 values, which are far apart

# Measured earlier on an H200, at TOKENS under uniform routing. Each is the best of vLLM's Triton
# kernel, OpenAI's triton_kernels, DeepGEMM, Humming, Marlin and QuACK.
RECORDED = {
    (QWEN, "bf16"): (28.5, 198, 302, 360, 677),
    (QWEN, "FP8"): (21.2, 109, 165, 249, 554),
    (QWEN, "int4"): (26.2, 78, 120, 241, 717),
    (QWEN, "MXFP4"): (27.7, 95, 142, 270, 826),
    (MIXTRAL, "bf16"): (180, 635, 686, 1397, 4330),
    (MIXTRAL, "FP8"): (102, 338, 380, 885, 2717),
    (MIXTRAL, "int4"): (66, 207, 351, 1371, 4748),
    (MIXTRAL, "MXFP4"): (81, 264, 421, 1495, 4875),
}

# A part, and the models, formats and numbers of tokens that it crosses.
SHEETS = (
    ("uniform", (QWEN, MIXTRAL), FORMATS, TOKENS),
    ("uniform", (GPT_OSS,), ("bf16", "MXFP4"), TOKENS),
    ("uniform", (DEEPSEEK,), ("FP8", "int4"), TOKENS),
    ("skewed", (QWEN,), FORMATS, TOKENS[1:]),
    ("long", (QWEN, MIXTRAL), FORMATS, (16384,)),
    ("growth", (QWEN, MIXTRAL), FORMATS, (40960,)),
    ("grouped", (QWEN, MIXTRAL), ("bf16",), TOKENS),
    ("Ampere", (QWEN,), ("bf16", "FP8", "int4"), (1, 16, 128, 1024)),
)
CONTESTED = ("uniform", "skewed", "long")
TITLES = {
    "uniform": "Uniform routing",
    "skewed": "Skewed routing",
    "long": "Long prefills",
    "growth": "Long prefills",
    "Ampere": "An Ampere card's routes on this one",
}

weights_of = cache(random_weights)
library = cache(native.build)


class Cell(NamedTuple):
    part: str
    model: Model
    name: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.part} {self.model.name} {self.name} {self.tokens}"

    @property
    def form(self) -> Format:
        return FORMATS[self.name]

    @property
    def weights(self) -> Weights:
        return weights_of(self.model, self.form)

    @property
    def rounds(self) -> int:
        return 9 if self.tokens <= 4096 else 5

    @property
    def recorded(self) -> float | None:
        times = RECORDED.get((self.model, self.name))
        comparable = times and self.part == "uniform" and on_h200()
        return float(times[TOKENS.index(self.tokens)]) if comparable else None

    def turns(self, expert_bytes: int | None = None) -> list[Turn]:
        size = expert_bytes or self.weights.expert_bytes
        return cold_turns(self.model, self.tokens, self.part == "skewed", size)


def routed(x: torch.Tensor, weight: Operand, ids: torch.Tensor, **options: Any) -> partial[Any]:
    """One of our products, whose rows are quantized now if the weights are FP8."""
    if weight.values.dtype == FP8_BLOCKS.dtype:
        x, scale = lt.quantize(x, "fp8", block=(1, 128))
        options |= {"scale_a": scale, "out_dtype": torch.bfloat16}
    options |= {"scale_b": weight.scale, "b_dtype": weight.packed}
    return partial(lt.routed_linear, x, weight.values, ids, **options)


def our_layer(weights: Weights, turn: Turn) -> torch.Tensor:
    h = routed(turn.x, weights.gate_up, turn.ids, epilogue="swiglu")()
    return routed(h, weights.down, turn.ids, combine=turn.combine)()


def our_plans(cell: Cell) -> list[lt.Plan]:
    """Those of both products. Making them compiles their kernels."""
    model, (gate_up, down) = cell.model, cell.weights
    zeros, pairs = partial(torch.zeros, device=down.values.device), (cell.tokens, model.choices)
    if cell.part == "grouped":
        rows, ends = cell.tokens * model.choices, zeros(model.experts, dtype=torch.int32)
        return [
            lt.plan_for(lt.grouped_linear, normal(rows, w.values.shape[2]), w.values, ends)
            for w in cell.weights
        ]
    ids = zeros(pairs, dtype=torch.int32)
    calls = (
        routed(normal(cell.tokens, model.hidden), gate_up, ids, epilogue="swiglu"),
        routed(normal(*pairs, model.inner), down, ids, combine=zeros(pairs)),
    )
    return [lt.plan_for(call.func, *call.args, **call.keywords) for call in calls]


def compile_ahead(cells: Sequence[Cell]) -> None:
    """On all cores. An error comes again when its cell is timed, and is reported then."""
    contested = [cell for cell in cells if cell.part in CONTESTED]
    with ThreadPoolExecutor(CORES) as threads:
        for source in ("glue.cu", "read_only.cu") if contested else ("read_only.cu",):
            threads.submit(library, source)
        for cell in cells:
            weights_of(cell.model, cell.form)  # here, or several threads would make the same
        # In this order neighbours differ in format, and so do not compile the same variant at once.
        for cell in sorted(cells, key=lambda cell: (cell.part, cell.tokens)):
            threads.submit(our_plans, cell)
        jobs: dict[tuple[str, ...], Future[Any]] = {}
        for cell in contested:
            with attempt(f"preparing the peer of {cell}"):
                peer = peer_for(cell.model, cell.form, cell.weights)
                for job in peer.compilations(cell.tokens) if peer else ():
                    if job.args not in jobs:
                        jobs[job.args] = threads.submit(job)


def replayed(call: Call) -> torch.Tensor:
    """The result that a graph gives, so that a call which cannot be captured fails on its own."""
    call()
    results = []
    graph = capture([lambda: results.append(call())])
    graph.replay()
    torch.cuda.synchronize()
    return results[0]


def read_only_time(cell: Cell, turns: Sequence[Turn]) -> float:
    """Of one launch that reads as many bytes as the chosen experts have, with their scales."""
    size = len(turns[0].ids.unique()) * cell.weights.expert_bytes

    def read(function: Any, words: torch.Tensor) -> None:
        arguments = native.address(words), ctypes.c_size_t(size), native.current_stream()
        native.succeed(function(*arguments))

    function = library("read_only.cu").read_only
    calls = [partial(read, function, turn.x.new_empty(size, dtype=torch.uint8)) for turn in turns]
    return gpu_times(calls, rounds=5)[0]


def time_layer(cell: Cell, copies: Copies, peer: Peer | None) -> None:
    """Ours and each of the peer's ways are checked, and take turns in one series of replays."""
    turns = cell.turns()
    sample, expected = reference(cell.weights, cell.form, turns[-1])
    tolerance = FP8_TOLERANCE if cell.form == FP8_BLOCKS else TOLERANCE
    entries: list[tuple[str, list[Call]]] = []

    def enter(name: str, calls: list[Call]) -> None:
        check(replayed(calls[-1])[sample], expected, tolerance)
        entries.append((name, calls))

    enter("ours", [partial(our_layer, copies[turn.copy], turn) for turn in turns])
    for way, presorted in product(peer.ways(cell.tokens) if peer else (), (False, True)):
        name = peer.name + ", its sort not timed" * presorted
        with attempt(f"{cell}: {name}, {way}"):
            enter(name, peer.calls(library("glue.cu"), way, turns, presorted))
    times: dict[str, float] = {}  # of each one's fastest way
    measured = gpu_times(*(calls for _, calls in entries), rounds=cell.rounds)
    for (name, _), taken in zip(entries, measured, strict=True):
        times[name] = min(taken, times.get(name, taken))
    if cell.recorded:
        times["the recorded peers"] = cell.recorded
    notes = {"scratch, MiB": max(plan.scratch_bytes for plan in our_plans(cell)) / MIB}
    if cell.part == "uniform":
        notes["only reading the weights, µs"] = read_only_time(cell, turns)
    table = Table(f"{TITLES[cell.part]}, by tokens", "model", "weights")
    ours = times.pop("ours")
    table.compare(cell.model.name, cell.name, size=cell.tokens, ours=ours, peers=times, notes=notes)


def time_layers(cells: Sequence[Cell]) -> None:
    for (part, model, _), same in groupby(cells, key=lambda cell: cell[:3]):
        copies = peer = None
        Memory.after_release()
        for cell in same:
            with attempt(str(cell)):
                copies = copies or Copies(cell.weights)
                if part in CONTESTED:
                    peer = peer or peer_for(model, cell.form, cell.weights)
                time_layer(cell, copies, peer)
            torch.cuda.empty_cache()  # the graphs' pools, which a capture could not free


def time_grouped(cell: Cell, index: int, ours: Copies, theirs: Copies) -> None:
    """One bare product on sorted rows: the first of a layer or the second."""
    model, stored = cell.model, cell.weights[index].values
    n, k = model.shapes[index]
    turns, x = cell.turns(stored[0].nbytes), normal(cell.tokens * model.choices, k)
    ends = [turn.ids.flatten().bincount(minlength=model.experts).cumsum(0).int() for turn in turns]
    sample = torch.linspace(0, len(x) - 1, min(len(x), 16)).long().tolist()
    owners = turns[-1].ids.flatten().sort().values[sample].tolist()
    rows = [stored[e].float() @ x[i].float() for i, e in zip(sample, owners, strict=True)]

    def entered(function: Any, copies: Copies, transposed: bool) -> list[Call]:
        weights = (copies[turn.copy][index].values for turn in turns)
        calls: list[Call] = [
            partial(function, x, weight.mT if transposed else weight, offsets)
            for weight, offsets in zip(weights, ends, strict=True)
        ]
        check(replayed(calls[-1])[sample], torch.stack(rows).bfloat16())
        return calls

    contenders = entered(lt.grouped_linear, ours, False), entered(torch._grouped_mm, theirs, True)
    own, peer = gpu_times(*contenders, rounds=cell.rounds)
    table = Table("`grouped_linear` on sorted rows, in bf16, by tokens", "model", "N x K")
    peers = {"`torch._grouped_mm`": peer}
    table.compare(model.name, f"{n}x{k}", size=cell.tokens, ours=own, peers=peers)


def time_products(cells: Sequence[Cell]) -> None:
    for _, same in groupby(cells, key=lambda cell: cell.model):
        sizes = list(same)
        Memory.after_release()
        ours, theirs = Copies(sizes[0].weights), Copies(sizes[0].weights.clone())
        for index, cell in product(range(2), sizes):
            with attempt(str(cell)):
                time_grouped(cell, index, ours, theirs)


def become_an_ampere(cells: Sequence[Cell]) -> None:
    cards.pretend("ampere")
    compile_ahead(cells)


def main(options: Namespace) -> None:
    every = (Cell(part, *rest) for part, *axes in SHEETS for rest in product(*axes))
    chosen = [cell for cell in every if wanted(options, str(cell))]
    layers, grouped, older = (
        [cell for cell in chosen if cell.part in parts]
        for parts in ([*CONTESTED, "growth"], ["grouped"], ["Ampere"])
    )
    # The pretence needs a process of its own, which compiles meanwhile and then waits.
    with workers(1) as pool:
        ampere = pool.submit(become_an_ampere, older)
        compile_ahead(layers + grouped)
        ampere.result()  # nothing may run beside a timing
        time_layers(layers)
        time_products(grouped)
        keep(*pool.submit(entries_of, time_layers, older).result())
    weights_of.cache_clear()


if __name__ == "__main__":
    run("experts")
