"""Layers of experts: their weights, routings that keep those cold, and the right result."""

import math
from typing import NamedTuple

import torch

from harness.operands import FP8, FP8_BLOCKS, Format, Operand, cold_count, normal, random_operand

SAMPLED_TOKENS = 64


class Model(NamedTuple):
    name: str
    experts: int
    choices: int
    hidden: int
    inner: int

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """N x K of gate and up together, and of down."""
        return (2 * self.inner, self.hidden), (self.hidden, self.inner)


class Weights(NamedTuple):
    """Each with the experts on its first axis."""

    gate_up: Operand
    down: Operand

    def clone(self) -> "Weights":
        return Weights(self.gate_up.clone(), self.down.clone())

    @property
    def expert_bytes(self) -> int:
        return sum(x[0].nbytes for w in self for x in (w.values, w.scale) if x is not None)


def random_weights(model: Model, form: Format) -> Weights:
    def stacked(n: int, k: int) -> Operand:
        values, scale, _, packed = random_operand(model.experts * n, k, form)
        scale = None if scale is None else scale.unflatten(0, (model.experts, -1))
        return Operand(values.unflatten(0, (model.experts, n)), scale, packed=packed)

    return Weights(*(stacked(n, k) for n, k in model.shapes))


class Copies:
    """One contender's weights, copied as often as it needs."""

    def __init__(self, first: Weights) -> None:
        self._made = [first]

    def __getitem__(self, index: int) -> Weights:
        while len(self._made) <= index:
            self._made.append(self._made[0].clone())
        return self._made[index]


class Turn(NamedTuple):
    """The inputs of one call of a layer."""

    x: torch.Tensor
    ids: torch.Tensor
    combine: torch.Tensor
    copy: int  # of the weights


def _routing(model: Model, tokens: int, skewed: bool) -> torch.Tensor:
    """The same for every format. If skewed, the nth most popular expert has 1/n of the odds."""
    generator = torch.Generator().manual_seed(tokens)
    odds = 1 / torch.arange(1, model.experts + 1) if skewed else torch.ones(model.experts)
    # With few tokens the time follows the number of experts chosen, so take a typical draw.
    draws = [
        torch.multinomial(odds.expand(tokens, -1), model.choices, generator=generator)
        for _ in range(15 if tokens <= 128 else 1)
    ]
    return sorted(draws, key=lambda ids: len(ids.unique()))[len(draws) // 2]


def cold_turns(model: Model, tokens: int, skewed: bool, expert_bytes: int) -> list[Turn]:
    """One routing, moved to other experts each time, so that no two turns read the same weights."""
    chosen, ranks = _routing(model, tokens, skewed).unique(return_inverse=True)
    shuffled = torch.randperm(model.experts, generator=torch.Generator().manual_seed(0)).int()
    shares = shuffled.split(len(chosen))[: model.experts // len(chosen)]
    x = normal(tokens, model.hidden).div_(math.sqrt(model.hidden))  # keeps SwiGLU in its bend
    combine = normal(tokens, model.choices, dtype=torch.float32).softmax(1)
    return [
        Turn(x, shares[i % len(shares)][ranks].to(x.device), combine, i // len(shares))
        for i in range(cold_count(len(chosen) * expert_bytes))
    ]


def _through_fp8(x: torch.Tensor) -> torch.Tensor:
    groups = x.bfloat16().float().unflatten(1, (-1, 128))
    scale = groups.abs().amax(2, keepdim=True) / torch.finfo(FP8).max
    return ((groups / scale).to(FP8).float() * scale).flatten(1)


def reference(weights: Weights, form: Format, turn: Turn) -> tuple[torch.Tensor, torch.Tensor]:
    """Some tokens, from the first to the last, and their results, computed in float32."""
    tokens = len(turn.x)
    sample = torch.linspace(0, tokens - 1, min(tokens, SAMPLED_TOKENS)).long().to(turn.x.device)
    as_input = _through_fp8 if form == FP8_BLOCKS else torch.Tensor.float
    x, ids = as_input(turn.x[sample]), turn.ids[sample].long()
    shares = x.new_zeros(len(x), len(weights.down.values)).scatter_(1, ids, turn.combine[sample])
    result = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        gate_up, down = (
            Operand(*(x[expert] if isinstance(x, torch.Tensor) else x for x in w)).real()
            for w in weights
        )
        gate, up = (x @ gate_up.T).chunk(2, dim=1)
        h = as_input(torch.nn.functional.silu(gate) * up)
        result.addcmul_(shares[:, expert, None], h @ down.T)
    return sample, result.bfloat16()
