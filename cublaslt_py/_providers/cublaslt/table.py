"""cuBLASLt's algorithms for one gemm, less those that the guards refuse."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ... import _native
from ..._errors import ArgumentError, NotSupportedError
from ..._kernels.launch import Slots
from ..._model.algo import Algo, sides
from ..._model.card import Card
from ..._model.dtypes import INT8
from ..._model.problem import Problem
from ..._model.rows import MOST_CLOSE_ROWS, typical_rows
from ..._model.strided import VECTOR_BYTES, Strided, ceil_div, dense_strides, per_vector
from ..._native import Algorithm, constants
from .config import CLUSTERS, TILES, Config, blocks_in, config_of, to_algo, to_config
from .estimate import Workload
from .guards import HOPPER_KERNELS, WIDE_REDUCTION, Needs, fault, rounds_early
from .layout import Gemm, Matrix, column_major

_SUGGESTIONS = 8
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
_SHORTEST_SPLIT = 128  # of K
_CUSTOM_OPTIONS = 256  # listed for one id; id 15 claims 262,144, which takes half a minute to check
_FLAT_CLUSTERS = [n for n, name in CLUSTERS.items() if name.endswith("x1") and blocks_in(n) <= 8]
_TENSOR_CORE_FLAGS = 0xFE  # CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK
_REFERENCE_ROWS = 256  # the M whose kernel a batch-invariant call uses for every M
_LARGE_INT8_PRODUCT = 100 * 128 * 128  # elements: about a wave of 128 x 128 tiles

Checked = tuple[Config, Algorithm]
Descriptor = tuple[int, int, tuple[tuple[int, int], ...], tuple[int, ...]]  # as LtMatmul takes it
Item = TypeVar("Item")


def _capability(algorithm: Algorithm, name: str) -> list[int]:
    return algorithm.capability(constants[f"CUBLASLT_ALGO_CAP_{name}"]) or [0]


def _needs(algorithm: Algorithm) -> Needs:
    alignments = tuple(_capability(algorithm, f"MIN_ALIGNMENT_{x}_BYTES")[0] for x in "ABCD")
    flags = _capability(algorithm, "NUMERICAL_IMPL_FLAGS")[0]
    return Needs(algorithm.workspace_bytes, alignments, bool(flags & _TENSOR_CORE_FLAGS))


def _until(deadline: float | None, items: Iterable[Item]) -> Iterator[Item]:
    """Each item is dealt with before the next is asked for, so listing stops on time."""
    return itertools.takewhile(lambda _: deadline is None or time.monotonic() < deadline, items)


def _picks(matmul: _native.LtMatmul, device: int) -> Iterator[Checked]:
    return ((config_of(x), x) for x in matmul.suggest(device, _SUGGESTIONS))


@functools.lru_cache(1 << 13)
def _shared_picks(
    device: int, descriptor: Descriptor, matrices: tuple[Matrix, ...]
) -> list[Checked]:
    return list(_picks(_native.LtMatmul(*descriptor, matrices, 1), device))


def _int8_rank(config: Config, elements: int) -> tuple[int, ...]:
    """The heuristic orders its int8 picks badly: the first can take 1.6 times the best."""
    if elements < _LARGE_INT8_PRODUCT:
        return (config.cluster == 0,)
    area = math.prod(min(side, 128) for side in sides(TILES[config.tile]) or ())
    return (blocks_in(config.cluster) > 2, config.cluster == 0, -area)


class _Launch(NamedTuple):
    table: "CublasTable"
    matmul: _native.LtMatmul
    algorithm: Algorithm

    def with_rows(self, m: int) -> "_Launch | None":
        table, scale = self.table, self.table.step.scale_a
        has_blocks = scale and not scale.per_row  # which need M padded
        if has_blocks or not table._shares_picks or m > MOST_CLOSE_ROWS:
            return None
        matmul = _native.LtMatmul(*table._descriptor, table.call.with_rows(m), 1)
        algorithm = matmul.fit(table.device, self.algorithm)
        fits = algorithm and algorithm.workspace_bytes <= _native.WORKSPACE_BYTES
        return _Launch(table, matmul, algorithm) if algorithm and fits else None

    def bound(self, device: int, slots: Slots) -> _native.LtLaunch:
        table, terms = self.table, self.table.step.terms
        arrays = [x and (slots[x.slot], x.offset) for x in table.call.arrays]
        alpha, beta = ([slots[slot] for slot in x] for x in (terms.host_factor, terms.beta))
        return _native.LtLaunch(self.matmul, self.algorithm, arrays, alpha, terms.addend and beta)


class CublasTable:
    def __init__(self, step: Gemm, problem: Problem, card: Card) -> None:
        assert problem.device is not None
        self.step, self.problem, self.card, self.device = step, problem, card, problem.device
        # Integer sums are exact in any order.
        self.batch_invariant = problem.batch_invariant and step.a.dtype is not INT8
        self.call = call = column_major(step)
        attributes, pointers = tuple(call.attributes.items()), tuple(call.pointers)
        self._descriptor = call.compute_type, call.scale_type, attributes, pointers
        self.matmul = _native.LtMatmul(*self._descriptor, call.matrices, call.batches)
        # Then no stride and no alignment depends on M.
        by_rows = step.a.strides[-1] == problem.out.strides[-1] == 1
        self._shares_picks = by_rows and call.batches == 1 and 16 < step.a.rows <= MOST_CLOSE_ROWS
        self._suggested_algorithms: dict[Algo, Algorithm] = {}

    def suggestions(self) -> Iterator[Algo]:
        """The heuristic's picks, each with a smaller split of K or none where it has to be."""
        picks = self._unscreened()
        first = next(picks, None)
        if first and not self.batch_invariant and rounds_early(self.step, first[0]):
            # Other kernels are far slower than this one is with a float32 result and a finish.
            picks = (x for x in picks if x[0].id == HOPPER_KERNELS)
        elif first:
            picks = itertools.chain([first], picks)
        for config, algorithm in picks:
            sound = [(config, algorithm)]
            if self._fault(config, Needs(algorithm.workspace_bytes)):
                fewer = [config._replace(split_k=config.split_k - 1)] if config.split_k > 2 else []
                sound = self._valid([*fewer, config.unsplit()])[:1]
            for checked in sound:
                algo = to_algo(*checked)
                self._suggested_algorithms[algo] = checked[1]
                yield algo
        reference = self.batch_invariant and not self._suggested_algorithms and self._reference
        if reference and not rounds_early(self.step, reference):  # other batch sizes do get it
            raise NotSupportedError(
                f"cuBLASLt cannot run {self.problem} as it does other batch sizes, so "
                "batch_invariant=True cannot be kept. Try another dtype or a newer cuBLAS."
            )

    def algorithms(self, deadline: float | None) -> list[Algo]:
        picks, found = [config for config, _ in self._picks()], list(self.suggestions())
        favoured = {config.id for config in picks}  # first, as time may run out
        ids = sorted(self.matmul.algorithm_ids(self.device), key=lambda x: x not in favoured)
        for algorithm_id in _until(deadline, ids):
            blank, plain = self.matmul.blank(self.device, algorithm_id), Config(algorithm_id)
            if blank and not fault(self.step, self.call, plain, _needs(blank)):
                found += (to_algo(*x) for x in self._family(algorithm_id, blank, picks, deadline))
        return found

    def cycles(self, algo: Algo) -> float | None:
        return self._workload.cycles(algo)

    def launch(self, algo: Algo) -> tuple[Algo, _Launch]:
        algorithm = self._suggested_algorithms.get(algo)
        if algorithm is None:
            config = to_config(algo)
            (algorithm,) = self.matmul.configure(self.device, [config])
            if algorithm is None:
                raise ArgumentError("cuBLASLt cannot run it with these types, sizes and layouts")
            if reason := self._fault(config, _needs(algorithm)):
                raise ArgumentError(reason)
            algo = to_algo(config, algorithm)
        return algo, _Launch(self, self.matmul, algorithm)

    @functools.cached_property
    def _workload(self) -> Workload:
        sizes = self.step.a.rows, self.step.b.rows, self.step.a.columns, self.call.batches
        return Workload(*sizes, self.card.multiprocessors)

    def _unscreened(self) -> Iterator[Checked]:
        """Asking the heuristic costs more than all else in a plan, so neighbours share answers."""
        if self._shares_picks:
            matrices = self.call.with_rows(typical_rows(self.step.a.rows))
            shared = _shared_picks(self.device, self._descriptor, matrices)
            for config, algorithm in self._ranked(shared, matrices[-1].columns):
                if fitted := self.matmul.fit(self.device, algorithm):
                    yield config, fitted
        yield from self._ranked(self._picks(), self.step.out.size // self.step.out.columns)
        if self.batch_invariant and self._reference:
            yield from self._valid([self._reference])

    def _ranked(self, picks: Iterable[Checked], rows: int) -> Iterable[Checked]:
        if self.step.a.dtype is not INT8:
            return picks
        return sorted(picks, key=lambda pick: _int8_rank(pick[0], rows * self.step.out.columns))

    def _picks(self) -> Iterator[Checked]:
        return _picks(self.matmul, self.device)

    def _valid(self, configs: Iterable[Config]) -> list[Checked]:
        listed = list(configs)
        checked = zip(listed, self.matmul.configure(self.device, listed), strict=True)
        return [(c, x) for c, x in checked if x and not self._fault(c, Needs(x.workspace_bytes))]

    def _family(
        self, algorithm_id: int, blank: Algorithm, picks: list[Config], deadline: float | None
    ) -> Iterator[Checked]:
        """The valid configurations of one algorithm id."""
        splits = _capability(blank, "SPLITK_SUPPORT")[0]
        most_splits = ceil_div(self.step.a.columns, _SHORTEST_SPLIT) if splits else 1
        tilings = [
            Algo("cublaslt", algorithm_id, TILES[tile], split_k=split_k)
            for tile in _capability(blank, "TILE_IDS")
            for split_k in _SPLITS
            if split_k <= most_splits
        ]
        # No capability lists clusters or inner shapes, but the heuristic's picks show their use.
        examples = [config for config in picks if config.id == algorithm_id]
        clustered = algorithm_id == HOPPER_KERNELS or any(config.cluster for config in examples)
        customs = range(_capability(blank, "CUSTOM_OPTION_MAX")[0] + 1)[:_CUSTOM_OPTIONS]
        variants = list(
            itertools.product(
                range(_capability(blank, "CTA_SWIZZLING_SUPPORT")[0] + 1),
                sorted({*customs, *(config.custom for config in examples)}),
                _capability(blank, "STAGES_IDS"),
                {config.inner_shape for config in examples} or {0},
                _FLAT_CLUSTERS if clustered else [0],
            )
        )
        if deadline is not None:
            tilings = self._workload.likeliest(tilings, favoured=bool(examples))
        # Most variants are invalid whatever the split, so each tile's are sifted once.
        unsplit: dict[int, list[Checked]] = {}
        for tiling in map(to_config, _until(deadline, tilings)):
            if tiling.tile not in unsplit:
                configs = (Config(algorithm_id, tiling.tile, 1, 0, *x) for x in variants)
                unsplit[tiling.tile] = self._valid(configs)
            if tiling.split_k == 1:
                yield from unsplit[tiling.tile]
            else:
                head = (algorithm_id, tiling.tile, tiling.split_k, WIDE_REDUCTION)
                yield from self._valid(Config(*head, *x[4:]) for x, _ in unsplit[tiling.tile])

    def _fault(self, config: Config, needs: Needs) -> str | None:
        if self.batch_invariant and not self._keeps_rows_invariant(config):
            return "its sums depend on M, and batch_invariant is True"
        return fault(self.step, self.call, config, needs)

    def _keeps_rows_invariant(self, config: Config) -> bool:
        if self._reference and self._reference.id == HOPPER_KERNELS:
            return (config.id, config.split_k) == (HOPPER_KERNELS, 1)  # these sum in one order
        return config == self._reference

    @functools.cached_property
    def _reference(self) -> Config | None:
        """The pick for one fixed M with no batch, without its split."""

        def fixed(array: Strided) -> Strided:
            shape = (_REFERENCE_ROWS, array.columns)
            strides = dense_strides(shape, per_vector(array.dtype))
            return Strided(array.slot, array.dtype, shape, strides, VECTOR_BYTES)

        step = self.step
        step = replace(step, a=fixed(step.a), b=step.b.first_matrix(), out=fixed(step.out))
        configs = [config for config, _ in CublasTable(step, self.problem, self.card)._picks()]
        return min(configs, key=lambda c: c.id != HOPPER_KERNELS).unsplit() if configs else None
