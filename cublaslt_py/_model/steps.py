"""The kinds of step that a plan is made of. They say what to compute, not how."""

import math
from dataclasses import dataclass, field

from .arguments import Factors
from .dtypes import DType
from .problem import Problem, Terms
from .scales import Scale, Zero
from .strided import (
    SCRATCH,
    WIDEST_ALIGNMENT,
    Shape,
    Strided,
    dense_strides,
    per_vector,
    round_up,
)
from .windows import Windows


@dataclass(frozen=True, repr=False)
class Step:
    reason: str

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.reason}>"


@dataclass(frozen=True, repr=False)
class Pack(Step):
    """out = (source - zero) * scale, converted. Where out is larger than source, it gets zeros."""

    source: Strided
    out: Strided
    scale: Scale | None = None
    divides: bool = False  # by the scale, or without one by host_scale
    host_scale: Factors = ()
    columns_are_m: bool = False
    zero: Zero | None = None
    has_fixed_sides: bool = False  # if it transposes: at any number of rows


@dataclass(frozen=True, repr=False)
class Unfold(Step):
    """out = the windows, converted. It is dense, and gets zeros where it is wider than K."""

    windows: Windows
    out: Strided  # (groups, M, columns)

    @property
    def source(self) -> Strided:
        return self.windows.image


@dataclass(frozen=True, repr=False)
class Finish(Step):
    """out = the terms applied to a product, which may be a constant, and is cropped to fit."""

    product: Strided | float
    out: Strided
    terms: Terms


@dataclass(frozen=True, repr=False)
class Multiply(Step):
    """An operation's product, in whose place a provider puts the steps that compute it."""

    problem: Problem


@dataclass(frozen=True)
class Routes:
    """Which expert each row of a product's out has. Its b and terms have a batch of experts."""

    experts: int
    sharing: int = 1  # how many neighbouring rows of out have one row of a and of scale_a
    ids: Strided | None = None  # an ExpertProblem's indices
    tiles: Strided | None = None  # a Sort's results, as routes.cuh describes them
    order: Strided | None = None  # None for groups, whose rows are in order
    copied: bool = False  # a is the Sort's copy; scale_a is as it was


@dataclass(frozen=True, repr=False)
class Sort(Step):
    """From the routes' ids, their order, and their tiles for the algorithm of the product."""

    routes: Routes
    rows: int
    out: Strided | None  # its rows that have no expert become 0
    x: Strided | None = None  # with dense, aligned rows, which go to `copy` in the order
    copy: Strided | None = None


@dataclass(frozen=True, repr=False)
class Combine(Step):
    """out[t] = the sum of weights[t, s] * parts[t * S + s] over those s that have an expert."""

    routes: Routes
    parts: Strided
    weights: Strided  # (T, S, 1)
    out: Strided


@dataclass(frozen=True, repr=False)
class ProviderStep(Step):
    """out = the terms applied to scaled a @ b.T, by an algorithm. Each provider has a subclass."""

    a: Strided
    b: Strided
    out: Strided
    terms: Terms
    scale_a: Scale | None = None
    scale_b: Scale | None = None
    zero_b: Zero | None = None
    routes: Routes | None = None

    @classmethod
    def of(cls, reason: str, problem: Problem, routes: Routes | None = None) -> "ProviderStep":
        """For a kernel that applies the whole formula."""
        operands, (scale_a, scale_b) = (problem.a, problem.b, problem.out), problem.block_scales
        return cls(reason, *operands, problem.terms, scale_a, scale_b, problem.zero_b, routes)


@dataclass(frozen=True, repr=False)
class Quantize(Step):
    """scale = each block's largest magnitude / largest, or 1 for 0; out = source / scale.

    With no `largest`, scale gets the magnitude itself, for a later step to reduce further.
    """

    source: Strided
    block: tuple[int, int]
    scale: Strided
    largest: float | None = None
    out: Strided | None = None


@dataclass
class Recipe:
    """Steps in order, and the scratch memory that they share."""

    steps: list[Step] = field(default_factory=list)
    scratch_bytes: int = 0

    @property
    def multiply(self) -> Multiply:
        """An outline's one product."""
        [found] = (step for step in self.steps if isinstance(step, Multiply))
        return found

    def temporary(self, dtype: DType, shape: Shape, padded: bool = True) -> Strided:
        """New scratch in C order. If `padded`, each row starts on a 16-byte boundary."""
        multiple = per_vector(dtype) if padded else 1
        strides = dense_strides(shape, multiple)
        array = Strided(SCRATCH, dtype, shape, strides, offset=self.scratch_bytes)
        elements = math.prod(shape[:-1]) * round_up(shape[-1], multiple)
        self.scratch_bytes += round_up(elements * dtype.itemsize, WIDEST_ALIGNMENT)
        return array

    def packed(
        self,
        reason: str,
        source: Strided,
        dtype: DType,
        extents: Shape,
        scale: Scale | None = None,
        zero: Zero | None = None,
        *,
        columns_are_m: bool = False,
    ) -> Strided:
        """A copy with dense, aligned rows. What all batches share is copied once."""
        batch = source.batch
        grids = (grid.values for grid in (scale, zero and zero.array) if grid)
        if not any(any(array.strides[:-2]) for array in (source, *grids)):
            source = source.first_matrix()
            scale, zero = scale and scale.first_matrix(), zero and zero.first_matrix()
        out = self.temporary(dtype, (*source.batch, *extents))
        self.steps.append(Pack(reason, source, out, scale, columns_are_m=columns_are_m, zero=zero))
        return out.broadcast((*batch, *extents))
