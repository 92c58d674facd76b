"""A whole layer of experts, untuned, beside torch._grouped_mm, Humming and recorded figures.

`--only` is matched against each cell's part, model, format and tokens, such as
"uniform Mixtral int4 16". The parts are uniform, skewed, growth, grouped and Ampere.
"""

import ctypes
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby, product
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt
from harness import cards, native
from harness.expert_peers import Peer, peer_for
from harness.memory import MIB, Memory
from harness.mixtures import Copies, Model, Turn, Weights, cold_turns, random_weights, reference
from harness.operands import BF16, FP8_BLOCKS, INT4, MXFP4, Format, Operand, normal
from harness.processes import CORES, workers
from harness.report import attempt, failures, row, table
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
    ("growth", (QWEN, MIXTRAL), FORMATS, (4096, 40960)),
    ("grouped", (QWEN, MIXTRAL), ("bf16",), TOKENS),
    ("Ampere", (QWEN,), ("bf16", "FP8", "int4"), (1, 16, 128, 1024)),
)
CONTESTED = ("uniform", "skewed")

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
        return 9 if self.tokens < 1024 else 5 if self.tokens <= 4096 else 3

    @property
    def recorded(self) -> float | None:
        times = RECORDED.get((self.model, self.name))
        comparable = times and self.part in ("uniform", "Ampere") and on_h200()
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


def steps_of(*plans: lt.Plan) -> str:
    return "; ".join(" + ".join(step.kind for step in plan.steps) for plan in plans)


def compile_ahead(cells: Sequence[Cell], with_peers: bool) -> None:
    """On all cores. An error comes again when its cell is timed, and is reported then."""
    contested = [cell for cell in cells if with_peers and cell.part in CONTESTED]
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
            with attempt(f"preparing the peer of {cell}", trace=True):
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


class Timing(NamedTuple):
    cell: Cell
    ours: float | None
    peer: float | None  # the fastest of its ways, like the next
    presorted: float | None

    def beside(self, other: float | None) -> float | None:
        return other / self.ours if other and self.ours else None

    @property
    def ratios(self) -> tuple[float | None, ...]:
        return tuple(map(self.beside, (self.peer, self.presorted, self.cell.recorded)))


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def time_layer(cell: Cell, copies: Copies, peer: Peer | None) -> Timing:
    """Prints a row. Whoever gives the right result takes turns in one series of replays."""
    turns = cell.turns()
    sample, expected = reference(cell.weights, cell.form, turns[-1])
    tolerance = FP8_TOLERANCE if cell.form == FP8_BLOCKS else TOLERANCE
    entries: dict[tuple[str, str], list[Call]] = {}
    errors: dict[tuple[str, str], float] = {}

    def enter(column: str, way: str, calls: list[Call]) -> None:
        errors[column, way] = check(replayed(calls[-1])[sample], expected, tolerance)
        entries[column, way] = calls

    steps, scratch, floor = "", "", ""
    with attempt(str(cell), trace=True):
        plans = our_plans(cell)
        steps, scratch = steps_of(*plans), " + ".join(f"{x.scratch_bytes / MIB:.1f}" for x in plans)
        enter("ours", "", [partial(our_layer, copies[turn.copy], turn) for turn in turns])
    for way in peer.ways(cell.tokens) if peer else ():
        label = f"{peer.name}, {way}"
        with attempt(f"{cell}: {label}", trace=True):
            for column in ("peer", "presorted"):
                calls = peer.calls(library("glue.cu"), way, turns, column == "presorted")
                enter(column, label, calls)
    times = gpu_times(*entries.values(), rounds=cell.rounds) if entries else []
    best: dict[str, tuple[float, str]] = {}
    for taken, (column, way) in sorted(zip(times, entries, strict=True)):
        best.setdefault(column, (taken, way))
    if cell.part != "growth":
        with attempt(f"{cell}: read only", trace=True):
            floor = read_only_time(cell, turns)

    timing = Timing(cell, *(best[x][0] if x in best else None for x in Timing._fields[1:]))
    others = timing.peer, timing.presorted, cell.recorded
    beside = [f"{x:.1f} {_ratio(timing.beside(x))}" if x else "" for x in others]
    error = " / ".join(f"{errors[x, best[x][1]]:.1%}" for x in ("ours", "peer") if x in best)
    way = best["peer"][1] if "peer" in best else ""
    ours = timing.ours or "failed"
    row(cell.name, cell.tokens, ours, floor, *beside, way, error, scratch, steps)
    return timing


