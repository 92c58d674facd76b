"""The compiler, Launch, the headers that all kernels share, and the kernels of no provider."""
