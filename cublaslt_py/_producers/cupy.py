"""CuPy's arrays."""

import functools
import sys

import numpy as np

from .._model.dtypes import BFLOAT16, FP8
from .._model.strided import Strided
from .framework import Framework, Result, as_ndarray, in_bytes


@functools.cache
def framework() -> Framework:
    cupy = sys.modules["cupy"]
    lacking = FP8 if int(cupy.__version__.partition(".")[0]) >= 14 else (*FP8, BFLOAT16)
    current_stream = cupy.cuda.get_current_stream

    # CuPy allocates on the device of the current context, which a call has made its own.
    def result(result: Strided, _: int | None) -> Result:
        if result.dtype in lacking:
            return in_bytes(result, lambda size: cupy.ndarray((size,), np.uint8))
        return as_ndarray(result, cupy.ndarray, cupy.cuda.alloc)

    return Framework(
        "CuPy",
        lambda x, _: x.__dlpack__(stream=-1),
        result,
        current_stream=lambda device: current_stream(device).ptr,
        out_of_memory=cupy.cuda.memory.OutOfMemoryError,
        free_cache=cupy.get_default_memory_pool().free_all_blocks,
    )
