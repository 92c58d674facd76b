"""How the tile kernel may divide a product and a multiprocessor."""

import functools
import itertools
from typing import NamedTuple

from ..._model.algo import Algo
from ..._model.dtypes import INT8
from ..._model.strided import round_up
from .form import SWAPPED_GROUPS, SWAPPED_TILES, SWAPPED_TOKENS, Form

_TOKENS = (8, 16, 32, 48, 64, 80, 88, 96, 112, 128, 160, 176, 192, 224, 256)
# Groups, their tiles, and blocks to a multiprocessor.
_SHAPES = ((1, 1, 1), (1, 1, 2), (2, 1, 1), (2, 1, 2), (2, 2, 1), (3, 1, 1), (4, 1, 1))
# Split, share, and whether blocks are persistent.
_CLUSTERS = (*((split, 1, False) for split in (1, 2, 3, 4, 6, 8)), (1, 1, True), (1, 2, True))
_ROUTED_TOKENS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256)

# Of a multiprocessor.
_SHARED_BYTES, _RESERVED_BYTES, _REGISTERS = 228 << 10, 1024, 65536
_MOST_REGISTERS = 232
_BUSY_REGISTERS = 30  # for addresses and counters
_LEAST_STAGES, _MOST_STAGES = 3, 16
_BARRIER_BYTES = 16  # for a stage


class Settings(NamedTuple):
    tokens: int  # rows of x in a block's tile
    groups: int  # of four consumer warps
    tiles: int  # of 64 weight rows, for each group
    step: int  # the part of K in a stage
    blocks: int = 1  # that fit a multiprocessor
    split: int = 1  # blocks that share a tile's K
    share: int = 1  # blocks that share their tokens
    persistent: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def launch_registers(self) -> int:
        return _REGISTERS // (128 * (self.groups + 1) * self.blocks) // 8 * 8

    def swaps(self, form: Form) -> bool:
        """Otherwise this tile's sums and its tokens' scales would not fit in registers."""
        shape = self.tokens, self.groups, self.tiles
        return form.may_swap and shape == (SWAPPED_TOKENS, SWAPPED_GROUPS, SWAPPED_TILES)

    def heights(self, form: Form) -> range:
        """The numbers of tokens that a tile can be multiplied for. Each has its own code."""
        unit = min(self.tokens, 16 if self.tokens < 192 else 32) if form.routed else self.tokens
        unit = 64 if self.swaps(form) else unit
        return range(unit, self.tokens + 1, unit)

    def producer_registers(self, form: Form) -> int:
        """A warp holds all of a stage's scales while it waits, and the rows that it gathers."""
        for_rows = (32 if self.tokens > 144 else 16) * form.gathers
        return (72 if self.rows * self.step >= 4096 * form.span else 40) + for_rows

    def registers(self, form: Form) -> int:
        """A consumer's, once the producer has given up what it can."""
        spare = (self.launch_registers - self.producer_registers(form)) // self.groups // 8 * 8
        return min(self.launch_registers + spare, _MOST_REGISTERS)

    def together(self, form: Form) -> int:
        """The tiles that a group multiplies at once."""
        return 1 if form.scales_sums else self.tiles

    def chunk(self, form: Form) -> int:
        if not form.decodes:
            return self.step
        roomy = self.spare_registers(form) >= 100 * self.together(form)
        return 64 if roomy and self.step >= 128 else 32

    def spare_registers(self, form: Form) -> int:
        return self.registers(form) - (self.tiles + form.scales_sums) * self.tokens // 2

    def fits(self, form: Form) -> bool:
        """In a multiprocessor, with registers enough that no wgmma waits for the one before."""
        copies = 3 if form.weights.bits == 4 else 4
        decoding = self.chunk(form) // 4 * self.together(form) * copies
        token_scales = self.tokens // 4 * form.scales_tokens * (not self.swaps(form))
        needed = _BUSY_REGISTERS + decoding * form.decodes + token_scales
        return (
            self.spare_registers(form) >= needed
            and (form.x is not INT8 or self.tokens % 16 == 0 or self.tokens == 8)  # wgmma's sizes
            and self.tokens % (8 * self.share) == 0  # each block's part starts a swizzle pattern
            and self.tokens // 2 + _BUSY_REGISTERS <= self.launch_registers
            and (self.persistent or not form.routed)
            and (self.share == 1 or not form.gathers)
            and self.memory(form)[0] >= _LEAST_STAGES
        )

    def memory(self, form: Form) -> tuple[int, int]:
        """As many stages as fit, or 0, and the shared bytes that they come to. See layout.cuh."""
        stage = self.step * (self.tokens * form.x.bits + self.rows * form.weights.bits) // 8
        spans = max(self.step // form.span, 1)
        for_rows = spans * (1 + form.repeats) * self.rows * 2 * form.row_words or 8
        factors = round_up(for_rows + 4 * (spans * self.tokens * form.scales_tokens or 1) + 4, 16)
        staging = 4 * (self.rows + 4 * self.groups) * self.tokens
        results = self.rows // (1 + form.gated) * self.tokens * form.out_bytes
        out_rows = 4 * self.groups * self.tokens if form.scatters else 16
        own = (results if self.persistent else 16) + out_rows
        room = _SHARED_BYTES // self.blocks - _RESERVED_BYTES - own
        stages = min(room // (stage + factors + _BARRIER_BYTES), _MOST_STAGES)
        if not self.persistent and staging > stages * stage:
            stages = 0
        return stages, own + stages * (stage + factors + _BARRIER_BYTES)

    def parameters(self, form: Form) -> dict[str, int]:
        stages, shared_bytes = self.memory(form)
        return {
            "TOKENS": self.tokens,
            "UNIT": self.heights(form).step,
            "GATHERS": form.gathers,
            "SWAPPED": self.swaps(form),
            "GROUPS": self.groups,
            "TILES": self.tiles,
            "STEP": self.step,
            "STAGES": stages,
            "CHUNK": self.chunk(form),
            "SPAN": min(form.span, self.step),
            "SPLIT": self.split,
            "SHARE": self.share,
            "PERSISTENT": self.persistent,
            "BLOCKS": self.blocks,
            "REGISTERS": self.registers(form),
            "PRODUCER_REGISTERS": self.producer_registers(form),
            "SHARED_BYTES": shared_bytes,
        }

    @property
    def algo(self) -> Algo:
        return Algo(
            "tile",
            tile=f"{self.rows}x{self.tokens}",
            stages=str(self.step),
            cluster=f"{self.share}x1",
            split_k=self.split,
            swizzle=int(self.persistent),
            custom=self.blocks,
            inner_shape=self.groups,
        )


@functools.cache
def settings_for(form: Form) -> dict[Algo, Settings]:
    steps = [form.line]
    if form.decodes:
        steps = [64] * (not form.scales_sums) + [128] + [256] * (form.weights.bits == 4)
    grid = itertools.product(_ROUTED_TOKENS if form.routed else _TOKENS, _SHAPES, steps, _CLUSTERS)
    settings = (Settings(n, g, t, step, b, *cluster) for n, (g, t, b), step, cluster in grid)
    return {x.algo: x for x in settings if x.fits(form) and _ever_wins(x, form)}


def _ever_wins(settings: Settings, form: Form) -> bool:
    needs_room = settings.tokens >= 128 and (settings.groups, settings.tiles) == (2, 1)
    needless_short_step = form.decodes and settings.step == 64 and not needs_room
    cramped = settings.blocks > 1 and (settings.persistent or settings.tokens > 128)
    scatters_much = form.by_columns and not settings.persistent and settings.split == 1
    return not (needless_short_step or cramped or scatters_much)
