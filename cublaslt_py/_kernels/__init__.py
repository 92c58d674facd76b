"""This library's own kernels: their sources, compilation and launches."""
