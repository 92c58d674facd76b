"""Specialises a kernel with NVRTC, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from .. import _runtime
from .._errors import NotSupportedError

_OLDEST_CAPABILITY = (8, 0)
_DIGEST_BYTES = hashlib.sha256().digest_size


class Kernel(NamedTuple):
    """A .cu file's name, and the C++ types (as strings) and constants that specialise it."""

    name: str
    parameters: tuple[tuple[str, str | int], ...]

    def source(self) -> str:
        lines = ['#include "types.cuh"']
        for name, value in self.parameters:
            is_type = isinstance(value, str)
            lines.append(
                f"using {name} = {value};" if is_type else f"constexpr int {name} = {value:d};"
            )
        return "\n".join([*lines, f'#include "{self.name}.cu"', ""])


@functools.cache
def function(kernel: Kernel, device: int) -> int:
    """The loaded kernel's handle. Needs a DeviceScope. Never unloaded: a graph may hold it."""
    module = _runtime.driver_call(
        "cuModuleLoadData", cubin(kernel, _runtime.card(device).capability)
    )
    return int(_runtime.driver_call("cuModuleGetFunction", module, kernel.name.encode()))


def cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    if capability < _OLDEST_CAPABILITY:
        raise NotSupportedError(
            f"This call needs the {kernel.name} kernel, which needs compute capability 8.0; this "
            "GPU has {}.{}. Use contiguous float operands, with bias, ReLU or GELU.".format(
                *capability
            )
        )
    identity = repr((kernel, capability, _toolchain()))
    path = _cache_directory() / f"{kernel.name}-{hashlib.sha256(identity.encode()).hexdigest()}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(image).digest() == digest:
            return image
    image = _compile(kernel, capability)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            draft = Path(directory, path.name)
            draft.write_bytes(hashlib.sha256(image).digest() + image)
            draft.replace(path)
    return image


def _cache_directory() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(root, "cublaslt_py")


@functools.cache
def _sources() -> dict[bytes, bytes]:
    return {p.name.encode(): p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.cu*"))}


@functools.cache
def _toolchain() -> tuple[str, list[int]]:
    _runtime.library_path("nvrtc")
    return hashlib.sha256(b"".join(_sources().values())).hexdigest(), _nvrtc("nvrtcVersion")


def _nvrtc(name: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *outputs = getattr(nvrtc, name)(*arguments)
    if status != 0:
        raise NotSupportedError(f"{name} gave {status.name}")
    return list(outputs)


def _compile(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    files = _sources()
    options = [b"--std=c++17", b"-default-device", b"--gpu-architecture=sm_%d%d" % capability]
    (program,) = _nvrtc(
        "nvrtcCreateProgram",
        kernel.source().encode(),
        b"specialised.cu",
        len(files),
        list(files.values()),
        list(files),
    )

    def output(kind: str) -> bytes:
        buffer = bytearray(_nvrtc(f"nvrtcGet{kind}Size", program)[0])
        _nvrtc(f"nvrtcGet{kind}", program, buffer)
        return bytes(buffer)

    try:
        _nvrtc("nvrtcCompileProgram", program, len(options), options)
        return output("CUBIN")
    except NotSupportedError as error:
        log = output("ProgramLog").decode().rstrip("\0")
        raise NotSupportedError(
            f"NVRTC cannot compile {kernel} ({error}). A new GPU may need a newer NVRTC.\n{log}"
        ) from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)
