"""GPU time of convolutions with a bias and an activation, beside cuDNN."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import cublaslt_py as lt
from harness.operands import cold_count, normal
from harness.report import Table, Time, attempt
from harness.runner import run, wanted
from harness.timing import ROUNDS, Call, check, gpu_times, host_times, looped

PLAIN, FUSED = "`F.conv`", "cuDNN's fused call"
MOST_COPIES = 64  # of the weights, so the smallest stay in the L2 cache, for both sides
ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu_,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
}


class Layer(NamedTuple):
    x: tuple[int, ...]
    n: int
    taps: int
    stride: int = 1
    groups: int = 1
    last: bool = True  # whether the channels are last in memory, for x and the weight
    epilogue: str | None = "relu"
    bias: bool = True
    residual: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def padding(self) -> int:
        return 0 if self.taps == self.stride else self.taps // 2

    def __str__(self) -> str:
        sizes = "x".join(map(str, self.x))
        words = [f"{sizes} to {self.n}", f"{self.taps}/{self.stride}"]
        return ", ".join(words + [f"{self.groups} groups"] * (self.groups > 1))

    def array(self, *shape: int) -> torch.Tensor:
        values = normal(*shape, dtype=self.dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if self.last else values

    def contenders(self) -> dict[str, list[Call]]:
        """Ours, torch's call and then its activation, and cuDNN's fused call if it has one."""
        x, axes = self.array(*self.x), len(self.x) - 2
        bias = normal(self.n, dtype=self.dtype) if self.bias else None
        weight = self.array(self.n, self.x[1] // self.groups, *[self.taps] * axes)
        weight /= weight[0].numel() ** 0.5
        geometry = [self.stride] * axes, [self.padding] * axes, [1] * axes, self.groups
        convolve = getattr(functional, f"conv{axes}d")
        addend = torch.randn_like(convolve(x, weight, bias, *geometry)) if self.residual else None
        options: dict[str, Any] = {"epilogue": self.epilogue, "addend": addend}
        options |= {"stride": self.stride, "padding": self.padding, "groups": self.groups}
        options["precision"] = "tf32" if self.dtype is torch.float32 else "default"  # as torch's

        def plain(weight: torch.Tensor) -> torch.Tensor:
            result = convolve(x, weight, bias, *geometry)
            return ACTIVATIONS[self.epilogue](result if addend is None else result.add_(addend))

        def fused(weight: torch.Tensor) -> torch.Tensor:
            if addend is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            return torch.cudnn_convolution_add_relu(x, weight, addend, 1, bias, *geometry)

        calls = {"ours": partial(lt.conv, x, bias=bias, **options), PLAIN: plain}
        if self.epilogue == "relu" and axes > 1:
            calls[FUSED] = fused
        count = min(cold_count(weight.nbytes), MOST_COPIES)
        return {
            name: [partial(call, weight.clone()) for _ in range(count)]
            for name, call in calls.items()
        }


LAYERS = {
    "ViT": Layer((32, 3, 224, 224), 768, 16, 16),
    "CLIP": Layer((8, 3, 336, 336), 1024, 14, 14),
    "ResNet's stem": Layer((32, 3, 224, 224), 64, 7, 2),
    "ResNet, 1x1": Layer((32, 256, 14, 14), 1024, 1),
    "ResNet, early": Layer((32, 64, 56, 56), 64, 3),
    "ResNet, middle": Layer((32, 256, 14, 14), 256, 3),
    "ResNet, middle, one image": Layer((1, 256, 14, 14), 256, 3),
    "ResNet, late, one image": Layer((1, 512, 7, 7), 512, 3),
    "U-Net": Layer((2, 640, 64, 64), 640, 3),
    "VAE": Layer((1, 128, 512, 512), 128, 3),
    "Whisper": Layer((4, 1280, 3000), 1280, 3, 2, last=False, epilogue="gelu"),
}
# As a model's own layers run: in torch's default order, with the activation left to the model.
CONTIGUOUS = {name: x._replace(last=False, epilogue=None) for name, x in LAYERS.items()}
BEYOND = {
    "Whisper, exact GELU": LAYERS["Whisper"]._replace(epilogue="gelu_erf"),
    "Whisper's first layer": Layer((4, 128, 3000), 1280, 3, last=False, epilogue="gelu_erf"),
    "wav2vec 2.0": Layer((4, 512, 16000), 512, 3, 2, last=False, epilogue="gelu_erf"),
    "ViT, one image": Layer((1, 3, 224, 224), 768, 16, 16),
    "ViT, float32": Layer((32, 3, 224, 224), 768, 16, 16, dtype=torch.float32),
    "ResNet, middle, float32": Layer((32, 256, 14, 14), 256, 3, dtype=torch.float32),
    "ResNet, early, 256 images": Layer((256, 64, 56, 56), 64, 3),
    "ResNet, middle, 256 images": Layer((256, 256, 14, 14), 256, 3),
    "ResNet, stride 2": Layer((32, 128, 56, 56), 128, 3, 2),
    "ResNet, residual": Layer((32, 128, 28, 28), 128, 3, residual=True),
    "few channels": Layer((32, 16, 112, 112), 32, 3),
    "32 channels": Layer((32, 32, 112, 112), 32, 3),
    "VAE's last layer": Layer((1, 128, 512, 512), 3, 3),
    "video": Layer((1, 128, 16, 64, 64), 128, 3),
    "ResNeXt": Layer((32, 256, 28, 28), 256, 3, groups=32),
    "depthwise": Layer((32, 144, 56, 56), 144, 3, groups=144),
}
PARTS = {
    "Channels last with ReLU; Whisper contiguous with GELU": LAYERS,
    "Contiguous, with no activation": CONTIGUOUS,
    "Further layers": BEYOND,
}


def race(layer: Layer, rounds: int = ROUNDS) -> tuple[Time, dict[str, Time], str]:
    """Our time, the peers', and our steps."""
    calls = layer.contenders()
    for contender in calls.values():
        check(contender[0](), calls[PLAIN][0]())
    times = dict(zip(calls, gpu_times(*calls.values(), rounds=rounds), strict=True))
    first: Any = calls["ours"][0]
    steps = lt.plan_for(lt.conv, *first.args, **first.keywords).steps
    return times.pop("ours"), times, " + ".join(dict.fromkeys(step.kind for step in steps))


