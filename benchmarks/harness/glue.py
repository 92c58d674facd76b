"""Calls the kernels of glue.cu, which join a peer's two products into a layer of experts."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch

from harness import native
from harness.operands import FP8, Operand

GROUP = 128


class Sorted(NamedTuple):
    """As in glue.cu."""

    pairs: torch.Tensor
    places: torch.Tensor
    experts: torch.Tensor
    starts: torch.Tensor


class _Sorted(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in Sorted._fields), ("tile", ctypes.c_int))


class _Rows(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("row_stride", ctypes.c_int),
        ("group_stride", ctypes.c_int),
    )


def _address(tensor: torch.Tensor | None) -> ctypes.c_void_p | None:
    return None if tensor is None else native.address(tensor)


class Glue(NamedTuple):
    library: ctypes.CDLL
    overlap: bool  # whether a kernel starts up while the last one runs

    def sort(self, ids: torch.Tensor, experts: int, tiles: Sequence[int]) -> list[Sorted]:
        """For one or two sizes of tile, in one launch."""
        count, made = ids.numel(), {}
        for tile in dict.fromkeys(tiles):
            most = count + experts * (tile - 1)
            made[tile] = Sorted(*map(ids.new_empty, (most, count, most // tile, experts + 1)))
        structs = (_Sorted * len(made))(*(_Sorted(*map(_address, made[x]), x) for x in made))
        self._call("sort_pairs", _address(ids), count, experts, structs, len(made))
        return [made[tile] for tile in tiles]

    def rows(
        self,
        source: torch.Tensor,
        *,
        gated: bool = False,
        places: torch.Tensor | None = None,
        quantized: bool = False,
        scales_by_group: bool = False,
    ) -> Operand:
        """A product's input: after SwiGLU, copied to its pairs' places and in FP8, as asked."""
        if not gated and places is None and not quantized:
            return Operand(source)
        rows, columns = len(source if places is None else places), source.shape[1] // (1 + gated)
        values = source.new_empty((rows, columns), dtype=FP8 if quantized else source.dtype)
        scale, strides = None, (0, 0)
        if quantized and scales_by_group:
            scale = source.new_empty((columns // GROUP, rows + -rows % 4), dtype=torch.float32)
            strides = scale.T.stride()
        elif quantized:
            scale = source.new_empty((rows, columns // GROUP), dtype=torch.float32)
            strides = scale.stride()
        out = ctypes.byref(_Rows(_address(values), _address(scale), *strides))
        read = _address(source), len(source), columns, gated
        self._call("move_rows", *read, _address(places), rows // len(source), out)
        return Operand(values, scale)

    def weighted_sum(
        self, source: torch.Tensor, weights: torch.Tensor, places: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = source.new_empty((len(weights), source.shape[1]))
        sizes = *weights.shape, source.shape[1]
        self._call("weighted_sum", _address(source), *sizes, *map(_address, (places, weights, out)))
        return out

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self.library, name)
        native.succeed(function(*arguments, self.overlap, native.current_stream()))