def time_layers(cells: Sequence[Cell], with_peers: bool) -> list[Timing]:
    """One model's table in one part."""
    part, model, *_ = cells[0]
    table(
        f"{model.name}, {part}: {model.experts} experts, {model.choices} a token, "
        f"hidden {model.hidden}, inner {model.inner}",
        *("weights", "tokens", "ours", "read only", "peer", "peer, sort not timed"),
        *("best recorded peer", "peer's way", "error: ours / peer", "scratch, MiB", "steps"),
    )
    timings = []
    for _, same in groupby(cells, key=lambda cell: cell.name):
        copies = peer = None
        Memory.after_release()
        for cell in same:
            copies = copies or Copies(cell.weights)
            if with_peers and part in CONTESTED and not peer:
                with attempt(f"preparing the peer of {cell}", trace=True):
                    peer = peer_for(model, cell.form, cell.weights)
            with attempt(str(cell), trace=True):
                timings.append(time_layer(cell, copies, peer))
            torch.cuda.empty_cache()  # the graphs' pools, which a capture could not free
    return timings


def time_grouped(cell: Cell, index: int, ours: Copies, theirs: Copies | None) -> None:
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

    contenders = [entered(lt.grouped_linear, ours, transposed=False)]
    if theirs:
        with attempt(f"{cell}: torch", trace=True):
            contenders.append(entered(torch._grouped_mm, theirs, transposed=True))
    own, *peer = gpu_times(*contenders, rounds=cell.rounds)
    beside = (peer[0], _ratio(peer[0] / own)) if peer else ("", "")
    row(f"{n}x{k}", len(x), own, *beside, steps_of(our_plans(cell)[index]))


def time_products(cells: Sequence[Cell], with_peers: bool) -> None:
    title = f"{cells[0].model.name}: bf16 grouped_linear on sorted rows"
    table(title, "N x K", "rows", "ours", "torch._grouped_mm", "ratio", "steps")
    Memory.after_release()
    stored = cells[0].weights
    ours, theirs = Copies(stored), Copies(stored.clone()) if with_peers else None
    for index, cell in product(range(2), cells):
        with attempt(str(cell), trace=True):
            time_grouped(cell, index, ours, theirs)


def by_table(cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    return (list(same) for _, same in groupby(cells, key=lambda cell: (cell.part, cell.model)))


def become_an_ampere(cells: Sequence[Cell]) -> None:
    cards.pretend("ampere")
    compile_ahead(cells, with_peers=False)


def time_an_ampere(cells: Sequence[Cell]) -> list[str]:
    print("\nAn Ampere card's routes on this one. The recorded peers used Hopper's instructions.")
    for same in by_table(cells):
        time_layers(same, with_peers=False)
    return failures


def print_summary(timings: Sequence[Timing]) -> None:
    table(
        "Summary: geometric means of our speed (of how many cells), and the worst cell",
        *("cells", "weights", "peer", "peer, sort not timed", "best recorded peer"),
    )
    groups = {
        "Qwen and Mixtral": ("uniform", QWEN, MIXTRAL),
        GPT_OSS.name: ("uniform", GPT_OSS),
        DEEPSEEK.name: ("uniform", DEEPSEEK),
        "Qwen, skewed": ("skewed", QWEN),
    }

    def summary(chosen: Sequence[Timing], column: int) -> str:
        ratios = {t.cell: ratio for t in chosen if (ratio := t.ratios[column])}
        if not ratios:
            return ""
        worst = min(ratios, key=ratios.__getitem__)
        mean = f"{geometric_mean(ratios.values()):.3f}x ({len(ratios)})"
        return f"{mean}; {_ratio(ratios[worst])} at {worst.model.name}, {worst.tokens}"

    for (label, (part, *models)), name in product(groups.items(), FORMATS):
        chosen = [t for t in timings if t.cell[:3] in product([part], models, [name])]
        if any(cells := [summary(chosen, column) for column in range(3)]):
            row(label, name, *cells)


def main(options: Namespace) -> None:
    every = (Cell(part, *rest) for part, *axes in SHEETS for rest in product(*axes))
    chosen = [cell for cell in every if wanted(options, str(cell))]
    cells, older = ([x for x in chosen if (x.part == "Ampere") == old] for old in (False, True))
    start, timings = time.perf_counter(), []
    # The pretence needs a process of its own, which compiles meanwhile and then waits.
    with workers(1) as pool:
        ampere = pool.submit(become_an_ampere, older) if older else None
        compile_ahead(cells, options.peers)
        if ampere:
            ampere.exception()  # nothing may run beside a timing
        print(f"\nCompiling took {time.perf_counter() - start:.0f} s.", flush=True)
        for same in by_table(cells):
            with attempt(f"{same[0].part} {same[0].model.name}", trace=True):
                if same[0].part == "grouped":
                    time_products(same, options.peers)
                else:
                    timings += time_layers(same, options.peers)
        print_summary(timings)
        if ampere:
            with attempt("Ampere", trace=True):
                ampere.result()
                failures.extend(pool.submit(time_an_ampere, older).result())
    weights_of.cache_clear()


if __name__ == "__main__":
    run("experts")
