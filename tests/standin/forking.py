"""For each scenario named on a line of input, forks a process to run it, and prints its exit code.

Imports take longer than most scenarios do, so other packages are imported once. The children load
the library and the stand-in themselves.
"""

import gc
import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

HERE = Path(__file__).parent
SECONDS = 300
IMPORTS = (
    "concurrent.futures.thread",
    "cuda.bindings.driver",
    "cuda.pathfinder",
    "importlib.metadata",
    "ml_dtypes",
    "numpy.random",
    "unittest",
)


def threads():
    return set(Path("/proc/self/task").iterdir())


at_start = threads()
for name in IMPORTS:
    importlib.import_module(name)
gc.freeze()  # or each child would walk, and so copy, all of their objects
assert threads() == at_start, "ThreadSanitizer checks nothing in the child of a threaded process"

for line in sys.stdin:
    child = os.fork()
    if child == 0:
        signal.alarm(SECONDS)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.argv[1:] = str(HERE / "scenarios.py"), line.strip()
        kept_until_shutdown = runpy.run_path(str(HERE / "standin.py"), run_name="__main__")
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
