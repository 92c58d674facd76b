"""What planning and tuning ask of a provider."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from .. import _native
from .._kernels.launch import Slots
from .._model.algo import Algo
from .._model.card import Card
from .._model.problem import Problem
from .._model.steps import Recipe


class Bindable(Protocol):
    def bound(self, device: int, slots: Slots) -> _native.KernelLaunch | _native.LtLaunch: ...

    def with_rows(self, m: int) -> "Bindable | None":
        """The same for another M with the same strides and algorithm, if that is as simple."""


class Table(Protocol):
    """The algorithms that can run one of a provider's steps."""

    def suggestions(self) -> Iterator[Algo]:
        """The likely winners, the default first. With none, the next provider is asked."""

    def algorithms(self, deadline: float | None) -> list[Algo]:
        """All of them, or the likeliest that can be listed by that `time.monotonic()`."""

    def cycles(self, algo: Algo) -> float | None:
        """A rough time, if there is a model of it, by which the tuner orders its trials."""

    def launch(self, algo: Algo) -> tuple[Algo, Bindable]:
        """`algo`, completed. Raises ArgumentError, with the reason alone, if it does not fit."""


class Provider(NamedTuple):
    """Only the table may need the card itself."""

    name: str  # as in Algo.provider, and so in tuning files
    add_steps: Callable[[Problem, Card, Recipe], None]
    table: Callable[..., Table]  # takes (step, problem, card), for a ProviderStep that it added
    can_run: Callable[[Problem, Card], bool] = lambda *_: True
    should_run: Callable[[Problem, Card], bool] = lambda *_: True
    needs: str = "a kernel for it"  # said when it is pinned and cannot run
    takes_experts: bool = False  # or it is never shown an ExpertProblem
    takes_windows: bool = False  # or a ConvProblem is unfolded for it
