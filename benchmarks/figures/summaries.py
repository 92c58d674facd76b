"""The means that the manual quotes, and the speeds that the project aims for."""

from typing import NamedTuple

from figures.results import Cells

HEADLINE, README = 1, 2
LEVEL = 0.98  # "level with" a peer: within the 2% by which two timings of one kernel differ


class Summary(NamedTuple):
    label: str
    peer: str
    cells: Cells
    mean: float | None = None  # the target for the cells' geometric mean
    least: float | None = None  # and for each of them
    prominence: int = 0  # from HEADLINE it is in the manual's headline, and at README there too


BF16, COMPILED, ADDMM = "bf16 `torch.mm`", "`torch.compile`", "`torch._addmm_activation`"
MIDDLE = (32, 64, 128, 256, 1024)
WEIGHT_ONLY = "FP8,|int8,|MXFP4|NVFP4|u?int4|float16"


def llama(weights: str, sizes: tuple[int, ...] | None = None, peer: str = BF16) -> Cells:
    return Cells("quantized", "Llama", f"{weights},", sizes, peer)


def _quantized() -> list[Summary]:
    found = []
    for name, target in {
        "FP8": 1.17,
        "int8": 1.17,
        "MXFP4": 1.17,
        "NVFP4": 1.13,
        "int4": 1.25,
    }.items():
        shown, label = name in ("FP8", "int4"), f"{name} weights, M = "
        found += [
            Summary(
                f"{label}1 to 4096",
                "Humming",
                llama(name, None, "Humming"),
                prominence=README if shown else HEADLINE,
            ),
            Summary(f"{label}1 to 4096", BF16, llama(name), prominence=HEADLINE if shown else 0),
            Summary(f"{label}32 to 1024", "Humming", llama(name, MIDDLE, "Humming")),
            Summary(f"{label}32 to 1024", BF16, llama(name, MIDDLE), target),
        ]
    blocks, qwen = (
        "FP8 by FP8 with block scales, M = 1 to 4096",
        "weights on Qwen2.5-7B, M = 1 to 4096",
    )
    return [
        *found,
        Summary("uint4 with zero points, M = 32 to 1024", BF16, llama("uint4, zeros", MIDDLE)),
        Summary("int4 weights, M = 1", BF16, llama("int4", (1,)), 2.4),
        Summary("int4 weights, M = 16", BF16, llama("int4", (16,)), 1.8),
        Summary(f"FP8 {qwen}", "Humming", Cells("quantized", "Qwen", "FP8", peer="Humming")),
        Summary(f"int4 {qwen}", "Humming", Cells("quantized", "Qwen", "int4", peer="Humming")),
        Summary(blocks, "DeepGEMM", Cells("quantized", peer="DeepGEMM"), prominence=README),
        Summary(blocks, BF16, Cells("quantized", "Block", peer=BF16), 1.7),
        Summary(
            "Every cell of quantized weights from 256 rows",
            BF16,
            Cells("quantized", "", WEIGHT_ONLY, range(256, 4097), BF16),
            prominence=HEADLINE,
        ),
        Summary(
            "Every cell of quantized weights",
            BF16,
            Cells("quantized", "", WEIGHT_ONLY, peer=BF16),
            least=0.85,
        ),
        Summary("Every cell of bf16", BF16, Cells("quantized", case="bf16"), least=0.97),
        Summary(
            "int8 by int8 with scales", "the unscaled product", Cells("quantized", "int8"), 1 / 1.1
        ),
    ]