def compare(title: str, layers: Mapping[str, Layer]) -> None:
    table = Table(title, "layer", "input to channels, filter/stride")
    for name, layer in layers.items():
        with attempt(name):
            ours, peers, steps = race(layer)
            table.compare(name, layer, ours=ours, peers=peers, notes={"steps": steps})


# Layers that convert takes and leaves: the input, the channels, the filter and its stride.
KINDS = {
    "patches": [
        ((64, 3, 224, 224), 96, 4, 4),
        ((1, 3, 384, 384), 1152, 14, 14),
        ((64, 96, 56, 56), 192, 2, 2),
        ((2, 16, 128, 128), 1536, 2, 2),
        ((16, 64, 128, 128), 64, 8, 8),
        ((8, 32, 16, 32, 32), 64, 2, 2),
        ((16, 256, 4000), 256, 10, 10),
    ],
    "stems": [
        ((64, 3, 224, 224), 32, 3, 2),
        ((1, 3, 224, 224), 64, 7, 2),
        ((1, 3, 512, 512), 128, 3, 1),
        ((2, 4, 64, 64), 320, 3, 1),
        ((8, 1, 160000), 512, 10, 5),
        ((2, 3, 16, 112, 112), 64, 3, 1),
    ],
    "1-D": [
        ((1, 80, 3000), 384, 3, 1),
        ((32, 1280, 3000), 1280, 3, 2),
        ((1, 64, 65536), 64, 7, 1),
        ((16, 512, 99), 512, 5, 1),
    ],
    "2-D": [
        ((1, 64, 56, 56), 64, 3, 1),
        ((256, 64, 56, 56), 64, 3, 1),
        ((16, 64, 80, 80), 32, 3, 1),
        ((64, 256, 28, 28), 256, 3, 2),
        ((64, 512, 7, 7), 512, 3, 1),
        ((2, 1280, 16, 16), 1280, 3, 1),
        ((1, 512, 128, 128), 512, 3, 1),
        ((8, 128, 32, 32), 128, 7, 1),
    ],
    "left to torch": [
        ((64, 64, 56, 56), 256, 1, 1),
        ((16, 96, 56, 56), 96, 3, 1),
        ((32, 16, 112, 112), 32, 3, 1),
        ((1, 128, 512, 512), 3, 3, 1),
        ((1, 256, 8, 32, 32), 256, 3, 1),
    ],
}


def compare_kinds() -> None:
    """With a bias, which torch adds in a pass of its own, and without one."""
    table = Table(
        "Kinds of layer that `convert` takes or leaves, with no activation", "kind", "layer"
    )
    for kind, cases in KINDS.items():
        for case, last, bias in product(cases, (False, True), (True, False)):
            layer = Layer(*case, last=last, epilogue=None, bias=bias)
            form = ("channels last" if last else "contiguous") + ", no bias" * (not bias)
            with attempt(f"{layer}, {form}"):
                ours, peers, _ = race(layer, rounds=5)
                table.compare(kind, layer, size=form, ours=ours, peers=peers)


def main(options: Namespace) -> None:
    torch.backends.cudnn.benchmark = True
    for title, layers in PARTS.items():
        if wanted(options, title):
            compare(title, layers)
    if wanted(options, "Kinds of layer"):
        compare_kinds()
    if wanted(options, "Host time"):
        layer = Layer((1, 64, 8, 8), 64, 3)
        times = host_times({name: looped(x[0]) for name, x in layer.contenders().items()})
        table = Table("Host time of a small call", "layer")
        table.compare(layer, ours=times.pop("ours"), peers=times)


if __name__ == "__main__":
    run("conv")
