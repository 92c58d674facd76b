"""A product in which each row has its own weights, chosen by indices on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .problem import Problem
from .rows import typical_rows
from .scales import Scale
from .strided import Strided

MAX_EXPERTS = 4096  # the sort counts their rows in shared memory
MAX_PAIRS = 1 << 30


def most_tiles(pairs: int, experts: int, height: int) -> int:
    """For any routing, if each expert's rows are dealt into tiles of that height."""
    return min(pairs, (pairs + experts * (height - 1)) // height)


def used_experts(experts: int, rows_per_expert: float) -> float:
    """How many get a row under a random routing."""
    return experts * -math.expm1(-rows_per_expert)


@dataclass(frozen=True, repr=False, kw_only=True)
class ExpertProblem(Problem):
    """T tokens choose S experts each, and each such *pair* has a row of the product.

    b, bias, dq_scale and b's grids have a batch of E matrices. The others have one of T: a and
    scale_a have 1 or S rows in each, and out has S, or 1 if the choices are combined.
    """

    indices: Strided  # (T, S, 1) experts; or if grouped, where S is 1, (1, E) ends of groups
    grouped: bool
    combine: Strided | None  # (T, S, 1)
    whole_m: int = 0  # the call's tokens, where this is a part of them

    @property
    def m(self) -> int:
        """The tokens."""
        return self.a.shape[0]

    @property
    def batches(self) -> int:
        return 1

    @property
    def experts(self) -> int:
        return self.b.shape[0]

    @property
    def choices(self) -> int:
        return 1 if self.grouped else self.indices.rows

    @property
    def pairs(self) -> int:
        return self.m * self.choices

    @property
    def typical_pairs(self) -> int:
        """What choices should look at, so that warm_up meets them all."""
        return typical_rows(self.whole_m or self.m) * self.choices

    @property
    def rows_per_expert(self) -> float:
        return self.typical_pairs / self.experts

    @property
    def arrays(self) -> tuple[Strided, ...]:
        return (*super().arrays, self.indices, *filter(None, [self.combine]))

    def key(self, m: str) -> str:
        a, out = (x.merged(0) or x.first_matrix() for x in (self.a, self.out))
        words = [self.plain(a=a, out=out).key(m), f"experts={self.experts}"]
        words.append("grouped" if self.grouped else f"top_k={self.choices}")
        words += ["row_per_choice"] * (self.a.rows > 1) + ["combine"] * bool(self.combine)
        return " ".join(words)

    def simplified(self) -> ExpertProblem:
        return self

    def with_rows(self, m: int) -> Iterator[ExpertProblem]:
        def resized(x: Strided) -> Strided:
            dense = x.rows * x.strides[1] or x.columns * x.strides[2]
            return x.reshaped((m, *x.shape[1:]), (x.strides[0] or dense, *x.strides[1:]))

        yield replace(self._by_token(resized), result_shape=(m, *self.result_shape[1:]))

    def tokens(self, start: int, stop: int) -> ExpertProblem:
        assert not self.grouped, "the ends count from the first row"
        part = self._by_token(lambda x: x.sliced(0, start, stop))
        return replace(part, whole_m=self.whole_m or self.m)

    def _by_token(self, change: Callable[[Strided], Strided]) -> ExpertProblem:
        return replace(
            self,
            a=change(self.a),
            out=change(self.out),
            scale_a=self.scale_a and Scale(change(self.scale_a.values), self.scale_a.block),
            indices=self.indices if self.grouped else change(self.indices),
            combine=self.combine and change(self.combine),
        )