def _dense() -> list[Summary]:
    def decode(operands: str) -> Cells:
        return Cells("decode", "Llama", rf"{operands}, \d")

    def route(case: str) -> Cells:
        return Cells("routes", "GPU time", case)

    faster, few, scaled = f"{COMPILED}, or eager if faster", "M = 1 to 16", "`torch._scaled_mm`"
    return [
        Summary("bf16, M = 1 and 16", faster, Cells("decode", "Beside"), prominence=README),
        Summary(f"bf16, {few}", "`torch.mm`", decode("bf16"), 1.15, LEVEL, HEADLINE),
        *(
            Summary(f"bf16 by {x}, {few}", BF16, decode(f"bf16 by {x}"), target)
            for x, target in {"int8": 1.7, "FP8": 1.7, "NVFP4": 2.2, "MXFP4": 2.2}.items()
        ),
        Summary(
            f"FP8, row and column scales, {few}", scaled, decode("FP8, row and column scales"), 1.4
        ),
        Summary(
            f"bf16 on other layers, {few}",
            "`torch.mm`",
            Cells("decode", "Other", "bf16"),
            least=LEVEL,
        ),
        Summary(f"FP8 on other layers, {few}", scaled, Cells("decode", "Other", "FP8")),
        Summary(
            "bf16, M = 1 to 4096",
            "`torch.mm`",
            Cells("layers", case="bf16"),
            0.99,
            prominence=HEADLINE,
        ),
        Summary(
            "FP8, tensor scales, M = 1 to 4096", scaled, Cells("layers", case="FP8, tensor"), 0.99
        ),
        Summary(
            "FP8, row and column scales, M = 1 to 4096",
            scaled,
            Cells("layers", case="FP8, row"),
            0.99,
        ),
        Summary(
            "int8 by int8 with scales, 512x4096x4096 and 4096x14336x4096",
            faster,
            route("int8"),
            least=1.2,
            prominence=README,
        ),
        Summary(
            "bf16 with an odd N, 4096x50257x768",
            faster,
            route("bf16, odd N"),
            LEVEL,
            prominence=HEADLINE,
        ),
        Summary(
            "bf16 with an odd K, 2048x4096x4095", faster, route("bf16, odd K"), prominence=HEADLINE
        ),
        Summary(
            "bf16 SwiGLU, 4096x14336x4096", faster, route("bf16 SwiGLU"), LEVEL, prominence=HEADLINE
        ),
        *(
            Summary(case, "eager torch", route(case)._replace(peer="eager"), least=target)
            for case, target in {
                "bf16, odd N": 3,
                "bf16, odd K": 3,
                "int8, row and column scales": 2.2,
                "bf16 SwiGLU": 1.15,
                "FP8, row and column scales, 32x4096x4096": 1.15,
                "FP8, row and column scales, 4096x4096x4096": LEVEL,
            }.items()
        ),
        Summary("Untuned", "`torch.mm`", Cells("tuning", case=".*, untuned")),
        Summary("Tuned", "`torch.mm`", Cells("tuning", case=".*, tuned"), 1.05, LEVEL),
    ]


def experts(weights: str, peer: str = "(Humming|`torch._grouped_mm`)$") -> Cells:
    return Cells("experts", "Uniform", f"(Qwen|Mixtral).*, {weights}", peer=peer)


def _experts() -> list[Summary]:
    found, recorded = [], "the recorded peers"
    for name, target in {"bf16": 1.05, "FP8": 1, "int4": 1.05, "MXFP4": 1.05}.items():
        label, cells = f"A layer of {name} experts, 1 to 4096 tokens", experts(name)
        peer = "`torch._grouped_mm`" if name == "bf16" else "Humming"
        found += [
            Summary(
                label, peer, cells, 1, prominence=README if name in ("bf16", "int4") else HEADLINE
            ),
            Summary(label, f"{peer}, its sort not timed", experts(name, ".*not timed")),
            Summary(label, recorded, experts(name, recorded), target, 0.85, HEADLINE),
            Summary(
                f"A layer of {name} experts, 16,384 tokens", peer, cells._replace(table="Long")
            ),
        ]
    return found


def _convolutions() -> list[Summary]:
    def layers(case: str = "") -> Cells:
        return Cells("conv", "Channels last", case)

    return [
        Summary(
            "Eleven convolutions of vision and speech models", "cuDNN", layers(), 1.6, 0.85, README
        ),
        Summary(
            "Of those, the two patch embeddings",
            "cuDNN",
            layers("ViT|CLIP"),
            least=5,
            prominence=README,
        ),
        Summary("The other nine", "cuDNN", layers("(?!ViT|CLIP)"), prominence=README),
        Summary(
            "Sixteen further convolutions", "cuDNN", Cells("conv", "Further"), prominence=HEADLINE
        ),
        Summary("Whisper's", "cuDNN", layers("Whisper"), 2),
        Summary(
            "The eleven, contiguous and with no activation", "cuDNN", Cells("conv", "Contiguous")
        ),
    ]


def model(name: str, recipe: str, attention: str = "") -> Cells:
    return Cells("models", rf"\d layers of {name}{attention}, by", f"{recipe}$")


