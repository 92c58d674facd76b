"""The tile kernel's algorithms for one step, and its launch."""

import math
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from ..._errors import ArgumentError
from ..._kernels.launch import Launch, longest_run, runs_of
from ..._model.algo import Algo
from ..._model.card import Card
from ..._model.dtypes import INT8
from ..._model.experts import ExpertProblem, most_tiles
from ..._model.problem import Problem
from ..._model.rows import BAND_ROWS, typical_rows
from ..._model.strided import VECTOR_BYTES, Strided, ceil_div, round_up
from ..._model.windows import Axis
from .estimate import Array, Costs, Sizes, cycles, fields_of
from .experts import routed_costs
from .form import Form, Tile
from .settings import Settings, settings_for

_SOURCE = Path(__file__).with_name("tile.cu")
_PREFETCH_BYTES = 256  # of each weight row


def _estimates(form: Form, sizes: Sizes, splits: bool) -> Array:
    if form.routed:
        return routed_costs(form, sizes)
    fields = fields_of(form)
    allowed = fields.split <= (np.ceil(sizes.k / fields.step) if splits else 1)
    return np.where(allowed, cycles(form, sizes, Costs()), np.inf)


@lru_cache(1 << 14)
def _fastest(form: Form, sizes: Sizes, splits: bool) -> Algo:
    return list(settings_for(form))[_estimates(form, sizes, splits).argmin()]


@cache
def _specialisation(form: Form, settings: Settings) -> tuple[str, dict[str, int], int]:
    wgmma = "\n".join(form.wgmma(n, settings.swaps(form)) for n in settings.heights(form))
    return wgmma, settings.parameters(form), settings.memory(form)[1]


