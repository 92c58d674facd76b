"""The extension, from native/python/module.cpp. A stream is its handle, 0 being the legacy one."""

from collections.abc import Callable, Sequence
from typing import Any

from ._producers import Framework

constants: dict[str, int]
WORKSPACE_BYTES: int

def run(options: tuple[Any, ...], stream: Any, /, *slots: Any) -> Any:
    """The whole call. `slots` are the arguments in the order of Slot, up to out."""

def prepare(options: tuple[Any, ...], stream: Any, /, *slots: Any) -> Any:
    """The plan that `run` would use."""

def read(value: Any, argument: str, /) -> Array | float | complex | None: ...
def connect(**hooks: Callable[..., Any]) -> None: ...
def load_driver(path: str, /) -> None: ...
def load_cublas(path: str, /) -> None: ...
def start_driver() -> None: ...
def cublas_version() -> int: ...
def is_capturing(stream: int, /) -> bool: ...
def forget_plans() -> None: ...
def stats() -> dict[str, int]: ...
def release() -> int: ...

class Array:
    """As DLPack describes it: `device` is (type, id), and `dtype` is (code, bits, lanes)."""

    address: int
    device: tuple[int, int]
    dtype: tuple[int, int, int]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool
    stream_ordered: bool
    framework: Framework
    on_gpu: bool
    span: tuple[int, int]
    def __init__(
        self,
        address: int,
        device: tuple[int, int],
        dtype: tuple[int, int, int],
        shape: Sequence[int],
        strides: Sequence[int],
        read_only: bool,
        stream_ordered: bool,
        owner: object,
        framework: Framework,
    ) -> None: ...
    def current_stream(self) -> int: ...
    def to_capsule(self, versioned: bool, /) -> Any: ...

class DeviceScope:
    def __init__(self, device: int, /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class Memory:
    address: int
    def __init__(self, device: int, size: int, /) -> None: ...

class Event:
    def __init__(self, stream: int, /) -> None: ...
    def make_wait(self, stream: int, /) -> None: ...

class Algorithm:
    workspace_bytes: int
    waves: float
    def config(self) -> list[int]: ...
    def capability(self, attribute: int, /) -> list[int]: ...

class Gemm:
    def __init__(
        self,
        compute_type: int,
        scale_type: int,
        attributes: Sequence[tuple[int, int]],
        pointers: Sequence[int],
        matrices: Sequence[tuple[int, int, int, int, int, int]],
        batches: int,
        /,
    ) -> None: ...
    def suggest(self, device: int, count: int, /) -> list[Algorithm]: ...
    def algorithm_ids(self, device: int, /) -> list[int]: ...
    def blank(self, device: int, algorithm_id: int, /) -> Algorithm | None: ...
    def configure(
        self, device: int, configs: Sequence[Sequence[int]], /
    ) -> list[Algorithm | None]: ...
    def handles(self) -> tuple[int, int, int, int, int]:
        """The descriptor, and the layouts of A, B, C and D."""

class GemmLaunch:
    def __init__(
        self,
        gemm: Gemm,
        algorithm: Algorithm,
        references: Sequence[tuple[int, int]],
        takes_alpha: bool,
        takes_beta: bool,
        /,
    ) -> None: ...

class KernelLaunch:
    def __init__(
        self,
        function: int,
        grid: Sequence[int],
        block: Sequence[int],
        overlaps_predecessor: bool,
        words: Sequence[int],
        pointers: Sequence[tuple[int, int]],
        /,
    ) -> None: ...

class Program:
    def __init__(
        self, launches: Sequence[GemmLaunch | KernelLaunch], scratch_bytes: int, /
    ) -> None: ...
    def run(self, device: int, addresses: Sequence[int], stream: int, /) -> None: ...
