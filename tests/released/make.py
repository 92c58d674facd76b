"""Writes the fixtures with the installed library, which must be the release that they pin.

PYTHONPATH=tests python tests/released/make.py FOLDER {interface,algo,models,tuning} ...
"""

import json
import pickle
import sys
from pathlib import Path

import released_calls
import released_interface
import torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt


def interface(folder):
    described = {
        "signatures": released_interface.signatures(lt),
        "torch signatures": released_interface.signatures(ltt),
        "names": released_interface.names(),
        "flags": released_interface.flags(),
        "schemas": released_interface.schemas(torch),
    }
    (folder / "interface.json").write_text(json.dumps(described, indent=1) + "\n")


def algo(folder):
    (folder / "algo.pickle").write_bytes(pickle.dumps(lt.Algo("cublaslt", 66, split_k=2)))


@torch.no_grad()
def models(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    x, tokens = torch.randn(3, 32).half(), torch.arange(6)[None]
    seen = {"x": x, "tokens": tokens}
    for weights in (None, "int8", "fp8"):
        layers = ltt.Linear(32, 32, epilogue="swiglu"), torch.nn.Linear(16, 8, bias=False)
        model = ltt.convert(torch.nn.Sequential(*layers).half(), weights)
        seen[f"{weights}"] = model(x)
        torch.save(model, folder / f"model-{weights}.pt")
        if weights:
            torch.save(model.state_dict(), folder / f"state-{weights}.pt")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 16}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    llama = ltt.convert(LlamaForCausalLM(config).half(), "fp8")
    llama.save_pretrained(folder / "llama")
    seen["llama"] = llama(tokens).logits
    torch.save(seen, folder / "outputs.pt")


def tuning(folder):
    """Needs a Hopper card."""
    with lt.autotune(folder / "tuning.json", seconds=3):
        for call in released_calls.CALLS:
            lt.plan(**released_calls.arguments(call))
    (folder / "tuning.json.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]))
