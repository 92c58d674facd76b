"""Giving a layer another class."""

import functools
from typing import Any

from torch import nn


class Adopted(nn.Module):
    """It keeps the layer's own class as a base, so tools that look for that still find it."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def adopted(ours: Any, theirs: Any) -> type:
    return type(theirs.__name__, (ours, theirs), {"__module__": __name__})


def _blank(ours: Any, theirs: Any) -> Any:
    return object.__new__(adopted(ours, theirs))


def change_class(layer: Any, kind: type) -> None:
    """In place, which keeps the parameters, their ties, and every reference to the layer."""
    own = layer.__class__.forward.__get__(layer)
    layer.__class__ = kind
    for name in ("forward", "_old_forward"):  # accelerate's hooks keep the bound method
        if vars(layer).get(name) == own:
            vars(layer)[name] = layer.__class__.forward.__get__(layer)
