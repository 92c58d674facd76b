"""Three ways to run a call whose arrays are NumPy's, so that one test serves them all."""

import copy
import functools
from itertools import islice

import numpy as np
import pytest

import cublaslt_py as lt
from cublaslt_py import _native, _runtime
from cublaslt_py._arguments import described, viewed
from cublaslt_py._kernels import compiler
from cublaslt_py._kernels.passes import launch_for
from cublaslt_py._model.card import Card
from cublaslt_py._model.steps import Multiply, ProviderStep
from cublaslt_py._operations.checks import whole_number
from cublaslt_py._operations.conv import CONV
from cublaslt_py._operations.experts import GROUPED, ROUTED
from cublaslt_py._operations.matmul import MATMUL
from cublaslt_py._operations.quantize import QUANTIZE
from cublaslt_py._plan import candidates
from support.dlpack import CUDA, Producer
from support.inputs import laid_out, poisoned
from support.memory import copy_back, place
from support.reference import assert_within, expect, result_type
from support.simulator import Memory, Simulator

CARDS = {
    name: Card(name, capability, 132, 50 << 20, cublas_version)
    for name, capability, cublas_version in [
        ("hopper", (9, 0), 130100),
        ("hopper-cublas-12.8", (9, 0), 120800),
        ("ada", (8, 9), 130100),
        ("ampere", (8, 0), 120800),
        ("turing", (7, 5), 130100),
        ("hopper-cublas-13.0.0", (9, 0), 130000),
        ("blackwell-geforce", (12, 0), 130100),
    ]
}

OPERATIONS = {
    lt.matmul: MATMUL,
    lt.grouped_linear: GROUPED,
    lt.routed_linear: ROUTED,
    lt.conv: CONV,
}


def on_hopper():
    """Which --as-card overrides."""
    return _runtime.card(0).is_hopper


class Backend:
    steps = scratch_bytes = None  # of the last call

    @property
    def kinds(self):
        return [step.kind for step in self.steps]

    @property
    def provider(self):
        kind = next((x.kind for x in self.steps or () if isinstance(x, ProviderStep)), None)
        return "cublaslt" if kind == "gemm" else kind

    def check(self, a, b, provider=None, **options):
        """Runs matmul into `out`, or into poisoned memory, and compares each element.

        A `provider` must take the call, and is the only one that runs.
        """
        exact, bound = expect(a, b, **options)
        if "out" not in options:
            out = poisoned(exact.shape, result_type(a, options))
            options["out"] = laid_out(out) if out.ndim else out
        call, out = {"a": a, "b": b, **options}, options["out"]
        before = np.copy(out)
        self.run(call, **({"provider": provider} if provider else {}))
        assert_within(out, exact, bound)
        if provider:
            assert self.provider == provider
        elif self.provider not in (None, "cublaslt") and not options.get("batch_invariant"):
            # Tests are small, so our own kernels would hide cuBLASLt's routes from most of them.
            result, out[...] = np.copy(out), before
            copy.copy(self).run(call, provider="cublaslt")
            assert_within(out, exact, bound)
            out[...] = result
        return out


class Host(Backend):
    """Host arrays as they are: evaluated by NumPy, or copied to the GPU where there is one."""

    def run(self, call, function=lt.matmul):
        assert function(**call) is call["out"]

    def quantize(self, x, dtype, **options):
        return lt.quantize(x, dtype, **options)


def _as_producers(placed, storage, address_of):
    return {
        name: Producer(
            storage[array.buffer],
            address_of(array.buffer) + array.offset,
            array.shape,
            array.strides,
            array.dtype,
            device=CUDA,
        )
        for name, array in placed.items()
    }


