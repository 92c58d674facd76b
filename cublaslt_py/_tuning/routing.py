"""The routing that experts are tuned with: each token chooses distinct ones, all as likely."""

import math

import numpy as np
from numpy.typing import NDArray

from .._model.experts import ExpertProblem
from .._model.strided import Strided, ceil_div
from .._operations.experts.reference import experts_of

_MOST_SHUFFLED = 1 << 22  # tokens times experts; further tokens repeat the first ones' choices
_DEVIATIONS = 6  # from its mean, beyond which an expert's rows never lie


class Routing:
    """One draw, in `turns` that do equal work and have no expert in common."""

    def __init__(self, problem: ExpertProblem) -> None:
        self.problem, random = problem, np.random.default_rng(0)
        width = max(problem.experts, problem.choices)
        tokens = min(problem.m, ceil_div(_MOST_SHUFFLED, width))
        shuffled = random.permuted(np.tile(np.arange(width), (tokens, 1)), axis=1)
        drawn = shuffled[:, : problem.choices] % problem.experts
        indices = problem.indices
        axes = zip(np.indices(indices.shape, sparse=True), indices.strides, strict=True)
        self._places = indices.reach[0] + sum(index * step for index, step in axes)
        stored = self._stored(np.resize(drawn, (problem.m, problem.choices)))
        # The first turn's experts, (T, S). Read back, since elements may share their memory.
        self.chosen = experts_of(problem, stored[self._places])
        self._used = np.unique(self.chosen)
        self.experts_read = len(self._used)
        self.turns = problem.experts // self.experts_read

    def memory(self, turn: int) -> NDArray[np.integer]:
        """The indices of a turn, from their lowest element on."""
        experts, used = np.arange(self.problem.experts), self._used
        order = np.concatenate([used, np.setdiff1d(experts, used)])
        renamed = np.empty_like(order)
        renamed[order] = np.roll(order, -turn * len(used))
        return self._stored(renamed[self.chosen])

    def share(self, array: Strided) -> float:
        """How much of one of the problem's arrays a call reads or writes."""
        problem = self.problem
        grids = (grid.values for name, grid in problem.grids.items() if name != "scale_a")
        by_expert = array in (problem.b, problem.bias, problem.dq_scale, *grids)
        return self.experts_read / problem.experts if by_expert else 1

    def edges(self) -> NDArray[np.int64]:
        """The first and the last token of the lowest and of the highest expert."""
        ends = (np.nonzero(self.chosen == expert)[0][[0, -1]] for expert in self._used[[0, -1]])
        return np.concatenate(list(ends))

    def _stored(self, chosen: NDArray[np.int64]) -> NDArray[np.integer]:
        problem, indices = self.problem, self.problem.indices
        if problem.grouped:
            chosen = np.bincount(chosen.ravel(), minlength=problem.experts).cumsum()
        memory = np.zeros(indices.reach[1], indices.dtype.numpy)
        memory[self._places] = chosen.reshape(indices.shape)
        return memory


def expected_tiles(problem: ExpertProblem, tokens: int, height: int) -> float:
    """How many tiles of that height one expert's rows fill, on average over the draws."""
    chance = problem.choices / problem.experts
    if chance >= 1:
        return ceil_div(math.ceil(tokens * chance), height)
    mean = tokens * chance
    reach = _DEVIATIONS * (math.sqrt(mean) + 1)
    rows = np.arange(max(int(mean - reach), 0), min(int(mean + reach), tokens) + 1)
    # The binomial distribution, from the ratios of neighbouring terms.
    steps = np.log((tokens - rows[:-1]) / rows[1:] * chance / (1 - chance))
    logs = np.concatenate([[0], steps.cumsum()])
    return float(np.average(-(-rows // height), weights=np.exp(logs - logs.max())))
