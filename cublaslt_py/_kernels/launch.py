"""A kernel's launch as plain data: its specialisation, its grid and its arguments."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _native, _runtime
from .._model.arguments import Factors
from .._model.dtypes import COMPLEX128, FLOAT64, INT32, DType
from .._model.problem import GATES, Terms
from .._model.scales import Scale, Zero
from .._model.steps import Routes
from .._model.strided import VECTOR_BYTES, Shape, Strided, ceil_div, round_up
from .._model.windows import Axis
from . import compiler

Slots = Mapping[str, int]  # each one's place among a call's addresses and numbers
RunsOf = Callable[[Strided], str]  # an enumerator of Runs, in types.cuh
_SWIZZLES = (0, 32, 64, 128)  # bytes, in the order of CUtensorMapSwizzle


def runs_of(array: Strided, width: int, aligned_starts: bool = True) -> str:
    """For runs of `width` columns, which start at its multiples if `aligned_starts`."""
    step = array.strides[-1]
    if step != 1:
        return "unknown" if step else "repeated"
    run_bytes, odd_bits = divmod(width * array.dtype.bits, 8)
    whole = aligned_starts and not odd_bits and array.columns % width == 0
    wide = whole and array.row_alignment >= min(run_bytes, VECTOR_BYTES)
    return "whole_and_aligned" if wide else "consecutive"


def longest_run(array: Strided) -> int:
    """The most columns, up to 8, that one access can take anywhere along the rows."""
    aligned = min(array.row_alignment, VECTOR_BYTES) // array.dtype.itemsize
    return math.gcd(8, array.columns, aligned or 1) if array.strides[-1] == 1 else 1


@functools.cache
def _matrix_names(member: str, rank: int) -> tuple[str, str, dict[str, int]]:
    """The member `formula.scale_a` gives the names ScaleA and ScaleARuns, and its words, all 0."""
    name = member.rpartition(".")[2].title().replace("_", "")
    parts = "data", "row_stride", "column_stride", *(f"batch_strides[{i}]" for i in range(rank))
    return name, f"{name}Runs", {f"{member}.{part}": 0 for part in parts}


@dataclass
class Launch:
    """Members of the kernel's Arguments are added by name and in order, which compiling checks."""

    path: Path
    rank: int = 1
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    cluster: int = 1
    shared_bytes: int = 0  # dynamic
    architecture: str = ""
    prelude: str = ""
    parameters: dict[str, str | int] = field(default_factory=dict)
    words: dict[str, int] = field(default_factory=dict)
    # What each call fills in, by the word where it starts.
    pointers: dict[int, Strided] = field(default_factory=dict)
    numbers: dict[int, Factors] = field(default_factory=dict)
    tensor_maps: dict[int, tuple[Strided, Any]] = field(default_factory=dict)
    set_rows: Callable[["Launch", int], None] | None = None  # all that depends on a product's M

    def with_rows(self, m: int) -> "Launch | None":
        if self.set_rows is None:
            return None
        made = object.__new__(Launch)
        vars(made).update(vars(self), kernel=self.kernel, words={**self.words})
        self.set_rows(made, m)
        return made

    @functools.cached_property
    def kernel(self) -> compiler.Kernel:
        parameters = (("RANK", self.rank), *self.parameters.items())
        members = tuple(self.words)
        return compiler.Kernel(self.path, parameters, members, self.architecture, self.prelude)

    def function(self, device: int) -> int:
        return compiler.function(self.kernel, device, self.shared_bytes)

    def bound(self, device: int, slots: Slots) -> _native.KernelLaunch:
        return _native.KernelLaunch(
            self.function(device),
            self.grid,
            self.block,
            self.cluster,
            self.shared_bytes,
            _runtime.card(device).capability >= (9, 0),
            list(self.words.values()),
            [(word, (slots[x.slot], x.offset)) for word, x in self.pointers.items()],
            [(word, [slots[slot] for slot in x]) for word, x in self.numbers.items()],
            [(i, ((slots[x.slot], x.offset), *rest)) for i, (x, rest) in self.tensor_maps.items()],
        )

    def add_shape(self, array: Strided) -> None:
        sizes = {"batches": math.prod(array.batch), "rows": array.rows, "columns": array.columns}
        sizes |= {f"batch_axes[{axis}]": size for axis, size in enumerate(array.batch or (1,))}
        self.words |= {f"shape.{name}": size for name, size in sizes.items()}

    def add_number(self, member: str, factors: Factors) -> None:
        self.numbers[len(self.words)] = factors
        self.words |= {f"{member}.re": 0, f"{member}.im": 0}

    def add_matrix(self, member: str, array: Strided | None, runs: RunsOf | None = None) -> None:
        type_name, runs_name, words = _matrix_names(member, self.rank)
        self.parameters[type_name] = array.dtype.kernel_name if array else "Absent"
        self.parameters[runs_name] = f"Runs::{runs(array)}" if array and runs else "Runs::unknown"
        start = len(self.words)
        self.words |= words
        if array:
            self.pointers[start] = array
            *batch, row, column = ((0,) * len(words) + array.strides)[-self.rank - 2 :]
            self.words.update(zip(words, (0, row, column, *batch), strict=True))

    def add_pointer(self, member: str, array: Strided | None) -> None:
        if array:
            self.pointers[len(self.words)] = array
        self.words[member] = 0

    def add_routes(self, routes: Routes | None) -> None:
        """With ids as a matrix whose rows are tokens."""
        routes = routes or Routes(0)
        ids = routes.ids and routes.ids.reshaped(routes.ids.shape[:2], routes.ids.strides[:2])
        self.add_matrix("routes.ids", ids)
        self.words["routes.experts"] = routes.experts
        for name in ("tiles", "order"):
            self.add_pointer(f"routes.{name}", getattr(routes, name))
            self.parameters[name.title()] = "int32" if getattr(routes, name) else "Absent"
        self.parameters |= {"CHOICES": ids.columns if ids else 1, "SHARING": routes.sharing}

    def add_tensor_map(self, member: str, x: Strided, box: Shape, swizzle: int) -> None:
        """For boxes over the last axes of an array with dense rows, swizzled over so many bytes.

        Its axes are bytes, rows and any batch axes. An axis that is repeated has one element.
        """
        length, wide = (ceil_div(n * x.dtype.bits, 8) for n in (x.columns, box[-1]))
        outer = list(zip(x.shape[-2::-1], x.strides[-2::-1], strict=True))
        extents = [length, *(n if step else 1 for n, step in outer)]
        pitches = [step * x.dtype.bits // 8 or round_up(length, VECTOR_BYTES) for _, step in outer]
        sides = [wide, *box[-2::-1], *[1] * (len(x.shape) - len(box))]
        geometry = _SWIZZLES.index(swizzle), extents, pitches, sides, ()
        self._add_map(member, x, geometry)

    def add_window_map(self, member: str, x: Strided, axes: tuple[Axis, ...], pixels: int) -> None:
        """For 128 bytes of the channels under one tap, in so many neighbouring windows."""
        length = x.columns * x.dtype.itemsize
        sides = [min(n, axis.end) for n, axis in zip(x.shape[1:], axes, strict=False)]
        least = round_up(length, VECTOR_BYTES)
        pitches = [step * x.dtype.itemsize or least for step in x.strides[-2::-1]]
        pairs = zip(axes, sides, strict=True)
        walks = [(-axis.before, axis.last + 1 - n, axis.stride) for axis, n in pairs]
        extents = [length, *sides[::-1], x.shape[0]]
        self._add_map(
            member, x, (_SWIZZLES.index(128), extents, pitches, [128, pixels], walks[::-1])
        )

    def _add_map(self, member: str, x: Strided, geometry: tuple[Any, ...]) -> None:
        self.tensor_maps[len(self.words)] = x, geometry
        self.words |= {f"{member}.words[{i}]": 0 for i in range(16)}

    def add_scale(
        self, member: str, prefix: str, scale: Scale | None, runs: RunsOf | None = None
    ) -> None:
        self.add_matrix(member, scale and scale.values, runs)
        for axis, size in zip(("ROW", "COLUMN"), scale.block if scale else (1, 1), strict=True):
            self.parameters[f"{prefix}{axis}_SHIFT"] = size.bit_length() - 1

    def add_zero(self, zero: Zero | None, runs: RunsOf | None = None) -> None:
        host = zero.host if zero else ()
        self.add_scale("zero_b", "ZERO_", zero and zero.array, runs)
        self.parameters["HOST_ZERO"] = bool(host)
        self.add_number("host_zero", host)

    def add_formula(self, terms: Terms, out: Strided, runs: RunsOf | None = None) -> None:
        for name in ("scale_a", "scale_b", "dq_scale", "addend", "bias", "scale_out"):
            self.add_matrix(f"formula.{name}", getattr(terms, name), runs)
        self.add_matrix("formula.out", out, runs)
        self.words["formula.width"] = out.columns
        for name in ("host_factor", "beta", "host_scale_out"):
            self.add_number(f"formula.{name}", getattr(terms, name))
        epilogue = terms.epilogue or "none"
        self.parameters |= {
            "ACTIVATION": f"Activation::{GATES.get(epilogue, epilogue)}",
            "GATED": epilogue in GATES,
            "HOST_FACTOR": bool(terms.host_factor),
            "HOST_SCALE_OUT": bool(terms.host_scale_out),
        }

    def compute_for(self, source: DType | None, out: DType) -> None:
        wide = out in (FLOAT64, COMPLEX128, INT32) or source in (FLOAT64, COMPLEX128)
        real = "double" if wide else "float"
        self.parameters |= {"Real": real, "Value": f"Complex<{real}>" if out.is_complex else real}
