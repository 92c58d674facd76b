"""Reads the two routed calls off transformers' module of experts, in the builder's process."""

from typing import Any

import torch
from torch.nn.functional import gelu, silu

from .._errors import ArgumentError
from .model_layers import Linear


def expert_calls(path: str, experts: Any, mixture: Any) -> list[Linear]:
    """Empty unless it has transformers' common form. `mixture` is the module that holds it."""
    weights = dict(experts.named_parameters())
    up = "gate_up_proj" if "gate_up_proj" in weights else "up_proj"
    matrices = {name for name in weights if not name.endswith("_bias")}
    if (
        matrices != {up, "down_proj"}
        or not hasattr(experts, "is_transposed")
        or getattr(experts, "has_post_expert_norm", False)  # it would come before the sum
    ):
        return []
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

    epilogue = _gate(experts) if up == "gate_up_proj" else None
    return [call(up)._replace(epilogue=epilogue), call("down_proj")._replace(combine=True)]


def is_router(module: Any, mixture: Any) -> bool:
    """Whether it scores the experts with a weight of its own, as a linear layer would."""
    weight = getattr(module, "weight", None)
    has_matrix = isinstance(weight, torch.Tensor) and weight.ndim == 2
    return has_matrix and hasattr(module, "top_k") and hasattr(mixture, "experts")


def _gate(experts: Any) -> str | None:
    """The epilogue that gives the same values. Many models clamp or interleave theirs."""
    rising = torch.linspace(-6, 6, 256) ** 3
    x = torch.stack([rising, -rising])
    gate, up = x.chunk(2, -1)
    try:
        got = experts._apply_gate(x.clone())
    except (AttributeError, RuntimeError):  # it needs weights, or the real width
        return None
    ours = {"swiglu": silu(gate) * up, "geglu": gelu(gate, approximate="tanh") * up}
    return next((name for name, y in ours.items() if torch.allclose(got, y, 1e-4, 1e-4)), None)
