"""cublaslt_py for PyTorch models: autograd, autocast, torch.compile and drop-in layers."""

from ._convert import convert
from ._experts import grouped_linear, routed_linear
from ._functional import linear, quantize
from ._layers import Linear

__all__ = ["Linear", "convert", "grouped_linear", "linear", "quantize", "routed_linear"]
