"""The share of a full-size model's weights that `convert` quantizes, on the meta device.

It needs no GPU: in benchmarks/, run `python -m model_parts.reach`.
"""

import sys

import transformers
from torch import nn

import cublaslt_py.torch as ltt
from figures.tables import verdict
from harness.report import Table, attempt, failures, reporting
from model_parts import architectures

TARGET = 0.95


def float_weights(model: nn.Module) -> dict[str, int]:
    """The elements of each float parameter of two or more axes, embeddings and their ties aside."""
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.ndim >= 2 and parameter.is_floating_point() and id(parameter) not in embeddings
    }


def shares() -> None:
    title = 'Weights that `convert(model, "int4")` reaches, embeddings aside'
    table = Table(title, "model", "weights, millions", "left in float", "reached", "target")
    for label, config in (
        ("Qwen3-30B-A3B", architectures.qwen3_30b(vocabulary=151936)),
        ("gpt-oss-20b", architectures.gpt_oss_20b()),
        ("GPT-2", transformers.GPT2Config()),
    ):
        with attempt(label):
            model = architectures.build(config, head=True, device="meta")
            before = float_weights(model)
            # By name, so that scales that are parameters do not count as weights left behind.
            after = float_weights(ltt.convert(model, "int4"))
            total, left = sum(before.values()), sum(after.get(name, 0) for name in before)
            share = 1 - left / total
            met = verdict(f"over {TARGET:.0%}", share > TARGET)
            table.row(label, total / 1e6, left / 1e6, f"{share:.2%}", met)


if __name__ == "__main__":
    with reporting("models", None, {"device": "meta"}):
        shares()
    sys.exit(bool(failures))
