"""Reads the two routed calls off transformers' module of experts, in the builder's process."""

from typing import Any

import torch

from .._errors import ArgumentError
from ..torch._transformers import expert_weights, gate_epilogue
from .model_layers import Linear


def expert_calls(path: str, experts: Any, mixture: Any) -> list[Linear]:
    """Empty unless it has transformers' common form. `mixture` is the module that holds it."""
    if not (names := expert_weights(experts)):
        return []
    weights, (up, down) = dict(experts.named_parameters()), names
    count = len(weights[up])
    top_k = next((x.top_k for x in mixture.modules() if hasattr(x, "top_k")), None)
    if not isinstance(top_k, int) or not 1 <= top_k <= count:
        raise ArgumentError(
            f"each token takes {top_k!r:.40} of {count} experts. Check num_experts_per_tok."
        )

    def call(name: str) -> Linear:
        # However transformers holds them, a server keeps them (E, N, K), which the kernels read.
        n, k = weights[name].shape[1:][:: -1 if experts.is_transposed else 1]
        return Linear(f"{path}.{name}", n, k, f"{name}_bias" in weights, experts=count, top_k=top_k)

    return [call(up)._replace(epilogue=gate_epilogue(experts)), call(down)._replace(combine=True)]


def is_router(module: Any, mixture: Any) -> bool:
    """Whether it scores the experts with a weight of its own, as a linear layer would."""
    weight = getattr(module, "weight", None)
    has_matrix = isinstance(weight, torch.Tensor) and weight.ndim == 2
    return has_matrix and hasattr(module, "top_k") and hasattr(mixture, "experts")
