"""One weight's tensors in a checkpoint, and the checks that every format makes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cublaslt_py as lt

from ..._model.scales import BLOCKS
from ..._model.strided import Shape, ceil_div
from .._quantized import Quantized, as_bytes, packed, unpacked

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
GROUPS = BLOCKS[2:]

# A tensor's role is what its name has in place of the weight's, or after it.
OWN = "quantized_"
INPUT_SCALES = (".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale")
_SIBLINGS = (".qweight", ".qzeros", ".scales", ".g_idx", *INPUT_SCALES)
SUFFIXES = (
    "_global_scale", "_zero_point", "_scale_inv", "_packed", "_blocks", "_scales", "_scale",
    "_shape", "_g_idx", "_zero", "",
)  # fmt: skip


def split(key: str) -> tuple[str, str]:
    """The name that the float weight would have, and this tensor's role."""
    module, dot, leaf = key.rpartition(".")
    if dot + leaf in _SIBLINGS:
        return f"{module}.weight", dot + leaf
    if leaf.startswith(OWN):
        return module + dot + leaf.removeprefix(OWN), OWN
    suffix = next(suffix for suffix in SUFFIXES if key.endswith(suffix))
    return key.removesuffix(suffix), suffix


class Read(NamedTuple):
    weight: Quantized
    activations: str | None = None  # those that the checkpoint was made for


class Found(NamedTuple):
    key: str  # the float weight's name
    tensors: Mapping[str, Tensor]  # by role
    shape: Shape  # of the weight in the model, as (..., N, K)

    def name(self, role: str) -> str:
        module, dot, leaf = self.key.rpartition(".")
        if role == OWN:
            return module + dot + OWN + leaf
        return (module if role in _SIBLINGS else self.key) + role

    def take(self, role: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Tensor:
        """The tensor, in the first of the shapes that it may have."""
        if (tensor := self.tensors.get(role)) is None:
            raise lt.ArgumentError(f"The checkpoint has no {self.name(role)}.")
        if tensor.dtype not in dtypes or tuple(tensor.shape) not in shapes:
            raise lt.ArgumentError(
                f"{self.name(role)} is {tensor.dtype} of shape {tuple(tensor.shape)}, but the "
                f"model's config calls for {' or '.join(map(str, dtypes))} of shape {shapes[0]}."
            )
        return tensor.reshape(shapes[0])

    def grid(self, height: int | None, width: int | None) -> tuple[Shape, ...]:
        """The shapes in which scales for such blocks are saved. None is a whole axis."""
        *experts, rows, columns = self.shape
        down, across = ceil_div(rows, height or rows), ceil_div(columns, width or columns)
        shapes = [(*experts, down, across)]
        if width is None:
            shapes += [(*experts, down)] if height else [(*experts, 1), tuple(experts)]
        return tuple(shapes)

    def in_groups(self, weight: Quantized, role: str) -> Quantized:
        """Sorts the columns, where a tensor of that role puts them in groups out of order."""
        if role not in self.tensors:
            return weight
        groups = self.take(role, (torch.int32, torch.int64), self.shape[-1:])
        in_order = torch.arange(len(groups), device=groups.device) // weight.block[1]
        if (groups == in_order).all() or (groups == -1).all():  # -1 stands for no order
            return weight
        ranked, order = groups.sort(stable=True)
        if (ranked != in_order).any():
            raise lt.ArgumentError(
                f"{self.name(role)} does not put {weight.block[1]} columns in each group."
            )
        values = as_bytes(weight.values)
        values = packed(unpacked(values)[:, order]) if weight.packing else values[:, order]
        return weight._replace(values=values.view(weight.values.dtype), order=order[None])


def setting(config: Any, field: str, allowed: Sequence[Any], default: Any = None) -> Any:
    """One field of a quantization_config, whatever the case of its text."""
    if not isinstance(config, Mapping):
        raise lt.ArgumentError(
            f"quantization_config has {config!r:.80} in place of an object with {field}."
        )
    value = default if config.get(field) is None else config[field]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise lt.NotSupportedError(
            f"quantization_config has {field} = {config.get(field)!r:.80}, which cublaslt_py does "
            f"not read. It reads {', '.join(map(repr, allowed))}."
        )
    return allowed[allowed.index(value)]  # 4 for 4.0


def group_size(config: Any) -> int | None:
    size: int = setting(config, "group_size", (*GROUPS, -1))
    return None if size == -1 else size


def block_size(config: Any, field: str) -> tuple[int, int]:
    sizes = config.get(field)
    pair = sizes if isinstance(sizes, list | tuple) and len(sizes) == 2 else (sizes, None)
    rows, columns = (setting({field: size}, field, BLOCKS[1:]) for size in pair)
    return rows, columns


def codes_in(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest first."""
    return unpacked(as_bytes(words)) if bits == 4 else as_bytes(words)
