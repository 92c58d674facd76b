"""From a problem to its launches: asks the providers for its product, and binds every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from . import _native, _providers, _runtime
from ._errors import ArgumentError, NotSupportedError
from ._kernels.passes import launch_for
from ._model.algo import Algo
from ._model.card import Card
from ._model.experts import ExpertProblem
from ._model.problem import Problem
from ._model.steps import Multiply, ProviderStep, Recipe, Step
from ._model.windows import ConvProblem
from ._operations import Operation
from ._providers.provider import Bindable, Provider, Table
from ._slices import add_bounded
from ._windows import around_product


@dataclass(eq=False, repr=False)
class Plan:
    """What a call would do for one signature of arguments."""

    _operation: Operation
    problem: Any
    steps: tuple[Step, ...]
    scratch_bytes: int = 0
    algo: Algo | None = None  # None where nothing is multiplied on a GPU
    _launches: Sequence[Bindable] = ()
    _reusable: bool = True

    def _program(self) -> _native.Program:
        """Compiles and loads what it must. Needs a DeviceScope."""
        device, slots = self.problem.device, self._operation.places
        return _native.Program([x.bound(device, slots) for x in self._launches], self.scratch_bytes)

    def __repr__(self) -> str:
        head = f"Plan({self.problem}, algo={self.algo}, scratch_bytes={self.scratch_bytes})"
        return "\n  ".join([head, *map(repr, self.steps)])

    def algorithms(self) -> list[Algo]:
        """The valid algorithms for this problem, this plan's own first."""
        return self._listed(lambda table: table.algorithms(None))

    def _suggestions(self) -> list[Algo]:
        return self._listed(lambda table: table.suggestions())

    def _with(self, algo: Algo) -> Plan:
        return build(self._operation, self.problem, algo)

    def _tables(self) -> dict[str, Table]:
        """Of each provider that can run the product, the most general first."""
        outline, card = self._operation.outline(self.problem), _runtime.card(self.problem.device)
        names = dict.fromkeys(provider.name for provider in reversed(_providers.PROVIDERS))
        if self.algo and outline.multiply.problem.batch_invariant:  # no two sum alike
            names = {self.algo.provider: None}
        offers = (next(_offers(candidates(outline, card, name)), None) for name in names)
        return {default.provider: tables[0] for _, tables, default in filter(None, offers)}

    def _listed(self, ask: Callable[[Table], Iterable[Algo]]) -> list[Algo]:
        if self.algo is None:
            return []
        listed = (algo for table in self._tables().values() for algo in ask(table))
        return list(dict.fromkeys([self.algo, *listed]))


class Candidate(NamedTuple):
    """An outline, with one provider's steps in place of its product."""

    recipe: Recipe
    table_for: Callable[[Step], Table]


def candidates(outline: Recipe, card: Card, name: str | None = None) -> Iterator[Candidate]:
    """The default first, or only those of the provider with that name. It needs no GPU."""
    multiply = outline.multiply
    at, whole = outline.steps.index(multiply), multiply.problem
    plain = whole
    if isinstance(whole, ConvProblem):
        plain = around_product(whole, in_place=False).multiply.problem
    for provider in _providers.PROVIDERS:
        product = whole if provider.takes_windows else plain
        if isinstance(product, ExpertProblem) and not provider.takes_experts:
            continue
        if name not in (None, provider.name) or not provider.can_run(product, card):
            continue
        if name or provider.should_run(product, card):
            recipe = Recipe(outline.steps[:at], outline.scratch_bytes)
            add_bounded(partial(_add_steps, provider, card), whole, recipe, provider.takes_windows)
            recipe.steps += outline.steps[at + 1 :]
            yield Candidate(recipe, partial(provider.table, problem=product, card=card))


def _add_steps(provider: Provider, card: Card, problem: Problem, recipe: Recipe) -> None:
    provider.add_steps(problem, card, recipe)


def _offers(routes: Iterable[Candidate]) -> Iterator[tuple[Recipe, list[Table], Algo]]:
    """Those that have an algorithm, with each product step's table and the default."""
    for recipe, table_for in routes:
        tables = [table_for(step) for step in recipe.steps if isinstance(step, ProviderStep)]
        default = next(tables[0].suggestions(), None)
        if default and all(next(table.suggestions(), None) for table in tables[1:]):
            yield recipe, tables, default


def build(operation: Operation, problem: Any, algo: Algo | None = None) -> Plan:
    """The plan with `algo`, or else with the default algorithm. It compiles nothing yet."""
    if algo is not None and not isinstance(algo, Algo):
        raise ArgumentError(f"algo is {algo!r}; pass one of plan(...).algorithms().")
    card, recipe = _runtime.card(problem.device), operation.outline(problem)
    products: list[tuple[Algo, Bindable]] = []
    if any(isinstance(step, Multiply) for step in recipe.steps):
        recipe, products = _product(recipe, card, algo, problem)
    chosen = products[0][0] if products else None
    launches: list[Bindable] = []
    for step in recipe.steps:
        if isinstance(step, ProviderStep):
            launches.append(products.pop(0)[1])
        else:
            launches.append(launch_for(step, products[0][0] if products else None))
    return Plan(operation, problem, tuple(recipe.steps), recipe.scratch_bytes, chosen, launches)


def _product(
    outline: Recipe, card: Card, algo: Algo | None, problem: object
) -> tuple[Recipe, list[tuple[Algo, Bindable]]]:
    """The first candidate that can be taken, and the algorithms and launches of its provider."""
    routes = candidates(outline, card, algo and algo.provider)
    for recipe, (first, *others), default in _offers(routes):
        try:
            chosen, launch = first.launch(algo or default)
            return recipe, [(chosen, launch), *(_like(table, chosen) for table in others)]
        except ArgumentError as reason:
            raise ArgumentError(f"{algo or default} does not fit {problem}: {reason}.") from None
    if algo is None:
        advice = "Try another dtype or a newer cuBLAS"
        raise NotSupportedError(f"There is no algorithm for {problem} on {card.name}. {advice}.")
    needs = {x.name: f"{x.name} needs {x.needs}" for x in _providers.PROVIDERS}
    lack = needs.get(algo.provider, f"the providers are {', '.join(needs)}")
    raise ArgumentError(f"{algo} does not fit {problem}: {lack}.")


def _like(table: Table, algo: Algo) -> tuple[Algo, Bindable]:
    """A later part of a product takes the first one's algorithm where that fits."""
    try:
        return table.launch(algo)
    except ArgumentError:
        return table.launch(next(table.suggestions()))
