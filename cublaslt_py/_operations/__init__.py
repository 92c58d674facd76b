"""What the library can be asked for. Each has its public function and one Operation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._model.arguments import Arguments
from .._model.steps import Recipe
from .._model.strided import SCRATCH, Strided
from .._native import SCRATCH_SLOT
from .values import Reader, Values


@dataclass(frozen=True, eq=False)
class Operation:
    """Its function calls `_native.run(operation, options, stream, *inputs, out)`."""

    inputs: tuple[str, ...]  # arrays or numbers; the first gives the device and the framework
    outputs: tuple[str, ...]  # the first is out, whose type is the option out_dtype
    # A NamedTuple class; the warm path passes a plain tuple. A field like b_dtype views that input.
    options: Any
    # Whether this one-element host array counts as a number, given if the call is on the host.
    is_number: Callable[[Strided, bool], bool]
    # The checks. They give a Problem, or with no product a hashable with `device` and `results`.
    describe: Callable[[Any, Arguments], Any]
    outline: Callable[[Any], Recipe]  # the problem's steps, with a Multiply for its product
    evaluate: Callable[[Any, Reader, Mapping[str, complex]], list[Values]]  # the same, in NumPy
    # For warm_up: the problem at enough other batch sizes to meet every kernel that it can need.
    resized: Callable[[Any], Iterable[Any]] = lambda problem: ()

    @property
    def slots(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs)

    def pinned_algo(self, values: tuple[Any, ...]) -> Any:
        """Among a call's options, if this takes one."""
        fields = self.options._fields
        return values[fields.index("algo")] if "algo" in fields else None

    @cached_property
    def places(self) -> dict[str, int]:
        """Each slot's, among a call's addresses and numbers."""
        return {slot: i for i, slot in enumerate(self.slots)} | {SCRATCH: SCRATCH_SLOT}
