"""GPU time of transformers' Llama and Qwen3-MoE layers in a CUDA graph, for each recipe."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import cublaslt_py.torch as ltt
from harness.memory import MIB, Memory
from harness.operands import normal
from harness.report import at_least, attempt, row, table, verdict
from harness.timing import check, gpu_times
from model_parts import architectures

CONTEXT = 128
PREFILL = 2048  # tokens of one sequence; every other size is a batch of one token each
LLAMA_SIZES = (1, 8, 32, 64, 128, 256, PREFILL)
QWEN_SIZES = (1, 32, 256, PREFILL)
BATCHED_MM_TOKENS = 32  # it copies an expert for each choice: 19 GB a layer at 256 tokens
COLUMNS = ("recipe", "batch", "ours", "torch", "ratio", "target", "with a mask", "target", "error")

# In a capture transformers builds a mask that it otherwise skips, which repeats the keys and
# slows attention. It builds none for a name that is new to it, and sdpa is causal by itself.
# Each step is timed both ways.
ATTENTION = "unmasked"
transformers.AttentionInterface.register(ATTENTION, transformers.AttentionInterface()["sdpa"])


class Recipe(NamedTuple):
    weights: str | None
    activations: str | None
    tolerance: float  # rounding errors add up over random layers, so this catches only a fault
    targets: Mapping[int, float] = {}
    memory_target: float | None = None

    def __str__(self) -> str:
        return (self.weights or "bf16") + " with activations" * bool(self.activations)


LLAMA_RECIPES = (
    Recipe(None, None, 0.06),
    Recipe("fp8", None, 0.3, {1: 1.45, 32: 1.2, 128: 1.03, PREFILL: 0.97}),
    Recipe("fp8", "fp8", 0.4, {1: 1.45, 32: 1.2, 128: 1.1, PREFILL: 1.25}),
    Recipe("int8", None, 0.15),
    Recipe("int8", "int8", 0.25),
    Recipe("int4", None, 0.8, {1: 1.6, 32: 1.25}, memory_target=0.3),
)
QWEN_RECIPES = (
    Recipe(None, None, 0.05, {1: 1.2, 32: 1.2}),
    Recipe("fp8", None, 0.2, {1: 1.3, 32: 1.6}),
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
        self.tokens, self.label = tokens, f"prefill of {tokens}" if prefill else str(tokens)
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


# Checks and times a converted model on one step, and gives the cells from "ours" onwards.
Duel = Callable[[nn.Module, Step, Recipe], Sequence[object]]


def sweep(
    original: nn.Module, recipes: Sequence[Recipe], steps: Sequence[Step], duel: Duel
) -> None:
    def measure(recipe: Recipe) -> tuple[object, ...]:
        model = ltt.convert(copy.deepcopy(original), recipe.weights, activations=recipe.activations)
        start = time.perf_counter()
        with attempt(f"{recipe}, warm_up", trace=True):
            ltt.warm_up(model)
        seconds = time.perf_counter() - start
        for step in steps:
            with attempt(f"{recipe}, {step.label}", trace=True):
                row(recipe, step.label, *duel(model, step, recipe))
        ours, peer = (architectures.size(each.layers) / MIB for each in (model, original))
        limit = recipe.memory_target
        met = verdict(f"under {limit}", ours / peer < limit) if limit else ""
        return recipe, f"{ours:.0f}", f"{peer:.0f}", f"{ours / peer:.3f}", met, seconds

    footprints = []
    for recipe in recipes:
        Memory.after_release()
        with attempt(str(recipe), trace=True):
            footprints.append(measure(recipe))
    table("The layers' memory, MiB", "recipe", "ours", "torch", "share", "target", "warm_up, s")
    for cells in footprints:
        row(*cells)


def timed(original: nn.Module, model: nn.Module, step: Step, recipe: Recipe) -> tuple[object, ...]:
    ours, peer = gpu_times([partial(step, model)], [partial(step, original)])
    masked = gpu_times([partial(step, model, True)], [partial(step, original, True)])
    target = recipe.targets.get(step.tokens)
    return ours, peer, *at_least(peer / ours, target), *at_least(masked[1] / masked[0], target)


@torch.no_grad()
def llama() -> None:
    original = architectures.build(architectures.llama_3_8b(8), attn_implementation=ATTENTION)
    steps = [Step(original.config, tokens) for tokens in LLAMA_SIZES]

    def duel(model: nn.Module, step: Step, recipe: Recipe) -> Sequence[object]:
        error = check(step(model), step(original), recipe.tolerance)
        return *timed(original, model, step, recipe), f"{error:.3f}"

    table(f"8 layers of Llama-3-8B in a CUDA graph, after a context of {CONTEXT}", *COLUMNS)
    sweep(original, LLAMA_RECIPES, steps, duel)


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
        with attempt(f"torch's experts, {step.label}", trace=True):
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

    def duel(model: nn.Module, step: Step, recipe: Recipe) -> Sequence[object]:
        original.set_experts_implementation(peers[step])
        routings: dict[int, Any] = {}
        with routed_by(routings, original), routed_by(routings, model):
            expected = step(original)
            error = check(step(model), expected, recipe.tolerance)
        used = mean(len(experts.unique()) for *_, experts in routings.values())
        return *timed(original, model, step, recipe), f"{error:.3f}", peers[step], round(used)

    title = f"4 layers of Qwen3-30B-A3B in a CUDA graph, after a context of {CONTEXT}"
    table(title, *COLUMNS, "torch's experts", "experts in use")
    sweep(original, QWEN_RECIPES, steps, duel)
