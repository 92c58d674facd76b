"""cuBLASLt's algorithm configuration, and its translation to and from an Algo."""

import math
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._model.algo import Algo, sides
from ..._native import Algorithm, constants


class Config(NamedTuple):
    """In the order of cublasLtMatmulAlgoConfigAttributes_t."""

    id: int
    tile: int = 0
    split_k: int = 1
    reduction: int = 0
    swizzle: int = 0
    custom: int = 0
    stages: int = 0
    inner_shape: int = 0
    cluster: int = 0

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
CLUSTERS: _Names = _Names("CUBLASLT_CLUSTER_SHAPE_")
_NAMED = {"tile": TILES, "stages": _Names("CUBLASLT_MATMUL_STAGES_"), "cluster": CLUSTERS}


def blocks_in(cluster: int) -> int:
    return math.prod(sides(CLUSTERS[cluster]) or ())


def config_of(algorithm: Algorithm) -> Config:
    config = Config(*algorithm.config())
    return config._replace(split_k=1) if config.split_k == 0 else config  # both mean no split


def to_algo(config: Config, algorithm: Algorithm) -> Algo:
    names = {field: table[getattr(config, field)] for field, table in _NAMED.items()}
    fields: dict[str, Any] = config._asdict() | names
    return Algo(
        "cublaslt", **fields, workspace_bytes=algorithm.workspace_bytes, waves=algorithm.waves
    )


def to_config(algo: Algo) -> Config:
    values = {field: getattr(algo, field) for field in Config._fields}
    for field, names in _NAMED.items():
        values[field] = names.number(values[field])
    for field, value in values.items():
        if not isinstance(value, int) or abs(value) >= 2**31:
            raise ArgumentError(f"cuBLASLt has no {field} {getattr(algo, field)!r}")
    return Config(**values)
