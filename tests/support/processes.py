"""Running Python in a new process that can import the library and `support`."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
_pool, _started = ThreadPoolExecutor(os.cpu_count()), {}


def run_python(*arguments, cwd=None, **environment):
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    search_path = os.pathsep.join(str(Path(folder).resolve()) for folder in (TESTS, *inherited))
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )


def run_on_the_standin(script, *arguments):
    launcher = TESTS / "standin" / "launch.py"
    if missing := runpy.run_path(str(launcher))["missing_tools"]():
        pytest.skip(f"the stand-in needs {', '.join(missing)}")
    return run_python(launcher, script, *arguments)


def run_with_siblings(request, work):
    """`work(**parameters)` of this case. The test's other cases start too: each mostly imports."""

    def family(item):
        return item.function, item.get_closest_marker("gpu") is None

    # An xdist worker cannot know which cases will be its own.
    candidates = [request.node] if hasattr(request.config, "workerinput") else request.session.items
    for item in candidates:
        if item not in _started and family(item) == family(request.node):
            _started[item] = _pool.submit(work, **item.callspec.params)
    return _started[request.node].result()
