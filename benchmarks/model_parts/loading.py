"""The peak of GPU memory while `from_pretrained` quantizes a float checkpoint."""

import tempfile
import time

import torch
import transformers

import cublaslt_py.torch as ltt
from figures.tables import verdict
from harness.memory import MIB, Memory
from harness.report import Table, attempt
from model_parts import architectures


def save(config: transformers.PreTrainedConfig, folder: str) -> tuple[int, int]:
    """Writes a bfloat16 checkpoint, and gives its bytes and those of one decoder layer."""
    model = architectures.build(config, head=True)
    model.save_pretrained(folder)
    return architectures.size(model), architectures.size(model.model.layers[0])


def measure(table: Table, label: str, config: transformers.PreTrainedConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole, layer = save(config, folder)
        Memory.after_release()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        model = ltt.from_pretrained(folder, weights="int4", device_map="cuda")
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    peak, held = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    result = architectures.size(model)
    met = verdict(f"at most {(result + layer) / MIB:.0f}", peak <= result + layer)
    table.row(
        label, *(f"{size / MIB:.0f}" for size in (whole, layer, result, held, peak)), met, seconds
    )


def peaks() -> None:
    title = 'GPU memory of `from_pretrained(weights="int4")`, MiB'
    sizes = "in float", "one float layer", "result", "held after", "peak"
    table = Table(title, "model", *sizes, "target", "seconds")
    for label, config in (
        ("4 layers of Llama-3-8B", architectures.llama_3_8b(4)),
        ("2 layers of Qwen3-30B-A3B", architectures.qwen3_30b(2)),
    ):
        with attempt(label):
            measure(table, label, config)