def _models() -> list[Summary]:
    peer, prefill = "transformers in bf16", "prefill of 2048"
    dense, mixture = "Llama-3-8B", "Qwen3-30B-A3B"
    found = []
    for name in (dense, mixture):
        for title, recipe, attention, prominence in (
            ("FP8 weights and activations", "fp8 with activations", "", README),
            ("FP8 weights and activations", "fp8 with activations", ", with a mask", HEADLINE),
            ("int4 weights", "int4", "", HEADLINE),
        ):
            label = f"{name}'s layers, {title}, batch 1 to 256 and prefill{attention}"
            cells = model(name, recipe, attention)
            found.append(Summary(label, peer, cells, prominence=prominence))
    for name, recipe, targets in (
        (dense, "fp8", {1: 1.45, 32: 1.2, 128: 1.03, prefill: 0.97}),
        (dense, "fp8 with activations", {1: 1.45, 32: 1.2, 128: 1.1, prefill: 1.25}),
        (dense, "int4", {1: 1.6, 32: 1.25}),
        (mixture, "bf16", {1: 1.2, 32: 1.2}),
        (mixture, "fp8", {1: 1.3, 32: 1.6}),
    ):
        for size, target in targets.items():
            label = f"{name}, {recipe}, {size if size == prefill else f'batch {size}'}"
            found.append(Summary(label, peer, model(name, recipe)._replace(sizes=[size]), target))
    return [
        *found,
        Summary("MiniLM, float16", "torch", Cells("models", "Host", "MiniLM.*float16"), 1.1),
        Summary(
            "A compiled BERT, float16", COMPILED, Cells("models", "Host", ".*BERT.*float16"), 0.95
        ),
        Summary(
            "A Llama under autocast", "torch", Cells("models", "Host", ".*autocast"), least=0.95
        ),
    ]


def jitted(weights: str, peer: str = "XLA$") -> Cells:
    return Cells("jit", "4096x4096 layers, by", f"{weights}$", peer=peer)


def _jax() -> list[Summary]:
    same, sizes = "XLA, on the same weights", "in `jax.jit`, M = 1 to 4096"
    return [
        Summary(f"FP8 weights {sizes}", same, jitted("FP8"), prominence=README),
        Summary(f"int4 weights {sizes}", same, jitted("int4"), prominence=HEADLINE),
        Summary(f"bf16 {sizes}", "XLA", jitted("bf16"), prominence=HEADLINE),
        Summary("bf16, 4x4096x4096", "XLA", jitted("bf16")._replace(sizes=[4]), 1.1),
        Summary(
            "FP8, 4x4096x4096", "XLA in bf16", jitted("FP8", "XLA in")._replace(sizes=[4]), 1.6
        ),
        Summary("bf16, 4x256x256", "XLA", Cells("jit", "256x256 layers, by", "bf16$", [4]), 0.95),
    ]


def _host() -> list[Summary]:
    def warm(case: str) -> Cells:
        return Cells("host", "A warm call, N", case)

    bare = "bare `cublasLtMatmul`"
    return [
        Summary(
            "Host time of a small call with bias and GELU, in either layout",
            ADDMM,
            warm(".*allocating, `torch"),
            prominence=README,
        ),
        *(
            Summary(f"A small call, {label}", peer, warm(case), least=target)
            for label, peer, case, target in (
                ("64 rows, `out=`", bare, "64, .*`out=`, bare", 1 / 1.2),
                ("64 rows, `out=`", ADDMM, "64, .*`out=`, `torch", 1.5),
                ("4 rows, `out=`", bare, "4, .*`out=`, bare", 1),
                ("4 rows, `out=`", ADDMM, "4, .*`out=`, `torch", 2.5),
                ("allocating", ADDMM, ".*allocating, `torch", 1.35),
                ("CuPy arrays", "`cupy.matmul`", ".*CuPy", 1.3),
            )
        ),
        Summary("A small call with JAX arrays", "`jax.jit`", warm(".*JAX arrays,"), 0.7),
        Summary(
            "A small call of the tile kernel",
            "ours through cuBLASLt",
            Cells("host", ".*tile"),
            least=LEVEL,
        ),
        Summary(
            "Small calls from 2 to 32 Python threads",
            ADDMM,
            Cells("serving", "Threads"),
            prominence=HEADLINE,
        ),
        Summary("Small calls from 8 threads", ADDMM, Cells("serving", "Threads", "8"), least=1),
        Summary(
            "The first call on a new M, by the median",
            ADDMM,
            Cells("serving", "The first", ".*median"),
            least=1 / 1.2,
        ),
        Summary("Any M that has been seen", ADDMM, Cells("serving", "Four"), least=1),
        Summary(
            "FP8 weights at one row, on an Ampere's route",
            BF16,
            Cells("serving", "An Ampere", "bf16 by FP8", [1]),
            1.5,
        ),
        Summary("SwiGLU of 65,536 rows", "eager torch", Cells("serving", ".*SwiGLU"), least=LEVEL),
    ]


SUMMARIES = (*_quantized(), *_dense(), *_experts(), *_convolutions(), *_models(), *_jax(), *_host())
