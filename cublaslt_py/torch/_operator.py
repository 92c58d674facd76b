"""Making a product of the library into torch operators, with and without `out`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._compile import _disable_dynamo

from .._model.dtypes import parse
from .._model.problem import GATES
from .._model.strided import Shape, resized
from .._operations.checks import SCALES, default_out_dtype
from . import _out

_TERMS = ("bias", "addend", "combine", *SCALES, "alpha", "beta", "divisor", "epilogue")
_LIBRARY: Any = torch.library.Library("cublaslt_py", "FRAGMENT")
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset


def torch_dtype(dtype: Any, argument: str) -> torch.dtype:
    """The torch dtype for any of the library's ways to name one."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = parse(dtype, argument).name
    named: torch.dtype = getattr(torch, f"{name}_x2" if name == "float4_e2m1fn" else name)
    return named


def weight_rows(weight: Tensor, b_dtype: str | None) -> int:
    """N. Where an element holds several values, they may be packed along either axis."""
    if b_dtype is None and weight.itemsize > 1:
        return weight.shape[-2]
    bits = 8 * weight.itemsize, parse(b_dtype or weight.dtype, "b_dtype").bits
    return resized(tuple(weight.shape), weight.stride(), *bits, "weight")[0][-2]


def _untraced(kernel: Callable[..., Any]) -> Any:
    """Unlike torch.compiler.disable, this does not import the compiler until the first call."""
    return _disable_dynamo(functools.partial(kernel))  # it writes to what it is given


@functools.cache
def _only_the_device_follows(keys: int) -> bool:
    """Whether no mode, subclass or tracer waits between autograd and the product."""
    following = torch.DispatchKeySet.from_raw_repr(keys) & _AFTER_AUTOGRAD
    return following.highestPriorityTypeId().name in ("CPU", "CUDA")


class Operator:
    """`cublaslt_py::name`, which returns its result, and `name_out`, which fills a first argument.

    `tensors` and `options` are the schema's two parts. `rows` gives the result's shape but for its
    last axis, from the arguments by name. `gradient.apply` takes a function that computes the
    result, the options and the tensors.

    It is registered piece by piece: torch.library.custom_op's wrappers cost more than the product.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        tensors: Sequence[str],
        options: Sequence[str],
        rows: Callable[[dict[str, Any]], Shape],
        gradient: Any,
    ) -> None:
        self._function, self._rows, self._gradient = function, rows, gradient
        self._names = [declaration.split()[1] for declaration in tensors]
        arguments = ", ".join([*tensors, "*", *options])
        _LIBRARY.define(f"{name}({arguments}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
        self._returning = getattr(torch.ops.cublaslt_py, name).default
        _LIBRARY.impl(name, _untraced(self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, _untraced(self._record), "Autograd", with_keyset=True)
        torch.library.register_fake(self._returning, self._result, lib=_LIBRARY)
        self._filling = _out.define(name, arguments, self._run, self._returning)

    def __call__(self, *tensors: Any, out: Tensor | None = None, **arguments: Any) -> Tensor:
        if out is None:
            return cast(Tensor, self._returning(*tensors, **arguments))
        self._filling(out, *tensors, **arguments)
        return out

    def _record(self, keys: Any, *tensors: Any, **options: Any) -> Any:
        has_gradient = is_grad_enabled() and torch._C._any_requires_grad(*tensors)
        if not has_gradient and _only_the_device_follows(keys.raw_repr()):
            return self._run(*tensors, **options)

        def compute() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._returning.redispatch(keys & _AFTER_AUTOGRAD, *tensors, **options)

        return self._gradient.apply(compute, options, *tensors) if has_gradient else compute()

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
        x: Tensor = given["x"]
        n = weight_rows(given["weight"], given.get("b_dtype"))
        columns = n // 2 if given.get("epilogue") in GATES else n
        dtype = given.get("out_dtype")
        if dtype is None:
            plain = all(given.get(name) is None for name in _TERMS)
            dtype = getattr(torch, default_out_dtype(parse(x.dtype, "x"), plain).name)
        return x.new_empty((*self._rows(given), columns), dtype=dtype)
