"""The decode kernel's step, its settings, and its launch."""

import itertools
from collections.abc import Iterator
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

from ..._errors import ArgumentError
from ..._kernels.launch import Launch, runs_of
from ..._model.algo import Algo
from ..._model.card import Card
from ..._model.dtypes import BFLOAT16, FLOAT16, DType
from ..._model.experts import ExpertProblem, most_tiles, used_experts
from ..._model.problem import GATES, Problem
from ..._model.scales import Scale, is_exact_in_16_bits
from ..._model.steps import ProviderStep
from ..._model.strided import Strided, ceil_div


class Decode(ProviderStep):
    """The whole formula in one launch. Its two scales are the block ones."""


class Plain(Decode):
    """The same without tensor cores."""


class Settings(NamedTuple):
    tiles: int  # of 16 weight rows, in a thread block
    token_tiles: int  # of 8 rows of x
    warps: int
    stages: int  # of loads that each warp makes at once
    prefetch_bytes: int  # of each weight row


def _algo(settings: Settings) -> Algo:
    return Algo(
        "decode",
        tile=f"{16 * settings.tiles}x{8 * settings.token_tiles}",
        stages=str(settings.stages),
        split_k=settings.warps,
        custom=settings.prefetch_bytes,
    )


_SOURCE = Path(__file__).with_name("decode.cu")
_STEP_BYTES = 64  # of a weight row
_SHARED_SUMS = 96  # tiles x token tiles x warps whose sums fill a block's 48 KiB
# Four token tiles are offered only for experts, but tuning files hold them.
_GRID = itertools.product((1, 2, 3, 4), (1, 2, 4), (4, 8, 16), (1, 2, 4), (512, 2048))
_SETTINGS = {
    _algo(s): s
    for s in map(Settings._make, _GRID)
    if s.tiles * s.stages <= 8 and s.tiles * s.token_tiles * s.warps <= _SHARED_SUMS
}
# Experts are known too late for a prefetch, and their list of rows takes some shared memory.
_ROUTED_SETTINGS = {
    _algo(s): s
    for s in (each._replace(prefetch_bytes=0) for each in _SETTINGS.values())
    if s.tiles * s.token_tiles * s.warps < _SHARED_SUMS
}
_PLAIN_SETTINGS = {_algo(s): s for s in (Settings(1, 1, 8, 1, 0), Settings(2, 2, 4, 1, 0))}
_PLAIN_RUN = 4  # values

# Tiles, token tiles, warps and stages, as measured on Hopper. The key is the bits of x and of the
# weights, and the most rows of x. Each holds up to a load, which is the number of 16 x 16 tiles of
# the result for each multiprocessor. Mostly, the winner has as many reads under way as still lets
# all blocks run at once.
_ByLoad = dict[float, tuple[int, int, int, int]]
_FASTEST: dict[tuple[int, int, int], _ByLoad] = {
    (16, 16, 8): {
        1: (1, 1, 16, 4),
        1.5: (1, 1, 8, 4),
        2: (2, 1, 16, 4),
        3: (1, 1, 16, 1),
        inf: (1, 1, 8, 4),
    },
    (16, 16, 16): {1: (1, 2, 16, 4), 2: (1, 2, 8, 4), inf: (1, 2, 4, 4)},
    (8, 8, 8): {1: (1, 1, 16, 4), 2: (1, 1, 16, 2), 3: (1, 1, 16, 1), inf: (1, 1, 8, 2)},
    (16, 8, 8): {1: (1, 1, 16, 4), 2: (1, 1, 8, 4), 3: (1, 1, 16, 1), inf: (1, 1, 8, 2)},
    (16, 8, 16): {1: (1, 2, 16, 4), 2: (1, 2, 16, 1), 3: (1, 2, 8, 2), inf: (2, 2, 8, 1)},
    (16, 4, 8): {1: (1, 1, 16, 2), 2: (1, 1, 16, 1), 3: (1, 1, 8, 2), inf: (2, 1, 8, 1)},
}
# Where the tile kernel is faster, on all but tiny products.
_ELSEWHERE: _ByLoad = {inf: (1, 2, 8, 4)}
# For experts with up to 6 rows each. The key ends with whether the scales have small blocks.
_FOR_EXPERTS: dict[tuple[int, int, bool], _ByLoad] = {
    (16, 16, False): {4: (2, 1, 8, 4), 6: (2, 1, 8, 2), 8: (2, 1, 4, 4), inf: (1, 1, 8, 4)},
    (16, 8, False): {4: (2, 1, 8, 4), 8: (2, 1, 4, 4), inf: (2, 1, 4, 2)},
    (8, 8, False): {
        4: (2, 1, 8, 2),
        8: (2, 1, 4, 4),
        16: (4, 1, 4, 1),
        32: (2, 1, 4, 1),
        64: (2, 1, 4, 4),
        inf: (2, 1, 4, 1),
    },
    (16, 4, False): {2: (1, 1, 16, 2), 4: (2, 1, 8, 2), 8: (2, 1, 4, 2), inf: (4, 1, 4, 1)},
    (16, 4, True): {4: (1, 1, 8, 1), 6: (1, 1, 4, 2), 32: (1, 1, 4, 1), inf: (2, 1, 4, 1)},
}


def _at_load(by_load: _ByLoad, load: float) -> tuple[int, int, int, int]:
    return by_load[min(most for most in by_load if most >= load)]


def small_blocks(scale: Scale | None) -> Scale | None:
    """The scale, if the kernel must multiply it into the weights and not into their sums."""
    return scale if scale and scale.block[1] < 128 else None


