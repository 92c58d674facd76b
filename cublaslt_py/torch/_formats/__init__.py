"""Quantized checkpoints' tensors, read into the one layout that the kernels take."""

from collections.abc import Callable, Mapping
from typing import Any

from . import compressed, published
from .found import Found, Read, setting

Reader = Callable[[Found], Read]

_METHODS: dict[str, Callable[[Mapping[str, Any]], Reader]] = {
    "awq": published.awq,
    "compressed-tensors": compressed.reader,
    "fp8": published.fp8,
    "gptq": published.gptq,
    "mxfp4": published.mxfp4,
}


def reader(config: Mapping[str, Any] | None) -> Reader:
    """For a checkpoint with this quantization_config. It refuses what it cannot read."""
    if config is None:
        return published.state_dict
    return _METHODS[setting(config, "quant_method", tuple(_METHODS))](config)
