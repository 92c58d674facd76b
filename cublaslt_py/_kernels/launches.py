"""A step as a kernel launch: the specialisation, the grid and the argument words."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from .. import _native, _runtime
from .._dtypes import BFLOAT16, COMPLEX128, FLOAT16, FLOAT64, INT32, DType
from .._planning.problem import EPILOGUES, GATED_EPILOGUES
from .._planning.route import is_exact_in_16_bits
from .._planning.scales import Scale
from .._planning.steps import Decode, Finish, Pack, Quantize, Step, Terms
from .._planning.strided import VECTOR_BYTES, Shape, Slot, Strided, ceil_div
from . import compiler

_THREADS = 256
_HELD_RUNS = 4  # that a thread of quantize keeps in registers
_SMALL_ARRAY = 1 << 21  # elements; up to here, more threads with less work each finish sooner
_MAX_GRID = 65535  # in y and z; kernels loop over the rest


class DecodeSettings(NamedTuple):
    tiles: int  # of 16 weight rows, in a thread block
    token_tiles: int  # of 8 rows of x
    warps: int
    stages: int  # of loads that each warp makes at once
    prefetch_bytes: int  # of each weight row


class Runs(IntEnum):
    """How the elements that a thread takes from a row lie in memory. Mirrors memory.cuh."""

    unknown = 0
    repeated = 1
    consecutive = 2
    whole_and_aligned = 3


def _runs(array: Strided, width: int, aligned_starts: bool = True) -> Runs:
    """For runs of `width` columns, which start at its multiples if `aligned_starts`."""
    step = array.strides[-1]
    if step != 1:
        return Runs.unknown if step else Runs.repeated
    run_bytes, odd_bits = divmod(width * array.dtype.bits, 8)
    whole = aligned_starts and not odd_bits and array.columns % width == 0
    wide = whole and array.row_alignment >= min(run_bytes, VECTOR_BYTES)
    return Runs.whole_and_aligned if wide else Runs.consecutive


RunsOf = Callable[[Strided], Runs]


@dataclass
class Launch:
    """Built up in the order of the kernel's Arguments struct."""

    name: str
    rank: int
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    parameters: dict[str, str | int] = field(default_factory=dict)
    words: list[int] = field(default_factory=list)
    pointers: list[tuple[int, int]] = field(default_factory=list)  # a word, and its slot

    @property
    def kernel(self) -> compiler.Kernel:
        return compiler.Kernel(self.name, (("RANK", self.rank), *self.parameters.items()))

    def bound(self, device: int) -> _native.KernelLaunch:
        overlaps = _runtime.card(device).capability >= (9, 0)
        function = compiler.function(self.kernel, device)
        return _native.KernelLaunch(
            function, self.grid, self.block, overlaps, self.words, self.pointers
        )

    def add_shape(self, array: Strided) -> None:
        self.words += [math.prod(array.batch), array.rows, array.columns, *(array.batch or (1,))]

    def add_matrix(self, type_name: str, array: Strided | None, runs: RunsOf | None = None) -> None:
        self.parameters[type_name] = array.dtype.name if array else "Absent"
        self.parameters[f"{type_name}Runs"] = int(runs(array) if array and runs else Runs.unknown)
        strides = ((0,) * (self.rank + 2) + (array.strides if array else ()))[-self.rank - 2 :]
        self.pointers.append((len(self.words), array.slot if array else Slot.none))
        self.words += [array.offset if array else 0, *strides[-2:], *strides[:-2]]

    def add_scale(self, type_name: str, prefix: str, scale: Scale | None) -> None:
        self.add_matrix(type_name, scale and scale.values)
        for axis, size in zip(("ROW", "COLUMN"), scale.block if scale else (1, 1), strict=True):
            self.parameters[f"{prefix}{axis}_SHIFT"] = size.bit_length() - 1

    def add_formula(self, terms: Terms, out: Strided, runs: RunsOf | None = None) -> None:
        for name in ("scale_a", "scale_b", "dq_scale", "addend", "bias", "scale_out"):
            self.add_matrix(name.title().replace("_", ""), getattr(terms, name), runs)
        self.add_matrix("Out", out, runs)
        self.words.append(out.columns)
        self.parameters |= {
            "EPILOGUE": EPILOGUES.index(terms.epilogue),
            "HOST_FACTOR": terms.host_factor,
            "HOST_SCALE_OUT": terms.host_scale_out,
        }

    def compute_for(self, source: DType | None, out: DType) -> None:
        wide = out in (FLOAT64, COMPLEX128, INT32) or source in (FLOAT64, COMPLEX128)
        real = "double" if wide else "float"
        self.parameters |= {"Real": real, "Value": f"Complex<{real}>" if out.is_complex else real}

    def cover(self, batch: Shape, rows: int, columns: int, widest: int = _THREADS) -> None:
        """A thread for each of rows x columns."""
        across = min(_power_of_two(columns), widest)
        down = _THREADS // across
        self.block = (across, down, 1)
        self.grid = (
            ceil_div(columns, across),
            min(ceil_div(rows, down), _MAX_GRID),
            min(math.prod(batch), _MAX_GRID),
        )


def launch_for(step: Step) -> Launch:
    """For every kernel but decode, whose settings are an algorithm."""
    if isinstance(step, Pack):
        return _pack(step)
    if isinstance(step, Finish):
        return _finish(step)
    assert isinstance(step, Quantize)
    return _quantize(step)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _start(name: str, array: Strided) -> Launch:
    launch = Launch(name, max(len(array.batch), 1))
    launch.add_shape(array)
    return launch


