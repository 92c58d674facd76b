"""Making a product of the library into torch operators, with and without `out`."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._model.dtypes import parse
from .._model.problem import GATES
from .._model.strided import Shape, resized
from .._operations.checks import SCALES, default_out_dtype
from . import _out
from ._shortcut import add_shortcut

_TERMS = ("bias", "addend", "combine", *SCALES, "alpha", "beta", "divisor", "epilogue")


def torch_dtype(dtype: Any, argument: str) -> torch.dtype:
    """The torch dtype for any of the library's ways to name one."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = parse(dtype, argument).name
    named: torch.dtype = getattr(torch, f"{name}_x2" if name == "float4_e2m1fn" else name)
    return named


def weight_shape(weight: Tensor, b_dtype: str | None) -> Shape:
    """In values. Where an element holds several, they may be packed along any axis."""
    if b_dtype is None and weight.itemsize > 1:
        return tuple(weight.shape)
    bits = 8 * weight.itemsize, parse(b_dtype or weight.dtype, "b_dtype").bits
    return resized(tuple(weight.shape), weight.stride(), *bits, "weight")[0]


def width(n: int, epilogue: str | None) -> int:
    return n // 2 if epilogue in GATES else n


class Operator:
    """`cublaslt_py::name`, which returns its result, and `name_out`, which fills a first argument.

    `tensors` and `options` are the schema's two parts. `empty` makes a tensor like the result, from
    the arguments by name and a dtype.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        tensors: Sequence[str],
        options: Sequence[str],
        empty: Callable[[dict[str, Any], torch.dtype], Tensor],
    ) -> None:
        self._function, self._empty = function, empty
        self._names = [declaration.split()[1] for declaration in tensors]
        arguments = ", ".join([*tensors, "*", *options])
        self.returning = torch.library.custom_op(
            f"cublaslt_py::{name}", self._run, mutates_args=(), schema=f"({arguments}) -> Tensor"
        )
        add_shortcut(name, self._run)
        self.returning.register_fake(self._result)
        self._filling = _out.define(name, arguments, self._run, self.returning)

    def __call__(self, *tensors: Any, out: Tensor | None = None, **arguments: Any) -> Tensor:
        if out is None:
            return cast(Tensor, self.returning(*tensors, **arguments))
        self._filling(out, *tensors, **arguments)
        return out

    def _run(self, *tensors: Any, divisor: Any = None, zero: Any = None, **options: Any) -> Any:
        for name, tensor in zip(self._names, tensors, strict=True):
            if tensor is not None:
                options[name] = tensor
        if divisor is not None:
            options.setdefault("scale_out", divisor)
        if zero is not None:
            options.setdefault("zero_b", zero)
        return self._function(**options)

    def _result(self, *tensors: Any, **given: Any) -> Tensor:
        given |= zip(self._names, tensors, strict=True)
        dtype = given.get("out_dtype")
        if dtype is None:
            plain = all(given.get(name) is None for name in _TERMS)
            dtype = getattr(torch, default_out_dtype(parse(given["x"].dtype, "x"), plain).name)
        return self._empty(given, dtype)
