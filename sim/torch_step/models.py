"""Builds a language model from its config alone."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from hwbed.core.errors import InputError, require_choice, require_packages, suggest
from hwbed.core.io.documents import read_json
from hwbed.core.models.catalog import shipped_config, shipped_models
from hwbed.core.models.hub import fetch_file, first_line, is_hub_id
from hwbed.sim.torch_step.record import weightless

_KERNEL_KEYS = ("attn_implementation", "experts_implementation")


def _config_of(model: str | Path | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(model, Mapping):
        return dict(model)
    if not isinstance(model, str | Path):
        raise InputError(f"expected a model's name, its folder or its config; got {type(model).__name__}.")
    if str(model).lower() in shipped_models():
        return shipped_config(str(model).lower())
    path = Path(model).expanduser()
    if not path.exists() and path.suffix != ".json" and is_hub_id(str(model)):
        path = fetch_file(str(model), "config.json")
    elif not path.exists():
        problem = f"'{model}' is not a shipped model, a file, a folder or a Hugging Face id (owner/name)."
        raise InputError(f"{problem} {suggest(model, shipped_models())}")
    return dict(read_json(path / "config.json" if path.is_dir() else path, lines=False).data)


def _without_kernel_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config could name a kernel that transformers would fetch from the Hub, and run."""
    return {
        key: _without_kernel_names(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not any(name in str(key) for name in _KERNEL_KEYS)
    }


def weightless_model(
    model: str | Path | Mapping[str, Any],
    dtype: torch.dtype = torch.bfloat16,
    *,
    attention: str | None = None,
    **changes: Any,
) -> Any:
    """Return transformers' causal language model on the meta device, in training mode.

    `model` is a shipped name, a `config.json`, its folder, a Hugging Face id or the config's keys, and
    `changes` replace some of those. `attention` is `sdpa` or `eager`; by default, transformers' choice. All
    weights are in `dtype`, even if the checkpoint's are quantized. No code from the model's folder is run.
    """
    require_packages("A model from its config needs", "transformers")
    if attention not in (None, "sdpa", "eager"):
        raise InputError(f"attention must be 'sdpa' or 'eager'; got {attention!r}.")
    given = _config_of(model)
    keys = _without_kernel_names(given | changes)
    keys.pop("quantization_config", None)
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        from transformers import CONFIG_MAPPING, AutoModelForCausalLM

        if (kind := keys.pop("model_type", None)) not in CONFIG_MAPPING:
            raise InputError(f"the config's model_type is {kind!r}, which transformers does not have.")
        usual = CONFIG_MAPPING[kind]
        for key in changes:  # transformers would keep a misspelt one, and build the unchanged model.
            require_choice("key of the config", key, {*given, *dir(usual), *usual.attribute_map})
        options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
        try:
            config = usual.from_dict(keys)
            return weightless(lambda: AutoModelForCausalLM.from_config(config, **options)).train()
        except Exception as error:  # transformers checks a config with errors of many classes.
            raise InputError(f"transformers cannot build this {kind} model: {first_line(error)}") from error
