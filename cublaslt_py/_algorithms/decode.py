"""The decode kernel as a provider of algorithms."""

import itertools
from math import inf

from .. import _native, _runtime
from .._errors import ArgumentError
from .._kernels.launches import DecodeSettings, decode_launch
from .._planning.steps import Decode
from .._planning.strided import ceil_div, round_up
from .algo import Algo, Prune


def _algo(settings: DecodeSettings) -> Algo:
    return Algo(
        "decode",
        tile=f"{16 * settings.tiles}x{8 * settings.token_tiles}",
        stages=str(settings.stages),
        split_k=settings.warps,
        custom=settings.prefetch_bytes,
    )


_STEP_BYTES = 64  # of a weight row
_SHARED_SUMS = 96  # tiles x token tiles x warps whose sums fill a block's 48 KiB
_GRID = itertools.product((1, 2, 3, 4), (1, 2, 4), (4, 8, 16), (1, 2, 4), (512, 2048))
_SETTINGS = {
    _algo(s): s
    for s in map(DecodeSettings._make, _GRID)
    if s.tiles * s.stages <= 8 and s.tiles * s.token_tiles * s.warps <= _SHARED_SUMS
}

# Tiles, token tiles, warps and stages, as measured on Hopper. The key is the bits of x and of the
# weights, and the most rows of x. An entry holds up to a load, which is the number of 16 x 16 tiles
# of the result for each multiprocessor. Mostly, the winner has as many reads under way as still
# lets all blocks run at once.
_Entries = dict[float, tuple[int, int, int, int]]
_FASTEST: dict[tuple[int, int, int], _Entries] = {
    (16, 16, 8): {
        1: (1, 1, 16, 4),
        1.5: (1, 1, 8, 4),
        2: (2, 1, 16, 4),
        3: (1, 1, 16, 1),
        inf: (1, 1, 8, 4),
    },
    (16, 16, 16): {1: (1, 2, 16, 4), 2: (1, 2, 8, 4), 3: (3, 2, 8, 2), inf: (1, 2, 4, 4)},
    (8, 8, 8): {1: (1, 1, 16, 4), 2: (1, 1, 16, 2), 3: (1, 1, 16, 1), inf: (1, 1, 8, 2)},
    (8, 8, 16): {1: (1, 2, 16, 4), 2: (1, 2, 8, 4), 10: (1, 2, 16, 1), inf: (1, 2, 4, 4)},
    (16, 8, 8): {1: (1, 1, 16, 4), 2: (1, 1, 8, 4), 3: (1, 1, 16, 1), inf: (1, 1, 8, 2)},
    (16, 8, 16): {1: (1, 2, 16, 4), 2: (1, 2, 16, 1), 3: (1, 2, 8, 2), inf: (2, 2, 8, 1)},
    (16, 4, 8): {1: (1, 1, 16, 2), 2: (1, 1, 16, 1), 3: (1, 1, 8, 2), inf: (2, 1, 8, 1)},
    (16, 4, 16): {1: (1, 2, 8, 4), 2: (2, 2, 16, 1), 3: (3, 2, 16, 1), inf: (4, 2, 4, 1)},
}
_MORE_ROWS: _Entries = {1: (1, 2, 16, 2), 2: (2, 2, 8, 2), 4: (1, 4, 8, 2), inf: (2, 4, 4, 2)}


class DecodeProvider:
    name = "decode"

    def __init__(self, step: Decode, device: int) -> None:
        self.step, self.device = step, device

    def default(self) -> Algo:
        x, weights = self.step.a, self.step.b
        result_tiles = ceil_div(weights.rows, 16) * ceil_div(x.rows, 16)
        load = result_tiles / _runtime.card(self.device).multiprocessors
        entries = _FASTEST.get((x.dtype.bits, weights.dtype.bits, round_up(x.rows, 8)), _MORE_ROWS)
        tiles, token_tiles, warps, stages = entries[min(most for most in entries if most >= load)]
        steps = ceil_div(x.columns * weights.dtype.bits, 8 * _STEP_BYTES)
        while stages > 1 and warps * stages >= 2 * steps:  # or a short K leaves warps idle
            stages //= 2
        prefetch_bytes = 2048 if load <= 1 or (load <= 2 and steps > 128) else 512
        return _algo(DecodeSettings(tiles, token_tiles, warps, stages, prefetch_bytes))

    def suggestions(self) -> list[Algo]:
        return [self.default()]

    def algorithms(self, prune: Prune) -> list[Algo]:
        needed = ceil_div(self.step.a.rows, 8)
        useful = (needed,) if needed <= 2 else (2, 4)
        return [algo for algo, settings in _SETTINGS.items() if settings.token_tiles in useful]

    def launch(self, algo: Algo) -> tuple[Algo, _native.KernelLaunch]:
        if algo not in _SETTINGS:
            raise ArgumentError("the decode kernel has no such setting")
        return algo, decode_launch(self.step, _SETTINGS[algo]).bound(self.device)
