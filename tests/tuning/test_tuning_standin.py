from pathlib import Path

import pytest
from support.processes import run_on_the_standin


@pytest.mark.parametrize(
    "script", ["on_the_standin.py", "experts_on_the_standin.py", "conv_on_the_standin.py"]
)
def test_the_tuner_and_the_command_run_on_the_standin_gpu(tmp_path, script):
    done = run_on_the_standin(Path(__file__).parent / script, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
