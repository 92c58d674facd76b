"""Carries out the planner's steps in NumPy, on raw bytes, as their descriptions say."""

import math

import numpy as np

from cublaslt_py._model.strided import SCRATCH
from cublaslt_py._providers.cublaslt.layout import column_major
from support.experts import experts_of_groups
from support.inputs import DTYPES, FOUR_BITS, GATED, NAMES, poisoned
from support.reference import activate, narrow, widen
from support.simulated_cublas import Matmul


class Memory:
    """For each slot, a buffer that starts on a 256-byte boundary, and the slot's offset in it."""

    def __init__(self, slots, scratch_bytes):
        self.slots = {**slots, SCRATCH: (poisoned(scratch_bytes, "uint8"), 0)}

    def offset(self, slot, offset):
        return self.slots[slot][1] + offset

    def view(self, slot, offset, dtype, shape, strides):
        """NumPy refuses a view that reaches outside the buffer."""
        buffer, offset = self.slots[slot][0], self.offset(slot, offset)
        if 0 in shape:
            return np.empty(shape, DTYPES[dtype])
        if dtype in FOUR_BITS:
            buffer, offset = np.stack([buffer & 15, buffer >> 4], axis=1).ravel(), 2 * offset
        size = DTYPES[dtype].itemsize
        return np.ndarray(shape, DTYPES[dtype], buffer, offset, [size * step for step in strides])

    def array(self, strided):
        assert (
            not strided.size or self.offset(strided.slot, strided.offset) % strided.alignment == 0
        )
        dtype = NAMES[strided.dtype.numpy]
        return self.view(strided.slot, strided.offset, dtype, strided.shape, strided.strides)


