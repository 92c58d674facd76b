"""A model of the tile kernel's time, for all of a form's settings at once."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .form import Form
from .settings import settings_for

Array = NDArray[np.float64]

_USABLE_BY_LARGE_CLUSTERS = 0.88  # of the multiprocessors; pairs are always at hand
_WINDOW_CYCLES = 1.25  # more, for each 128 bytes that the copy engine takes from a window


class Costs(NamedTuple):
    """Mostly in cycles. `benchmarks/fit.py` fits them to choose well on an H200, not one by one."""

    # Of a multiprocessor, for a tile of 64 weight rows.
    product: float = 0.453  # a token in a wgmma
    decoded: float = 2.08  # a column
    factor: float = 15.7  # a word, for a span
    step: float = 46
    stored: float = 18.2  # a token
    added: float = 8.91  # and more in a split
    kept: float = 15  # a token, in the outbox
    lone_stores: float = 2.33  # the share more for single elements, if one group writes them
    # Of a multiprocessor, for a byte.
    cached_byte: float = 0.0147
    streamed_byte: float = 0.049  # with all of them reading
    lone_byte: float = 0.0202  # of weights, with few reading
    short_rows: float = 0.539  # the share more for these two, if a stage takes half a cache line
    shortest_rows: float = 0.795  # and more, for a quarter
    rereading: float = 0.117  # the same, if several blocks read each weight
    # Waits that another group's work can hide.
    own_product: float = 0.469  # the share of its products that a group waits for
    own_decoding: float = 0.544
    scaled_sum: float = 2.3  # a token, for a span
    token_scale: float = 1.06
    chunk: float = 92.4
    copy: float = 788  # over the stages that no consumer holds
    factor_read: float = 130
    # Once.
    tile: float = 1780
    split: float = 277
    part: float = 70.1
    sharing: float = 1410
    next_tile: float = 217  # of a persistent block
    helping: float = 0.643  # how much of a last tile's work is saved by the groups that sit it out
    crowding: float = 991  # for a block that leaves no room for the next kernel's
    late_start: float = 622  # if none of the next kernel's blocks can start early
    piling: float = 0.227  # how far clusters of over two crowd some multiprocessors
    # The power of the norm in which things that run at once add up.
    work_power: float = 1.45
    load_power: float = 7.96
    memory_power: float = 2.09


class Fields(NamedTuple):
    """Of all of a form's settings."""

    tokens: Array
    groups: Array
    tiles: Array
    step: Array
    blocks: Array
    split: Array
    share: Array
    persistent: Array


@functools.cache
def fields_of(form: Form) -> Fields:
    return Fields(*np.array(list(settings_for(form).values()), float).T.copy())


class _Block(NamedTuple):
    """What does not depend on the product's size, for every setting."""

    work: Array  # what a step takes of a multiprocessor
    loads: Array  # and of its path to the L2
    waits: Array  # and how long it takes alone
    weight_bytes: Array
    slowness: Array  # of reading them
    starting: Array
    ending: Array


@functools.cache
def _block(form: Form, cost: Costs) -> _Block:
    tokens, groups, tiles, step, blocks, split, share, persistent = fields_of(form)
    listed = settings_for(form).values()
    stages, chunk = np.array([(x.memory(form)[0], x.chunk(form)) for x in listed]).T
    count, wgmmas, spans = groups * tiles, step * form.x.bits / 256, np.maximum(step / form.span, 1)
    row_bytes = step * form.weights.bits / 8

    products = count * wgmmas * tokens * cost.product
    decoding = count * (step * form.decodes * cost.decoded + spans * form.row_words * cost.factor)
    scaled_sum = form.scales_sums * cost.scaled_sum + form.scales_tokens * cost.token_scale
    scaling = count * spans * tokens * scaled_sum
    own = (cost.own_product * products + cost.own_decoding * decoding + scaling) / groups
    own += cost.chunk * step / chunk

    loads = (step * tokens * form.x.bits / 8 + 64 * count * row_bytes) * cost.cached_byte
    loads += step * form.x.bits / 1024 * tokens / share * _WINDOW_CYCLES * form.windows

    starting = cost.tile + cost.split * (split > 1) + cost.part * split + cost.sharing * (share - 1)
    written = np.where(persistent, cost.kept, cost.stored) + cost.added * (split > 1) / split**0.5
    return _Block(
        work=_norm(cost.work_power, products, decoding) + count * cost.step,
        loads=loads,
        waits=_norm(4, own, cost.copy / (stages - 2), cost.factor_read * bool(form.row_words)),
        weight_bytes=64 * count * row_bytes,
        slowness=1 + cost.short_rows * (row_bytes < 128) + cost.shortest_rows * (row_bytes < 64),
        starting=starting + cost.crowding / blocks,
        ending=tokens * count * written + cost.next_tile * persistent,
    )


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    batches: int
    multiprocessors: int
    width: int  # the elements of out that a thread writes at once


def cycles(form: Form, sizes: Sizes, cost: Costs) -> Array:
    """In the order of `settings_for(form)`."""
    block, (m, n, k, batches, multiprocessors, width) = _block(form, cost), sizes
    tokens, groups, tiles, step, blocks, split, share, persistent = fields_of(form)
    down = np.ceil(m / tokens)
    items = down * np.ceil(n / (64 * groups * tiles * share)) * share * split * batches
    usable = multiprocessors * np.where(split > 2, _USABLE_BY_LARGE_CLUSTERS, 1)
    waves = np.ceil(items / (usable * blocks))
    busiest = np.ceil(items / usable)  # a multiprocessor's blocks
    piling = cost.piling * (split > 2)
    busiest += (waves * blocks - busiest) * piling * np.minimum(items / multiprocessors, 1)
    helpers = np.minimum(multiprocessors // (items - (waves - 1) * multiprocessors).clip(1), groups)
    helpers = np.where(persistent * (waves - 1), helpers, 1)
    busiest -= cost.helping * (1 - np.ceil(groups / helpers) / groups)

    slowness = block.slowness + cost.rereading * (down > 1)
    reading = block.weight_bytes * cost.lone_byte * slowness
    busy = busiest * _norm(cost.load_power, block.work, block.loads, reading)
    running = np.ceil(np.ceil(k / step) / split) * _norm(4, busy, waves * block.waits)
    streaming = batches * k * n * form.weights.bits / 8 * cost.streamed_byte / multiprocessors
    starting: Array = np.where(persistent, 1, waves) * block.starting
    starting += cost.late_start * np.clip(2 - multiprocessors * blocks / items, 0, 1)
    ending: Array = np.sqrt(busiest * waves) * block.ending
    if width == 1:
        ending *= 1 + cost.lone_stores / (groups * blocks) * (1 - persistent)
    return starting + _norm(cost.memory_power, running, streaming * slowness) + ending


def _norm(power: float, *parts: Array | float) -> Array:
    return np.asarray(sum(part**power for part in parts) ** (1 / power))
