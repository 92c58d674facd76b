"""What peft needs of quantized layers, beyond a weight that it can read and write."""

import sys
import traceback
from collections.abc import Iterator

from torch import nn

_GO_BETWEENS = ("torch.", "copy.", "cublaslt_py.")


def is_calling(part: str) -> bool:
    """Whether the present call comes from that part of peft.

    It has no hook for layers whose weights are no parameters, and drops their adapters.
    """
    frames = traceback.walk_stack(sys._getframe())
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in frames)
    caller = next((module for module in modules if not module.startswith(_GO_BETWEENS)), "")
    return caller.startswith(f"peft.{part}.")


def adapters(model: nn.Module) -> Iterator[nn.Module]:
    """Its own modules, which it trains and saves as float parameters."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(part := getattr(module, name, None), nn.Module):
                yield from part.modules()
