"""Layers that stand in for nn.Linear."""

from typing import Any

import torch
from torch import Tensor, nn

import cublaslt_py as lt

from . import _epilogues
from ._classes import change_class
from ._holder import Holder
from ._operands import from_operands
from ._products import (
    HALF_TYPES,
    calls_for,
    check_activations,
    float_linear,
    quantized_linear,
    takes_activations,
)


class Linear(nn.Linear):
    """nn.Linear on cuBLASLt, with the same state dict and an optional fused `epilogue`.

    `out_features` counts the weight's rows, so a gated epilogue returns half as many columns.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        epilogue: str | None = None,
    ) -> None:
        _epilogues.check(epilogue, out_features)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.epilogue = epilogue

    def forward(self, input: Tensor) -> Any:
        weight, bias = weight_and_bias(self)
        return float_linear(input, weight, bias, self.epilogue, calls_for(input))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, epilogue={self.epilogue!r}"


class QuantizedLinear(Holder, nn.Linear):
    """An nn.Linear whose weight is frozen in 8 or 4 bits.

    The arguments mean what they do in `linear`, and the tensors are not copied. `dtype` is the type
    in which `.weight` is read: by default the bias's or the scale's, else bfloat16.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        scale_b: Tensor,
        zero_b: Tensor | int | None = None,
        dq_scale: Tensor | float | None = None,
        b_dtype: Any = None,
        epilogue: str | None = None,
        activations: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        stored = from_operands(weight, scale_b, zero_b, dq_scale, b_dtype)
        self.out_features, self.in_features = stored.shape
        _epilogues.check(epilogue, self.out_features)
        check_activations(activations)
        if activations and not takes_activations(stored, activations):
            raise lt.ArgumentError(
                f"activations={activations!r} needs a weight of that type with no zero points, and "
                "scales for the tensor, for rows, or in FP8 for blocks 128 wide."
            )
        if bias is not None and bias.shape != (self.out_features,):
            raise lt.ArgumentError(
                f"bias has shape {tuple(bias.shape)}, but the weight has {self.out_features} rows."
            )
        self.epilogue, self.activations = epilogue, activations
        if not (bias is None or isinstance(bias, nn.Parameter)):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        halves = (x.dtype for x in (bias, scale_b) if x is not None and x.dtype in HALF_TYPES)
        self.hold("weight", stored, dtype or next(halves, torch.bfloat16))

    def forward(self, input: Tensor) -> Any:
        parameters: dict[str, Any] = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401 - lazily
        if (weight := self.stored("weight")) is None:  # pruned, parametrized or swapped
            return float_linear(input, self.weight, bias, self.epilogue, calls_for(input))
        return quantized_linear(
            input, weight, bias, self.epilogue, self.activations, calls_for(input)
        )

    def release(self, name: str, weight: nn.Parameter | None) -> None:
        super().release(name, weight)
        change_class(self, Linear)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In older pickles, an empty buffer holds the weight's type."""
        if "_like" in state["_buffers"]:
            state["_float_type"] = state["_buffers"].pop("_like").dtype
            state["_parameters"]["weight"] = None
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, epilogue={self.epilogue!r}, {super().extra_repr()}"


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """layer.weight would go through Module.__getattr__, which is slow."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias  # pruned, parametrized or replicated