class TileTable:
    def __init__(self, step: Tile, problem: Problem, card: Card) -> None:
        self.step, self.card, self.form = step, card, Form.of(step, problem)
        self.settings, self.splits = settings_for(self.form), not problem.batch_invariant
        x, width = step.a, 4 if runs_of(step.out, 4) == "whole_and_aligned" else 1
        product = x.rows, step.b.rows, x.columns, math.prod(x.batch)
        if isinstance(problem, ExpertProblem):
            product = problem.typical_pairs, problem.n, problem.k, problem.experts
        elif step.axes:
            windows = step.out.size // step.out.columns
            product = windows, step.b.rows, self._padded_k(self.form.line), 1
        self.sizes = Sizes(*product, card.multiprocessors, width)

    def _padded_k(self, multiple: int) -> int:
        taps, _, channels = self.step.b.shape
        return taps * round_up(channels, multiple)

    def suggestions(self) -> Iterator[Algo]:
        m = self.sizes.m if self.form.routed else typical_rows(round_up(self.sizes.m, 8))
        yield _fastest(self.form, self.sizes._replace(m=m), self.splits)

    def algorithms(self, deadline: float | None) -> list[Algo]:
        """Of the sizes of tile that need equally many for M, the smallest alone."""
        sizes = sorted({x.tokens for x in self.settings.values()}, reverse=True)
        useful = {ceil_div(self.sizes.m, size): size for size in sizes}.values()
        listed = (algo for algo, x in self.settings.items() if x.tokens in useful)
        return sorted((algo for algo in listed if self.cycles(algo) < np.inf), key=self.cycles)

    @cached_property
    def _cycles(self) -> dict[Algo, float]:
        return dict(
            zip(self.settings, _estimates(self.form, self.sizes, self.splits).tolist(), strict=True)
        )

    def cycles(self, algo: Algo) -> float:
        return self._cycles[algo]

    def launch(self, algo: Algo) -> tuple[Algo, Launch]:
        settings = self.settings.get(algo)
        if settings is None:
            raise ArgumentError("the tile kernel has no such setting for these types")
        if settings.split > (ceil_div(self.sizes.k, settings.step) if self.splits else 1):
            cause = "K is too short" if self.splits else "batch_invariant is True"
            raise ArgumentError(f"it splits K {settings.split} ways, and {cause}")
        step, form = self.step, self.form
        launch = Launch(_SOURCE, max(len(step.out.batch), 1), architecture="a")
        launch.prelude, parameters, launch.shared_bytes = _specialisation(form, settings)
        launch.parameters |= parameters
        launch.block = (128 * (settings.groups + 1), 1, 1)
        launch.cluster = settings.split * settings.share
        self._add_operands(launch, settings)
        self._add_windows(launch, settings)
        self._add_schedule(launch, settings)
        self._add_formula(launch, settings)
        product = "int32" if form.x is INT8 else "float32"
        launch.parameters |= {
            "X": form.x.kernel_name,
            "Weight": form.weights.kernel_name,
            "Half": form.x.kernel_name if form.decodes else "bfloat16",
            "Product": product,
            "Sum": "float32" if form.scales_sums else product,
            "SCALES_SUMS": form.scales_sums,
            "ONE_BLOCK": settings.tiles > 1 and step.is_in_one_block(settings.tiles),
            "REPEATS": form.repeats,
            "WHOLE_ZERO": form.whole_zero,
            "BATCHED": bool(step.b.batch) and not step.axes,
        }
        return algo, launch

    def _add_operands(self, launch: Launch, settings: Settings) -> None:
        x, weights, axes = self.step.a, _with_one_batch_axis(self.step.b), self.step.axes
        if axes:
            launch.add_window_map("x", x, axes, settings.tokens // settings.share)
        else:
            x = _with_one_batch_axis(x)
            launch.add_tensor_map("x", x, (settings.tokens // settings.share, self.form.line), 128)
        turn = 8 if settings.persistent else 32 * settings.tiles  # see TURN_ROWS
        folds = self.form.gated and settings.persistent and weights.rows % (2 * turn) == 0
        boxed, box = weights, [turn if self.form.gated else settings.rows]
        if folds:
            boxed, box = _folded(weights, turn), [settings.rows // (2 * turn), 2, turn]
        swizzle = settings.step * weights.dtype.bits // 8
        launch.add_tensor_map("weights", boxed, (*box, settings.step), swizzle)
        launch.parameters["FOLDED"] = folds
        launch.add_shape(self.step.out)
        launch.words |= {
            "n": weights.rows,
            "k": self._padded_k(settings.step) if axes else x.columns,
        }
        for name, operand in (("x_batches", x), ("weight_batches", weights)):
            launch.words[name] = operand.shape[0] if operand.strides[0] else 1

    def _add_windows(self, launch: Launch, settings: Settings) -> None:
        step, axes = self.step, self.step.axes
        launch.words["tap_steps"] = ceil_div(step.a.columns, settings.step) if axes else 0
        launch.words["image_rows"] = step.out.rows if axes else 0
        for i, axis in enumerate(axes[::-1] or [Axis(0)]):
            launch.words |= {f"axes[{i}].{name}": size for name, size in axis._asdict().items()}
        run = longest_run(step.out.transposed()) if step.by_columns else 0
        launch.parameters |= {"WINDOW_AXES": len(axes), "COLUMN_RUN": run}

    def _add_schedule(self, launch: Launch, settings: Settings) -> None:
        weights = self.step.b
        across = ceil_div(weights.rows, settings.rows * settings.share)
        launch.words |= {"token_tiles": 0, "row_tiles": across, "band": 0, "items": 0}
        launch.words["prefetch_steps"] = _PREFETCH_BYTES * 8 // weights.dtype.bits // settings.step
        if self.step.axes:
            return _deal_rows(settings, self.sizes, launch, self.sizes.m)
        if not self.step.routes:
            launch.set_rows = partial(_set_rows, settings, self.sizes)
            return launch.set_rows(launch, self.sizes.m)
        rows, experts = self.step.out.rows, self.step.routes.experts
        items = across * most_tiles(rows, experts, settings.tokens)
        clusters = min(items, self.sizes.multiprocessors // settings.share)
        launch.grid = (clusters * settings.share, 1, 1)
        # Until the sort ends, a block prefetches as if all experts had equally many rows.
        down = ceil_div(rows, experts * settings.tokens)
        launch.words |= {"token_tiles": down, "band": down}
        launch.words["prefetch_steps"] *= rows >= experts

    def _add_formula(self, launch: Launch, settings: Settings) -> None:
        step, zeros = self.step, self.step.zero_b and self.step.zero_b.array

        def in_a_stage(block: int, values: Strided) -> str:
            count = settings.step // block
            return runs_of(values, count) if count > 1 else "unknown"

        launch.add_scale("block_scale_a", "A_", step.scale_a)
        runs = step.scale_b and partial(in_a_stage, step.scale_b.block[1])
        launch.add_scale("block_scale_b", "B_", step.scale_b, runs)
        launch.add_zero(step.zero_b, zeros and partial(in_a_stage, zeros.block[1]))
        launch.add_routes(step.routes)
        launch.add_pointer("x_start", step.a if self.form.gathers else None)
        launch.words["x_pitch"] = step.a.strides[-2] * step.a.dtype.itemsize
        width = VECTOR_BYTES // self.form.out_bytes if settings.persistent else self.sizes.width
        launch.add_formula(step.terms, step.out, partial(runs_of, width=width))
        launch.compute_for(None, step.out.dtype)
        launch.parameters["WIDTH"] = self.sizes.width


def _with_one_batch_axis(matrix: Strided) -> Strided:
    flat = matrix.flattened(3) if matrix.batch else matrix.with_axis(-3)
    assert flat
    return flat


def _folded(weights: Strided, turn: int) -> Strided:
    """As (batches, turns, a gate's halves, the rows of a turn, K)."""
    (batches, n, k), (batch_step, row_step, _) = weights.shape, weights.strides
    strides = batch_step, turn * row_step, n // 2 * row_step, row_step, 1
    return weights.reshaped((batches, n // 2 // turn, 2, turn, k), strides)


def _set_rows(settings: Settings, sizes: Sizes, launch: Launch, m: int) -> None:
    x, (swizzle, (length, _, batches), *rest) = launch.tensor_maps[0]
    launch.tensor_maps = launch.tensor_maps | {0: (x, (swizzle, [length, m, batches], *rest))}
    _deal_rows(settings, sizes, launch, m)


def _deal_rows(settings: Settings, sizes: Sizes, launch: Launch, m: int) -> None:
    words, down = launch.words, ceil_div(m, settings.tokens)
    items = down * words["row_tiles"] * sizes.batches
    words["shape.rows"], words["token_tiles"], words["items"] = m, down, items
    words["band"] = min(BAND_ROWS // settings.tokens, down)
    at_once = sizes.multiprocessors * settings.blocks // settings.share
    launch.grid = ((min(items, at_once) if settings.persistent else items) * launch.cluster, 1, 1)
