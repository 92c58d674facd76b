from pathlib import Path

from support.processes import run_on_the_standin


def test_the_tuner_and_the_command_run_on_the_standin_gpu(tmp_path):
    done = run_on_the_standin(Path(__file__).parent / "on_the_standin.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
