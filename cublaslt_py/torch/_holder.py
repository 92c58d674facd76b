"""A module that may hold weights in quantized form, and still shows them as float ones."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import cublaslt_py as lt

from . import _peft
from ._formats.found import SUFFIXES, Found
from ._formats.writing import read_saved
from ._quantized import Quantized
from ._rounding import quantized, recipe_of
from ._weight import QuantizedWeight, as_float

# For each weight that a layer can have, the buffers of Quantized's tensors. State dicts hold these.
BUFFERS = {
    name: (f"quantized_{name}", *(f"{name}_{field}" for field in Quantized._fields[1:-1]))
    for name in ("weight", "gate_up_proj", "up_proj", "down_proj")
}
_FLOAT_AGAIN = (
    "The state dict has float weights for quantized layers, so those layers are float again. "
    "Call convert to quantize them."
)


def named(prefix: str, name: str, stored: Quantized) -> dict[str, Tensor]:
    tensors = zip(BUFFERS[name], stored[:-1], strict=True)
    return {prefix + key: tensor for key, tensor in tensors if isinstance(tensor, Tensor)}


def _rename_saved(name: str, like: Quantized, state: dict[str, Any], prefix: str) -> None:
    """Gives our names and layout to a linear layer's tensors, if save_pretrained wrote them."""
    key = prefix + name
    if name == "weight" and (key in state or f"{key}_packed" in state):
        tensors = {role: state.pop(key + role) for role in SUFFIXES if key + role in state}
        state.update(named(prefix, name, read_saved(Found(key, tensors, like.shape), like)))


class Holder(nn.Module):
    """While a quantized weight is in force, the parameter of its name is None.

    So whatever puts a tensor there, or takes the name away as a parametrization does, takes effect.
    """

    activations: str | None = None
    is_transposed = False  # whether the float weights are (K, N). Quantized ones never are.
    _float_type: torch.dtype = torch.bfloat16  # what .to() would have made of a float weight
    _packings: Mapping[str, str | None] = {}

    def stored(self, name: str) -> Quantized | None:
        parameter: Any = self._parameters.get(name, False)
        if parameter is not None:
            if type(parameter) is not QuantizedWeight:
                return None
            self.register_parameter(name, parameter)  # put back by torch.func.functional_call
        return self._buffered(name)

    def _buffered(self, name: str) -> Quantized | None:
        buffers: dict[str, Any] = self._buffers
        values, scale, zero, factor, order = BUFFERS[name]
        if values not in buffers:
            return None
        optional = buffers.get(zero), buffers.get(factor), buffers.get(order)
        return Quantized(buffers[values], buffers[scale], *optional, self._packings.get(name))

    def quantized_weights(self) -> dict[str, Quantized]:
        return {name: stored for name in BUFFERS if (stored := self.stored(name))}

    def hold(self, name: str, stored: Quantized, dtype: torch.dtype) -> None:
        """Puts a quantized weight in the place of the one of that name."""
        self._replace(name, None)
        for key, tensor in named("", name, stored).items():
            self.register_buffer(key, tensor)
        self._packings, self._float_type = {**self._packings, name: stored.packing}, dtype

    def release(self, name: str, weight: nn.Parameter | None) -> None:
        """Puts a float weight in the place of a quantized one."""
        self._replace(name, weight)

    def _replace(self, name: str, weight: nn.Parameter | None) -> None:
        self._parameters[name] = weight
        for key in BUFFERS[name]:
            self._buffers.pop(key, None)

    def oriented(self, weight: Tensor) -> Tensor:
        """From the float weight's order of axes to the quantized one's, or back."""
        return weight.mT if self.is_transposed else weight

    def __getattr__(self, name: str) -> Any:
        if name in BUFFERS and (stored := self.stored(name)):
            return as_float(stored, self._float_type, self.is_transposed)
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: Any) -> None:
        """Assignment comes here too. A float parameter may be tied or trained, so it is kept."""
        if not isinstance(param, QuantizedWeight) or name not in BUFFERS:
            if name in BUFFERS and self._buffered(name):
                return self.release(name, param)
            return super().register_parameter(name, param)
        held = self._buffered(name)
        if held and held.shape == param.stored.shape and param.is_whole(self.is_transposed):
            return self.hold(name, param.stored, self._float_type)
        return self.release(name, nn.Parameter(param.clone(), param.requires_grad))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if _peft.is_calling("utils"):  # it copies a module of `modules_to_save`, to train it
            for name in self.quantized_weights():
                self._turn_float(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets .to() and .half() move the quantized tensors, but not cast them."""
        weights = [stored for name in BUFFERS if (stored := self._buffered(name))]
        fixed = {id(tensor) for stored in weights for tensor in stored}
        for stored in weights:
            self._float_type = fn(stored.values.new_empty(0, dtype=self._float_type)).dtype

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_cast = id(tensor) in fixed and moved.dtype != tensor.dtype
            return tensor.to(moved.device) if is_cast else moved

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        try:
            for name, stored in self.quantized_weights().items():
                if (weight := self._saved_float(name, state, prefix)) is not None:
                    if not stored.values.is_meta:
                        # Older state dicts hold in float what convert then passed over.
                        warnings.warn(_FLOAT_AGAIN, stacklevel=1)
                        self._turn_float(name)
                        return self._load_from_state_dict(state, prefix, *others)
                    made = quantized(self.oriented(weight).to(self._float_type), recipe_of(stored))
                    del state[prefix + name]
                    state.update(named(prefix, name, made))
                _rename_saved(name, stored, state, prefix)
                self._check_types(name, state, prefix)
        except lt.ArgumentError as error:
            others[-1].append(str(error))
        else:
            super()._load_from_state_dict(state, prefix, *others)

    def _saved_float(self, name: str, state: dict[str, Any], prefix: str) -> Any:
        saved, shape = state.get(prefix + name), getattr(self, name).shape
        if saved is None or saved.itemsize == 1:
            return None
        if saved.shape != shape:
            raise lt.ArgumentError(
                f"{prefix}{name} has shape {tuple(saved.shape)} in the checkpoint, and "
                f"{tuple(shape)} in the model."
            )
        return saved

    def _turn_float(self, name: str) -> None:
        self.release(name, nn.Parameter(getattr(self, name).clone()))

    def _check_types(self, name: str, state: dict[str, Any], prefix: str) -> None:
        """Loading casts, and FP8 values cast to int8 would be silently wrong."""
        for buffer in BUFFERS[name][:2]:
            saved, held = state.get(prefix + buffer), self._buffers.get(buffer)
            if saved is None or held is None or min(saved.itemsize, held.itemsize) > 1:
                continue
            if saved.dtype != held.dtype:
                raise lt.ArgumentError(
                    f"{prefix}{buffer} is {saved.dtype} in the checkpoint and {held.dtype} in the "
                    "model. Convert the model with the checkpoint's weights= first."
                )

    def extra_repr(self) -> str:
        kinds = {str(x.packing or x.values.dtype) for x in self.quantized_weights().values()}
        activations = f", activations={self.activations!r}" if self.activations else ""
        return f"weights={' and '.join(sorted(kinds)) or 'float'}{activations}"
