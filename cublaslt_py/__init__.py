"""Fused matrix multiplication on NVIDIA GPUs for any DLPack producer."""

import pkgutil

# A checkout holds no extension, so one that is imported in place takes the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._algorithms.algo import Algo
from ._api import linear, matmul, plan, quantize, view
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
from ._planning.plan import Plan
from ._tensor import Tensor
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
    "info",
    "linear",
    "load_tuning",
    "matmul",
    "plan",
    "quantize",
    "release",
    "stats",
    "view",
]
