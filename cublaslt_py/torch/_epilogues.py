"""The epilogues as torch functions, for calls that record a gradient."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import cublaslt_py as lt

from .._model.problem import EPILOGUES, GATES

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "silu": functional.silu,
}


def check(epilogue: str | None, columns: int) -> None:
    if epilogue not in EPILOGUES:
        raise lt.ArgumentError(f"epilogue must be one of {list(EPILOGUES)}, not {epilogue!r}.")
    if epilogue in GATES and columns % 2:
        raise lt.ArgumentError(
            f"epilogue {epilogue!r} multiplies two halves of the columns, so the weight needs an "
            f"even number of rows, not {columns}."
        )


def apply(epilogue: str | None, x: Tensor, channels: int = -1) -> Tensor:
    if epilogue is None:
        return x
    if epilogue in GATES:
        gate, value = x.tensor_split(2, dim=channels)
        return apply(GATES[epilogue], gate) * value
    return _ACTIVATIONS[epilogue](x)