def half_for(x: Strided, weights: Strided, scale: Scale | None) -> DType:
    """What both operands are dequantized to. Small blocks' scales could overflow float16."""
    fits = x.dtype is not BFLOAT16 and is_exact_in_16_bits(weights, small_blocks(scale), FLOAT16)
    return FLOAT16 if fits else BFLOAT16


class DecodeTable:
    def __init__(self, step: Decode, problem: Problem, card: Card) -> None:
        self.step, self.card, self.invariant = step, card, problem.batch_invariant
        self.token_tiles = 1 if step.a.rows <= 8 else 2
        self.settings = _ROUTED_SETTINGS if step.routes else _SETTINGS
        if isinstance(step, Plain):
            self.settings = _PLAIN_SETTINGS
        self.default = (
            self._for_experts(problem)
            if isinstance(problem, ExpertProblem)
            else self._for_one_weight()
        )

    def suggestions(self) -> Iterator[Algo]:
        yield _algo(self.default)

    def _for_one_weight(self) -> Settings:
        x, weights = self.step.a, self.step.b
        result_tiles = ceil_div(weights.rows, 16) * ceil_div(x.rows, 16)
        load = result_tiles / self.card.multiprocessors
        by_load = _FASTEST.get((x.dtype.bits, weights.dtype.bits, 8 * self.token_tiles), _ELSEWHERE)
        tiles, token_tiles, warps, stages = _at_load(by_load, load)
        steps = ceil_div(x.columns * weights.dtype.bits, 8 * _STEP_BYTES)
        while stages > 1 and warps * stages >= 2 * steps:  # or a short K leaves warps idle
            stages //= 2
        prefetch_bytes = 2048 if load <= 1 or (load <= 2 and steps > 128) else 512
        return Settings(tiles, token_tiles, warps, stages, prefetch_bytes)

    def _for_experts(self, problem: ExpertProblem) -> Settings:
        each, scale = problem.rows_per_expert, self.step.scale_b
        if isinstance(self.step, Plain):
            return list(self.settings.values())[each > 8 or problem.batch_invariant]
        bits = problem.b.dtype.bits
        if each > 6 or problem.batch_invariant:  # K is divided alike for any number of rows
            tiles = 4 if each > 24 or bits < 16 else 2
            return Settings(tiles, 4 if each > 16 else 2, 4, 2 if bits == 16 else 1, 0)
        kind = problem.a.dtype.bits, bits, bool(small_blocks(scale))
        by_load = _FOR_EXPERTS.get(kind, _FOR_EXPERTS[16, 4, True])
        load = used_experts(problem.experts, each) * problem.n / 16 / self.card.multiprocessors
        tiles, _, warps, stages = _at_load(by_load, load)
        steps = ceil_div(problem.k * bits, 8 * _STEP_BYTES)
        while 2 * warps * stages > steps and (warps > 4 or stages > 2):  # or some would idle
            warps, stages = (warps // 2, stages) if warps > 4 else (warps, stages // 2)
        return Settings(tiles, 1, warps, stages, 0)

    def algorithms(self, deadline: float | None) -> list[Algo]:
        if self.step.routes:
            return [algo for algo, x in self.settings.items() if self._sums_alike(x)]
        return [algo for algo, x in self.settings.items() if x.token_tiles == self.token_tiles]

    def _sums_alike(self, x: Settings) -> bool:
        """As the default does, if batch_invariant asks for that."""
        return not self.invariant or (x.warps, x.stages) == (
            self.default.warps,
            self.default.stages,
        )

    def cycles(self, algo: Algo) -> None:
        return None

    def launch(self, algo: Algo) -> tuple[Algo, Launch]:
        step, settings, x, weights = self.step, self.settings.get(algo), self.step.a, self.step.b
        if settings is None:
            raise ArgumentError("the decode kernel has no such setting")
        if not self._sums_alike(settings):
            raise ArgumentError("it divides K unlike the default, and batch_invariant is True")
        launch, plain = Launch(_SOURCE, block=(32 * settings.warps, 1, 1)), isinstance(step, Plain)
        launch.prelude = f'#include "{"plain" if plain else "tensor_cores"}.cuh"'
        launch.words |= {"m": 0, "k": x.columns, "prefetch_bytes": settings.prefetch_bytes}
        for member, array in (("x", x), ("weight", weights)):
            if plain:
                launch.add_matrix(member, array, partial(runs_of, width=_PLAIN_RUN))
            else:
                in_bytes = [step * array.dtype.bits // 8 for step in array.strides]
                launch.add_matrix(member, array.reshaped(array.shape, in_bytes))
        launch.add_scale("block_scale_a", "A_", step.scale_a)
        launch.add_scale("block_scale_b", "B_", step.scale_b)
        launch.add_zero(step.zero_b)
        launch.add_routes(step.routes)
        launch.add_formula(step.terms, step.out)
        launch.compute_for(x.dtype, step.out.dtype)
        launch.parameters |= {
            "Half": half_for(x, weights, step.scale_b).kernel_name,
            "TOKEN_TILES": settings.token_tiles,
            "TILES": settings.tiles,
            "WARPS": settings.warps,
            "STAGES": settings.stages,
            "RUN": _PLAIN_RUN,
        }
        columns = settings.tiles * (8 if step.terms.epilogue in GATES else 16)
        across, experts = ceil_div(step.out.columns, columns), 1
        if step.routes:  # unsorted rows that have no expert make tiles too
            experts = step.routes.experts + bool(step.routes.ids)
        launch.set_rows = partial(_set_rows, across, 8 * settings.token_tiles, experts)
        launch.set_rows(launch, step.out.rows)
        return algo, launch


def _set_rows(across: int, tokens: int, experts: int, launch: Launch, m: int) -> None:
    launch.words["m"] = m
    launch.grid = (across * most_tiles(m, experts, tokens), 1, 1)
