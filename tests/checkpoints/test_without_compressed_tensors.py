"""We read and write compressed-tensors without its package. transformers asks for it."""

from checkpoint_support import float_checkpoint
from support.processes import run_python

SCRIPT = """
import sys
sys.modules["compressed_tensors"] = None
import torch, transformers
import cublaslt_py.torch as ltt

model = ltt.convert(transformers.AutoModelForCausalLM.from_pretrained("float"), "fp8")
model.save_pretrained("saved")
tokens = torch.arange(6)[None]
with torch.no_grad():
    assert torch.equal(ltt.from_pretrained("saved")(tokens).logits, model(tokens).logits)
try:
    transformers.AutoModelForCausalLM.from_pretrained("saved")
except ImportError as error:
    print(error)
"""


def test_only_transformers_needs_the_package(tmp_path):
    float_checkpoint("llama").write(tmp_path / "float")
    done = run_python("-c", SCRIPT, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "pip install compressed-tensors" in done.stdout
