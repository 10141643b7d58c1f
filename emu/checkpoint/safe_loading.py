"""Loads a Hugging Face model's weights as data alone.

`use_safetensors` and `trust_remote_code` are not enough. With both set, the loaders still unpickle a file
that an index, an adapter or a config names, and still fetch kernels from the Hub.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hwbed.core.errors import InputError
from hwbed.core.io.documents import read_json
from hwbed.core.models.hub import Location, first_line, locate

_INDEXES = ("model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json")
_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "grouped_mm", "batched_mm"),
}
_QUANTIZERS_WITH_HUB_KERNELS = ("eetq", "fbgemm_fp8", "fp8", "gguf", "metal", "mxfp4", "nvfp4")


def _find(source: Location, name: str) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(source.name, name, revision=source.revision)
    except OSError:  # If the model needs it, the loader says so.
        return None
    return Path(found) if found else None


def _json(source: Location, name: str) -> dict[str, Any]:
    path = _find(source, name)
    return read_json(path, lines=False).data if path else {}


def _kernels(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings that could fetch a kernel, in a config and those of its parts."""
    from transformers.utils import is_flash_attn_2_available

    for key, value in config.items():
        if (known := _BUILT_IN.get(key.lstrip("_").removesuffix("_internal"))) is not None:
            for each in value.values() if isinstance(value, dict) else [value]:
                installed = each == "flash_attention_2" and is_flash_attn_2_available()
                if each not in known and not installed:
                    yield key, each
        elif key == "quant_method" and value in _QUANTIZERS_WITH_HUB_KERNELS:
            yield key, value
        elif isinstance(value, dict):
            yield from _kernels(value)


def require_no_kernels(config: dict[str, Any]) -> None:
    for key, value in _kernels(config):
        remedy = "Give its 16-bit checkpoint" if key == "quant_method" else "Remove that key, in a copy"
        raise InputError(
            f"its config.json has `{key}: {value}`, for which transformers would download code and run it. "
            f"{remedy}."
        )


def require_only_data(source: Location, _adapters: tuple[str, ...] = ()) -> None:
    """Refuse a folder or Hub id whose files would have the loaders read a pickle, or fetch a kernel."""
    config = _json(source, "config.json")
    require_no_kernels(config)
    named = config.get("transformers_weights") or ""
    indexes, files = list(_INDEXES), []
    if named.endswith(".index.json"):
        indexes.append(named)
    elif named:
        files.append(named)
    for index in indexes:
        files += _json(source, index).get("weight_map", {}).values()
    if adapter := _json(source, "adapter_config.json"):
        files += [] if _find(source, "adapter_model.safetensors") else ["adapter_model.bin"]
        base, is_whole = adapter.get("base_model_name_or_path"), Path(source.name, "config.json").exists()
        if base and not is_whole and base not in _adapters:
            require_only_data(locate(base), (*_adapters, base))
    if others := [name for name in files if not name.endswith(".safetensors")]:
        raise InputError(
            f"{others[0]} would be read as a pickle, which can run code. Save it as safetensors."
        )


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Have the models that are built in this block use torch's own operations.

    On a GPU, transformers otherwise swaps layers for code that it fetches from the Hub. Most of it obeys
    the variable. RWKV and a few others call `get_kernel` regardless, and do without if it fails.
    """
    refusal = FileNotFoundError("hwbed runs no code from the Hub")
    with (
        patch.dict(os.environ, USE_HUB_KERNELS="NO"),
        patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal, create=True),
    ):
        yield


def load_weights(loader: Any, source: str, dtype: Any, spare: tuple[str, ...] = (), **options: Any) -> Any:
    """Return the model of a transformers class. Only weights that start with one of `spare` may be absent."""
    location = locate(source)
    require_only_data(location)
    return filled_model(loader, location.name, dtype, spare, revision=location.revision, **options)


def filled_model(
    loader: Any, name: str | None, dtype: Any, spare: tuple[str, ...] = (), **options: Any
) -> Any:
    """Build a model from files that are known to be data or, with no name, from a `state_dict`."""
    with without_hub_kernels():
        model, found = loader.from_pretrained(
            name,
            use_kernels=False,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    require_loaded([key for key in found["missing_keys"] if not key.startswith(spare)])
    return model


def require_loaded(missing: Collection[str]) -> None:
    """Refuse a model with missing weights, which transformers fills with random numbers."""
    if missing:
        raise InputError(f"it lacks {len(missing):,} of its weights, such as {min(missing)}.")


@contextmanager
def loading(model: str) -> Iterator[Any]:
    """Yield transformers, with no progress bars, and turn what its loaders raise into an `InputError`."""
    import transformers

    logging = transformers.utils.logging
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield transformers
    except MemoryError:
        raise
    except Exception as error:  # The loaders raise errors of many kinds for a bad or absent file.
        raise InputError(f"cannot load {model}: {first_line(error)}") from error
    finally:
        if had_bars:
            logging.enable_progress_bar()
