"""The extension, from native/python/module.cpp. A stream is its handle, 0 being the legacy one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ._model.strided import Shape
from ._producers import Framework

constants: dict[str, int]
WORKSPACE_BYTES: int
MAX_RANK: int
SCRATCH_SLOT: int
XLA_ALIGNMENT: int
XLA_SCRATCH_SLACK: int
xla_handler: object | None  # a capsule

def run(operation: Any, options: tuple[Any, ...], stream: Any, /, *inputs_and_out: Any) -> Any: ...
def prepare(operation: Any, options: tuple[Any, ...], stream: Any, /, *inputs_and_out: Any) -> Any:
    """The plan that `run` would use."""

def read(value: Any, argument: str, /) -> Array | float | complex | None: ...
def connect(**hooks: Callable[..., Any]) -> None: ...
def load_driver(path: str, /) -> None: ...
def load_cublas(path: str, /) -> None: ...
def start_driver() -> None: ...
def cublas_version() -> int: ...
def is_capturing(stream: int, /) -> bool: ...
def forget_plans() -> None: ...
def outdate_plans() -> None:
    """Each is made again at its next call, which is then known not to be new."""

def plan_epoch() -> int:
    """It changes whenever plans are forgotten or outdated."""

def add_xla_call(
    key: int, programs: dict[int, Program], slots: Sequence[int], numbers: Sequence[complex], /
) -> None: ...
def holds_up_shutdown() -> bool: ...
def trim(device: int, /) -> None: ...
def stats() -> dict[str, int]: ...
def release() -> int: ...

class Array:
    """As DLPack describes it: `device` is (type, id), and `dtype` is (code, bits, lanes)."""

    address: int
    device: tuple[int, int]
    dtype: tuple[int, int, int]
    shape: Shape
    strides: Shape
    read_only: bool
    framework: Framework
    on_gpu: bool
    span: tuple[int, int]
    def __init__(
        self, address: int, device: tuple[int, int], read_only: bool, owner: Any, by: Framework, /
    ) -> None:
        """The one byte at `address`."""
    def reinterpreted(self, dtype: tuple[int, int, int], shape: Shape, strides: Shape) -> Array: ...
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

class LtMatmul:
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
    def fit(self, device: int, algorithm: Algorithm, /) -> Algorithm | None: ...
    def handles(self) -> tuple[int, int, int, int, int]:
        """The descriptor, and the layouts of A, B, C and D."""

Reference: TypeAlias = tuple[int, int]  # a slot and a byte offset

class LtLaunch:
    def __init__(
        self,
        matmul: LtMatmul,
        algorithm: Algorithm,
        references: Sequence[Reference | None],
        alpha: Sequence[int],
        beta: Sequence[int] | None,
        /,
    ) -> None: ...

class KernelLaunch:
    def __init__(
        self,
        function: int,
        grid: Sequence[int],
        block: Sequence[int],
        cluster: int,
        shared_bytes: int,
        overlaps_predecessor: bool,
        words: Sequence[int],
        pointers: Sequence[tuple[int, Reference]],
        numbers: Sequence[tuple[int, Sequence[int]]],
        tensor_maps: Sequence[tuple[int, tuple[Any, ...]]],  # a word, and program.h's TensorMap
        /,
    ) -> None: ...

class Program:
    memory_bytes: int
    def __init__(
        self, launches: Sequence[LtLaunch | KernelLaunch], scratch_bytes: int, /
    ) -> None: ...
    def run(self, device: int, addresses: Sequence[int], stream: int, /) -> None: ...
