"""Inside a process that launch.py started: loads the stand-in GPUs, and steers them."""

import contextlib
import ctypes as c
import importlib.util
import os
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np

BUILD = Path(os.environ["STANDIN_BUILD"])
# Whoever asks for a library by the same name from now on gets these.
driver = c.CDLL(str(BUILD / "libcuda.so.1"))
c.CDLL(str(BUILD / "libcublasLt.so.12"))
driver.standin_count.restype = c.c_long
driver.standin_injected_into.restype = driver.standin_violations.restype = c.c_char_p

PER_THREAD_STREAM = 2
CUDA_ERROR_UNKNOWN, CUBLAS_STATUS_INTERNAL_ERROR = 999, 14
DRIVER_OBJECTS = "allocations", "streams", "events", "pools", "modules"
CUBLAS_OBJECTS = "handles", "descriptors", "layouts", "preferences"

_capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
_hooks = []


def call(function, *arguments):
    status = getattr(driver, function)(*(c.c_uint64(x) if type(x) is int else x for x in arguments))
    assert status == 0, f"{function} returned {status}"


def made_by(function, *arguments):
    """Calls a function whose first argument receives its result."""
    result = c.c_uint64()
    call(function, c.byref(result), *arguments)
    return result.value


def current_device():
    """None where this thread has no context."""
    context = made_by("cuCtxGetCurrent")
    return context - 1 if context else None


def set_device(device):
    call("cuCtxSetCurrent", 0 if device is None else made_by("cuDevicePrimaryCtxRetain", device))


@contextlib.contextmanager
def on_device(device):
    previous = current_device()
    set_device(device)
    yield
    set_device(previous)


def new_stream(device=0):
    with on_device(device):
        return made_by("cuStreamCreate", 1)


def finish():
    """Completes all work. Until then, or a synchronisation, it counts as in flight."""
    driver.standin_finish()


def count(name):
    """Live objects of one kind, or calls so far of one function."""
    return driver.standin_count(name.encode())


def live():
    return {kind: count(kind) for kind in DRIVER_OBJECTS + CUBLAS_OBJECTS}


def violations():
    return driver.standin_violations().decode().splitlines()


def set_capacity(size):
    driver.standin_set_capacity(c.c_size_t(size))


def slow_down():
    """Makes each call sleep, so that threads overlap in native code however few cores there are."""
    driver.standin_set_delay(20)


def inject(function="", skip=0, status=CUDA_ERROR_UNKNOWN):
    """After `skip` more calls of `function`, or of any function, one call fails."""
    statuses = status, CUBLAS_STATUS_INTERNAL_ERROR
    driver.standin_inject(function.encode(), c.c_long(skip), *statuses)


def injected_into():
    """Withdraws the injection, and names the function that it struck, or ''."""
    return driver.standin_injected_into().decode()


def before(function, hook):
    """Runs `hook` once, inside the next call of `function`."""
    _hooks.append(c.CFUNCTYPE(None)(hook))
    driver.standin_before(function.encode(), _hooks[-1])


class Graph:
    """`with Graph(stream) as graph:` captures in the global mode, the strictest."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self.stream, 0)
        return self

    def __exit__(self, *_):
        graph = c.c_void_p()
        call("cuStreamEndCapture", self.stream, c.byref(graph))
        self.executable = made_by("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)

    def replay(self, stream):
        call("cuGraphLaunch", self.executable, stream)

    def destroy(self):
        call("cuGraphExecDestroy", self.executable)


class Array:
    """A DLPack producer on a stand-in GPU. `values` is its memory, as a NumPy array."""

    def __init__(self, values, device=0):
        values = np.asarray(values)
        self.device = device
        with on_device(device):
            address = made_by("cuMemAlloc_v2", values.nbytes)
        memory = (c.c_char * values.nbytes).from_address(address)
        weakref.finalize(memory, call, "standin_free", address).atexit = False
        self.values = np.frombuffer(memory, values.dtype).reshape(values.shape)
        self.values[...] = values

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, **_):
        capsule = self.values.__dlpack__()
        device_field = _capsule_pointer(capsule, b"dltensor") + c.sizeof(c.c_void_p)
        (c.c_int32 * 2).from_address(device_field)[:] = self.__dlpack_device__()
        return capsule


if __name__ == "__main__":
    if sanitized := os.environ.get("STANDIN_SANITIZED"):
        (path,) = Path(sanitized).glob("extension/_native.*.so")
        spec = importlib.util.spec_from_file_location("cublaslt_py._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    del sys.argv[0]
    sys.path.append(str(Path(sys.argv[0]).parent))  # as `python script.py` would
    kept_until_shutdown = runpy.run_path(sys.argv[0], run_name="__main__")
    if violations():
        sys.exit("\n".join(violations()))
