"""A rough model of a tiled kernel's time. It only decides what is worth timing, and how soon."""

import dataclasses
import heapq
import math

from ..._model.algo import Algo, sides

# Per multiprocessor and clock cycle, for 16-bit operands on tensor cores.
PRODUCTS = 2048
LOADED_VALUES = 26  # from the L2
STREAMED_VALUES = 7  # from memory, with every multiprocessor reading
STORED_VALUES = 16
# In cycles.
WAVE_START = 1500
REDUCTION_START = 5000
# Pairs of multiprocessors are always at hand. Larger clusters leave some idle.
LARGE_CLUSTER_LOSS = 1.08
# Pairs of a tile and a split kept for an algorithm id: one that the heuristic suggests, and others.
TILINGS_KEPT, UNFAVOURED_TILINGS_KEPT = 200, 8


@dataclasses.dataclass(frozen=True)
class Workload:
    m: int
    n: int
    k: int
    batches: int
    multiprocessors: int

    def likeliest(self, tilings: list[Algo], favoured: bool) -> list[Algo]:
        """Listing every variant of every tile would take longer than tuning may."""
        kept = TILINGS_KEPT if favoured else UNFAVOURED_TILINGS_KEPT
        return heapq.nsmallest(kept, tilings, key=lambda tiling: self.cycles(tiling) or 0)

    def cycles(self, algo: Algo) -> float | None:
        """Counts padding, part-filled waves, loads and split-K. None where it cannot say."""
        tile = sides(algo.tile)
        if tile is None:
            return None
        wide, tall = tile
        across, down = sides(algo.cluster) or (1, 1)
        splits = max(algo.split_k, 1)
        clusters = math.ceil(self.n / (wide * across)) * math.ceil(self.m / (tall * down))
        at_once = max(self.multiprocessors // (across * down), 1)
        waves = math.ceil(clusters * splits * self.batches / at_once)

        # The blocks of a cluster share their loads, but each still has to take them in.
        loads = (wide / down + tall / across + wide + tall) / 2 / LOADED_VALUES
        per_k = _overlapped(wide * tall / PRODUCTS, loads)
        tiles = waves * (self.k / splits * per_k + wide * tall / STORED_VALUES + WAVE_START)
        if across * down > 2:
            tiles *= LARGE_CLUSTER_LOSS
        share = self.batches / self.multiprocessors
        total = _overlapped(tiles, share * (self.m + self.n) * self.k / STREAMED_VALUES)
        if splits > 1:
            total += REDUCTION_START + share * 8 * splits * self.m * self.n / LOADED_VALUES
        return total


def _overlapped(first: float, second: float) -> float:
    """Two things that run at once take a little longer than the slower one."""
    return float((first**4 + second**4) ** 0.25)
