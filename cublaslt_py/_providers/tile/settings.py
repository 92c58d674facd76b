"""How the tile kernel may divide a product and a multiprocessor."""

from typing import NamedTuple

from ..._model.algo import Algo
from ..._model.strided import round_up
from .form import Form

# Of a multiprocessor.
_SHARED_BYTES, _RESERVED_BYTES, _REGISTERS = 228 << 10, 1024, 65536
_PRODUCER_REGISTERS, _MOST_REGISTERS = 40, 232
_MOST_STAGES = 16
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
    chunk_: int = 0
    experiment: int = 0
    prefetch: int = 256
    most_stages: int = _MOST_STAGES

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def staged(self) -> int:
        """The tokens that a persistent block writes at once."""
        return max(x for x in (8, 16, 32) if self.tokens % x == 0 and x * self.tiles <= 32)

    @property
    def registers(self) -> int:
        """A consumer's, once the producer has given up what it can."""
        at_launch = _REGISTERS // (128 * (self.groups + 1) * self.blocks) // 8 * 8
        spare = (at_launch - _PRODUCER_REGISTERS) // self.groups // 8 * 8
        return min(at_launch + spare, _MOST_REGISTERS)

    def chunk(self, form: Form) -> int:
        if not form.decodes:
            return self.step
        roomy = self.spare_registers(form) >= 100 * self.tiles
        return self.chunk_ or (64 if roomy and self.step >= 128 else 32)

    def spare_registers(self, form: Form) -> int:
        return self.registers - self.tiles * self.tokens // 2 * (1 + form.scales_sums)

    def memory(self, form: Form) -> tuple[int, int]:
        """As many stages as fit, or 0, and the shared bytes that they come to. See layout.cuh."""
        stage = self.step * (self.tokens * form.x.bits + self.rows * form.weights.bits) // 8
        spans = max(self.step // form.span, 1)
        for_rows = spans * self.rows * 2 * form.row_words or 8
        factors = round_up(for_rows + (spans * self.tokens * 4 if form.scales_tokens else 8), 16)
        staging = 4 * (self.rows + 4 * self.groups) * (self.staged if self.persistent else self.tokens)
        own = staging if self.persistent else 16
        room = _SHARED_BYTES // self.blocks - _RESERVED_BYTES - own
        stages = min(room // (stage + factors + _BARRIER_BYTES), self.most_stages)
        if not self.persistent and staging > stages * stage:
            stages = 0
        return stages, own + stages * (stage + factors + _BARRIER_BYTES)

    def parameters(self, form: Form) -> dict[str, int]:
        stages, shared_bytes = self.memory(form)
        return {
            "TOKENS": self.tokens,
            "GROUPS": self.groups,
            "TILES": self.tiles,
            "STEP": self.step,
            "STAGES": stages,
            "CHUNK": self.chunk(form),
            "SPAN": min(form.span, self.step),
            "SPLIT": self.split,
            "SHARE": self.share,
            "PERSISTENT": self.persistent,
            "STAGED": self.staged,
            "BLOCKS": self.blocks,
            "REGISTERS": self.registers,
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "SHARED_BYTES": shared_bytes,
            "EXPERIMENT": self.experiment,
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
