"""Random operands for a problem, and a cheap check of a result against the formula.

Each array repeats a short random block, so the host knows every element without holding them.
Only the indices of experts are held whole.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.dtypes import HALVES
from .._model.experts import ExpertProblem
from .._model.problem import GATES, Problem
from .._model.scales import Scale, Zero
from .._model.strided import Strided, ceil_div
from .._model.windows import ConvProblem
from .._operations.matmul.reference import after_product
from . import windows
from .routing import Routing
from .tolerance import is_close, was_rounded_early

Indices = NDArray[np.int64]

PERIOD = 16 * 16381  # a prime number of aligned pieces, so that rows do not repeat each other
SAMPLED_LINES = 32
SAMPLED_OPERAND_VALUES = 1 << 21


def offsets(array: Strided, batches: Indices, rows: Indices, columns: Indices) -> Indices:
    """Where the chosen elements lie, as (batches, rows, columns), from the array's lowest one."""
    starts = np.zeros_like(batches) + array.reach[0]
    for size, step in zip(array.batch[::-1], array.strides[-3::-1], strict=True):
        batches, index = np.divmod(batches, size)
        starts += index * step
    row_step, column_step = array.strides[-2:]
    return np.asarray(starts[:, None, None] + rows[:, None] * row_step + columns * column_step)


