"""compressed-tensors: its config groups, and reading its tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import cublaslt_py as lt

from ..._model.strided import ceil_div
from .._quantized import FP4, Quantized, as_bytes
from .found import FLOATS, Found, Read, block_size, codes_in, group_size, setting

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense",
)  # fmt: skip
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


class Scheme(NamedTuple):
    """A config group."""

    kind: str  # "int" or "float"
    bits: int
    block: tuple[int | None, int | None]  # None is a whole axis
    symmetric: bool = True
    activations: str | None = None

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Scheme":
        weights, inputs = group["weights"], group.get("input_activations") or {}
        bits = setting(weights, "num_bits", (4, 8), 8)
        kind = setting(weights, "type", ("int", "float"), "int")
        implied = "tensor" if weights.get("group_size") is None else "group"
        block: tuple[int | None, int | None]
        match setting(weights, "strategy", _STRATEGIES, implied):
            case "tensor":
                block = None, None
            case "channel":
                block = 1, None
            case "block":
                block = block_size(weights, "block_structure")
            case _:
                block = 1, group_size(weights)
        symmetric = setting(weights, "symmetric", (True, False)[: 1 + (kind == "int")], True)
        has_inputs = setting(inputs, "num_bits", range(33), 0) == 8
        activations = "fp8" if inputs.get("type") == "float" else "int8"
        return cls(kind, bits, block, symmetric, activations if has_inputs else None)

    @property
    def format(self) -> str:
        if self.kind == "int":
            return "int-quantized" if self.activations else "pack-quantized"
        if self.bits == 8:
            return "float-quantized"
        return "nvfp4-pack-quantized" if self.block[1] == 16 else "mxfp4-pack-quantized"

    def config(self, targets: list[str]) -> dict[str, Any]:
        common = {"type": self.kind, "num_bits": self.bits, "symmetric": self.symmetric}
        weights: dict[str, Any] = {**common, "dynamic": False}
        match self.block:
            case None, None:
                weights["strategy"] = "tensor"
            case 1, None:
                weights["strategy"] = "channel"
            case 1, size:
                is_nvfp4 = self.format.startswith("nvfp4")
                weights |= {"strategy": "tensor_group" if is_nvfp4 else "group", "group_size": size}
            case block:
                weights |= {"strategy": "block", "block_structure": list(block)}
        if (self.kind, self.bits) == ("float", 4):
            weights["scale_dtype"] = str(E4M3 if self.block[1] == 16 else torch.uint8)
        inputs: dict[str, Any] = {**common, "dynamic": True, "strategy": "token"}
        if self.block[1]:
            inputs |= {"strategy": "group", "group_size": self.block[1]}
        return {
            "targets": targets,
            "format": self.format,
            "weights": weights,
            "input_activations": inputs if self.activations else None,
        }


def reader(config: Mapping[str, Any]) -> Callable[[Found], Read]:
    setting(config, "format", _FORMATS, "mixed-precision")
    setting(config, "transform_config", ({},), {})  # rotations that run beside the layers
    setting(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    groups = config.get("config_groups") or {}
    if not (isinstance(groups, Mapping) and all(isinstance(x, Mapping) for x in groups.values())):
        raise lt.ArgumentError(f"quantization_config has config_groups = {groups!r:.80}.")
    schemes: dict[Scheme, set[str]] = {}  # with their targets
    for group in groups.values():
        if group.get("weights"):
            schemes.setdefault(Scheme.of(group), set()).update(map(str, group.get("targets") or ()))

    def read(found: Found) -> Read:
        """The tensors' own types and shapes say which group a layer is in."""
        readings: dict[Scheme, Quantized] = {}
        errors = [lt.ArgumentError(f"{found.key} is quantized, but config_groups is empty.")]
        for scheme in schemes:
            try:
                readings[scheme] = read_by(found, scheme)
            except lt.ArgumentError as error:
                errors.append(error)
        if not readings:
            raise lt.ArgumentError(" Or: ".join(dict.fromkeys(map(str, errors[1:] or errors))))
        naming = [x for x in readings if found.key.removesuffix(".weight") in schemes[x]]
        activations = {scheme.activations for scheme in naming or readings}
        weight = found.in_groups(next(iter(readings.values())), "_g_idx")
        return Read(weight, activations.pop() if len(activations) == 1 else None)

    return read


def read_by(found: Found, scheme: Scheme) -> Quantized:
    *rows, columns = found.shape
    grid = found.grid(*scheme.block)
    if scheme.kind == "int":
        return _read_integers(found, scheme)
    if scheme.bits == 8:
        values = found.take("", (E4M3,), found.shape)
    else:
        values = found.take("_packed", (torch.uint8,), (*rows, columns // 2))
    packing = FP4 if scheme.bits == 4 else None
    if packing and scheme.block[1] == 16:
        divisor = found.take("_global_scale", FLOATS, tuple(rows[:-1]), (*rows[:-1], 1))
        scale = found.take("_scale", (E4M3, *FLOATS), *grid)
        return Quantized(values, scale, factor=1 / divisor.float(), packing=FP4)
    exponents = (torch.uint8,) if scheme.block[1] == 32 else ()
    scale = found.take("_scale", (*FLOATS, *exponents), *grid)
    return Quantized(values, scale.view(E8M0) if scale.itemsize == 1 else scale, packing=packing)


def _read_integers(found: Found, scheme: Scheme) -> Quantized:
    """Packed codes, and packed zero points, have half their range added."""
    (*rows, columns), bits = found.shape, scheme.bits
    is_packed = "" not in found.tensors
    if is_packed:
        words = found.take("_packed", (torch.int32,), (*rows, ceil_div(columns * bits, 32)))
        values = as_bytes(words)[..., : ceil_div(columns * bits, 8)]
        if columns * bits % 8:
            raise lt.NotSupportedError(f"{found.key} has an odd number of 4-bit columns.")
    else:
        values = found.take("", (torch.int8,), found.shape)
    scale = found.take("_scale", FLOATS, *found.grid(*scheme.block))
    zero = found.tensors.get("_zero_point")
    if scheme.symmetric:
        if zero is not None and (zero.dtype == torch.int32 or zero.any()):
            raise lt.ArgumentError(f"{found.key} has zero points, but its config is symmetric.")
        if not is_packed:
            return Quantized(values, scale)
        if bits == 4:
            return Quantized(values ^ 0x88, scale, packing="int4")
        return Quantized((values ^ 0x80).view(torch.int8), scale)
    if is_packed and (zero is None or zero.dtype == torch.int32):
        *experts, down, across = scale.shape
        shape = (*experts, ceil_div(down * bits, 32), across)
        zero = codes_in(found.take("_zero_point", (torch.int32,), shape).mT, bits)[..., :down].mT
    else:
        zero = found.take("_zero_point", (torch.int8,), *found.grid(*scheme.block))
        zero = zero.view(torch.uint8) + (1 << bits - 1) if is_packed else zero
    packing = "uint4" if is_packed and bits == 4 else None
    return Quantized(values.contiguous(), scale, zero.contiguous(), packing=packing)
