"""Fused matrix multiplication on NVIDIA GPUs for any DLPack producer."""

from pkgutil import extend_path as _extend_path

# A checkout holds no extension, so one that is imported in place takes the installed one.
__path__ = _extend_path(__path__, __name__)

from ._errors import (
    ArgumentError,
    CublasError,
    CudaError,
    Error,
    NoGpuWarning,
    NotSupportedError,
    TuningFileError,
)
from ._info import info, release, stats
from ._model.algo import Algo
from ._operations.conv import conv
from ._operations.experts import grouped_linear, routed_linear
from ._operations.matmul import linear, matmul
from ._operations.quantize import quantize
from ._plan import Plan
from ._preparing import plan, plan_for, warm_up
from ._tensor import Tensor, view
from ._tuning import autotune, load_tuning

__all__ = [
    "Algo",
    "ArgumentError",
    "CublasError",
    "CudaError",
    "Error",
    "NoGpuWarning",
    "NotSupportedError",
    "Plan",
    "Tensor",
    "TuningFileError",
    "autotune",
    "conv",
    "grouped_linear",
    "info",
    "linear",
    "load_tuning",
    "matmul",
    "plan",
    "plan_for",
    "quantize",
    "release",
    "routed_linear",
    "stats",
    "view",
    "warm_up",
]
