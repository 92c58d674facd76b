"""A model of the tile kernel's time, for all of a form's settings at once."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._model.dtypes import FP4, FP8
from .form import Form
from .settings import settings_for

Array = NDArray[np.float64]

_USABLE_BY_LARGE_CLUSTERS = 0.88  # of the multiprocessors; pairs are always at hand


class Costs(NamedTuple):
    """In cycles, as `benchmarks/fit.py` finds them from times on an H200."""

    # Of a multiprocessor, for a tile of 64 weight rows.
    product: float = 0.5  # a token in a wgmma
    operand: float = 8  # a wgmma's weights, from shared memory
    integer: float = 2.0  # decoding a column
    fp8: float = 2.81
    fp4: float = 2.4
    factors: float = 10  # a word, for a span
    scaled_sum: float = 0.5  # a token, for a span
    token_scale: float = 0.8
    stored: float = 16  # a token
    staged: float = 16  # the same in a persistent block
    added: float = 1.82  # and more in a split
    # Of a multiprocessor, for a byte.
    cached_byte: float = 0.012
    shared_saving: float = 0.25
    streamed_byte: float = 0.062  # with all of them reading
    lone_byte: float = 0.0105  # of weights, with few reading
    # Waits that another group's work can hide.
    own_product: float = 0.3
    own_decoding: float = 0.424
    own_scaling: float = 1
    chunk: float = 62.6
    step: float = 101.0
    span: float = 33.0
    copy: float = 1070.0  # over the stages
    factor_read: float = 105.0
    # Once.
    tile: float = 400.0
    split: float = 521.0
    part: float = 252.0
    cluster: float = 672.0
    persistence: float = 259.0
    launch: float = 816.0
    crowding: float = 600.0  # for a block that could have others beside it
    piling: float = 0.1
    # The power of the norm in which things that run at once add up.
    work_power: float = 1.9
    memory_power: float = 5.9


@functools.cache
def _per_step(form: Form, cost: Costs) -> tuple[Array, ...]:
    """The settings as columns, and what a step takes of a multiprocessor, or else waits for."""
    rows = [(*x, x.memory(form)[0], x.chunk(form)) for x in settings_for(form).values()]
    tokens, groups, tiles, step, blocks, split, share, persistent, stages, chunk = np.array(rows, float).T.copy()
    count, wgmmas, spans = groups * tiles, step * form.x.bits / 256, np.maximum(step / form.span, 1)
    decoding = cost.fp4 if form.weights is FP4 else cost.fp8 if form.weights in FP8 else cost.integer
    products = count * wgmmas * tokens * cost.product
    operands = count * step * decoding if form.decodes else count * wgmmas * cost.operand
    operands += count * spans * form.row_words * cost.factors
    scaling = count * spans * tokens * (cost.scaled_sum + cost.token_scale * form.scales_tokens) * form.scales_sums
    x_bytes, weight_bytes = step * tokens * form.x.bits / 8, step * count * 8 * form.weights.bits
    loads = (x_bytes * (1 - cost.shared_saving * (share - 1)) + weight_bytes) * cost.cached_byte
    work = _norm(cost.work_power, products, operands, loads) + scaling
    own = (cost.own_product * products + cost.own_decoding * operands + cost.own_scaling * scaling) / groups
    own += cost.step + cost.chunk * step / chunk + cost.span * spans * tiles * form.scales_sums
    waits = _norm(4, own, cost.copy / stages, cost.factor_read * bool(form.row_words))
    ending = tokens * count * (np.where(persistent, cost.staged, cost.stored) + cost.added * (split > 1) / split**0.5)
    starting = cost.tile + cost.split * (split > 1) + cost.part * split + cost.cluster * (share - 1)
    starting += cost.persistence * persistent + cost.crowding / blocks
    return tokens, 64 * count * share, step, blocks, split, share, persistent, work, waits, ending, starting, weight_bytes


def cycles(form: Form, m: int, n: int, k: int, batches: int, multiprocessors: int, cost: Costs = Costs()) -> Array:
    tokens, rows, step, blocks, split, share, persistent, work, waits, ending, starting, weight_bytes = _per_step(form, cost)
    down = np.ceil(m / tokens)
    items = down * np.ceil(n / rows) * share * split * batches
    usable = multiprocessors * np.where(split > 2, _USABLE_BY_LARGE_CLUSTERS, 1)
    waves = np.ceil(items / (usable * blocks))
    each = np.maximum(np.ceil(items / multiprocessors), waves)
    each += (waves * blocks - each) * (split > 1) * cost.piling
    steps = np.ceil(np.ceil(k / step) / split)
    running = steps * _norm(4, each * work, waves * waits, each * weight_bytes * cost.lone_byte / down)
    streaming = batches * k * n * form.weights.bits / 8 * cost.streamed_byte / multiprocessors
    return _norm(cost.memory_power, running, streaming) + np.sqrt(each * waves) * ending + np.where(persistent, 1, waves) * starting + cost.launch


def _norm(power: float, *parts: Array | float) -> Array:
    return sum(part**power for part in parts) ** (1 / power)
