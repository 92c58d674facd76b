"""A problem's steps, bound to a device: algorithms chosen, kernels loaded, ready to launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _native, _runtime
from .._algorithms.algo import Algo, Prune
from .._algorithms.cublaslt import CublasProvider
from .._algorithms.decode import DecodeProvider
from .._errors import ArgumentError, NotSupportedError
from .._kernels.launches import launch_for
from .planner import plan_steps
from .problem import Problem
from .steps import Decode, Gemm, Recipe, Step

Provider = CublasProvider | DecodeProvider


class Result(NamedTuple):
    """How the warm call makes one result: allocate(), and after the launch wrap(array, stream)."""

    allocate: Callable[[], Any]
    wrap: Callable[[_native.Array, int | None], Any] | None = None


class Plan:
    """What `matmul` would do for one signature of arguments."""

    def __init__(
        self,
        problem: Problem,
        recipe: Recipe,
        algo: Algo | None = None,
        program: _native.Program | None = None,
    ) -> None:
        self.problem = problem
        self.steps: tuple[Step, ...] = tuple(recipe.steps)
        self.scratch_bytes = recipe.scratch_bytes
        self.algo = algo  # None where nothing is multiplied on a GPU
        self._program = program
        self._results: list[Result] = []
        self._reusable = True

    def __repr__(self) -> str:
        head = f"Plan({self.problem}, algo={self.algo}, scratch_bytes={self.scratch_bytes})"
        return "\n  ".join([head, *map(repr, self.steps)])

    def algorithms(self) -> list[Algo]:
        """The valid algorithms for this problem, this plan's own first."""
        return self._pruned_algorithms(lambda outlines: outlines)

    def _pruned_algorithms(self, prune: Prune) -> list[Algo]:
        return self._listed(lambda provider: provider.algorithms(prune))

    def _suggestions(self) -> list[Algo]:
        return self._listed(lambda provider: provider.suggestions())

    def _with(self, algo: Algo) -> Plan:
        return build(self.problem, algo)

    def _listed(self, ask: Callable[[Provider], list[Algo]]) -> list[Algo]:
        if self.algo is None:
            return []
        found = [self.algo]
        for name in ("cublaslt", "decode"):
            if route := next(_routes(self.problem, name), None):
                found += ask(route[1])
        return list(dict.fromkeys(found))


def build(problem: Problem, algo: Algo | None = None) -> Plan:
    """The plan with `algo`, or else with the default algorithm."""
    assert problem.device is not None
    if algo is not None and not isinstance(algo, Algo):
        raise ArgumentError(f"algo is {algo!r}; pass one of plan(...).algorithms().")
    _runtime.start()
    with _native.DeviceScope(problem.device):
        if problem.k == 0 or problem.out.size == 0:
            recipe = plan_steps(problem, _runtime.card(problem.device))
            return Plan(problem, recipe, None, bind(recipe, problem.device))
        for recipe, provider, default in _routes(problem, algo and algo.provider):
            try:
                chosen, launch = provider.launch(algo or default)
            except ArgumentError as reason:
                raise ArgumentError(f"{algo} does not fit {problem}: {reason}.") from None
            program = bind(recipe, problem.device, (provider.step, launch), chosen)
            return Plan(problem, recipe, chosen, program)
    if algo is not None:
        raise ArgumentError(
            f"{algo} does not fit {problem}: its provider cannot take this problem. The decode "
            "kernel needs few rows, no batch_invariant, and aligned weights stored (N, K)."
        )
    wanted = "batch-invariant algorithm" if problem.batch_invariant else "algorithm"
    raise NotSupportedError(
        f"cuBLASLt has no {wanted} for {problem} on {_runtime.card(problem.device).name}. "
        "Try another dtype or a newer cuBLAS."
    )


def bind(
    recipe: Recipe,
    device: int,
    first_product: tuple[Step, _native.GemmLaunch | _native.KernelLaunch] | None = None,
    algo: Algo | None = None,
) -> _native.Program:
    launches = []
    for step in recipe.steps:
        if first_product and step is first_product[0]:
            launches.append(first_product[1])
        elif isinstance(step, Gemm) and algo:  # a further batch, which differs only in address
            launches.append(CublasProvider(step, device).launch(algo)[1])
        else:
            launches.append(launch_for(step).bound(device))
    return _native.Program(launches, recipe.scratch_bytes)


def _routes(problem: Problem, provider_name: str | None) -> Iterator[tuple[Recipe, Provider, Algo]]:
    """The recipes that can run, best first, each with its provider and default algorithm."""
    assert problem.device is not None
    card = _runtime.card(problem.device)
    decode = None if provider_name is None else provider_name == "decode"
    # A fallback would make the route depend on M.
    for cautious in (False,) if problem.batch_invariant else (False, True):
        recipe = plan_steps(problem, card, decode, cautious)
        step = next(step for step in recipe.steps if isinstance(step, Gemm | Decode))
        provider: Provider = (
            DecodeProvider(step, problem.device)
            if isinstance(step, Decode)
            else CublasProvider(step, problem.device, problem.batch_invariant)
        )
        if provider_name in (None, provider.name) and (default := provider.default()):
            yield recipe, provider, default
