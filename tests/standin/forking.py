"""For each scenario named on a line of input, forks a process to run it, and prints its exit code.

Importing ml_dtypes takes longer than most scenarios do. The children load the rest themselves.
"""

import importlib
import os
import runpy
import signal
import sys
from pathlib import Path

HERE = Path(__file__).parent
SECONDS = 300


def threads():
    return set(Path("/proc/self/task").iterdir())


at_start = threads()
importlib.import_module("ml_dtypes")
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
