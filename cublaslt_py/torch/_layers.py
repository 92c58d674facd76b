"""Layers that stand in for nn.Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from cublaslt_py import linear as _direct_linear

from . import _epilogues
from ._functional import linear
from ._recording import is_intercepted

HALF_TYPES = (torch.float16, torch.bfloat16)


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
        if not (is_intercepted(input) or is_grad_enabled()):
            # self.weight would go through Module.__getattr__, which is slow.
            parameters: dict[str, Any] = self._parameters
            try:
                weight, bias = parameters["weight"], parameters["bias"]
            except KeyError:  # pruned, parametrized or replicated
                weight, bias = self.weight, self.bias
            return _direct_linear(input, weight, bias, epilogue=self.epilogue)
        return linear(input, self.weight, self.bias, epilogue=self.epilogue)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, epilogue={self.epilogue!r}"


class QuantizedLinear(nn.Module):
    """A layer whose frozen weight is int8 or FP8, with a float32 scale for each row."""

    in_features: int
    out_features: int
    epilogue: str | None
    bias: nn.Parameter | None
    quantized_weight: Tensor
    weight_scale: Tensor
    _like: Tensor  # empty; has the dtype that .to() would have given a float weight

    @classmethod
    def take_over(cls, layer: Any, quantized: Tensor, scale: Tensor) -> None:
        """Turns a Linear into this class in place, so that every reference to it holds."""
        like = layer.weight.new_empty(0)
        del layer.weight
        layer.__class__ = cls
        # Not called "weight", so that a float checkpoint is refused and not truncated into it.
        layer.register_buffer("quantized_weight", quantized)
        layer.register_buffer("weight_scale", scale)
        layer.register_buffer("_like", like, persistent=False)

    @property
    def weight(self) -> Tensor:
        """A float copy, for code that reads the weight instead of calling the layer."""
        return (self.quantized_weight.float() * self.weight_scale).to(self._like.dtype)

    def forward(self, input: Tensor) -> Any:
        if input.dtype not in HALF_TYPES and not torch.is_autocast_enabled(input.device.type):
            return linear(input, self.weight, self.bias, epilogue=self.epilogue)
        buffers, parameters = self._buffers, self._parameters
        call: Any = linear if is_intercepted(input) or is_grad_enabled() else _direct_linear
        return call(
            input,
            buffers["quantized_weight"],
            parameters["bias"] if "bias" in parameters else self.bias,  # noqa: SIM401 - lazily
            scale_b=buffers["weight_scale"],
            epilogue=self.epilogue,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets .to() and .half() move the weight and its scale, but not cast them."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            fixed = tensor is self.quantized_weight or tensor is self.weight_scale
            return tensor.to(moved.device) if fixed and moved.dtype != tensor.dtype else moved

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Loading casts, and FP8 values cast to int8 would be silently wrong."""
        key, dtype = f"{prefix}quantized_weight", self.quantized_weight.dtype
        if key in state and state[key].dtype != dtype:
            errors = others[-1]
            errors.append(
                f"{key} is {state[key].dtype} in the checkpoint and {dtype} in the model. "
                "Convert the model with the checkpoint's weights= first."
            )
        else:
            super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, epilogue={self.epilogue!r}, "
            f"weights={self.quantized_weight.dtype}"
        )
