"""Loading a transformers model, float or quantized, straight into our layers."""

import copy
from collections.abc import Iterable
from typing import Any

import cublaslt_py as lt

from ._convert import Request, carry_out
from ._report import listed
from ._transformers import has_recent_transformers

# Reading the config uses these up, and reading the weights needs them too.
_WHERE = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip


def from_pretrained(
    name_or_folder: Any,
    *,
    weights: Any = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    **transformers_options: Any,
) -> Any:
    """A transformers model of the class that its config names, converted.

    Quantized weights are read as they are. Float ones are quantized one by one, as `convert` would
    with the same arguments. Other options, such as `device_map` and `dtype`, are transformers'.
    """
    request = Request.of(weights, activations, skip)
    if "quantization_config" in transformers_options:
        raise lt.ArgumentError("from_pretrained takes weights= in place of quantization_config=.")
    import transformers

    if not has_recent_transformers():
        raise ImportError(
            f"from_pretrained needs transformers 5.17 or newer, not {transformers.__version__}."
        )
    from ._loading import Loading

    options = dict(transformers_options)
    wants_info = options.pop("output_loading_info", False)
    dtype = options.pop("dtype", options.pop("torch_dtype", None)) or "auto"
    config, options = _config(name_or_folder, options)
    places = config, config.get_text_config(decoder=True)
    published = [vars(place).pop("quantization_config", None) for place in places]
    model, info = _class(config).from_pretrained(
        name_or_folder,
        config=config,
        dtype=dtype,
        quantization_config=Loading(request, published[0] or published[1], dtype != "auto"),
        output_loading_info=True,
        **{"offload_buffers": True, **options},  # quantized weights are buffers
    )
    if missing := sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}):
        raise lt.ArgumentError(
            f"The checkpoint has no {listed(missing, ', or')}, which {type(model).__name__} needs."
        )
    carry_out(request, model)
    return (model, info) if wants_info else model


def _config(name: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of our own to change, and the options that are not fields of it."""
    import transformers

    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    config, others = transformers.AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **options
    )
    return config, {key: value for key, value in options.items() if key in (*others, *_WHERE)}


def _class(config: Any) -> Any:
    import transformers

    if not config.architectures:
        return transformers.AutoModel
    name = str(config.architectures[0])
    remote = getattr(config, "auto_map", {}).items()
    name = next((auto for auto, path in remote if str(path).endswith(f".{name}")), name)
    if not hasattr(transformers, name):  # older configs have LLaMA for Llama
        name = next((x for x in dir(transformers) if x.lower() == name.lower()), name)
    if (kind := getattr(transformers, name, None)) is None:
        raise lt.NotSupportedError(
            f"The config's architectures names {name!r:.80}, which transformers "
            f"{transformers.__version__} lacks."
        )
    return kind
