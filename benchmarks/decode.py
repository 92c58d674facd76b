"""GPU time at decode sizes, untuned, beside torch and beside a kernel that only reads."""

import ctypes
from argparse import Namespace
from functools import partial

from harness import native
from harness.operands import (
    BF16,
    FP8_ROWS,
    FP8_TENSOR,
    INT8_ROWS,
    LLAMA_LAYERS,
    MXFP4,
    NVFP4,
    Format,
    Layer,
    Operand,
    compiled,
    torch_product,
)
from harness.report import LEVEL, at_least, attempt, row, summary_row, summary_table, table
from harness.runner import on_h200, run, wanted
from harness.timing import duel, gpu_times

BATCH_SIZES = (1, 4, 8, 16)

Shapes = dict[str, tuple[int, int]]

LLAMA: Shapes = {f"{n}x{k}": (n, k) for n, k in ((1024, 4096), *LLAMA_LAYERS)}
OTHER_MODELS: Shapes = {
    f"{model} {n}x{k}": (n, k)
    for model, layers in {
        "Qwen2.5-7B": ((4608, 3584), (37888, 3584), (3584, 18944)),
        "Qwen2.5-0.5B": ((1152, 896), (9728, 896), (896, 4864)),
        "Gemma-2-2B": ((4096, 2304), (18432, 2304), (2304, 9216)),
        "GPT-2": ((2304, 768), (768, 3072), (50257, 768)),
        "BERT-large": ((1024, 1024), (4096, 1024)),
    }.items()
    for n, k in layers
}
FP8_OTHERS: Shapes = {label: (n, k) for label, (n, k) in OTHER_MODELS.items() if n % 16 == 0}


def read_only(library: ctypes.CDLL, weight: Operand) -> None:
    size = ctypes.c_size_t(weight.values.nbytes)
    native.succeed(library.read_only(native.address(weight.values), size, native.current_stream()))


def beside_compiled() -> list[float]:
    table("bf16, M = 1, beside torch.compile", "N x K", "ours", "peer", "ratio")
    ratios = []
    for label, (n, k) in LLAMA.items():
        with attempt(label):
            layer = Layer(n, k, BF16)
            x = layer.activations(1)
            ours, peer = duel(layer.ours(x), layer.peer(x, compiled(torch_product)))
            ratios.append(peer / ours)
            row(label, ours, peer, at_least(peer / ours, None)[0])
    return ratios


def main(options: Namespace) -> None:
    library = None
    with attempt("building the read-only kernel"):
        library = native.build("read_only.cu")
    summary: list[tuple[str, list[float], float | None, float | None]] = []

    def measure(
        title: str,
        shapes: Shapes,
        formats: tuple[Format, Format],
        mean: float | None = None,
        worst: float | None = None,
    ) -> None:
        if not wanted(options, title):
            return
        table(f"{title} / ours", "N x K", "read only", *(f"M = {m}" for m in BATCH_SIZES))
        ratios: list[float] = []
        for label, (n, k) in shapes.items():
            with attempt(label):
                layer = Layer(n, k, *formats)
                floor: object = ""
                if library:
                    (floor,) = gpu_times([partial(read_only, library, w) for w in layer.weights])
                ratios += layer.sweep(BATCH_SIZES, label, floor)
        summary.append((title, ratios, mean, worst))

    measure("bf16: torch.mm", LLAMA, (BF16, BF16), 1.15 if on_h200() else 1.2, LEVEL)
    measure("bf16, other models: torch.mm", OTHER_MODELS, (BF16, BF16), worst=LEVEL)
    measure("bf16 x int8, channel scales: bf16 torch.mm", LLAMA, (BF16, INT8_ROWS), 1.7)
    measure("bf16 x FP8, channel scales: bf16 torch.mm", LLAMA, (BF16, FP8_ROWS), 1.7)
    measure("bf16 x NVFP4: bf16 torch.mm", LLAMA, (BF16, NVFP4), 2.2)
    measure("bf16 x MXFP4: bf16 torch.mm", LLAMA, (BF16, MXFP4), 2.2)
    measure("FP8, row and column scales: torch._scaled_mm", LLAMA, (FP8_ROWS, FP8_ROWS), 1.4)
    measure("FP8, other models: torch._scaled_mm", FP8_OTHERS, (FP8_TENSOR, FP8_TENSOR))
    if options.compile and wanted(options, "torch.compile"):
        summary.append(("bf16, M = 1: torch.compile", beside_compiled(), None, None))
    summary_table()
    for line in summary:
        summary_row(*line)


if __name__ == "__main__":
    run("decode")
