"""Layers of transformers that are no nn.Linear: Conv1D, and the modules of experts."""

import sys
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn.functional import gelu, silu

from . import _peft
from ._classes import Adopted
from ._holder import Holder
from ._products import (
    HALF_TYPES,
    Calls,
    calls_for,
    capability,
    float_linear,
    quantized_linear,
    routed_linear,
)
from ._recording import needs_grad

_MOST_ROWS_OFF_HOPPER = 16  # for an expert. Past them, the decode kernel rereads its weights.


def has_recent_transformers() -> bool:
    """Whether the imported one has the loader that _loading and _saving were written for."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= (5, 17)


def is_named(module: nn.Module, name: str) -> bool:
    kind = type(module)
    return kind.__name__ == name and kind.__module__.startswith("transformers")


class Conv1D(Adopted, Holder):
    """GPT-2's linear layer."""

    is_transposed = True

    def forward(self, x: Tensor) -> Any:
        if stored := self.stored("weight"):
            return quantized_linear(x, stored, self.bias, None, self.activations, calls_for(x))
        return float_linear(x, self.weight.mT, self.bias, None, calls_for(x))


class Experts(Adopted, Holder):
    """Two routed calls. For gradients, and where it is faster, the class's own forward runs."""

    weight_names: tuple[str, str]
    epilogue: str | None

    def lay_out(self) -> None:
        """Stores float weights as the kernels read them, (E, N, K), and keeps their shapes."""
        for weight in (self._parameters.get(name) for name in self.weight_names):
            if weight is not None and not self.oriented(weight).is_contiguous():
                weight.data = self.oriented(self.oriented(weight.data).contiguous())

    def forward(self, *arguments: Any, **named: Any) -> Any:
        if len(arguments) == 3 and not named and self._runs_here(*arguments):
            x, experts, shares = arguments
            return self.mixed(x, experts, shares, calls_for(x))
        return super().forward(*arguments, **named)

    def mixed(self, x: Tensor, experts: Tensor, shares: Tensor, calls: Calls) -> Tensor:
        def product(rows: Tensor, name: str, **terms: Any) -> Any:
            weight = self.stored(name) or self.oriented(getattr(self, name))
            bias = getattr(self, f"{name}_bias", None)
            rows = rows if rows.dtype == dtype else rows.to(dtype)
            return routed_linear(rows, weight, experts, self.activations, calls, bias=bias, **terms)

        dtype, (up, down) = self.weight_type(), self.weight_names
        hidden = product(x, up, epilogue=self.epilogue)
        if self.epilogue is None:
            activation = self._apply_gate if up == "gate_up_proj" else self.act_fn
            hidden = activation(hidden.flatten(0, 1)).unflatten(0, experts.shape)
        result: Tensor = product(hidden, down, combine=shares)
        return result if x.dtype == dtype else result.to(x.dtype)

    def weight_type(self) -> torch.dtype:
        down = self.weight_names[1]
        dtype: torch.dtype = self._float_type if self.stored(down) else getattr(self, down).dtype
        return dtype

    def _runs_here(self, x: Tensor, experts: Tensor, shares: Tensor) -> bool:
        if "parametrizations" in self._modules:  # as peft's adapters of experts are
            return False
        if self.weight_type() not in HALF_TYPES or x.ndim != 2:
            return False
        if is_grad_enabled() and needs_grad(x, shares, *self._parameters.values()):
            return False
        if self.stored(self.weight_names[1]) or (card := capability(x)) == (9, 0):
            return True
        count = len(getattr(self, self.weight_names[1]))
        return card >= (8, 0) and experts.numel() <= _MOST_ROWS_OFF_HOPPER * count

    def named_parameters(self, *arguments: Any, **options: Any) -> Any:
        """peft looks here for weights to adapt. Other tools would move or save what they find."""
        found = list(super().named_parameters(*arguments, **options))
        if _peft.is_calling("tuners"):
            found += [(name, getattr(self, name)) for name in self.quantized_weights()]
        return iter(found)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.lay_out()


def expert_weights(experts: Any) -> tuple[str, str] | None:
    """The names of its two weights, if the module has transformers' common form of experts."""
    if not ("is_transposed" in vars(experts) and hasattr(experts, "_apply_gate")):
        return None
    if getattr(experts, "has_post_expert_norm", False):  # it would come before the sum
        return None
    names = {name for name, _ in experts.named_parameters() if not name.endswith("_bias")}
    up = "gate_up_proj" if "gate_up_proj" in names else "up_proj"
    return (up, "down_proj") if names == {up, "down_proj"} else None


def gate_epilogue(experts: Any) -> str | None:
    """The epilogue that gives the same values. Many models clamp or interleave theirs."""
    if not hasattr(experts, "gate_up_proj"):
        return None
    rising = torch.linspace(-6, 6, 256, dtype=torch.float32, device="cpu") ** 3
    x = torch.stack([rising, -rising])
    gate, up = x.chunk(2, -1)
    try:
        got = experts._apply_gate(x.clone())
    except (AttributeError, RuntimeError):  # it needs weights, or the real width
        return None
    ours = {"swiglu": silu(gate) * up, "geglu": gelu(gate, approximate="tanh") * up}
    return next((name for name, y in ours.items() if torch.allclose(got, y, 1e-4, 1e-4)), None)