def _pack(step: Pack) -> Launch:
    source, out, scale = step.source, step.out, step.scale
    flipped = out.strides[-2] == 1 and out.strides[-1] > 1
    if flipped:
        source, out, scale = source.transposed(), out.transposed(), scale and scale.transposed()
    transposed = source.strides[-2] == 1 and abs(source.strides[-1]) > 1
    width, height = VECTOR_BYTES // out.dtype.itemsize, 2
    if transposed:
        width, height = min(width, 8), min(VECTOR_BYTES // source.dtype.itemsize, 8)
    launch = _start("pack", out)
    launch.words += [source.rows, source.columns]
    # Runs along M are left unknown, or another M could need another kernel.
    runs = None if flipped or step.columns_are_m else partial(_runs, width=width)
    launch.add_matrix("Source", source, None if transposed else runs)
    launch.add_scale("Scale", "", scale)
    launch.add_matrix("Out", out, runs)
    launch.compute_for(source.dtype, out.dtype)
    launch.parameters |= {
        "WIDTH": width,
        "HEIGHT": height,
        "TRANSPOSED": transposed,
        "DIVIDES": step.divides,
    }
    # A warp that transposes is 8 tiles by 4, so that its reads and its writes both fill sectors.
    widest = 8 if transposed else _THREADS
    launch.cover(out.batch, ceil_div(out.rows, height), ceil_div(out.columns, width), widest)
    return launch


def _finish(step: Finish) -> Launch:
    out = step.out
    product, constant = (
        (step.product, 0) if isinstance(step.product, Strided) else (None, step.product)
    )
    width = min(VECTOR_BYTES // out.dtype.itemsize, 8)
    launch = _start("finish", out)
    aligned = _runs(out, width) is Runs.whole_and_aligned
    runs = partial(_runs, width=width, aligned_starts=aligned)
    launch.add_matrix("Product", product, runs)
    launch.words.append(int(constant))
    launch.add_formula(step.terms, out, runs)
    launch.compute_for(product and product.dtype, out.dtype)
    height = 1 if aligned else 2  # narrow loads keep memory busy only in greater numbers
    launch.parameters |= {"WIDTH": width, "HEIGHT": height}
    shifted = runs(out) is Runs.consecutive
    launch.cover(out.batch, ceil_div(out.rows, height), ceil_div(out.columns, width) + shifted)
    return launch


def _quantize(step: Quantize) -> Launch:
    source = step.source
    rows, columns = min(step.block[0], source.rows), min(step.block[1], source.columns)
    width = 2 * VECTOR_BYTES // source.dtype.itemsize
    dense = source.strides[-1] == 1 and source.row_alignment >= VECTOR_BYTES
    if not dense or source.columns % width or columns % width:
        width = 1
    launch = _start("quantize", step.scale)
    launch.words += [source.rows, source.columns, rows, columns, int(step.largest or 0)]
    runs_of = partial(_runs, width=width)
    launch.add_matrix("Source", source, runs_of)
    launch.add_matrix("Scale", step.scale)
    launch.add_matrix("Out", step.out, runs_of)
    launch.parameters |= {"WIDTH": width, "HELD": _HELD_RUNS}
    runs = ceil_div(columns, width)
    runs_each = _HELD_RUNS if source.size > _SMALL_ARRAY else _HELD_RUNS // 2
    team = min(_power_of_two(ceil_div(rows * runs, runs_each)), 1024)
    across = min(_power_of_two(runs), team)
    teams = 1 if team > 32 else min(_THREADS // team, 64)
    launch.block = (across, team // across, teams)
    launch.grid = (ceil_div(step.scale.size, teams), 1, 1)
    return launch


def decode_launch(step: Decode, settings: DecodeSettings) -> Launch:
    x, weights = step.a, step.b
    launch = Launch("decode", 1)
    launch.words += [x.rows, x.columns, settings.prefetch_bytes]
    for name, array in (("X", x), ("Weight", weights)):
        in_bytes = (array.strides[0] * array.dtype.bits // 8, 1)
        launch.add_matrix(name, array.reshaped(array.shape, in_bytes))
    launch.add_scale("BlockScaleA", "A_", step.scale_a)
    launch.add_scale("BlockScaleB", "B_", step.scale_b)
    launch.add_formula(step.terms, step.out)
    launch.compute_for(None, step.out.dtype)
    small_blocks = step.scale_b if step.scale_b and step.scale_b.block[1] < 128 else None
    fits_float16 = x.dtype is not BFLOAT16 and is_exact_in_16_bits(weights, small_blocks, FLOAT16)
    launch.parameters |= {
        "Half": "float16" if fits_float16 else "bfloat16",
        "TOKEN_TILES": settings.token_tiles,
        "TILES": settings.tiles,
        "WARPS": settings.warps,
        "STAGES": settings.stages,
    }
    columns = settings.tiles * (8 if step.terms.epilogue in GATED_EPILOGUES else 16)
    blocks = ceil_div(step.out.columns, columns) * ceil_div(x.rows, 8 * settings.token_tiles)
    launch.grid = (blocks, 1, 1)
    launch.block = (32 * settings.warps, 1, 1)
    return launch
