"""How the tile kernel's settings rank for experts, whose rows only the device can count."""

import math

import numpy as np

from ..._model.experts import used_experts
from .estimate import Array, Sizes, fields_of
from .form import SWAPPED_TOKENS, Form

_LEAST_BUSY_HEIGHT = 64  # below which the time goes into reading or decoding the weights
# The time for a weight row, by a block's groups and their tiles. Measured on an H100 and an H200.
_SHAPES = ((2, 2), (4, 1), (3, 1), (2, 1), (1, 1))
_TIMES = {
    "reading": (1, 1.005, 1.01, 1.02, 1.05),
    "decoding": (1.005, 1, 1, 1.07, 1.4),
    "busy, decoding": (1.03, 1.01, 1, 1.09, 1.6),
    "busy, scaling sums": (1, 1.05, 1.08, 1.17, 1.7),
    "busy, gathering": (1, 1.02, 1.04, 1.2, 1.6),
    "busy": (1.03, 1.04, 1, 1.07, 1.5),
}


def routed_costs(form: Form, sizes: Sizes) -> Array:
    """In no unit, for `m` rows that choose at random among `batches` experts."""
    tokens, groups, tiles, step, _, _, share, _ = fields_of(form)
    height, down = _tiles_down(form, sizes)
    limit, rows = _limit(form, height), 64 * groups * tiles
    # A busy expert may need a tile more.
    downs = np.array([[down], [down + (height >= _LEAST_BUSY_HEIGHT)]])
    waves = downs * np.ceil(sizes.n / (rows * share)) * share / sizes.multiprocessors
    # In a last wave that leaves some idle, the others get their share of memory's rate.
    waves += (0.3 if limit == "reading" else 0.8) * (np.ceil(waves) - waves)
    cost: Array = waves.mean(0) * rows
    cost *= np.select([(groups == g) & (tiles == t) for g, t in _SHAPES], _TIMES[limit])
    cost *= np.where(share == 1, 1, 0.98 if limit == "busy" and sizes.k > 2048 else 1.05)
    if form.decodes:
        cost *= 1 + 0.1 * abs(np.log2(step / (128 if height >= _LEAST_BUSY_HEIGHT else 256)))
    cost *= 1 + 0.3 * (tokens != height) + 0.3 * abs(np.log(tokens / height))
    return cost


def _tiles_down(form: Form, sizes: Sizes) -> tuple[float, float]:
    """The height that gives a busy expert the fewest tiles, and how many all experts then have."""
    each, heights = sizes.m / sizes.batches, fields_of(form).tokens
    busy = each + 2 * math.sqrt(each)
    highest = 96 if form.scales_sums else 160  # or a tile has too few weight rows
    if busy > 512 and _limit(form, highest) == "busy" and not form.gated:
        highest = 256  # whose results leave the narrower tiles no more stages
    count = math.ceil(busy / highest)
    height = min(heights[heights >= busy / count], default=heights.max())
    if form.may_swap and (each >= 224 or highest < busy <= SWAPPED_TOKENS):  # which waste little
        height, count = SWAPPED_TOKENS, math.ceil(busy / SWAPPED_TOKENS)
    return height, used_experts(sizes.batches, each) * min(count, max(each / height + 0.5, 1))


def _limit(form: Form, height: float) -> str:
    if height < _LEAST_BUSY_HEIGHT:
        return "decoding" if form.decodes else "reading"
    if form.decodes or form.scales_sums:
        return "busy, decoding" if form.decodes else "busy, scaling sums"
    return "busy, gathering" if form.gathers else "busy"
