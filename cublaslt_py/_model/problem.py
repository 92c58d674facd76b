"""A call in canonical form: batches of a (M, K) times the transpose of b (N, K)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from .arguments import MAX_EXTENT, Factors
from .dtypes import DType
from .rows import typical_rows
from .scales import WHOLE, Scale, Zero
from .strided import VECTOR_BYTES, Shape, Strided

ACTIVATIONS = ("relu", "gelu", "gelu_erf", "silu")
GATES = {"swiglu": "silu", "geglu": "gelu"}  # one half's activation, which the other multiplies
EPILOGUES = (None, *ACTIVATIONS, *GATES)
PRECISIONS = ("default", "tf32", "fast")
LONGEST_INT8_SUM = 2**31 // 128**2 - 1  # that int32 always holds


@dataclass(frozen=True)
class Terms:
    """The part of the formula that one step applies to its product. Arrays broadcast to it."""

    host_factor: Factors = ()
    scale_a: Strided | None = None  # (M, 1)
    scale_b: Strided | None = None  # (1, N)
    dq_scale: Strided | None = None
    addend: Strided | None = None
    beta: Factors = ()
    bias: Strided | None = None
    epilogue: str | None = None
    scale_out: Strided | None = None
    host_scale_out: Factors = ()

    @property
    def tail(self) -> Terms:
        """What follows the linear part."""
        return Terms(
            epilogue=self.epilogue, scale_out=self.scale_out, host_scale_out=self.host_scale_out
        )


@dataclass(frozen=True, repr=False)
class Problem:
    """All that a plan depends on. Every array but the one-element ones has the same batch axes."""

    device: int | None  # None for host arrays
    result_shape: Shape  # as the caller sees it
    a: Strided
    b: Strided
    out: Strided
    bias: Strided | None  # (1, N); with batch axes only for experts and groups of channels
    addend: Strided | None  # (M, N)
    scale_a: Scale | None
    scale_b: Scale | None
    zero_b: Zero | None
    dq_scale: Strided | None  # (1, 1)
    scale_out: Strided | None  # (1, 1)
    host_factor: Factors  # alpha, and the scales of the product that are host numbers
    beta: Factors
    host_scale_out: Factors
    epilogue: str | None
    precision: str
    batch_invariant: bool
    aliased: bool  # out overlaps an input, other than by being the addend
    final: DType | None = None  # the result's type, where out only holds sums on the way to it

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def typical_m(self) -> int:
        """What a choice between routes should look at, since neighbours share their plans."""
        return max(self.m, typical_rows(self.m))

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.columns

    @property
    def batches(self) -> int:
        return math.prod(self.a.batch)

    @property
    def results(self) -> tuple[Strided, ...]:
        """What a call with no `out` allocates."""
        return (Strided.dense(self.out.slot, self.out.dtype, self.result_shape),)

    @property
    def arrays(self) -> tuple[Strided, ...]:
        scales = (grid.values for grid in self.grids.values())
        others = (self.bias, self.addend, *scales, self.dq_scale, self.scale_out)
        return (self.a, self.b, self.out, *filter(None, others))

    @property
    def grids(self) -> dict[str, Scale]:
        """The arrays that are laid over an operand in blocks."""
        zero = self.zero_b and self.zero_b.array
        named = {"scale_a": self.scale_a, "scale_b": self.scale_b, "zero_b": zero}
        return {name: grid for name, grid in named.items() if grid}

    @property
    def block_scales(self) -> tuple[Scale | None, ...]:
        """Those of a and b that cannot wait until after the product."""
        return tuple(x if x and not x.per_row else None for x in (self.scale_a, self.scale_b))

    @property
    def terms(self) -> Terms:
        """All the rest of the formula."""
        a, b = (x.values if x and x.per_row else None for x in (self.scale_a, self.scale_b))
        linear = self.host_factor, a, b and b.transposed(), self.dq_scale, self.addend, self.beta
        return Terms(*linear, self.bias, self.epilogue, self.scale_out, self.host_scale_out)

    def key(self, m: str) -> str:
        """The problem in words, with `m` for M. Tuning files hold these, so none may change."""
        words = self._operand_words(m)
        for name in ("bias", "addend", "dq_scale", "scale_out"):
            if array := getattr(self, name):
                words.append(f"{name}={array.dtype}")
        for name, grid in self.grids.items():
            block = "x".join("all" if size == WHOLE else str(size) for size in grid.block)
            words.append(f"{name}={grid.values.dtype}/{block}")
        if self.zero_b and self.zero_b.host:
            words.append(f"zero_b={'integer' if self.zero_b.whole else 'number'}")
        if self.epilogue:
            words.append(f"epilogue={self.epilogue}")
        if self.precision != "default":
            words.append(f"precision={self.precision}")
        flags = ("host_factor", "host_scale_out", "batch_invariant", "aliased")
        return " ".join(words + [flag for flag in flags if getattr(self, flag)])

    def _operand_words(self, m: str) -> list[str]:
        return [
            "x".join(map(str, (*self.a.batch, m, self.n, self.k))),
            f"a={_layout(self.a, 'KxM')} b={_layout(self.b, 'KxN')} out={_layout(self.out, 'NxM')}",
        ]

    def __repr__(self) -> str:
        return f"MxNxK={self.key(str(self.m))}"

    def plain(self, **changes: Any) -> Problem:
        """Without the fields that a subclass adds."""
        return Problem(**{x.name: getattr(self, x.name) for x in fields(Problem)} | changes)

    def with_rows(self, m: int) -> Iterator[Problem]:
        """The same call on a batch of `m` rows. One row does not show what the rows share."""
        problem = self.simplified()
        a, out, addend = problem.a.with_rows(m), problem.out.with_rows(m), problem.addend
        addends = [addend and addend.with_rows(m)]
        if addend and problem.m <= 1:
            addends.append(addend.reshaped((*addend.batch, m, addend.columns), addend.strides))
        scales = problem.scale_a.for_rows(problem.a, a) if problem.scale_a else [None]
        for addend, scale_a in itertools.product(addends, scales):
            changed = {"a": a, "out": out, "addend": addend, "scale_a": scale_a}
            yield replace(problem, result_shape=out.shape, **changed)  # type: ignore[arg-type]

    def simplified(self) -> Problem:
        """With as few batch axes as the strides allow. Batches that share b become more rows."""
        problem = self
        for axis in reversed(range(len(self.a.batch) - 1)):
            problem = problem._merged(axis) or problem
        return (problem.a.batch and problem._merged(len(problem.a.batch) - 1)) or problem

    def _merged(self, axis: int) -> Problem | None:
        into_rows = axis == len(self.a.batch) - 1
        changes: dict[str, Any] = {}
        arrays: dict[str, Any] = {x: getattr(self, x) for x in ("a", "b", "out", "addend")}
        for name, field in (arrays | self.grids).items():
            if field is None:
                continue
            array = field.values if isinstance(field, Scale) else field
            block = field.block if isinstance(field, Scale) else None
            if into_rows and name in ("b", "scale_b", "zero_b"):
                array = None if array.strides[axis] else array.sliced(axis, 0, 1).merged(axis)
            elif into_rows and block and array.shape[axis] > 1:
                array, block = _scale_rows_merged(field, self.m, axis)
            else:
                array = array.merged(axis)
            if array is None or array.rows > MAX_EXTENT:
                return None
            changes[name] = Scale(array, block) if block else array
        if self.zero_b:
            changes["zero_b"] = replace(self.zero_b, array=changes.get("zero_b"))
        return replace(self, **changes)


def _scale_rows_merged(scale: Scale, m: int, axis: int) -> tuple[Strided | None, tuple[int, int]]:
    values, (rows, columns) = scale.values, scale.block
    if rows == WHOLE and not values.strides[axis]:
        return values.sliced(axis, 0, 1).merged(axis), scale.block
    return (values.merged(axis) if values.rows == m else None), (1, columns)


def _layout(matrix: Strided, if_transposed: str) -> str:
    """The type, then whatever sets the layout apart from dense, aligned rows."""
    row_step, column_step = matrix.strides[-2:]
    words = [matrix.dtype.name]
    if column_step not in (0, 1):
        words.append(if_transposed if row_step in (0, 1) else "strided")
    elif row_step not in (0, matrix.columns):
        words.append(f"ld{row_step}")
    if matrix.batch and not any(matrix.strides[:-2]):
        words.append("shared")
    if matrix.alignment < VECTOR_BYTES:
        words.append(f"align{matrix.alignment}")
    return "/".join(words)
