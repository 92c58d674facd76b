"""Runs a Python script on the stand-in GPUs.

python tests/standin/launch.py [--sanitizer address|thread] SCRIPT [ARGUMENT ...]
"""

import argparse
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from shutil import which

from filelock import FileLock

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / f"standin-{sys.implementation.cache_tag}"
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
PACKAGES = (
    "pybind11",
    "apache-tvm-ffi",
    "nvidia-cublas-cu12",
    "nvidia-cuda-runtime-cu12",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-cuda-cccl-cu12",
    "nvidia-cuda-nvrtc-cu12",
)
# pytest may be run from a virtual environment that is not activated.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def compiler_file(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def missing_tools():
    """What the stand-in needs and this machine lacks."""
    missing = [tool for tool in ("g++", "cmake", "ninja") if which(tool, path=PATH) is None]
    if "g++" not in missing:
        missing += [name for name in RUNTIMES.values() if not Path(compiler_file(name)).exists()]
    missing += [name for name in PACKAGES if not any(metadata.distributions(name=name))]
    if not missing and metadata.version("nvidia-cublas-cu12").startswith("12.8."):
        missing.append("the headers of cuBLAS 12.9")
    return missing


def build_target(target, sanitizer=None):
    directory = BUILD / (sanitizer or "plain")
    directory.mkdir(parents=True, exist_ok=True)
    configure = ["-S", HERE, "-B", directory, "-G", "Ninja", "-DCMAKE_CXX_COMPILER=g++"]
    configure += ["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=-g1"]
    configure += [f"-DSANITIZER={sanitizer or ''}", f"-DPython_EXECUTABLE={sys.executable}"]
    with FileLock(directory / "lock"):
        for arguments in (configure, ["--build", directory, "--target", target]):
            done = subprocess.run(
                ["cmake", *arguments],
                env={**os.environ, "PATH": PATH},
                capture_output=True,
                text=True,
            )
            if done.returncode != 0:
                raise RuntimeError(f"The stand-in does not build:\n{done.stdout}{done.stderr}")
    return str(directory)


def build(sanitizer=None):
    """Brings the build up to date, and returns the environment in which Python uses it."""
    # The stand-in itself is never instrumented, so one build of it serves all.
    libraries = build_target("cublasLt")
    environment = {**os.environ, "STANDIN_BUILD": libraries, "OPENBLAS_NUM_THREADS": "1"}
    # Without a sanitizer, the installed extension serves.
    if sanitizer:
        environment["STANDIN_SANITIZED"] = build_target("_native", sanitizer)
        # Python is not C++, and the sanitizers must find libstdc++'s throw when they start.
        preloaded = (RUNTIMES[sanitizer], "libstdc++.so")
        environment["LD_PRELOAD"] = " ".join(map(compiler_file, preloaded))
        # They also hide from dlopen who calls it, so NVRTC would not find its own builtins.
        nvrtc = metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")
        environment["LD_LIBRARY_PATH"] = f"{nvrtc}:{os.environ.get('LD_LIBRARY_PATH', nvrtc)}"
        # Python itself leaks at exit. The stand-in counts its own objects instead.
        environment["ASAN_OPTIONS"] = "detect_leaks=0"
        environment["PYTHONMALLOC"] = "malloc"
        environment["TSAN_OPTIONS"] = (
            "die_after_fork=0 report_thread_leaks=0 atexit_sleep_ms=0 "
            f'suppressions="{HERE / "tsan.supp"}"'
        )
    return environment


def command(script, *arguments):
    return [sys.executable, str(HERE / "standin.py"), str(script), *arguments]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sanitizer", choices=RUNTIMES)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.execve(sys.executable, command(*options.script), build(options.sanitizer))
