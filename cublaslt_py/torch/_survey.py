"""Which of a checkpoint's tensors make up each of a model's weights, from the files' headers."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

import cublaslt_py as lt

from .._model.strided import Shape
from ._formats.found import INPUT_SCALES, OWN, split
from ._saving import merges_experts


class Source(NamedTuple):
    key: str  # the name that it would have in float
    roles: dict[str, str]  # the name of each of its tensors
    is_quantized: bool


class Sources(NamedTuple):
    """Those of one weight of the model: itself, or each part of each expert."""

    experts: list[list[Source]]
    part_shape: Shape | None  # None unless they are parts

    @property
    def all(self) -> list[Source]:
        return [source for parts in self.experts for source in parts]


class Survey(NamedTuple):
    """By the weights' names in the model."""

    sources: dict[str, Sources]  # but for what transformers rearranges in other ways
    # Of those, the types of the ones that it so rearranged as it saved our own tensors.
    own: dict[str, torch.dtype]


def survey(model: Any, headers: Mapping[str, Tensor], transforms: list[Any]) -> Survey:
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    grouped: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in headers:
        key, role = split(name)
        grouped[key][role] = name

    found, own = result = Survey({}, {})
    parts: dict[str, dict[tuple[int, int], Source]] = collections.defaultdict(dict)
    widths: dict[str, int] = {}
    for key, roles in grouped.items():
        target, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if target not in state and key in state:
            target, pattern = key, None
        path, _, leaf = target.rpartition(".")
        if target not in state:
            if ".scales" in roles and path in modules and not hasattr(modules[path], "scales"):
                raise lt.NotSupportedError(
                    f"{roles['.scales']} scales a {type(modules[path]).__name__}, which is no "
                    "linear layer."
                )
            continue
        # A model's own tensor may be named like part of a quantized weight.
        roles = {
            role: name
            for role, name in roles.items()
            if not role or (path if role[0] == "." else target) + role not in state
        }
        values = headers.get(roles.get("", ""))
        has_codes = values is not None and values.itemsize == 1 < state[target].itemsize
        source = Source(key, roles, has_codes or bool(roles.keys() - {"", *INPUT_SCALES}))
        if not (source.is_quantized or "" in roles):
            continue
        if pattern is None:
            found[target] = Sources([[source]], None)
        elif merges_experts(converter := by_pattern[pattern]):
            index = int(re.findall(r"(?<=\.)\d+(?=\.)", key)[-1])
            parts[target][index, converter.source_patterns.index(pattern)] = source
            widths[target] = len(converter.source_patterns)
        elif OWN in roles and headers[roles[OWN]].dtype != torch.uint8:
            for each in converter.target_patterns:
                own[target.replace(converter.target_patterns[0], each)] = headers[roles[OWN]].dtype
        elif source.is_quantized:
            raise lt.NotSupportedError(
                f"{key} is quantized, and transformers rearranges it into {leaf} in a way that "
                "cannot be done without dequantizing."
            )
    for target, sources in parts.items():
        found[target] = _experts(target, sources, tuple(state[target].shape), widths[target])
    for target, whole in found.items():
        _check_floats(whole, headers, state[target])
    return result


def _experts(
    target: str, parts: dict[tuple[int, int], Source], shape: Shape, width: int
) -> Sources:
    count, rows, *others = shape
    wanted = {(index, part) for index in range(count) for part in range(width)}
    if odd := wanted ^ parts.keys():
        index, part = min(odd)
        like = next((x.key for (_, its), x in parts.items() if its == part), target)
        name = re.sub(r"\.\d+\.(?!.*\.\d+\.)", f".{index}.", like) if like != target else like
        problem = "has no" if (index, part) in wanted else "has too many experts, with"
        raise lt.ArgumentError(f"The checkpoint {problem} {name}, for {target}.")
    experts = [[parts[index, part] for part in range(width)] for index in range(count)]
    return Sources(experts, (rows // width, *others))


def _check_floats(sources: Sources, headers: Mapping[str, Tensor], weight: torch.Tensor) -> None:
    wanted = tuple(weight.shape) if sources.part_shape is None else sources.part_shape
    for source in sources.all:
        if not source.is_quantized and (shape := tuple(headers[source.key].shape)) != wanted:
            raise lt.ArgumentError(
                f"{source.key} has shape {shape}, but the model's config calls for {wanted}."
            )
