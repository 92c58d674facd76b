"""The key of the algorithm table."""

import functools
import re
import sys
from dataclasses import dataclass, field, fields
from typing import final

for _released_path in ("cublaslt_py._algorithms", "cublaslt_py._algorithms.algo"):  # in pickles
    sys.modules[_released_path] = sys.modules[__name__]


@final
@dataclass(frozen=True, repr=False)
class Algo:
    """One way to run a product. Get one from `plan(...).algorithms()`, and pin it with `algo=`.

    For the provider "cublaslt" the fields are cuBLASLt's configuration attributes. For "decode",
    `tile` is weight rows by rows of `a`, `split_k` the warps that share K, `stages` the loads that
    each makes at once, and `custom` the bytes of each weight row fetched ahead. For "tile", `tile`
    is the same, `stages` the part of K in a stage, `split_k` the blocks that share K, `cluster`
    those that share rows of `a`, `inner_shape` a block's warpgroups, `custom` the blocks that fit a
    multiprocessor, and `swizzle` 1 if a block takes many tiles.
    """

    provider: str
    id: int = 0
    tile: str = "auto"
    stages: str = "auto"
    cluster: str = "auto"
    split_k: int = 1
    reduction: int = 0
    swizzle: int = 0
    custom: int = 0
    inner_shape: int = 0
    workspace_bytes: int = field(default=0, compare=False)
    waves: float = field(default=0.0, compare=False)

    def __repr__(self) -> str:
        shown = (
            f for f in fields(self) if f.name != "waves" and getattr(self, f.name) != f.default
        )
        return f"Algo({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"


@functools.cache
def sides(name: str) -> tuple[int, int] | None:
    """A tile's or a cluster's extent along N and M: cuBLASLt computes the transposed product."""
    match = re.match(r"([1-9]\d{0,8})x([1-9]\d{0,8})", name)
    return (int(match[1]), int(match[2])) if match else None
