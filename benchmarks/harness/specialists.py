"""Humming and DeepGEMM, where they are installed, on the same operands as ours."""

import importlib
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch

from harness.operands import (
    BF16,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    INT4,
    INT8_ROWS,
    MXFP4,
    NVFP4,
    Format,
    Operand,
    cold_copies,
    random_operand,
)
from harness.processes import CORES, workers
from harness.report import attempt
from harness.timing import Call, capture, check

TOLERANCE = 2e-2  # wider than ours, since Humming adds the parts of a split K in bf16
REHEARSAL_SECONDS = 60

# The ways in which a peer can run one product, each as a function of its own form of the weight.
Ways = Callable[[Operand], list[Callable[[Operand], torch.Tensor]]]

# Its name for each weight format, and the bits that turn two's complement into its offset codes.
HUMMING_FORMATS = {
    FP8_ROWS: ({"dtype": "float8e4m3"}, 0),
    INT8_ROWS: ({"dtype": "uint8"}, 0x80),
    MXFP4: ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, 0),
    NVFP4: ({"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"}, 0),
    INT4: ({"dtype": "uint4", "group_size": 128}, 0x88),
}


def _humming(module: ModuleType, weight: Operand, form: Format) -> tuple[Operand, Ways]:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    schema, signs = HUMMING_FORMATS[form]
    n, k = len(weight.values), weight.values.shape[1] * (2 if weight.packed else 1)
    with weight.values.device:
        layer = HummingLayer(n, k, dict(schema), torch_dtype=torch.bfloat16)
    words = (weight.values.view(torch.uint8) ^ signs).view(torch.int32)
    layer.load_from_tensors({"weight": words, "weight_scale": weight.scale})
    layer.transform()
    config = layer.humming_config
    shared = {"locks": layer.locks, "weight_scale_2": getattr(layer, "weight_scale_2", None)}

    def run(x: Operand, tuning: str, repacked: Operand) -> torch.Tensor:
        return humming_forward(
            config, x.values, repacked.values, repacked.scale, tuning_config=tuning, **shared
        )

    def ways(x: Operand) -> list[Callable[[Operand], torch.Tensor]]:
        # Its own choice for this M. Left to itself, it would compile those of every M.
        tuning = get_heuristics_config(config, len(x.values))
        return [partial(run, x, json.dumps(tuning | {"use_pdl": pdl})) for pdl in (False, True)]

    return Operand(layer.weight.data, layer.weight_scale.data), ways


def _deep_gemm(module: ModuleType, weight: Operand, form: Format) -> tuple[Operand, Ways]:
    def run(x: Operand, pdl: bool, weight: Operand) -> torch.Tensor:
        out = x.values.new_empty((len(x.values), len(weight.values)), dtype=torch.bfloat16)
        module.set_pdl(pdl)
        module.fp8_gemm_nt((x.values, x.scale), (weight.values, weight.scale), out)
        return out

    return weight, lambda x: [partial(run, x, pdl) for pdl in (False, True)]


class Specialist(NamedTuple):
    name: str
    modules: tuple[str, ...]
    formats: tuple[tuple[Format, Format], ...]  # of the activations and of the weights
    prepare: Callable[[ModuleType, Operand, Format], tuple[Operand, Ways]]

    def module_name(self) -> str | None:
        """Found without importing it, which only a rehearsal may be the first to do."""
        return next((name for name in self.modules if find_spec(name.partition(".")[0])), None)

    def load(self, weight: Operand, form: Format) -> tuple[Operand, Ways]:
        return self.prepare(importlib.import_module(self.module_name()), weight, form)

    def contenders(self, weight: Operand, form: Format) -> Callable[[Operand], list[list[Call]]]:
        """For given activations, each way's calls over cold copies of the weight."""
        own, ways = self.load(weight, form)
        copies = cold_copies(own)
        return lambda x: [[partial(way, copy) for copy in copies] for way in ways(x)]


SPECIALISTS = (
    Specialist("Humming", ("humming",), tuple((BF16, x) for x in HUMMING_FORMATS), _humming),
    Specialist(
        "DeepGEMM",
        ("deep_gemm", "vllm.third_party.deep_gemm"),
        ((FP8_GROUPS, FP8_BLOCKS),),
        _deep_gemm,
    ),
)


class Cell(NamedTuple):
    formats: tuple[Format, Format]
    m: int
    n: int
    k: int


def _rehearse(specialist: Specialist, cell: Cell) -> None:
    signal.alarm(REHEARSAL_SECONDS)  # ends this process if a kernel hangs
    try:
        inputs, form = cell.formats
        x, weight = random_operand(cell.m, cell.k, inputs), random_operand(cell.n, cell.k, form)
        expected = x.real().bfloat16() @ weight.real().bfloat16().T
        own, ways = specialist.load(weight, form)
        for way in ways(x):
            check(way(own), expected, TOLERANCE)
            capture([partial(way, own)] * 2).replay()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # many of these processes share the card
    finally:
        signal.alarm(0)


@contextmanager
def rehearsals(cells: Sequence[Cell]) -> Iterator[Mapping[Cell, Specialist]]:
    """Tries the peers in other processes meanwhile, and at the end fills in the cells that passed.

    That compiles their kernels into their disk caches on many cores, which threads could not do
    for DeepGEMM, and keeps a faulty kernel out of this process.
    """
    work = {
        specialist: served
        for specialist in SPECIALISTS
        if specialist.module_name()
        and (served := [cell for cell in cells if cell.formats in specialist.formats])
    }
    passed: dict[Cell, Specialist] = {}
    with ExitStack() as pools:
        jobs = {}
        for specialist, served in work.items():
            pool = pools.enter_context(workers(max(CORES // len(work), 1)))
            jobs[specialist] = {cell: pool.submit(_rehearse, specialist, cell) for cell in served}
        yield passed
    for specialist, results in jobs.items():
        failed = [cell for cell, job in results.items() if job.exception()]
        passed |= {cell: specialist for cell in results if cell not in failed}
        if failed:
            (_, form), m, n, k = failed[0]
            count = f"{len(failed)} of {len(results)} cells"
            with attempt(f"{specialist.name} in {count}, first {form.dtype} {m}x{n}x{k}"):
                results[failed[0]].result()
            if trace := results[failed[0]].exception().__cause__:  # that of the other process
                print(trace, file=sys.stderr)
