"""The compiler, Launch and the headers that all kernels share; pack, finish and quantize."""
