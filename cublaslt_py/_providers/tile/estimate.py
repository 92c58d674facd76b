"""A model of the tile kernel's time, for all of a form's settings at once."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .form import Form
from .settings import settings_for

Array = NDArray[np.float64]


@functools.cache
def _columns(form: Form) -> Array:
    return np.array([(*x, x.memory(form)[0]) for x in settings_for(form).values()], float).T.copy()


def cycles(form: Form, m: int, n: int, k: int, batches: int, multiprocessors: int) -> Array:
    tokens, groups, tiles, step, blocks, split, share, persistent, stages = _columns(form)
    count = groups * tiles
    items = np.ceil(m / tokens) * np.ceil(n / (64 * count * share)) * share * split * batches
    each = np.ceil(items / np.where(split > 2, 0.91 * multiprocessors, multiprocessors))
    resident = np.minimum(each, blocks)
    steps = np.ceil(np.ceil(k / step) / split)
    least = 12 if form.decodes else 16 + tokens / 4
    tensor = count * step * form.x.bits / 256 * np.maximum(tokens / 2, least)
    issue = count * (step * 1.5 * form.decodes + tokens * form.scales_sums)
    loads = step * (tokens * form.x.bits * (1 + 1 / share) / 2 + 64 * count * form.weights.bits) / 8 / 40
    alone = (tensor + issue) / groups + 60
    per_step = (resident**4 * (tensor**4 + issue**4 + loads**4) + alone**4 + (1200 / stages) ** 4) ** 0.25
    ending = tokens * count * (4 + 4 * (split > 1)) + 600 * (split > 1)
    busy = each / resident * (steps * per_step + ending * (1 + 0.3 * persistent) + 1200 * (1 - persistent)) + 1400 * persistent + 700 * (share - 1)
    memory = batches * k * (m * form.x.bits + n * form.weights.bits) / 8 / 2400
    return (busy**4 + memory**4) ** 0.25 + 2000
