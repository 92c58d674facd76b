"""--model: from a Hugging Face config.json to the problems that one GPU runs."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from . import model_builder, model_families
from .cases import Case
from .files import read_text
from .model_layers import TOWERS, served_layers
from .options import CONV_OPTIONS, EXPERT_OPTIONS, OPTIONS, flag
from .sweeps import expand
from .terminal import note

DEFAULT_ROWS = [1, 8, 32, 128, 512, 2048]

_MAX_DEPTH = 1000
_DEPTH = re.compile(r"(num|n|encoder|decoder)_(\w+_)?layers?|depth")


def model_cases(path: Path, tp: int, sweeps: Mapping[str, Sequence[Any]]) -> list[Case]:
    """The layers that one of `tp` tensor-parallel GPUs runs, both separate and fused."""
    for option in ("n", "k", "bias", *EXPERT_OPTIONS):
        if option in sweeps:
            raise ArgumentError(
                f"--model sets {option} for each layer, so leave out {flag(option)}."
            )
    if conv := sweeps.keys() & CONV_OPTIONS:
        raise ArgumentError(f"--model lists no convolutions, so leave out {flag(min(conv))}.")
    path = path / "config.json" if path.is_dir() else path
    text = read_text(path)
    try:
        config = _parse(text)
        defaults = {"m": DEFAULT_ROWS, "dtype": sweeps.get("dtype") or [_dtype(config)]}
        source = model_builder if model_builder.available() else model_families
        layers = served_layers(source.linears(config), tp)
        if any(sweeps.get("epilogue", ())) and not any(x.activated for x in layers):
            raise ArgumentError("it has no up or gate_up layer to take --epilogue.")
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if config.keys() & TOWERS:
        note("Only the language model's layers are listed.")
    rows = [
        {"name": x.name, "n": x.n, "k": x.k, "bias": x.bias}
        | {option: getattr(x, option) for option in EXPERT_OPTIONS}
        | ({} if x.activated and "epilogue" in sweeps else {"epilogue": x.epilogue})
        | ({} if "layout" in sweeps else {"layout": x.layout})
        for x in layers
    ]
    return expand(rows, {**defaults, **sweeps})


def _parse(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text, object_hook=_check_depth)
    except ArgumentError:
        raise
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"it is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ArgumentError("it is not a JSON object.")
    if not isinstance(config.get("model_type"), str):
        raise ArgumentError("model_type is missing. Is it a transformer's config.json?")
    return config


def _check_depth(part: dict[str, Any]) -> dict[str, Any]:
    for key, value in part.items():
        if isinstance(value, int) and value > _MAX_DEPTH and _DEPTH.fullmatch(key):
            raise ArgumentError(f"{key} is over the limit of {_MAX_DEPTH:,} layers.")
    return part


def _dtype(config: dict[str, Any]) -> Any:
    if isinstance(text := config.get("text_config"), dict):
        config = config | {key: value for key, value in text.items() if value is not None}
    if config.get("quantization_config"):
        raise ArgumentError(
            "the model is quantized. Say how it runs with --dtype, --weight-dtype and --scales."
        )
    return OPTIONS["dtype"].parse(str(config.get("dtype") or config.get("torch_dtype") or "bf16"))
