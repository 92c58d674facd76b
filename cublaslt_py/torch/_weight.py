"""The tensor that a quantized layer gives as its `.weight`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import cublaslt_py as lt

from ._products import calls_for, quantized_linear
from ._quantized import Quantized
from ._rounding import rewrite


class QuantizedWeight(Tensor):
    """A float weight, or a view of one, with no memory. A read dequantizes; a write quantizes."""

    stored: Quantized
    float_type: torch.dtype  # of the whole weight; a view may have another
    _is_param = True  # for isinstance(weight, nn.Parameter), which tools ask
    _is_hf_initialized = True  # or transformers would fill it with random values

    @staticmethod
    def __new__(
        cls: Any, stored: Quantized, dtype: torch.dtype, view: Tensor | None = None
    ) -> "QuantizedWeight":
        layout: dict[str, Any] = {"size": stored.shape, "dtype": dtype}
        if view is not None:
            layout = {"size": view.shape, "dtype": view.dtype, "strides": view.stride()}
            layout["storage_offset"] = view.storage_offset()
        self: QuantizedWeight = Tensor._make_wrapper_subclass(
            cls, **layout, device=stored.values.device
        )
        self.stored, self.float_type = stored, dtype
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and isinstance(weight := args[1], cls):
            x, bias = args[0], args[2] if len(args) > 2 else None
            if type(x) is Tensor and weight.ndim == 2 and weight.is_whole():
                return quantized_linear(x, weight.stored, bias, None, None, calls_for(x))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, functions such as reshape arrive before they choose between a view
        # and a copy.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            return args[0]._viewed(func, args[1:], kwargs)
        if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:  # as parametrize does
            return args[0]
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            raise lt.NotSupportedError(f"{func} would reshape a quantized weight. Clone it first.")
        return _computed(func, args, kwargs)

    def is_whole(self, transposed: bool = False) -> bool:
        shape, strides = list(self.shape), list(self.stride())
        if transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        dense = [torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape))]
        return (tuple(shape), strides, self.dtype) == (self.stored.shape, dense, self.float_type)

    def view_of(self, whole: Tensor) -> Tensor:
        flat = whole.flatten().view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def dequantized_copy(self) -> Tensor:
        return self.view_of(self.stored.dequantized(self.float_type))

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        def wrapped(view: Tensor) -> Tensor:
            # Other tensor objects, since `.data =` on the base must leave a view as it is.
            stored, start = self.stored.mapped(Tensor.detach), int(view.storage_offset())
            if len(stored.shape) == 3 and view.ndim == 2 and view.dtype == self.float_type:
                # A loop over experts then dequantizes each one once, not all of them each time.
                size = stored.shape[1] * stored.shape[2]
                if view.numel() == size and start % size == 0 and _is_dense(view):
                    stored = stored.expert(start // size)
                    view = view.as_strided(view.shape, view.stride(), 0)
            return QuantizedWeight(stored, self.float_type, view)

        # A view shares its base's count of writes, which a tensor made in inference mode lacks.
        with torch.inference_mode(self.is_inference()):
            whole = torch.empty(self.stored.shape, dtype=self.float_type, device="meta")
            return tree_map_only(Tensor, wrapped, func(self.view_of(whole), *args, **kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in torch, it moves to new memory: ties follow, and earlier views do not."""
        is_transposed = self.ndim > 1 and not self.is_whole()
        if value.shape != self.shape or not self.is_whole(is_transposed):
            raise lt.ArgumentError(
                f"A quantized weight of shape {tuple(self.shape)}, or a part of one, cannot take "
                f"values of shape {tuple(value.shape)} as its data. Use copy_, or assign an "
                "nn.Parameter, which makes the layer float."
            )
        if isinstance(value, QuantizedWeight) and _form(value) == _form(self):
            new = value.stored
        else:
            new = self.stored.mapped(lambda tensor: tensor.to(value.device, copy=True))
            plain = value.detach().to(self.float_type).clone()
            rewrite(new, plain.mT if is_transposed else plain)
        for own, other in zip(self.stored, new, strict=True):
            if isinstance(own, Tensor) and isinstance(other, Tensor):
                own.data = other

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantized_copy()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantized_copy().__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantized_copy()

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantized_copy().__dlpack__(**options)

    @functools.cached_property
    def _memory(self) -> Tensor:
        """For kernels that read it by its address. The copy lives as long as this tensor."""
        return self.dequantized_copy()

    def data_ptr(self) -> int:
        return self._memory.data_ptr()

    def untyped_storage(self) -> Any:
        return self._memory.untyped_storage()

    def apply_(self, function: Any) -> Any:
        return self.copy_(self.dequantized_copy().apply_(function))

    def map_(self, other: Tensor, function: Any) -> Any:
        return self.copy_(self.dequantized_copy().map_(other, function))

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantized_copy().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.dequantized_copy().tolist()


def _form(weight: QuantizedWeight) -> list[Any]:
    fields = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in weight.stored]
    return [weight.stride(), weight.storage_offset(), *fields]


def _is_dense(matrix: Tensor) -> bool:
    return matrix.is_contiguous() or matrix.mT.is_contiguous()


def _computed(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a function on dequantized copies, and quantizes again those that it wrote to."""
    wholes: dict[Any, Tensor] = {}
    weights: dict[int, Tensor] = {}

    def whole(weight: QuantizedWeight) -> Tensor:
        """One copy for all the views of a weight."""
        key = weight.stored.values.data_ptr(), weight.stored.shape
        if key not in wholes:
            wholes[key] = weight.stored.dequantized(weight.float_type)
        return wholes[key]

    def read(weight: QuantizedWeight) -> Tensor:
        view = weight.view_of(whole(weight))
        weights[id(view)] = weight
        return view

    plain_args, plain_kwargs = tree_map_only(QuantizedWeight, read, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            for weight in tree_leaves(given):
                if isinstance(weight, QuantizedWeight):
                    rewrite(weight.stored, whole(weight))
    return tree_map_only(Tensor, lambda x: weights.get(id(x), x), result)


def as_float(stored: Quantized, dtype: torch.dtype, transposed: bool) -> Tensor:
    if torch.compiler.is_compiling():
        traced: Tensor = torch.ops.cublaslt_py._weight(*stored, dtype)
        return traced.mT if transposed else traced
    view = torch.empty(stored.shape, dtype=dtype, device="meta").mT if transposed else None
    return QuantizedWeight(stored, dtype, view)


def _traced(*arguments: Any) -> Tensor:
    """A graph cannot hold the class. It gets a copy, and fails to compile if it writes to that."""
    stored, dtype = Quantized(*arguments[:-1]), arguments[-1]
    if type(stored.values) is Tensor:
        return QuantizedWeight(stored, dtype)
    copy = stored.dequantized(dtype).clone()
    if isinstance(copy, FunctionalTensor):
        torch._freeze_functional_tensor(copy.elem)  # type: ignore[attr-defined]
    return copy


torch.library.define(
    "cublaslt_py::_weight",
    "(Tensor values, Tensor scale, Tensor? zero, Tensor? factor, Tensor? order, str? packing, "
    "ScalarType dtype) -> Tensor",
)
torch.library.impl("cublaslt_py::_weight", "CompositeImplicitAutograd", _traced)
