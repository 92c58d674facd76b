"""Speed against batch size, as SVG."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from figures.results import Cells, Results
from figures.summaries import BF16, experts, jitted, llama, model

COLOURS = ("#1a7f37", "#bc4c00", "#0969da", "#8250df")
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9}


class Line(NamedTuple):
    cells: Cells  # whose peer is the panel's baseline
    rival: str | None = None  # another of their peers, to be drawn in our place

    def points(self, results: Results) -> dict[int, float]:
        """The geometric mean at each size."""
        found: dict[int, list[float]] = {}
        for entry, ratio in self.cells.of(results):
            if isinstance(entry.size, int) and self.rival in (None, *entry.ratios):
                share = entry.ratios[self.rival] if self.rival else 1
                found.setdefault(entry.size, []).append(ratio / share)
        return {size: geometric_mean(ratios) for size, ratios in found.items()}


class Panel(NamedTuple):
    title: str
    axis: str
    baseline: str
    lines: Mapping[str, Line]


def _contest(
    title: str, cells: Cells, rival: str, axis: str = "rows", base: str = "bf16 torch.mm"
) -> Panel:
    return Panel(title, axis, base, {"cublaslt_py": Line(cells), rival: Line(cells, rival)})


def _recipes(name: str, recipes: Sequence[str]) -> Panel:
    return Panel(name, "batch", "transformers in bf16", {x: Line(model(name, x)) for x in recipes})


CHARTS = {
    "quantized": (
        _contest("FP8 weights", llama("FP8"), "Humming"),
        _contest("int4 weights", llama("int4"), "Humming"),
        _contest("FP8 by FP8, block scales", Cells("quantized", "Block", peer=BF16), "DeepGEMM"),
    ),
    "experts": (
        Panel("bf16", "tokens", "torch._grouped_mm", {"cublaslt_py": Line(experts("bf16"))}),
        Panel(
            "Quantized",
            "tokens",
            "Humming",
            {x: Line(experts(x)) for x in ("FP8", "int4", "MXFP4")},
        ),
    ),
    "models": tuple(
        _recipes(name, ("bf16", "fp8", "fp8 with activations", "int4"))
        for name in ("Llama-3-8B", "Qwen3-30B-A3B")
    ),
    "jit": tuple(
        _contest(f"{x} weights", jitted(x, "XLA in bf16"), "XLA", base="XLA in bf16")
        for x in ("FP8", "int4")
    ),
}


def draw(panels: Sequence[Panel], results: Results, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9.6, 3.2), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True)
        for axes, panel in zip(row, panels, strict=True):
            largest = 1
            for colour, (label, line) in zip(COLOURS, panel.lines.items(), strict=False):
                if points := line.points(results):
                    axes.plot(
                        *zip(*points.items(), strict=True),
                        "o-",
                        color=colour,
                        markersize=3,
                        label=label,
                    )
                    largest = max(largest, *points)
            axes.axhline(1, color="#59636e", linestyle="--", linewidth=1, label=panel.baseline)
            ticks = [4**power for power in range(8) if 4**power <= largest]
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, map(str, ticks))
            axes.set(title=panel.title, xlabel=panel.axis)
            axes.yaxis.set_major_formatter("{x:g}x")
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
        row[0].set(ylabel="speed", ylim=(0, None))
        figure.savefig(path, metadata={"Date": None, "Creator": None})
