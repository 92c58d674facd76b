"""The perplexity of a pretrained model in each recipe. Without a GPU, NumPy does the products.

python benchmarks/perplexity.py [--model NAME_OR_FOLDER] [--windows COUNT] [--save FOLDER]

The text, data/opticks.txt, opens the first book of Isaac Newton's Opticks (1730), which is in the
public domain. Suzanne Lybarger, steve harris, Josephine Paolucci and the Online Distributed
Proofreading Team transcribed it. These are lines 130 to 550, unchanged, of the copy in Go's source,
src/testdata/Isaac.Newton-Opticks.txt, from Debian's golang-1.19-src.
"""

import argparse
import copy
import math
import sys
import warnings
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import cublaslt_py as lt
import cublaslt_py.torch as ltt
from harness.report import Table, attempt, failures, reporting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent / "data" / "opticks.txt"
WINDOW = 512

# `convert`'s weights and activations.
RECIPES = {
    "plain convert": (None, None),
    "fp8": ("fp8", None),
    "fp8 with activations": ("fp8", "fp8"),
    "int8": ("int8", None),
    "int8 with activations": ("int8", "int8"),
    "int4": ("int4", None),
}


class Score(NamedTuple):
    """Means over tokens. The last two compare with the unconverted model."""

    loss: float
    divergence: float
    agreement: float


def logits_of(model: nn.Module, window: Tensor) -> Tensor:
    """For each token but the first."""
    return model(window[None], use_cache=False).logits[0, :-1]


def score(window: Tensor, logits: Tensor, expected: Tensor) -> Score:
    ours, original = (each.float().log_softmax(-1) for each in (logits, expected))
    return Score(
        float(functional.nll_loss(ours, window[1:])),
        float(functional.kl_div(ours, original, reduction="batchmean", log_target=True)),
        float((ours.argmax(-1) == original.argmax(-1)).float().mean()),
    )


def mean_score(windows: Tensor, logits: list[Tensor], expected: list[Tensor]) -> Score:
    return Score(*map(mean, zip(*map(score, windows, logits, expected), strict=True)))


def report(table: Table, label: str, result: Score, baseline: Score) -> None:
    perplexity, change = math.exp(result.loss), math.expm1(result.loss - baseline.loss)
    closeness = f"{result.divergence:.4f}", f"{result.agreement:.1%}"
    table.row(label, f"{perplexity:.2f}", f"{change:+.1%}", *closeness)


@torch.no_grad()
def compare(title: str, original: nn.Module, windows: Tensor) -> None:
    table = Table(title, "recipe", "perplexity", "change", "KL divergence", "same top token")
    expected = [logits_of(original, window) for window in windows]
    baseline = mean_score(windows, expected, expected)
    report(table, "unconverted bf16", baseline, baseline)
    for label, (weights, activations) in RECIPES.items():
        with attempt(label):
            model = ltt.convert(copy.deepcopy(original), weights, activations=activations)
            logits = [logits_of(model, window) for window in windows]
            report(table, label, mean_score(windows, logits, expected), baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures each recipe's perplexity.")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the results there")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", lt.NoGpuWarning)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    if not 0 < options.windows <= len(tokens) // WINDOW:
        parser.error(f"--windows must be from 1 to {len(tokens) // WINDOW}, which the text fills")
    windows = tokens[: options.windows * WINDOW].view(-1, WINDOW)
    load = transformers.AutoModelForCausalLM.from_pretrained
    # On the host every layer quantizes its activations. On a GPU these small ones would not.
    original = load(options.model, dtype=torch.bfloat16)

    setting = {
        "command": "`python benchmarks/perplexity.py`",
        "card": next((x["name"] for x in lt.info()["devices"]), "none: NumPy on the CPU"),
        "software": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }
    with reporting("perplexity", options.save, setting):
        compare(f"{options.model}, {len(windows)} windows of {WINDOW} tokens", original, windows)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
