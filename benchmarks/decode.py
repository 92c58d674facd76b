"""GPU time at decode sizes, untuned, beside torch and beside a kernel that only reads."""

import ctypes
from argparse import Namespace
from functools import partial
from itertools import product

from harness import native
from harness.operands import (
    BF16,
    FP8_ROWS,
    FP8_TENSOR,
    INT8_ROWS,
    LLAMA_LAYERS,
    MXFP4,
    NVFP4,
    Layer,
    Operand,
    compiled,
    torch_product,
)
from harness.report import Table, attempt
from harness.runner import run, wanted
from harness.timing import contest, gpu_times

BATCH_SIZES = (1, 4, 8, 16)

Shapes = dict[str, tuple[int, int]]

LLAMA: Shapes = {f"{n}x{k}": (n, k) for n, k in LLAMA_LAYERS}
OTHER_MODELS: Shapes = {
    f"{model} {n}x{k}": (n, k)
    for model, layers in {
        "Llama-3-8B, k or v alone,": ((1024, 4096),),
        "Qwen2.5-7B": ((4608, 3584), (37888, 3584), (3584, 18944)),
        "Qwen2.5-0.5B": ((1152, 896), (9728, 896), (896, 4864)),
        "Gemma-2-2B": ((4096, 2304), (18432, 2304), (2304, 9216)),
        "GPT-2": ((2304, 768), (768, 3072), (50257, 768)),
        "BERT-large": ((1024, 1024), (4096, 1024)),
    }.items()
    for n, k in layers
}
FP8_OTHERS: Shapes = {label: (n, k) for label, (n, k) in OTHER_MODELS.items() if n % 16 == 0}

# A table's title, its layers, and the formats of the activations and of the weights in each row.
SHEETS = (
    (
        "Llama-3-8B",
        LLAMA,
        {
            "bf16": (BF16, BF16),
            "bf16 by int8": (BF16, INT8_ROWS),
            "bf16 by FP8": (BF16, FP8_ROWS),
            "bf16 by NVFP4": (BF16, NVFP4),
            "bf16 by MXFP4": (BF16, MXFP4),
            "FP8, row and column scales": (FP8_ROWS, FP8_ROWS),
        },
    ),
    ("Other layers", OTHER_MODELS, {"bf16": (BF16, BF16)}),
    ("Other layers", FP8_OTHERS, {"FP8, tensor scales": (FP8_TENSOR, FP8_TENSOR)}),
)


def read_only(library: ctypes.CDLL, weight: Operand) -> None:
    size = ctypes.c_size_t(weight.values.nbytes)
    native.succeed(library.read_only(native.address(weight.values), size, native.current_stream()))


def beside_compiled() -> None:
    table = Table("Beside the compiler, in bf16, by M", "N x K")
    for label, (n, k) in LLAMA.items():
        layer = Layer(n, k, BF16)
        for m in (min(BATCH_SIZES), max(BATCH_SIZES)):
            with attempt(f"{label}, M = {m}"):
                x = layer.activations(m)
                eager, fused = layer.peer(x), layer.peer(x, compiled(torch_product))
                peers = {"`torch.mm`": eager, "`torch.compile`": fused}
                ours, times = contest(layer.ours(x), peers)
                table.compare(label, size=m, ours=ours, peers=times)


def main(options: Namespace) -> None:
    library = native.build("read_only.cu")
    for title, shapes, kinds in SHEETS:
        table = Table(f"{title}, by M", "operands", "N x K", "only reading the weights")
        for (name, formats), (label, (n, k)) in product(kinds.items(), shapes.items()):
            if wanted(options, f"{title} {name}"):
                with attempt(f"{name}, {label}"):
                    layer = Layer(n, k, *formats)
                    (floor,) = gpu_times([partial(read_only, library, w) for w in layer.weights])
                    layer.sweep(table, BATCH_SIZES, name, label, f"{floor:.1f} µs")
    if options.compile and wanted(options, "torch.compile"):
        beside_compiled()


if __name__ == "__main__":
    run("decode")