class Simulator:
    def __init__(self, memory, card, numbers):
        """`numbers` has the arguments that are host numbers, by name."""
        self.memory, self.card, self.numbers = memory, card, numbers
        self.read_by_step, self.sorted = [], {}

    def run(self, steps):
        for step in steps:
            assert step.reason
            self.read_by_step = []
            with np.errstate(invalid="ignore"):  # padding that is cropped later may be poison
                getattr(self, f"_{step.kind}")(step)

    def _product(self, factors):
        return math.prod(self.numbers[slot] for slot in factors)

    def _read(self, strided):
        self.read_by_step.append(self.memory.array(strided))
        return widen(self.read_by_step[-1])

    def _write(self, strided, values):
        out = self.memory.array(strided)
        # A kernel's threads run in no order, so each may read only the element that it writes.
        for source in self.read_by_step:
            in_place = source.__array_interface__ == out.__array_interface__
            assert in_place or not np.shares_memory(source, out)
        out[...] = narrow(values, NAMES[out.dtype])

    def _spread(self, scale, shape):
        if scale is None:
            return 1
        rows, columns = (
            np.arange(n) // size for n, size in zip(shape[-2:], scale.block, strict=True)
        )
        return self._read(scale.values)[..., rows[:, None], columns]

    def _less_zero(self, operand, zero):
        values = self._read(operand)
        if zero is None:
            return values
        point = self._spread(zero.array, operand.shape) * self._product(zero.host)
        assert not zero.whole or np.all(point == np.rint(point))
        return values - point

    def _apply(self, terms, x):
        x = x * self._product(terms.host_factor)
        for factor in filter(None, (terms.scale_a, terms.scale_b, terms.dq_scale)):
            x = x * self._read(factor)
        if terms.addend:
            x = x + self._product(terms.beta) * self._read(terms.addend)
        if terms.bias:
            x = x + self._read(terms.bias)
        x = activate(x, terms.epilogue) / (self._read(terms.scale_out) if terms.scale_out else 1)
        return x / self._product(terms.host_scale_out)

    def _gemm(self, step):
        alpha = self._product(step.terms.host_factor)
        beta = self._product(step.terms.beta) if step.terms.addend else 0
        Matmul(column_major(step), self.memory, self.card).run(alpha, beta)

    def _pack(self, step):
        assert step.source.batch == step.out.batch
        source = self._less_zero(step.source, step.zero)
        scale = self._spread(step.scale, step.source.shape)
        if step.divides:
            values = source / (scale if step.scale else self._product(step.host_scale))
        else:
            values = source * scale
        padding = [(0, new - old) for old, new in zip(source.shape, step.out.shape, strict=True)]
        self._write(step.out, np.pad(values, padding))

    def _windows(self, image, axes):
        """(M, taps, C)"""
        values, rank = self._read(image), len(axes)
        for i, axis in enumerate(axes):
            starts = np.arange(axis.windows)[:, None] * axis.stride - axis.before
            at, extent = starts + np.arange(axis.taps) * axis.dilation, image.shape[1 + i]
            zeros = np.zeros((*values.shape[: 1 + 2 * i], 1, *values.shape[2 + 2 * i :]))
            values = np.concatenate([values, zeros], 1 + 2 * i)
            values = values.take(np.where((at >= 0) & (at < extent), at, extent), 1 + 2 * i)
        values = values.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), -1)
        return values.reshape(math.prod(values.shape[: rank + 1]), -1, image.columns)

    def _unfold(self, step):
        windows, (groups, rows, columns) = step.windows, step.out.shape
        values = self._windows(windows.image, windows.axes)
        values = values.reshape(rows, values.shape[1], groups, -1)
        values = values.transpose(2, 0, *((3, 1) if windows.channels_first else (1, 3)))
        values = values.reshape(groups, rows, -1)
        assert self.memory.array(step.out).flags.c_contiguous
        self._write(step.out, np.pad(values, [(0, 0), (0, 0), (0, columns - values.shape[-1])]))

    def _finish(self, step):
        columns = step.out.columns * (2 if step.terms.epilogue in GATED else 1)
        if isinstance(step.product, float):
            product = np.full((*step.out.shape[:-1], columns), step.product)
        else:
            product = self._read(step.product)[..., : step.out.rows, :columns]
        self._write(step.out, self._apply(step.terms, product))

    def _whole_formula(self, step):
        """Any ProviderStep whose two scales are the block ones."""
        a = self._read(step.a)
        if step.routes and step.routes.copied:
            a = self._in_first_order(a, step.routes)
        a = a * self._spread(step.scale_a, a.shape)
        b = self._less_zero(step.b, step.zero_b) * self._spread(step.scale_b, step.b.shape)
        results = self._apply(step.terms, a @ b.swapaxes(-1, -2))
        if step.routes:
            results = self._chosen(step, results)
        self._write(step.out, results)

    def _in_first_order(self, copy, routes):
        order, rows = self.memory.array(routes.order)[0], np.empty_like(copy)
        rows[order] = copy
        return rows[:: routes.sharing]

    def _chosen(self, step, by_every_expert):
        """The rows that a sort has left out keep what they have."""
        routes, rows = step.routes, np.arange(step.out.rows)
        if routes.ids:
            assert len(rows) <= 32, "one for each lane"
            experts, unrouted = self._experts(routes, len(rows)), 0
        else:
            experts, unrouted = self.sorted[routes.tiles], widen(self.memory.array(step.out))
            assert not routes.order or sorted(self.memory.array(routes.order)[0]) == list(rows)
        chosen = by_every_expert[experts.clip(0), rows // routes.sharing]
        return np.where(experts[:, None] < 0, unrouted, chosen)

    def _experts(self, routes, rows):
        """Each row's, or -1."""
        ids = self.memory.array(routes.ids)
        if ids.ndim == 2:
            return experts_of_groups(ids[0], rows)
        return np.where((ids >= 0) & (ids < routes.experts), ids, -1).ravel()

    def _sort(self, step):
        routes = step.routes
        experts = self.sorted[routes.tiles] = self._experts(routes, step.rows)
        tiles = np.ceil(np.bincount(experts[experts >= 0]) / 8).sum()
        assert tiles < routes.tiles.rows
        if routes.order:
            self._write(routes.order, np.argsort(experts))
        if step.copy:
            self._write(step.copy, self._read(step.x)[np.argsort(experts) // routes.sharing])
        if step.out:
            self.memory.array(step.out)[experts < 0] = 0

    def _combine(self, step):
        weights = self._read(step.weights)
        routed = self._experts(step.routes, step.parts.rows).reshape(weights.shape) >= 0
        parts = self._read(step.parts).reshape(*weights.shape[:2], -1)
        self._write(step.out, np.where(routed, weights * parts, 0).sum(1))

    _plain = _whole_formula

    def _decode(self, step):
        for operand in (step.a, step.b):
            start_bits = 8 * self.memory.offset(operand.slot, operand.offset)
            row_bits = [x * operand.dtype.bits for x in (*operand.strides[:-1], operand.columns)]
            assert operand.strides[-1] == 1
            assert all(bits % 128 == 0 for bits in (start_bits, *row_bits)), "16-byte loads"
        self._whole_formula(step)

    def _tile_on_windows(self, step):
        for operand in (step.a, step.b):
            *outer, dense = operand.strides
            start_bits = 8 * self.memory.offset(operand.slot, operand.offset)
            pitch_bits = [
                x * operand.dtype.bits for x, n in zip(outer, operand.shape, strict=False) if n > 1
            ]
            assert (dense, start_bits % 128) == (1, 0)
            assert all(x > 0 and x % 128 == 0 for x in pitch_bits), "a tensor map"
        reach = {1: 2**15, 2: 2**7, 3: 2**4}[len(step.axes)]
        for axis, extent in zip(step.axes, step.a.shape[1:-1], strict=True):
            corners = -axis.before, axis.last + 1 - min(extent, axis.end)
            assert all(-reach <= corner < reach for corner in corners), "im2col's fields"
            assert extent > 0
            assert axis.stride <= 8
        a, b = self._windows(step.a, step.axes), self._less_zero(step.b, step.zero_b)
        assert not step.by_columns or step.out.strides[1] == 1
        product = np.tensordot(a, b, [(1, 2), (0, 2)]).reshape(*step.out.shape[:-1], -1)
        self._write(step.out, self._apply(step.terms, product))

    def _tile(self, step):
        if step.axes:
            self._tile_on_windows(step)
            return
        for operand in (step.a, step.b):
            *outer, dense = operand.flattened(3).strides
            start_bits = 8 * self.memory.offset(operand.slot, operand.offset)
            pitch_bits = [stride * operand.dtype.bits for stride in outer]
            assert dense == 1 or operand.columns == 1
            assert all(x >= 0 and x % 128 == 0 for x in (start_bits, *pitch_bits)), "a tensor map"
        self._whole_formula(step)

    def _quantize(self, step):
        source, (rows, columns) = self._read(step.source), step.block
        peaks = np.zeros(step.scale.shape)
        if source.size:
            peaks = np.maximum.reduceat(abs(source), range(0, source.shape[-2], rows), -2)
            peaks = np.maximum.reduceat(peaks, range(0, source.shape[-1], columns), -1)
        assert peaks.shape == step.scale.shape
        if step.largest:
            peaks = np.where(peaks == 0, 1, peaks / step.largest).astype(np.float32)
        self._write(step.scale, peaks)
        if step.out:
            i, j = np.arange(source.shape[-2]) // rows, np.arange(source.shape[-1]) // columns
            self._write(step.out, source / peaks[..., i[:, None], j])