class Gpu(Backend):
    """Mirrors each array's whole buffer to the device, so strides and alignment carry over."""

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.is_hopper = on_hopper()

    def _upload(self, call):
        placed = place(call)
        buffers = {array.buffer for array in placed.values()}
        storage = {buffer: self.torch.from_numpy(buffer.packed()).cuda() for buffer in buffers}
        producers = _as_producers(placed, storage, lambda buffer: storage[buffer].data_ptr())
        return placed, storage, {**call, **producers}

    def run(self, call, provider=None, function=lt.matmul):
        placed, storage, on_device = self._upload(call)
        try:
            if provider:
                suggested = lt.plan_for(function, **on_device)._suggestions()
                on_device["algo"] = next((x for x in suggested if x.provider == provider), None)
            plan = lt.plan_for(function, **on_device)
            self.steps, self.scratch_bytes = plan.steps, plan.scratch_bytes
            assert function(**on_device) is on_device["out"]
        finally:
            final_bytes = {buffer: tensor.cpu().numpy() for buffer, tensor in storage.items()}
            copy_back(call["out"], placed, final_bytes)

    def quantize(self, x, dtype, **options):
        results = lt.quantize(dtype=dtype, **self._upload({"x": x, **options})[2])
        return results[0].numpy(), options["scale"] if "scale" in options else results[1].numpy()


def planned(operation, problem, card, provider=None, last_resort=False, every_route=True):
    """The steps on a card that is only described, and the launches of our own kernels among them.

    `provider` is used where it can be. Its `last_resort` is for when no algorithm turns up.
    The routes after the chosen one are planned only to see that they can be, which takes longest.
    """
    recipe, table_for = operation.outline(problem), None
    if any(isinstance(step, Multiply) for step in recipe.steps):
        count = None if every_route or last_resort else 1
        found = list(islice(candidates(recipe, card, provider), count))
        found = found or list(islice(candidates(recipe, card), count))
        recipe, table_for = found[-1 if last_resort else 0]
    own = [step for step in recipe.steps if step.kind != "gemm"]
    tables = {step: table_for(step) for step in own if isinstance(step, ProviderStep)}
    algo = next((next(table.suggestions()) for table in tables.values()), None)

    def launch(step):
        if step not in tables:
            return launch_for(step, algo)
        return tables[step].launch(algo if step.routes else next(tables[step].suggestions()))[1]

    return recipe, [launch(step) for step in own]


@functools.cache
def _compile(kernel, capability):
    assert f".text.{kernel.path.stem}".encode() in compiler._compile(kernel, capability)[0]


class Simulated(Backend):
    """The real argument checks and planner. NumPy does the steps; their kernels only compile."""

    def __init__(self, card="hopper", **planning):
        self.card, self.planning = CARDS[card], planning
        self.is_hopper = self.card.is_hopper

    def _perform(self, operation, call, **planning):
        """Returns the results that a call with no `out` would allocate."""
        self.placed = place(call)
        self.storage = {array.buffer: array.buffer.packed() for array in self.placed.values()}
        addresses = {buffer: (index + 1) << 40 for index, buffer in enumerate(self.storage)}
        call = {**call, **_as_producers(self.placed, self.storage, addresses.get)}
        slots = [slot for slot in operation.slots if call.get(slot) is not None]
        options = operation.options(**{k: call[k] for k in operation.options._fields if k in call})
        arguments = described(viewed({x: _native.read(call[x], x) for x in slots}, options))
        self.problem = problem = operation.describe(options, arguments)
        recipe, self.launches = planned(operation, problem, self.card, **self.planning | planning)
        self.steps, self.scratch_bytes = recipe.steps, recipe.scratch_bytes
        for launch in self.launches:
            _compile(launch.kernel, self.card.capability)

        slots = {name: (self.storage[x.buffer], x.offset) for name, x in self.placed.items()}
        results = () if "out" in call else problem.results
        slots |= {x.slot: (poisoned(x.span_bytes if x.size else 0, "uint8"), 0) for x in results}
        memory = Memory(slots, recipe.scratch_bytes)
        Simulator(memory, self.card, arguments.numbers).run(recipe.steps)
        return [memory.array(result) for result in results]

    def run(self, call, function=lt.matmul, **planning):
        slots = {{"x": "a", "weight": "b"}.get(name, name): value for name, value in call.items()}
        slots["whole_zero"] = whole_number(call.get("zero_b"))
        self._perform(OPERATIONS[function], slots, **planning)
        copy_back(call["out"], self.placed, self.storage)

    def quantize(self, x, dtype, block=None, scale=None):
        call = {"x": x, "dtype": dtype, "block": block, "scale": scale}
        return (*self._perform(QUANTIZE, call), scale)[:2]
