"""Runs the Python blocks of each page of the manual, top to bottom."""

import re
import tempfile
from pathlib import Path

import pytest
from support.models import save_tiny_llama
from support.processes import run_python, run_with_siblings

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(<!-- gpu -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def script(page, with_gpu):
    """The page's code, each line where it is in the page, so that tracebacks point there."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if with_gpu or not block[1]:
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def runs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        on_any_machine, on_a_gpu = script(page, False), script(page, True)
        if on_any_machine:
            yield pytest.param(on_any_machine, id=page.name)
        if on_a_gpu != on_any_machine:
            yield pytest.param(on_a_gpu, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


def run_page(code):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "page.py").write_text(code, encoding="utf-8")
        if MODEL in code:
            save_tiny_llama(Path(folder, MODEL))  # a folder of that name comes before the hub
        return run_python("page.py", cwd=folder)


@pytest.mark.parametrize("code", list(runs()))
def test_the_examples_run(request, code):
    if "import torch" in code:
        pytest.importorskip("torch")
    if "import jax" in code:
        pytest.importorskip("jax")
    if "device_map" in code:
        pytest.importorskip("accelerate")
    finished = run_with_siblings(request, run_page)
    assert finished.returncode == 0, finished.stderr
