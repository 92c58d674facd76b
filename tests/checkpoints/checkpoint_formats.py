"""Quantized checkpoints made at test time. Each comes with its dequantized twin."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
from checkpoint_support import LAYER, Checkpoint, spread, torch


def fp8_blocks(source):
    """DeepSeek-V3's format."""
    packed, twin = copy.deepcopy(source), copy.deepcopy(source)
    for layer in source.projections():
        weight = source.tensors[f"{layer}.weight"].float()
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
        scale = peaks / 448
        codes = (weight / spread(scale, weight.shape)).to(torch.float8_e4m3fn)
        packed.tensors |= {f"{layer}.weight": codes, f"{layer}.weight_scale_inv": scale}
        twin.tensors[f"{layer}.weight"] = codes.float() * spread(scale, weight.shape)
    packed.config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    return packed, twin


def gpt_oss_mxfp4(source):
    """Random codes in gpt-oss's format. The twin is transformers' reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, twin = copy.deepcopy(source), copy.deepcopy(source)
    torch.manual_seed(0)
    for name in (f"{LAYER}.mlp.experts.{x}" for x in ("gate_up_proj", "down_proj")):
        experts, k, n = packed.tensors.pop(name).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, (experts, n, k // 32), dtype=torch.uint8)
        packed.tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        twin.tensors[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    packed.config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    }
    return packed, twin


def integers(bits, symmetric=True, group_size=None):
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": strategy}
    return {"weights": weights | {"group_size": group_size}}


def compressed(source, scheme, ignore=("lm_head",), one_global_scale=False):
    """Written and decompressed by the compressed-tensors package.

    A scheme is a preset's name or a dict. Several go in a list of (targets, scheme).
    llm-compressor gives NVFP4 layers that servers fuse, such as gate and up, one global scale.
    """
    package = pytest.importorskip("compressed_tensors")
    groups = scheme if isinstance(scheme, list) else [(["Linear"], scheme)]
    config = package.quantization.QuantizationConfig(
        config_groups={f"group_{i}": _scheme(package, *x) for i, x in enumerate(groups)},
        ignore=["re:.*\\.gate$", *ignore],
    )
    model = _linear_layers(source)
    package.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _calibrate(package, layer, one_global_scale)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        written = json.loads((Path(folder) / "config.json").read_text())
    others = {k: v for k, v in source.tensors.items() if not _is_linear(k, v)}
    packed = Checkpoint(source.config | written, copy.deepcopy(others | model.state_dict()))
    compressor.decompress_model(model)
    weights = {k: v for k, v in model.state_dict().items() if k in source.tensors}
    return packed, Checkpoint(source.config, others | weights)


def decompressed(packed):
    """The package's reading of a checkpoint. Its config must pick out just the quantized layers."""
    package = pytest.importorskip("compressed_tensors")
    floats = {k: v for k, v in packed.tensors.items() if ".weight_" not in k}
    for name, tensor in packed.tensors.items():
        if name.endswith(".weight_packed"):
            weight = name.removesuffix("_packed")
            shape = packed.tensors.get(f"{weight}_shape", (len(tensor), 2 * tensor.shape[1]))
            floats[weight] = torch.zeros(*map(int, shape))
    dtype = getattr(torch, packed.config["dtype"])
    model = _linear_layers(Checkpoint({}, {k: v.to(dtype) for k, v in floats.items()}))
    config = package.QuantizationConfig.model_validate(packed.quantization)
    package.quantization.apply_quantization_config(model, config)
    compressor = package.ModelCompressor(config)
    compressor.compress_model(model)
    wanted = {k: v for k, v in packed.tensors.items() if ".weight_" in k or _is_linear(k, v)}
    model.load_state_dict(wanted, assign=True)
    compressor.decompress_model(model)
    weights = {k: v for k, v in model.state_dict().items() if k in floats}
    config = {k: v for k, v in packed.config.items() if k != "quantization_config"}
    return Checkpoint(config, floats | weights)


def _scheme(package, targets, scheme):
    if isinstance(scheme, str):
        return package.quantization.preset_name_to_scheme(scheme, targets)
    return package.quantization.QuantizationScheme(targets=targets, **scheme)


def _is_linear(name, tensor):
    return tensor.ndim == 2 and "embed" not in name


def _linear_layers(source):
    """An nn.Linear under each matrix's name. The package cannot see transformers' fused experts."""
    model = torch.nn.Module()
    for name, weight in source.tensors.items():
        if _is_linear(name, weight):
            *path, last, _ = name.split(".")
            parent = model
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
            parent.add_module(last, layer)
    return model


def _calibrate(package, layer, one_global_scale):
    """The package leaves observing the ranges to its caller."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.float()
    n, k = weight.shape
    height, width = {
        "tensor": (n, k),
        "channel": (1, k),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], (height, width), ceil_mode=True)
        for sign in (-1, 1)
    )
    utils, overall = package.quantization.utils, None
    if hasattr(layer, "weight_global_scale"):
        peak = torch.tensor(0.5) if one_global_scale else weight.abs().max()
        overall = layer.weight_global_scale.data = utils.generate_gparam(-peak, peak)
    scale, zero = utils.calculate_qparams(low, high, arguments, overall)
    found = {"weight_scale": scale, "weight_zero_point": zero}
    for name, parameter in layer.named_parameters():
        if name in found:
            parameter.data.copy_(found[name].reshape(parameter.shape))
        elif name.startswith("input"):
            parameter.data.fill_({"input_scale": 0.05, "input_global_scale": 300}.get(name, 0))
