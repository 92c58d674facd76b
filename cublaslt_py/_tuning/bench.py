"""Runs one problem's algorithms on scratch memory, to check them and to time them."""

import contextlib
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _runtime
from .._errors import ArgumentError, CublasError, NotSupportedError
from .._model.algo import Algo
from .._model.strided import SCRATCH, WIDEST_ALIGNMENT, Strided, ceil_div, round_up
from .._native import WORKSPACE_BYTES, Program, holds_up_shutdown
from .._plan import Plan
from .inputs import Indices, RandomInputs, offsets
from .stream import Stream

CANDIDATE_ERRORS = (ArgumentError, CublasError, NotSupportedError)
# Other data between two reads of the weights. Streaming loads evict little, so it takes this much.
COLD_L2_SIZES = 8
MAX_CALLS = 64  # in one graph
GLANCE_SECONDS, RACE_SECONDS = 150e-6, 1e-3  # the least that a graph should take
MOST_DURATIONS = 8  # times that, for a graph that may leave out copies of the weights
LAUNCH_SECONDS = 40e-6  # the most that the host adds to a call outside a graph


class Rotation(NamedTuple):
    """How successive calls come to read other weights."""

    routings: int  # that have no expert in common; they need no more memory, so they come first
    copies: int  # of the weights
    sweeps: bool  # weights too small or too scattered to push each other out get help

    @property
    def calls(self) -> int:
        return self.routings * self.copies

    def calls_in_a_graph(self, wanted: float) -> int:
        """A sweep leaves every copy cold, so slow calls on small weights need not meet them all."""
        if self.sweeps:
            return min(self.calls, math.ceil(MOST_DURATIONS * wanted))
        return self.calls * min(math.ceil(wanted / self.calls), MAX_CALLS // self.calls)


def rotation(inputs: RandomInputs, cold_bytes: int) -> Rotation:
    b, routing = inputs.problem.b, inputs.routing
    wanted = math.ceil(cold_bytes / inputs.bytes_used(b))
    routings = min(routing.turns if routing else 1, wanted, MAX_CALLS)
    reached = _copy_bytes(b) * (routings * routing.share(b) if routing else 1)
    copies = min(ceil_div(wanted, routings), MAX_CALLS // routings, math.ceil(cold_bytes / reached))
    return Rotation(routings, copies, routings * copies < wanted)


def _copy_bytes(array: Strided) -> int:
    return round_up(array.span_bytes, WIDEST_ALIGNMENT)


class Bench:
    """Times graphs of back-to-back calls, each of which finds its weights outside the L2."""

    def __init__(self, plan: Plan, resources: contextlib.ExitStack) -> None:
        problem = plan.problem.simplified()
        assert problem.device is not None
        self.inputs = RandomInputs(problem)
        self._plan, self._device = plan, problem.device
        self._stream = Stream(problem.device, resources)

        self._cold_bytes = int(COLD_L2_SIZES * _runtime.card(problem.device).l2_bytes)
        self._rotation = rotation(self.inputs, self._cold_bytes)
        self._sweep = self._stream.allocate(self._cold_bytes) if self._rotation.sweeps else None
        self._slot, self._scratch_bytes = plan._operation.places, 0
        # By slot, the addresses that successive calls take in turn.
        self._addresses = {array.slot: self._place(array) for array in problem.arrays}
        self._rough_seconds = self._once(self._program(None))

    def glance(self, algo: Algo, cutoff: float) -> float:
        try:
            program = self._program(algo)
            seconds = self._once(program)
            if seconds > cutoff + LAUNCH_SECONDS and algo != self._plan.algo:
                return seconds
            with contextlib.ExitStack() as graphs:
                return self._stopwatch(program, GLANCE_SECONDS, graphs)()
        except CANDIDATE_ERRORS:
            return math.inf

    def race(self, algos: Sequence[Algo], enough: Callable[[int], bool]) -> list[float]:
        times: list[list[float]] = [[] for _ in algos]
        shuffler = random.Random(0)  # so that none always runs on a hotter card
        with contextlib.ExitStack() as graphs:
            watches = [self._stopwatch(self._program(x), RACE_SECONDS, graphs) for x in algos]
            while not enough(len(times[0])):
                for index in shuffler.sample(range(len(algos)), len(algos)):
                    times[index].append(watches[index]())
        return [statistics.median(samples) for samples in times]

    def is_correct(self, algo: Algo) -> bool:
        return self.inputs.matches(self.result(algo, *self.inputs.sample))

    def result(self, algo: Algo, batches: Indices, rows: Indices, columns: Indices) -> NDArray[Any]:
        """Runs an algorithm into poisoned memory, and fetches the chosen elements."""
        out, program = self.inputs.problem.out, self._program(algo)
        lowest = self._addresses[out.slot][0] - out.reach[0] * out.dtype.itemsize
        self._stream.set_bytes(lowest, out.span_bytes, 0xFF)
        if self._scratch_bytes:  # or the last algorithm's products would pass for this one's
            self._stream.set_bytes(self._addresses[SCRATCH][0], self._scratch_bytes, 0xFF)
        self._run(program)
        where = offsets(out, batches, rows, columns)
        values = np.empty(where.shape, out.dtype.numpy)
        dense_axis = 1 if 0 < abs(out.strides[-2]) < abs(out.strides[-1]) else 2
        wanted, into = (np.moveaxis(x, dense_axis, 2) for x in (where, values))
        for line in np.ndindex(wanted.shape[:2]):
            first, last = int(wanted[line].min()), int(wanted[line].max())
            address = lowest + first * values.itemsize
            stretch = self._stream.download(address, last - first + 1, values.dtype)
            into[line] = stretch[wanted[line] - first]
        return values

    def _place(self, array: Strided) -> list[int]:
        """Gives an array memory of its own, with its real alignment and no better."""
        problem, routing = self.inputs.problem, self.inputs.routing
        routings, copies, _ = self._rotation
        block = None if array is problem.out else self.inputs.block_bytes(array)
        step, turns = _copy_bytes(array), [0]
        if array is problem.b:
            turns = [call // routings for call in range(routings * copies)]
        elif routing and array is routing.problem.indices:
            turns = list(range(routings))
            padding = 0, step - array.span_bytes
            block = np.hstack([np.pad(routing.memory(x).view(np.uint8), padding) for x in turns])
        size = turns[-1] * step + array.span_bytes
        before = array.reach[0] * array.dtype.bits // 8
        lowest = self._stream.allocate(size + WIDEST_ALIGNMENT)
        lowest += (array.alignment - before - lowest) % WIDEST_ALIGNMENT
        if block is not None:
            self._stream.repeat(lowest, size, block)
        return [lowest + before + turn * step for turn in turns]

    def _program(self, algo: Algo | None) -> Program:
        """With scratch enough for it in place."""
        if holds_up_shutdown():
            raise SystemExit
        plan = self._plan._with(algo) if algo else self._plan
        program = plan._program()
        if program.memory_bytes > self._scratch_bytes:
            self._scratch_bytes = plan.scratch_bytes + WORKSPACE_BYTES
            self._addresses[SCRATCH] = [self._stream.allocate(self._scratch_bytes)]
        return program

    def _run(self, program: Program, calls: int = 1) -> None:
        addresses = [0] * (self._slot[SCRATCH] + 1)
        for call in range(calls):
            for slot, turns in self._addresses.items():
                addresses[self._slot[slot]] = turns[call % len(turns)]
            program.run(self._device, addresses, self._stream.handle)

    def _once(self, program: Program) -> float:
        self._run(program)  # the first launch loads the kernel
        return self._stream.seconds(lambda: self._run(program))

    def _stopwatch(
        self, program: Program, duration: float, graphs: contextlib.ExitStack
    ) -> Callable[[], float]:
        calls = self._rotation.calls_in_a_graph(duration / self._rough_seconds)
        replay = self._stream.record(lambda: self._run(program, calls), graphs)

        def seconds_per_call() -> float:
            replay()  # also keeps the GPU busy while the host enqueues the timed replay
            if self._sweep:
                self._stream.set_bytes(self._sweep, self._cold_bytes, 0)
            return self._stream.seconds(replay) / calls

        return seconds_per_call
