"""The command line that every script shares."""

import argparse
import importlib
import platform
import re
import shlex
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import torch
from cuda.bindings import nvrtc

import cublaslt_py as lt
from harness.memory import Memory
from harness.report import attempt, failures, reporting

# Scripts run in this order, because the later ones leave traces in the process: the profiler
# in jit and routes slows launches, and tuning changes what calls run.
SCRIPTS = (
    "host",
    "serving",
    "layers",
    "decode",
    "quantized",
    "experts",
    "conv",
    "models",
    "soak",
    "exactness",
    "defaults",
    "jit",
    "routes",
    "tuning",
)
PACKAGES = ("torch", "transformers", "jax", "humming-kernels", "nvmath-python")


def on_h200() -> bool:
    return "H200" in torch.cuda.get_device_name()


def wanted(options: argparse.Namespace, label: str) -> bool:
    return bool(options.only.search(label))


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measures cublaslt_py beside its peers.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SCRIPTS)} (default: all)")
    add("--compile", action="store_true", help="add torch.compile with max-autotune (minutes)")
    add(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="in the scripts that have several parts, run only those that match",
    )
    add(
        "--record",
        type=Path,
        metavar="FILE",
        help="in defaults, append every time to this .gz file",
    )
    add("--save", type=Path, metavar="FOLDER", help="write each script's results there")
    add("--quick", action="store_true", help="shrink soak, exactness and tuning to a smoke run")
    add("--minilm", default="sentence-transformers/all-MiniLM-L6-v2", help="its name or folder")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.names if name not in SCRIPTS]:
        parser.error(f"no script is named {unknown[0]!r}; choose from {', '.join(SCRIPTS)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need an NVIDIA GPU and a CUDA build of torch")
    return options


def _setting(name: str, options: argparse.Namespace) -> dict[str, str]:
    """What a reader needs to repeat a script's run."""
    flags = ["--compile"] * options.compile + ["--quick"] * options.quick
    flags += ["--only", options.only.pattern] * bool(options.only.pattern)
    installed = {x: next(iter(metadata.distributions(name=x)), None) for x in PACKAGES}
    versions = {
        "cuBLASLt": lt.info()["cublas_version"],
        "NVRTC": ".".join(map(str, nvrtc.nvrtcVersion()[1:])),
        "Python": platform.python_version(),
        **{package: found.version for package, found in installed.items() if found},
    }
    return {
        "command": f"`python benchmarks/run.py {shlex.join([name, *flags])}`",
        "card": torch.cuda.get_device_name(),
        "software": ", ".join(f"{package} {version}" for package, version in versions.items()),
    }


def _context_survives() -> bool:
    try:
        torch.randn(1, device="cuda").item()
    except RuntimeError:
        return False
    return True


def run(*names: str) -> None:
    """Runs the scripts named here and on the command line. Exits with 1 if a case failed."""
    options = _parse([*names, *sys.argv[1:]])
    waiting = [name for name in SCRIPTS if name in (options.names or SCRIPTS)]
    while waiting and _context_survives():
        name = waiting.pop(0)
        start = time.perf_counter()
        with reporting(name, options.save, _setting(name, options)), attempt(name):
            torch.manual_seed(0)
            Memory.after_release()
            importlib.import_module(name).main(options)
        print(f"{name} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    if failures:
        print(f"{len(failures)} cases FAILED.", file=sys.stderr)
    if waiting and failures:
        print("The CUDA context is lost, so the rest runs in a new process.", file=sys.stderr)
        flags = [argument for argument in sys.argv[1:] if argument not in SCRIPTS]
        script = Path(__file__).parents[1] / "run.py"
        subprocess.run([sys.executable, script, *waiting, *flags], check=False)
    sys.exit(bool(failures or waiting))
