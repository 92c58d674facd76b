"""The ways to compute a product. The first that can and should run it is the default."""

from . import cublaslt, decode

PROVIDERS = (decode.PROVIDER, cublaslt.PROVIDER, cublaslt.CAUTIOUS_PROVIDER)
