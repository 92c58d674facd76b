"""cuBLASLt's algorithm configuration, and its translation to and from an Algo."""

import math
from typing import NamedTuple

from .._errors import ArgumentError
from .._native import Algorithm, constants
from .algo import Algo, sides


class Config(NamedTuple):
    """In the order of cublasLtMatmulAlgoConfigAttributes_t."""

    id: int
    tile: int
    split_k: int
    reduction: int
    swizzle: int
    custom: int
    stages: int
    inner_shape: int
    cluster: int

    def unsplit(self) -> "Config":
        return self._replace(split_k=1, reduction=0)


class _Names(dict[int, str]):
    """An enumeration's names, such as "128x64". What a newer cuBLAS added goes by its number."""

    def __init__(self, prefix: str) -> None:
        named = {v: k.removeprefix(prefix) for k, v in constants.items() if k.startswith(prefix)}
        super().__init__({0: "auto"} | {number: name.lower() for number, name in named.items()})
        self.numbers = {name: number for number, name in self.items()}

    def __missing__(self, number: int) -> str:
        return str(number)

    def number(self, name: object) -> int | None:
        return int(str(name)) if str(name).isdecimal() else self.numbers.get(str(name))


TILES: _Names = _Names("CUBLASLT_MATMUL_TILE_")
STAGES: _Names = _Names("CUBLASLT_MATMUL_STAGES_")
CLUSTERS: _Names = _Names("CUBLASLT_CLUSTER_SHAPE_")


def blocks_in(cluster: int) -> int:
    return math.prod(sides(CLUSTERS[cluster]) or ())


def config_of(algorithm: Algorithm) -> Config:
    config = Config(*algorithm.config())
    return config._replace(split_k=1) if config.split_k == 0 else config  # both mean no split


def to_algo(config: Config, algorithm: Algorithm) -> Algo:
    return Algo(
        "cublaslt",
        id=config.id,
        tile=TILES[config.tile],
        stages=STAGES[config.stages],
        cluster=CLUSTERS[config.cluster],
        split_k=config.split_k,
        reduction=config.reduction,
        swizzle=config.swizzle,
        custom=config.custom,
        inner_shape=config.inner_shape,
        workspace_bytes=algorithm.workspace_bytes,
        waves=algorithm.waves,
    )


def to_config(algo: Algo) -> Config:
    values = {field: getattr(algo, field) for field in Config._fields}
    for field, names in (("tile", TILES), ("stages", STAGES), ("cluster", CLUSTERS)):
        values[field] = names.number(values[field])
    for field, value in values.items():
        if not isinstance(value, int) or abs(value) >= 2**31:
            raise ArgumentError(f"cuBLASLt has no {field} {getattr(algo, field)!r}")
    return Config(**values)
