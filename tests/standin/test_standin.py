"""Runs each scenario in a process of its own, on the stand-in GPUs, under each sanitizer."""

import ast
import subprocess
import sys

import launch
import pytest

SCRIPT = launch.HERE / "scenarios.py"
# Importing the script would load the stand-in into this process.
SCENARIOS = [
    node.name
    for node in ast.parse(SCRIPT.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


@pytest.fixture(scope="module", params=launch.RUNTIMES)
def run(request, tmp_path_factory):
    """Gives a scenario's exit code and what it wrote to stderr."""
    if missing := launch.missing_tools():
        pytest.skip(f"the stand-in needs {', '.join(missing)}")
    log = tmp_path_factory.mktemp("standin") / "stderr"
    with (
        log.open("a") as stderr,
        log.open() as errors,
        subprocess.Popen(
            [sys.executable, launch.HERE / "forking.py"],
            env=launch.build(request.param),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as parent,
    ):

        def run(scenario):
            print(scenario, file=parent.stdin, flush=True)
            return parent.stdout.readline().strip(), errors.read()

        yield run


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda name: name.removeprefix("test_"))
def test_scenario(run, scenario):
    code, errors = run(scenario)
    assert errors == "", errors
    assert code == "0"
