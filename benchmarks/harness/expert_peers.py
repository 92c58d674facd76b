"""A layer of experts from torch._grouped_mm's products or from Humming's, with glue.cu between."""

import ctypes
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from harness.glue import Glue, Sorted
from harness.mixtures import Copies, Model, Turn, Weights
from harness.operands import BF16, FP8_BLOCKS, Format, Operand
from harness.specialists import HUMMING_FORMATS
from harness.timing import Call

FP8_SCHEMA = {"dtype": "float8e4m3", "group_size": 128}
SCHEMAS = HUMMING_FORMATS | {FP8_BLOCKS: (FP8_SCHEMA | {"group_size_n": 128}, 0)}


class Way(NamedTuple):
    indexed: bool  # the products gather and scatter rows themselves, or else get them sorted
    overlap: bool

    def __str__(self) -> str:
        return ("indexed" if self.indexed else "grouped") + ", overlapped" * self.overlap


# A product of rows, a weight, the sort, and the number of pairs that share a row.
Product = Callable[[Operand, Operand, Sorted, int], torch.Tensor]


class Peer:
    """One layer in one format. A subclass gives the ways to run it, and their products."""

    name: str

    def __init__(self, model: Model, form: Format, stored: Weights) -> None:
        self.model, self.stored, self.form = model, stored, form
        self.quantized = form == FP8_BLOCKS

    def ways(self, tokens: int) -> Sequence[Way]:
        raise NotImplementedError

    def products(self, way: Way, tokens: int) -> Sequence[tuple[Product, int]]:
        """Both, each with the tile to which its sort pads an expert's rows."""
        raise NotImplementedError

    def compilations(self, tokens: int) -> Iterator[Call]:
        return iter(())

    @cached_property
    def copies(self) -> Copies:
        # Not shared: streaming loads evict little, and would hit what another left in the L2.
        return Copies(self.stored.clone())

    def calls(
        self, library: ctypes.CDLL, way: Way, turns: Sequence[Turn], presorted: bool
    ) -> list[Call]:
        glue = Glue(library, way.overlap)
        (gate_up, down), tiles = zip(*self.products(way, len(turns[0].x)), strict=True)
        rows = partial(glue.rows, quantized=self.quantized, scales_by_group=not way.indexed)
        sort = partial(glue.sort, experts=self.model.experts, tiles=tiles)

        def layer(weights: Weights, turn: Turn, ready: list[Sorted] | None) -> torch.Tensor:
            first, second = ready or sort(turn.ids)
            places, sharing = (None, self.model.choices) if way.indexed else (first.places, 1)
            h = gate_up(rows(turn.x, places=places), weights.gate_up, first, sharing)
            y = down(rows(h, gated=True), weights.down, second, 1)
            return glue.weighted_sum(y, turn.combine, places)

        return [
            partial(layer, self.copies[turn.copy], turn, sort(turn.ids) if presorted else None)
            for turn in turns
        ]


class GroupedMm(Peer):
    name = "`torch._grouped_mm`"

    def ways(self, tokens: int) -> Sequence[Way]:
        return Way(indexed=False, overlap=False), Way(indexed=False, overlap=True)

    def products(self, way: Way, tokens: int) -> Sequence[tuple[Product, int]]:
        def product(x: Operand, weight: Operand, order: Sorted, sharing: int) -> torch.Tensor:
            return torch._grouped_mm(x.values, weight.values.mT, order.starts[1:])

        return [(product, 1)] * 2


class Humming(Peer):
    name = "Humming"

    def __init__(self, model: Model, form: Format, stored: Weights) -> None:
        from humming.schema import HummingInputSchema, HummingWeightSchema
        from humming.transform import prepare_layer_config

        super().__init__(model, form, stored)
        config_of = partial(
            prepare_layer_config,
            weight_schema=HummingWeightSchema.from_config(SCHEMAS[form][0]),
            input_schema=HummingInputSchema.from_config(FP8_SCHEMA) if self.quantized else None,
            num_experts=model.experts,
            pad_n_to_multiple=256,  # so that its wider tiles fit
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
        self.configs = [config_of(n, k) for n, k in model.shapes]

    def ways(self, tokens: int) -> Sequence[Way]:
        # Each costs two compilations. With few tokens, sorting the rows only adds a launch;
        # with many, the choice of product matters more than that of the overlap.
        other = Way(indexed=True, overlap=False) if tokens < 128 else Way(False, overlap=True)
        return Way(indexed=True, overlap=True), other

    def _settings(self, way: Way, tokens: int) -> Iterator[tuple[Any, str, str, int]]:
        """For each product: the layer's, the way's, its own choice for this size, and the tile."""
        from humming.tune import get_heuristics_config

        compute = {
            "gemm_type": "indexed" if way.indexed else "grouped_contiguous",
            "use_m_major_input_scale": self.quantized and not way.indexed,  # for the copy engine
        }
        for config in self.configs:
            tuning = get_heuristics_config(config, tokens * self.model.choices, **compute)
            tile = tuning["block_shape"][0] if way.indexed else 1
            yield config, json.dumps(compute), json.dumps(tuning | {"use_pdl": way.overlap}), tile

    def compilations(self, tokens: int) -> Iterator[Call]:
        from humming.kernel.humming import HummingKernel

        for way in self.ways(tokens):
            for config, compute, tuning, _ in self._settings(way, tokens):
                yield partial(HummingKernel.prepare_kernels, config.to_str(), compute, tuning)

    @cached_property
    def copies(self) -> Copies:
        from humming.transform import transform_humming_tensors

        def repacked(config: Any, weight: Operand) -> Operand:
            words = (weight.values.view(torch.uint8) ^ SCHEMAS[self.form][1]).view(torch.int32)
            own = transform_humming_tensors(config, {"weight": words, "weight_scale": weight.scale})
            return Operand(own["weight"], own["weight_scale"])

        return Copies(Weights(*map(repacked, self.configs, self.stored)))

    def products(self, way: Way, tokens: int) -> Sequence[tuple[Product, int]]:
        from humming.forward import humming_forward
        from humming.ops import get_stream_k_locks_numel

        def product(config: Any, compute: str, tuning: str) -> Product:
            count = get_stream_k_locks_numel(torch.cuda.current_device())
            locks = self.stored.down.values.new_zeros(count, dtype=torch.int32)
            fixed = {"locks": locks, "compute_config": compute, "tuning_config": tuning}

            def run(x: Operand, weight: Operand, order: Sorted, sharing: int) -> torch.Tensor:
                routing = {"expert_layout": order.starts}
                if way.indexed:
                    routing = {
                        "sorted_ids": order.pairs,
                        "expert_ids": order.experts,
                        "num_tokens_padded": order.starts[-1:],
                    }
                operands = x.values, weight.values, weight.scale
                return humming_forward(
                    config, *operands, input_scale=x.scale, top_k=sharing, **routing, **fixed
                )

            return run

        return [(product(*settings), tile) for *settings, tile in self._settings(way, tokens)]


def peer_for(model: Model, form: Format, stored: Weights) -> Peer | None:
    """Humming takes no bf16 weights."""
    if form == BF16:
        return GroupedMm(model, form, stored)
    return Humming(model, form, stored) if find_spec("humming") else None
