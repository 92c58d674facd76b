"""GPU time of transformers' Llama and Qwen3-MoE layers in a CUDA graph, for each recipe."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import cublaslt_py.torch as ltt
from figures.tables import verdict
from harness.memory import MIB, Memory
from harness.operands import normal
from harness.report import Table, attempt
from harness.timing import check, gpu_times
from model_parts import architectures

CONTEXT = 128
PREFILL = 2048  # tokens of one sequence; every other size is a batch of one token each
LLAMA_SIZES = (1, 8, 32, 64, 128, 256, PREFILL)
QWEN_SIZES = (1, 32, 256, PREFILL)
BATCHED_MM_TOKENS = 32  # it copies an expert for each choice: 19 GB a layer at 256 tokens

# In a capture transformers builds a mask that it otherwise skips, which repeats the keys and
# slows attention. It builds none for a name that is new to it, and sdpa is causal by itself.
# Each step is timed both ways.
ATTENTION = "unmasked"
transformers.AttentionInterface.register(ATTENTION, transformers.AttentionInterface()["sdpa"])


class Recipe(NamedTuple):
    weights: str | None
    activations: str | None
    tolerance: float  # rounding errors add up over random layers, so this catches only a fault
    memory_target: float | None = None

    def __str__(self) -> str:
        return (self.weights or "bf16") + " with activations" * bool(self.activations)


LLAMA_RECIPES = (
    Recipe(None, None, 0.06),
    Recipe("fp8", None, 0.3),
    Recipe("fp8", "fp8", 0.4),
    Recipe("int8", None, 0.15),
    Recipe("int8", "int8", 0.25),
    Recipe("int4", None, 0.8, memory_target=0.3),
)
QWEN_RECIPES = (
    Recipe(None, None, 0.05),
    Recipe("fp8", None, 0.2),
    Recipe("fp8", "fp8", 0.3),
    Recipe("int4", None, 0.6),
)


class FixedCache:
    """Each step overwrites the last position. StaticCache's would advance with every replay."""

    def __init__(self, config: transformers.PreTrainedConfig, batch: int) -> None:
        shape = batch, config.num_key_value_heads, CONTEXT + 1, config.head_dim
        self.stored = normal(config.num_hidden_layers, 2, *shape)

    def update(self, key: Tensor, value: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.stored[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


class Step:
    """One forward pass on fixed inputs, for any model of this config."""

    def __init__(self, config: transformers.PreTrainedConfig, tokens: int) -> None:
        prefill = tokens == PREFILL
        self.tokens, self.label = tokens, f"prefill of {tokens}" if prefill else tokens
        batch, start, length = (1, 0, tokens) if prefill else (tokens, CONTEXT, 1)
        self.x = normal(batch, length, config.hidden_size)
        self.positions = torch.arange(start, start + length, device=self.x.device)[None]
        self.cache = None if prefill else FixedCache(config, batch)
        seen = torch.arange(start + length, device=self.x.device) <= self.positions.T
        self.mask = seen.expand(batch, 1, *seen.shape)

    def __call__(self, model: nn.Module, masked: bool = False) -> Tensor:
        mask = self.mask if masked else None
        # By position, because the cache's keyword differs between versions of transformers.
        return model(None, mask, self.positions, self.cache, self.x, use_cache=False)[0]


# Raises if a converted model's result on a step is past that tolerance.
Check = Callable[[nn.Module, Step, float], object]


def sweep(
    title: str, original: nn.Module, recipes: Sequence[Recipe], steps: Sequence[Step], verify: Check
) -> None:
    def measure(recipe: Recipe) -> None:
        model = ltt.convert(copy.deepcopy(original), recipe.weights, activations=recipe.activations)
        start = time.perf_counter()
        ltt.warm_up(model)
        seconds = time.perf_counter() - start
        for step in steps:
            with attempt(f"{recipe}, {step.label}"):
                verify(model, step, recipe.tolerance)
                for masked in (False, True):
                    ours, peer = gpu_times(*([partial(step, x, masked)] for x in (model, original)))
                    table = Table(f"{title}{', with a mask' * masked}, by batch", "recipe")
                    table.compare(recipe, size=step.label, ours=ours, peers={"bf16 torch": peer})
        ours, peer = (architectures.size(each.layers) / MIB for each in (model, original))
        limit = recipe.memory_target
        met = verdict(f"under {limit}", ours / peer < limit) if limit else ""
        columns = "recipe", "MiB", "share of bf16's", "target", "`warm_up`, s"
        table = Table(f"Memory of {title}", *columns)
        table.row(recipe, round(ours), f"{ours / peer:.3f}", met, seconds)

    for recipe in recipes:
        Memory.after_release()
        with attempt(str(recipe)):
            measure(recipe)


@torch.no_grad()
def llama() -> None:
    original = architectures.build(architectures.llama_3_8b(8), attn_implementation=ATTENTION)
    steps = [Step(original.config, tokens) for tokens in LLAMA_SIZES]

    def verify(model: nn.Module, step: Step, tolerance: float) -> None:
        check(step(model), step(original), tolerance)

    sweep("8 layers of Llama-3-8B", original, LLAMA_RECIPES, steps, verify)


@contextmanager
def routed_by(routings: dict[int, Any], model: nn.Module) -> Iterator[None]:
    """Gives each layer the routing stored for it, or else stores its own.

    Rounding flips close choices of expert, which would swamp the error of the products.
    """

    def replace(index: int, router: nn.Module, inputs: Any, routing: Any) -> Any:
        return routings.setdefault(index, routing)

    with ExitStack() as hooks:
        for index, layer in enumerate(model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(replace, index)))
        yield


def fastest_experts(original: nn.Module, step: Step) -> str:
    """Of transformers' implementations that can be captured. Its eager one reads the routing."""

    def call(name: str) -> Tensor:
        original.set_experts_implementation(name)
        return step(original)

    if step.tokens <= BATCHED_MM_TOKENS:
        with attempt(f"torch's experts, {step.label}"):
            grouped, batched = gpu_times(
                [partial(call, "grouped_mm")], [partial(call, "batched_mm")]
            )
            if batched < grouped:
                return "batched_mm"
    return "grouped_mm"


@torch.no_grad()
def qwen() -> None:
    original = architectures.build(architectures.qwen3_30b(4), attn_implementation=ATTENTION)
    for layer in original.layers:
        # As drawn, the experts add too little to the result for the check to see them.
        layer.mlp.experts.down_proj *= 8
    steps = [Step(original.config, tokens) for tokens in QWEN_SIZES]
    peers = {step: fastest_experts(original, step) for step in steps}

    def verify(model: nn.Module, step: Step, tolerance: float) -> None:
        original.set_experts_implementation(peers[step])  # for the timing too
        routings: dict[int, Any] = {}
        with routed_by(routings, original), routed_by(routings, model):
            expected = step(original)
            check(step(model), expected, tolerance)

    sweep("4 layers of Qwen3-30B-A3B", original, QWEN_RECIPES, steps, verify)
