"""The form of an operator that fills the caller's tensor, and that torch.compile keeps in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

import cublaslt_py as lt


def define(name: str, arguments: str, run: Callable[..., Any], returning: Any) -> Any:
    """`name_out(out, ...)`. It returns nothing, as torch.compile asks of an operator that writes.

    `run` is the library's call, and `returning` its operator, which takes the same `arguments`.
    """

    def write(base: Tensor, view: list[int], *tensors: Any, **options: Any) -> None:
        run(*tensors, out=_rebuilt(base, view) if view else base, **options)

    writing = torch.library.custom_op(
        f"cublaslt_py::_{name}_into",
        write,
        mutates_args=("base",),
        schema=f"(Tensor(a!) base, SymInt[] view, {arguments}) -> ()",
    )

    def fill(out: Tensor, *tensors: Any, **options: Any) -> None:
        if not isinstance(out, FunctionalTensor):
            writing(out, [], *tensors, **options)
        elif any(map(_stops_inductor, (out, *tensors))):
            _copy(returning(*tensors, **{"out_dtype": out.dtype, **options}), out)
        else:
            writing(*_taken_apart(out), *tensors, **options)

    qualified = f"cublaslt_py::{name}_out"
    torch.library.define(qualified, f"(Tensor(a!) out, {arguments}) -> ()")
    torch.library.impl(qualified, "CompositeImplicitAutograd", fill)
    return getattr(torch.ops.cublaslt_py, f"{name}_out").default


def _taken_apart(out: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor of the graph that `out` is a view of, and the view's offset, shape and strides.

    torch would do this itself, but it counts the offset from the storage's start. So where the
    graph's input is already a slice, it writes to other rows.
    """
    base = get_base(out)
    if base is None or base.dtype != out.dtype:
        return out, []
    return base, [out.storage_offset() - base.storage_offset(), *out.shape, *out.stride()]


def _rebuilt(base: Tensor, view: list[int]) -> Tensor:
    offset, *layout = view
    rank = len(layout) // 2
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)


def _stops_inductor(tensor: Tensor | None) -> bool:
    """With one of these among its arguments, an operator that writes fails to compile."""
    return tensor is not None and (tensor.is_complex() or tensor.dtype == torch.float8_e8m0fnu)


def _copy(result: Tensor, out: Tensor) -> None:
    """copy_ would broadcast and convert, where the library refuses."""
    if result.shape != out.shape or result.dtype != out.dtype:
        raise lt.ArgumentError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, but the result is {result.dtype} of "
            f"shape {tuple(result.shape)}."
        )
    out.copy_(result)
