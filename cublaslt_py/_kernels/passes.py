"""The launches of the steps that belong to no provider, which each pass once over an array."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._model.algo import Algo, sides
from .._model.experts import MAX_EXPERTS
from .._model.rows import BAND_ROWS
from .._model.steps import Combine, Finish, Pack, Quantize, Sort, Step, Unfold
from .._model.strided import VECTOR_BYTES, Shape, Strided, ceil_div, per_vector
from .launch import Launch, longest_run, runs_of
from .unfold import unfolding

_FOLDER = Path(__file__).parent
_THREADS = 256
_HELD_RUNS = 4  # that a thread of quantize keeps in registers
_SMALL_ARRAY = 1 << 21  # elements; up to here, more threads with less work each finish sooner
_MAX_GRID = 65535  # in y and z; kernels loop over the rest
_MOST_SORTERS, _SORTER_BYTES = 128, 1 << 18  # blocks, and what each should copy or clear


def launch_for(step: Step, algo: Algo | None = None) -> Launch:
    """`algo` is that of the next product."""
    if isinstance(step, Pack):
        return _pack(step)
    if isinstance(step, Unfold):
        return unfolding(step)
    if isinstance(step, Finish):
        return _finish(step)
    if isinstance(step, Sort):
        tile = algo and sides(algo.tile)
        assert tile
        return _sort(step, tile[1])
    if isinstance(step, Combine):
        return _combine(step)
    assert isinstance(step, Quantize)
    in_columns = step.block[1] == 1 and step.source.columns > 1 and not step.out
    return _column_scales(step) if in_columns else _quantize(step)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _start(kernel: str, array: Strided) -> Launch:
    launch = Launch(_FOLDER / f"{kernel}.cu", max(len(array.batch), 1))
    launch.add_shape(array)
    return launch


def _cover(
    launch: Launch,
    batch: Shape,
    rows: int,
    columns: int,
    widest: int = _THREADS,
    threads: int = _THREADS,
) -> None:
    """A thread for each of rows x columns."""
    across = min(_power_of_two(columns), widest)
    down = threads // across
    launch.block = (across, down, 1)
    deep, tall = min(math.prod(batch), _MAX_GRID), min(ceil_div(rows, down), _MAX_GRID)
    launch.grid = (ceil_div(columns, across), tall, deep)


def _pack(step: Pack) -> Launch:
    source, out, scale, zero = step.source, step.out, step.scale, step.zero
    flipped = out.strides[-2] == 1 and out.strides[-1] > 1
    if flipped:
        source, out = source.transposed(), out.transposed()
        scale, zero = scale and scale.transposed(), zero and zero.transposed()
    transposed = source.strides[-2] == 1 and abs(source.strides[-1]) > 1
    tiles = _pack_tiles(step, source, out, transposed, flipped or step.columns_are_m)
    launch = _start("pack", out)
    launch.words |= {"source_rows": source.rows, "source_columns": source.columns}
    launch.add_matrix("source", source, lambda _: tiles.source_runs)
    launch.add_scale("scale", "", scale)
    launch.add_matrix("out", out, lambda _: tiles.out_runs)
    launch.add_number("host_scale", step.host_scale)
    launch.add_zero(zero)
    launch.compute_for(source.dtype, out.dtype)
    launch.parameters |= {"WIDTH": tiles.width, "HEIGHT": tiles.height}
    launch.parameters |= {"TRANSPOSED": transposed, "DIVIDES": step.divides}
    counts = ceil_div(out.rows, tiles.height), ceil_div(out.columns, tiles.width)
    _cover(launch, out.batch, *counts, tiles.across)
    return launch


class _PackTiles(NamedTuple):
    """What a thread moves, and how many of a block lie side by side."""

    width: int
    height: int
    across: int
    source_runs: str = "unknown"
    out_runs: str = "unknown"


def _pack_tiles(
    step: Pack, source: Strided, out: Strided, transposed: bool, along_m: bool
) -> _PackTiles:
    """Runs along M are left unknown, or another M could need another kernel."""
    width = per_vector(out.dtype)
    if not transposed:
        runs = () if along_m else (runs_of(source, width), runs_of(out, width))
        return _PackTiles(width, 2, _THREADS, *runs)
    # A warp that transposes is some tiles by some, so that its reads and its writes fill sectors.
    width, height = min(width, 8), min(per_vector(source.dtype), 8)
    if not step.has_fixed_sides:
        return _PackTiles(width, height, 8, out_runs="unknown" if along_m else runs_of(out, width))
    width, height = longest_run(out), min(height, 4)
    runs = runs_of(source.transposed(), height), runs_of(out, width)
    return _PackTiles(width, height, {8: 4, 1: 32}.get(width, 16), *runs)


def _finish(step: Finish) -> Launch:
    out = step.out
    product, constant = (
        (step.product, 0) if isinstance(step.product, Strided) else (None, step.product)
    )
    width = min(per_vector(out.dtype), 8)
    launch = _start("finish", out)
    aligned = runs_of(out, width) == "whole_and_aligned"
    runs = partial(runs_of, width=width, aligned_starts=aligned)
    launch.add_matrix("product", product, runs)
    launch.words["constant"] = int(constant)
    launch.add_formula(step.terms, out, runs)
    launch.compute_for(product and product.dtype, out.dtype)
    height = 1 if aligned else 2  # narrow loads keep memory busy only in greater numbers
    launch.parameters |= {"WIDTH": width, "HEIGHT": height}
    shifted = runs(out) == "consecutive"
    _cover(launch, out.batch, ceil_div(out.rows, height), ceil_div(out.columns, width) + shifted)
    return launch


def _sort(step: Sort, height: int) -> Launch:
    routes, out, x, copy = step.routes, step.out, step.x, step.copy
    threads = _THREADS if step.rows <= 4 * _THREADS and not copy else 1024
    written = sum(array.size * array.dtype.itemsize for array in (out, copy) if array)
    blocks = min(max(ceil_div(written, _SORTER_BYTES), ceil_div(step.rows, 1024)), _MOST_SORTERS)
    launch = Launch(_FOLDER / "sort.cu", grid=(blocks, 1, 1), block=(threads, 1, 1))
    assert routes.ids
    # As one column where they can be, which spares a division for each.
    ids = (routes.ids.merged(0) or routes.ids) if routes.order else routes.ids.transposed()
    launch.add_routes(replace(routes, ids=ids, sharing=routes.sharing if copy else 1))
    launch.words |= {"rows": step.rows, "share": ceil_div(step.rows, blocks)}
    launch.words |= {"height": height, "band_tiles": BAND_ROWS // height}
    width = per_vector(out.dtype) if out else 1
    launch.add_matrix("out", out, partial(runs_of, width=width))
    launch.words["width"] = out.columns if out else 0
    launch.add_pointer("x", x)
    launch.add_pointer("copy", copy)
    sizes = (
        (n * x.dtype.itemsize // VECTOR_BYTES for n in (x.strides[0], x.columns)) if x else (0, 0)
    )
    launch.words |= zip(("x_pitch", "length"), sizes, strict=True)
    launch.parameters |= {"WIDTH": width, "COPIES": bool(copy)}
    launch.parameters |= {"THREADS": threads, "MAX_EXPERTS": MAX_EXPERTS}
    return launch


def _combine(step: Combine) -> Launch:
    out, parts, weights = step.out, step.parts, step.weights
    width = per_vector(parts.dtype)
    launch, runs = _start("combine", out), partial(runs_of, width=width)
    launch.add_routes(step.routes)
    launch.add_matrix("parts", parts, runs)
    launch.add_matrix("weights", weights.reshaped(weights.shape[:2], weights.strides[:2]))
    launch.add_matrix("out", out, runs)
    launch.compute_for(parts.dtype, out.dtype)
    launch.parameters["WIDTH"] = width
    # A few tokens finish sooner on many multiprocessors.
    threads = _THREADS if parts.size > _SMALL_ARRAY else 64
    _cover(launch, (), out.rows, ceil_div(out.columns, width), threads, threads)
    return launch


def _column_scales(step: Quantize) -> Launch:
    source, scale = step.source, step.scale
    width = per_vector(source.dtype)
    if runs_of(source, width) != "whole_and_aligned":
        width = 1
    launch = _start("column_scales", scale)
    rows = min(step.block[0], source.rows)
    launch.words |= {"rows": source.rows, "block_rows": rows, "largest": int(step.largest or 0)}
    launch.add_matrix("source", source, partial(runs_of, width=width))
    launch.add_matrix("scale", scale)
    launch.parameters |= {"WIDTH": width, "HEIGHT": 8 if rows > 1 else 1}
    # Blocks above each other go together, as a transposed scale has them side by side.
    widest = _THREADS // min(_power_of_two(scale.rows), 8)
    _cover(launch, scale.batch, scale.rows, scale.columns // width, widest)
    return launch


def _quantize(step: Quantize) -> Launch:
    source = step.source
    rows, columns = min(step.block[0], source.rows), min(step.block[1], source.columns)
    width = 2 * per_vector(source.dtype)
    if not source.has_aligned_rows or source.columns % width or columns % width:
        width = 1
    launch = _start("quantize", step.scale)
    launch.words |= {"rows": source.rows, "columns": source.columns, "block_rows": rows}
    launch.words |= {"block_columns": columns, "largest": int(step.largest or 0)}
    runs_in = partial(runs_of, width=width)
    launch.add_matrix("source", source, runs_in)
    launch.add_matrix("scale", step.scale)
    launch.add_matrix("out", step.out, runs_in)
    launch.parameters |= {"WIDTH": width, "HELD": _HELD_RUNS}
    runs = ceil_div(columns, width)
    runs_each = _HELD_RUNS if source.size > _SMALL_ARRAY else _HELD_RUNS // 2
    team = min(_power_of_two(ceil_div(rows * runs, runs_each)), 1024)
    across = min(_power_of_two(runs), team)
    teams = 1 if team > 32 else min(_THREADS // team, 64)
    launch.block = (across, team // across, teams)
    launch.grid = (ceil_div(step.scale.size, teams), 1, 1)
    return launch
