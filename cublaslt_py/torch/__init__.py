"""cublaslt_py for PyTorch models: autograd, autocast, torch.compile, layers and checkpoints."""

from ._conv import conv
from ._convert import convert
from ._experts import grouped_linear, routed_linear
from ._functional import linear, quantize
from ._layers import Linear, QuantizedLinear
from ._pretrained import from_pretrained
from ._warm_up import warm_up

__all__ = [
    "Linear",
    "QuantizedLinear",
    "conv",
    "convert",
    "from_pretrained",
    "grouped_linear",
    "linear",
    "quantize",
    "routed_linear",
    "warm_up",
]