class RandomInputs:
    """`sample` has the batches, rows and columns of out.

    For experts, the batches are tokens, and for a convolution, lines of windows.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._random = np.random.default_rng(0)
        self.routing = Routing(problem) if isinstance(problem, ExpertProblem) else None
        self._blocks: dict[str, NDArray[Any]] = {
            x.slot: self._draw(x) for x in problem.arrays if x is not problem.out
        }
        self.sample = self._sample()
        self._cancelled = self._cancel()
        self.expected = self._expected()  # now, or it would take the finalists' time

    def bytes_used(self, array: Strided) -> float:
        """What one call reads or writes of an array."""
        share = self.routing.share(array) if self.routing else 1
        if isinstance(self.problem, ConvProblem) and array is self.problem.a:
            share = windows.share_read(self.problem)
        return share * array.size * array.dtype.bits / 8

    def block_bytes(self, array: Strided) -> NDArray[np.uint8]:
        """What the array's memory repeats, from its lowest element on."""
        data: NDArray[Any] = self._blocks[array.slot].view(np.uint8)
        return data[::2] & 15 | data[1::2] << 4 if array.dtype.bits == 4 else data

    def whole(self, array: Strided) -> NDArray[Any]:
        block = self._blocks[array.slot]
        memory = np.resize(block, array.reach[1])[array.reach[0] :]
        strides = [step * block.itemsize for step in array.strides]
        view = np.lib.stride_tricks.as_strided(
            memory.view(f"V{block.itemsize}"), array.shape, strides
        )
        return view.view(block.dtype)

    def matches(self, sampled: NDArray[Any]) -> bool:
        """Whether the elements of a result at `sample` are the formula's, within rounding."""
        exact, at = self.expected, (0, 0, self._cancelled)
        rounded_early = was_rounded_early(sampled[at], exact[at])
        return not rounded_early and is_close(self.problem, sampled, exact)

    def _expected(self) -> NDArray[Any]:
        """The formula at `sample`, in double precision, with every host number 1."""
        batches, rows, _ = self.sample
        if not self.routing:
            return self._formula(self.problem, rows, batches)
        problem, chosen = self.routing.problem, self.routing.chosen[batches]
        choices = np.arange(problem.choices)
        parts = np.hstack([self._formula(problem, np.array([s]), chosen[:, s]) for s in choices])
        if not problem.combine:
            return parts
        weights = self._at(problem.combine, batches, choices, choices[:1])
        return np.asarray((weights * parts).sum(1, keepdims=True))

    def _sample(self) -> tuple[Indices, Indices, Indices]:
        def lines(values_in_each: int) -> int:
            return int(np.clip(SAMPLED_OPERAND_VALUES // values_in_each, 2, SAMPLED_LINES))

        problem, out = self.problem, self.problem.out
        if isinstance(problem, ConvProblem):
            # Each sampled column may be in another group, which reads other channels.
            count = lines(problem.k * min(problem.groups, SAMPLED_LINES))
            batches, rows = windows.edges(problem)
            batches = np.union1d(batches, self._spread(math.prod(out.batch), ceil_div(count, 4)))
            rows = np.union1d(rows, self._spread(out.rows, ceil_div(2 * count, len(batches))))
            return batches, rows, self._spread(out.columns, lines(problem.k))
        if not self.routing:
            count = lines(problem.k)
            batches = np.unique([0, problem.batches - 1])
            return batches, self._spread(out.rows, count), self._spread(out.columns, count)
        choices = self.routing.problem.choices
        tokens = self._spread(problem.m, ceil_div(lines(problem.k), choices))
        tokens = np.union1d(tokens, self.routing.edges())
        # Each routed row has weights of its own, so fewer columns can be afforded.
        count = lines(ceil_div(problem.k * len(tokens) * choices, 2))
        return tokens, np.arange(out.rows), self._spread(out.columns, count)

    def _cancel(self) -> Indices:
        """Makes a term cancel most of the first sampled row. Returns where in that row."""
        problem, (batches, rows, columns) = self.problem, self.sample
        term = problem.bias or problem.addend
        arrays = problem.a, problem.b, problem.out, term
        if (
            not term
            or any(problem.block_scales)
            or (self.routing and self.routing.problem.combine)
            or not all(x and x.dtype in HALVES for x in arrays)
        ):
            return columns[:0]
        chosen = np.flatnonzero(np.arange(len(columns)) % 3)
        weights = self.routing.chosen[batches, 0] if self.routing else batches
        linear = replace(problem, epilogue=None, scale_out=None)
        sums = self._formula(linear, rows[:1], weights)[0, 0, chosen]
        where = offsets(term, weights, rows, columns[chosen])[0, 0] % PERIOD
        self._blocks[term.slot][where] = self._blocks[term.slot][where].astype(float) - sums
        return chosen

    def _formula(self, problem: Problem, rows: Indices, weights: Indices) -> NDArray[Any]:
        """`weights` has the batch of b and of the terms for each sampled batch of a."""
        batches, _, columns = self.sample
        if problem.epilogue in GATES:
            columns = np.concatenate([columns, columns + problem.out.columns])
        if isinstance(problem, ConvProblem):
            x = self._convolved(problem, batches, rows, columns)
        else:
            k = np.arange(problem.k)
            a = self._scaled(self._at(problem.a, batches, rows, k), problem.scale_a, batches, rows)
            b = self._at(problem.b, weights, columns, k)
            x = _product(a, self._scaled(b, problem.scale_b, weights, columns, problem.zero_b))

        def term(array: Strided) -> NDArray[Any]:
            return self._at(array, weights, rows, columns if array.columns > 1 else columns[:1])

        with np.errstate(over="ignore"):
            return after_product(problem, x, term, {})

    def _convolved(
        self, problem: ConvProblem, batches: Indices, rows: Indices, columns: Indices
    ) -> NDArray[Any]:
        a, b, first = problem.a, problem.b, batches[:1]
        where, inside = windows.pixels(problem, batches, rows)
        channels, lines = np.arange(b.columns), math.prod(b.batch[1:])  # of one filter

        def of_group(group: int) -> NDArray[Any]:
            own = columns[groups == group]
            starts = (own[:, None] * lines + np.arange(lines)).ravel()
            filters = self._at(b, starts, np.arange(b.rows), channels).reshape(1, len(own), -1)
            steps = (group * b.columns + channels) * a.strides[-1]
            values = self._read(a, where[..., None] + steps) * inside[..., None]
            return _product(
                self._scaled(values.reshape(*where.shape[:2], -1), problem.scale_a, first, rows),
                self._scaled(filters, problem.scale_b, first, own, problem.zero_b),
            )

        groups = columns // (problem.n // problem.groups)
        return np.concatenate([of_group(group) for group in np.unique(groups)], -1)

    def _scaled(
        self,
        values: NDArray[Any],
        scale: Scale | None,
        batches: Indices,
        rows: Indices,
        zero: Zero | None = None,
    ) -> NDArray[Any]:
        def spread(grid: Scale) -> NDArray[Any]:
            blocks = rows // grid.block[0], np.arange(grid.values.columns)
            return self._at(grid.values, batches, *blocks).take(k // grid.block[1], -1)

        k = np.arange(self.problem.k)
        if zero:
            values -= spread(zero.array) if zero.array else 1
        return values * spread(scale) if scale else values

    def _at(
        self, array: Strided, batches: Indices, rows: Indices, columns: Indices
    ) -> NDArray[Any]:
        return self._read(array, offsets(array, batches, rows, columns))

    def _read(self, array: Strided, where: Indices) -> NDArray[Any]:
        values = self._blocks[array.slot][where % PERIOD]
        return values.astype(complex if array.dtype.is_complex else float)

    def _draw(self, array: Strided) -> NDArray[Any]:
        if self.routing and array is self.routing.problem.indices:
            return self.routing.memory(0)
        dtype, count = array.dtype, min(PERIOD, array.reach[1] + array.reach[1] % 2)
        terms = self.problem.a, self.problem.b, self.problem.bias, self.problem.addend
        if array not in terms and not dtype.is_integer:
            return self._random.uniform(0.5, 2, count).astype(dtype.numpy)
        values = self._random.standard_normal(count)
        if dtype.is_complex:
            values = values + 1j * self._random.standard_normal(count)
        elif dtype.is_integer:
            least, greatest = dtype.limits
            values = np.rint(min(8, greatest / 2) * (values if least else abs(values)))
            values = values.clip(float(least), float(greatest))
        if array is self.problem.b and dtype.bits >= 16:
            values /= np.sqrt(self.problem.k)  # as in a trained layer, so that results are near 1
        return values.astype(dtype.numpy)

    def _spread(self, extent: int, count: int) -> Indices:
        """Both ends of an axis, and a random index in each of `count` equal stretches."""
        inner = (np.arange(count) + self._random.random(count)) * (extent / count)
        return np.unique([0, *inner.astype(np.int64), extent - 1])


def _product(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Unlike matmul, einsum starts no BLAS threads, which would spin while the timing runs."""
    return np.asarray(np.einsum("bmk,bnk->bmn", a, b))
