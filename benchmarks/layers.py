"""GPU time of Llama-3-8B's linear layers, beside torch.mm and torch._scaled_mm."""

from argparse import Namespace

from harness.operands import BF16, FP8_ROWS, FP8_TENSOR, LLAMA_LAYERS, Layer
from harness.report import Table
from harness.runner import run

BATCH_SIZES = (1, 16, 64, 256, 1024, 4096)
FORMATS = {"bf16": BF16, "FP8, tensor scales": FP8_TENSOR, "FP8, row and column scales": FP8_ROWS}


def main(_: Namespace) -> None:
    table = Table("Llama-3-8B's layers, by M", "operands", "N x K")
    for name, form in FORMATS.items():
        for n, k in LLAMA_LAYERS:
            Layer(n, k, form).sweep(table, BATCH_SIZES, name, f"{n}x{k}")


if __name__ == "__main__":
    run("layers")
