"""The ways to compute a product. The first that can and should run it is the default."""

from . import cublaslt, decode, tile

PROVIDERS = (
    tile.ON_WINDOWS,
    decode.PROVIDER,
    cublaslt.AT_ITS_BEST,
    tile.PROVIDER,
    cublaslt.PROVIDER,
    cublaslt.UNFUSED,
    cublaslt.CAUTIOUS,
    decode.AT_ANY_SIZE,
)
