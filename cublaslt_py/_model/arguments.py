"""A call's arguments as an operation sees them: described, with no address and no framework."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from .._errors import ArgumentError
from .strided import Strided

MAX_EXTENT = 2**31 - 1
Factors = tuple[str, ...]  # slots that hold host numbers, which each call multiplies together


@dataclass(frozen=True)
class Arguments:
    """By slot. One that is None is in neither mapping."""

    device: int | None  # None for host arrays
    arrays: Mapping[str, Strided]
    numbers: Mapping[str, float | complex] = field(default_factory=dict)
    overlapping: Collection[str] = ()  # the inputs that share memory with out
    starting_at_out: Collection[str] = ()
    strides_scales: bool = True

    def require_arrays(self, *needed: str, optional: tuple[str, ...] = ()) -> None:
        for slot in (*needed, *optional):
            if slot in self.numbers or (slot in needed and slot not in self.arrays):
                raise TypeError(f"{slot} must be an array, not {self.numbers.get(slot)!r}.")

    def factors(self, *slots: str) -> Factors:
        return tuple(filter(self.numbers.__contains__, slots))


def check_extents(**extents: int) -> None:
    for name, extent in extents.items():
        if extent > MAX_EXTENT:
            raise ArgumentError(f"{name} is {extent}; the limit is 2^31 - 1. Split the call.")
