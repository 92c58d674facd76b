"""The products on which the defaults are measured, and their tables. This needs no GPU."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import problem_of
from cublaslt_py._model.algo import Algo
from cublaslt_py._model.card import Card
from cublaslt_py._operations.matmul import MATMUL
from cublaslt_py._plan import candidates

RECORDED = Path(__file__).parents[1] / "data" / "h200.jsonl.gz"
H200 = Card("H200", (9, 0), 132, 60 << 20, 130100)
KINDS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "FP8": {"weight_dtype": "e4m3", "scales": "channel"},
    "int8": {"weight_dtype": "int8", "scales": "channel"},
    "MXFP4": {"weight_dtype": "fp4", "scales": "1x32"},
    "NVFP4": {"weight_dtype": "fp4", "scales": "1x16"},
    "int4": {"weight_dtype": "int4", "scales": "1x128"},
    "uint4, zeros": {"weight_dtype": "uint4", "scales": "1x128", "zero_points": "uint8"},
    "float16 by int4": {"dtype": "float16", "weight_dtype": "int4", "scales": "1x128"},
    "FP8 by FP8": {"dtype": "e4m3", "scales": "block", "out_dtype": "bf16"},
    "FP8, tensor scales": {"dtype": "e4m3", "scales": "tensor", "out_dtype": "bf16"},
    "FP8, row scales": {"dtype": "e4m3", "scales": "channel", "out_dtype": "bf16"},
    "int8 by int8": {"dtype": "int8", "scales": "channel", "out_dtype": "bf16"},
}


class Cell(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    def table(self, provider: str | None = None) -> Any:
        """That provider's, or the default's. None if it cannot run this, or needs the card."""
        case = Case(m=self.m, n=self.n, k=self.k, **KINDS[self.kind])
        for recipe, table_for in candidates(MATMUL.outline(problem_of(case, 0)), H200, provider):
            return (
                table_for(recipe.steps[-1]) if recipe.steps[-1].kind in ("tile", "decode") else None
            )
        return None


def write_record(path: Path, cell: Cell, times: dict[Algo, float]) -> None:
    """Appends a line: the cell, then each algorithm's fields that are set, and its microseconds."""
    blank = vars(Algo(""))
    entries = [
        [{name: x for name, x in vars(algo).items() if x != blank[name]}, round(time, 2)]
        for algo, time in times.items()
    ]
    with gzip.open(path, "at") as file:
        print(json.dumps([*cell, entries]), file=file)


def read_record(path: Path) -> Iterator[tuple[Cell, dict[Algo, float]]]:
    with gzip.open(path, "rt") as file:
        for *cell, entries in map(json.loads, file):
            yield Cell(*cell), {Algo(**fields): time for fields, time in entries}
