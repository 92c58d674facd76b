"""cuBLASLt as a provider of algorithms, less those that would give a wrong result."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .. import _native
from .._dtypes import COMPLEX64, FLOAT32, INT8
from .._errors import ArgumentError
from .._native import WORKSPACE_BYTES, Algorithm, constants
from .._planning.layout import column_major
from .._planning.steps import Gemm
from .._planning.strided import VECTOR_BYTES, Strided, ceil_div, dense_strides
from .algo import Algo, Prune, sides
from .config import CLUSTERS, TILES, Config, blocks_in, config_of, to_algo, to_config

_HOPPER_KERNELS = 66  # the algorithm id of cuBLASLt's own Hopper kernels
_SUGGESTIONS = 8
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
_SHORTEST_SPLIT = 128  # of K
_CUSTOM_OPTIONS = 256  # listed for one id; id 15 claims 262,144, which takes half a minute to check
_FLAT_CLUSTERS = [n for n, name in CLUSTERS.items() if name.endswith("x1") and blocks_in(n) <= 8]
_TENSOR_CORE_FLAGS = 0xFE  # CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK
_WIDE_REDUCTION = constants["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]
_REFERENCE_ROWS = 256  # the M whose kernel a batch-invariant call uses for every M
_LARGE_INT8_PRODUCT = 100 * 128 * 128  # elements: about a wave of 128 x 128 tiles

Checked = tuple[Config, Algorithm]


def _capability(algorithm: Algorithm, name: str) -> list[int]:
    return algorithm.capability(constants[f"CUBLASLT_ALGO_CAP_{name}"]) or [0]


class CublasProvider:
    name = "cublaslt"

    def __init__(self, step: Gemm, device: int, batch_invariant: bool = False) -> None:
        self.step, self.device, self.k = step, device, step.a.columns
        # Integer sums are exact in any order.
        self.batch_invariant = batch_invariant and step.a.dtype is not INT8
        self.call = call = column_major(step)
        self.gemm = _native.Gemm(
            call.compute_type,
            call.scale_type,
            list(call.attributes.items()),
            list(call.pointers),
            call.matrices,
            call.batches,
        )
        arrays = zip(call.matrices, (step.b, step.a, step.out, step.out), strict=True)
        self._longest_row_bytes = max(matrix.leading * x.dtype.itemsize for matrix, x in arrays)
        self._suggested_algorithms: dict[Algo, Algorithm] = {}

    def default(self) -> Algo | None:
        return next(self._suggested(), None)

    def suggestions(self) -> list[Algo]:
        return list(self._suggested())

    def algorithms(self, prune: Prune) -> list[Algo]:
        picks = [config for config, _ in self._picks()]
        found = self.suggestions()
        favoured = {config.id for config in picks}  # first, as `prune` may run out of time
        for algorithm_id in sorted(
            self.gemm.algorithm_ids(self.device), key=lambda x: x not in favoured
        ):
            blank = self.gemm.blank(self.device, algorithm_id)
            if blank and not self._family_fault(blank):
                family = self._family(algorithm_id, blank, picks, prune)
                found += itertools.starmap(to_algo, family)
        return found

    def launch(self, algo: Algo) -> tuple[Algo, _native.GemmLaunch]:
        """Raises ArgumentError, with the reason alone, if `algo` does not fit."""
        algorithm = self._suggested_algorithms.get(algo)
        if algorithm is None:
            config = to_config(algo)
            (algorithm,) = self.gemm.configure(self.device, [config])
            if algorithm is None:
                raise ArgumentError("cuBLASLt cannot run it with these types, sizes and layouts")
            if fault := self._family_fault(algorithm) or self._fault(config, algorithm):
                raise ArgumentError(fault)
            algo = to_algo(config, algorithm)
        takes = self.step.host_factor, self.step.addend is not None
        return algo, _native.GemmLaunch(self.gemm, algorithm, self.call.references, *takes)

    def _picks(self) -> Iterator[Checked]:
        return ((config_of(x), x) for x in self.gemm.suggest(self.device, _SUGGESTIONS))

    def _suggested(self) -> Iterator[Algo]:
        """The heuristic's picks, each with a smaller split of K or none where it has to be."""
        picks: Iterable[Checked] = self._picks()
        if self.step.a.dtype is INT8:
            picks = sorted(picks, key=lambda pick: self._int8_rank(pick[0]))
        if self.batch_invariant and self._reference:
            picks = [*picks, *self._valid([self._reference])]
        for config, algorithm in picks:
            sound = [(config, algorithm)]
            if self._fault(config, algorithm):
                fewer = [config._replace(split_k=config.split_k - 1)] if config.split_k > 2 else []
                sound = self._valid([*fewer, config.unsplit()])[:1]
            for checked in sound:
                algo = to_algo(*checked)
                self._suggested_algorithms[algo] = checked[1]
                yield algo

    def _int8_rank(self, config: Config) -> tuple[int, ...]:
        """The heuristic orders its int8 picks badly: the first can take 1.6 times the best."""
        if self.step.out.size < _LARGE_INT8_PRODUCT:
            return (config.cluster == 0,)
        area = math.prod(min(side, 128) for side in sides(TILES[config.tile]) or ())
        return (blocks_in(config.cluster) > 2, config.cluster == 0, -area)

    def _valid(self, configs: Iterable[Config]) -> list[Checked]:
        listed = list(configs)
        checked = zip(listed, self.gemm.configure(self.device, listed), strict=True)
        return [(c, x) for c, x in checked if x is not None and self._fault(c, x) is None]

    def _family(
        self, algorithm_id: int, blank: Algorithm, picks: list[Config], prune: Prune
    ) -> Iterator[Checked]:
        """The valid configurations of one algorithm id."""
        most_splits = (
            ceil_div(self.k, _SHORTEST_SPLIT) if _capability(blank, "SPLITK_SUPPORT")[0] else 1
        )
        outlines = [
            Algo(self.name, algorithm_id, TILES[tile], split_k=split_k)
            for tile in _capability(blank, "TILE_IDS")
            for split_k in _SPLITS
            if split_k <= most_splits
        ]
        # No capability lists clusters or inner shapes, but the heuristic's picks show their use.
        examples = [config for config in picks if config.id == algorithm_id]
        clustered = algorithm_id == _HOPPER_KERNELS or any(config.cluster for config in examples)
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
        # Most variants are invalid whatever the split, so each tile's are sifted once.
        unsplit: dict[int, list[Checked]] = {}
        for outline in map(to_config, prune(outlines)):
            if outline.tile not in unsplit:
                configs = (Config(algorithm_id, outline.tile, 1, 0, *x) for x in variants)
                unsplit[outline.tile] = self._valid(configs)
            if outline.split_k == 1:
                yield from unsplit[outline.tile]
            else:
                head = (algorithm_id, outline.tile, outline.split_k, _WIDE_REDUCTION)
                yield from self._valid(Config(*head, *x[4:]) for x, _ in unsplit[outline.tile])

    def _family_fault(self, algorithm: Algorithm) -> str | None:
        """What the heuristic takes care of, but cuBLASLt's check of an algorithm does not."""
        names = ("b", "a", "addend", "out")
        for letter, name, matrix in zip("ABCD", names, self.call.matrices, strict=True):
            needed = _capability(algorithm, f"MIN_ALIGNMENT_{letter}_BYTES")[0]
            if matrix.alignment < needed:
                return f"it needs {name} aligned to {needed} bytes, not {matrix.alignment}"
        exact = self.step.a.dtype in (FLOAT32, COMPLEX64) and self.step.precision == "default"
        if exact and _capability(algorithm, "NUMERICAL_IMPL_FLAGS")[0] & _TENSOR_CORE_FLAGS:
            return 'it rounds float32 operands, which needs precision="tf32"'
        return None

    def _fault(self, config: Config, algorithm: Algorithm) -> str | None:
        if algorithm.workspace_bytes > WORKSPACE_BYTES:
            return f"it needs {algorithm.workspace_bytes} bytes of workspace, which is over 32 MiB"
        if config.split_k > 1 and config.reduction != _WIDE_REDUCTION:
            return "it would add the parts of K in the output's type"
        if config.id == _HOPPER_KERNELS:
            # NVIDIA's release notes, cuBLAS 12.6.3 to 13.7. Every stage size is a multiple of 16.
            if (
                config.split_k > 1
                and self.k % config.split_k
                and self.k // config.split_k % 16 == 0
            ):
                return f"split {config.split_k} ways, it drops the tail of K = {self.k}"
            if self._longest_row_bytes >= 2**31:
                return "it is wrong for rows that are 2 GiB apart"
        if self.batch_invariant and not self._keeps_rows_invariant(config):
            return "its sums depend on M, and batch_invariant is True"
        return None

    def _keeps_rows_invariant(self, config: Config) -> bool:
        if self._reference and self._reference.id == _HOPPER_KERNELS:
            return (config.id, config.split_k) == (_HOPPER_KERNELS, 1)  # these sum in one order
        return config == self._reference

    @functools.cached_property
    def _reference(self) -> Config | None:
        """The pick for one fixed M with no batch, without its split."""

        def fixed(array: Strided) -> Strided:
            shape = (_REFERENCE_ROWS, array.columns)
            strides = dense_strides(shape, VECTOR_BYTES // array.dtype.itemsize)
            return Strided(array.slot, array.dtype, shape, strides, VECTOR_BYTES)

        step = self.step
        step = replace(step, a=fixed(step.a), b=step.b.first_matrix(), out=fixed(step.out))
        configs = [config for config, _ in CublasProvider(step, self.device)._picks()]
        return min(configs, key=lambda c: c.id != _HOPPER_KERNELS).unsplit() if configs else None
