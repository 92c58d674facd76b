"""A pretrained vision transformer before and after convert(): same embeddings, and the time taken.

python examples/image_embeddings.py [--model NAME_OR_FOLDER] [--batch 32] [--size 224]
"""

import argparse
import copy
import timeit

import torch
from transformers import AutoModel

import cublaslt_py.torch as ltt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pictures(count: int, size: int) -> torch.Tensor:
    """Smooth blots of colour, scaled as normalized photographs are."""
    blots = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(blots, size, mode="bicubic").to(DEVICE, torch.float16)


def milliseconds(module: torch.nn.Module, images: torch.Tensor, calls: int = 20) -> float:
    def run() -> None:
        for _ in range(calls):
            module(images)
        torch.cuda.synchronize()

    return 1e3 * min(timeit.repeat(run, number=1, repeat=5)) / calls


@torch.inference_mode()
def report(label: str, model: torch.nn.Module, original: torch.nn.Module, x: torch.Tensor) -> None:
    ours, theirs = (each(x).last_hidden_state[:, 0].float() for each in (model, original))
    line = (
        f"{label}: cosine similarity {torch.cosine_similarity(ours, theirs).min():.6f} on {DEVICE}"
    )
    if DEVICE == "cuda":  # without a GPU, NumPy stands in for the kernels
        patches = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
        line += f", {milliseconds(model, x):.2f} ms"
        line += f", of which the convolution takes {milliseconds(patches, x):.3f}"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name, or a folder")
    parser.add_argument("--batch", type=int, default=32 if DEVICE == "cuda" else 1)
    parser.add_argument("--size", type=int, default=224, help="of an image's side, in pixels")
    arguments = parser.parse_args()

    original = AutoModel.from_pretrained(arguments.model, dtype=torch.float16).to(DEVICE).eval()
    converted = ltt.convert(copy.deepcopy(original))
    images = pictures(arguments.batch, arguments.size)
    report("original", original, original, images)
    report("converted", converted, original, images)


if __name__ == "__main__":
    main()
