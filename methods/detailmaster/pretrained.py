"""Loads a `transformers` model and its processor. Only safetensors are read, and no remote code runs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hwbed.core.errors import InputError, require_choice
from hwbed.core.models.hub import locate
from hwbed.emu.checkpoint.safe_loading import load_weights, require_only_data, without_hub_kernels
from hwbed.methods.shared.language.model import LanguageModel
from hwbed.methods.shared.torch_setup import usable_device
from hwbed.sim.torch_step.record import weightless


def device_and_dtype(device: str | None, dtype: str | None, *, on_gpu: str) -> tuple[str, torch.dtype]:
    device = str(usable_device(device))
    dtype = dtype or ("float32" if device == "cpu" else on_gpu)
    require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    return device, getattr(torch, dtype)


def identity(source: str | Path) -> str:
    """Name a model so that the name changes with any file of its folder, or with the Hub's revision."""
    if not (folder := Path(source)).is_dir():
        location = locate(str(source))
        return f"{location.name} ({location.revision})"
    stats = {str(file.relative_to(folder)): file.stat() for file in folder.rglob("*") if file.is_file()}
    files = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    return f"{folder.resolve()} ({hashlib.sha256(repr(files).encode()).hexdigest()[:16]})"


@dataclass(frozen=True)
class Pretrained(LanguageModel):
    def require_type(self, role: str, *types: str) -> None:
        """With no `types`, it must be a model that writes about images."""
        config = self.any_config()
        import transformers

        writes = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not (config.model_type in types if types else writes):
            need = " or ".join(types) or "vision-language"
            raise InputError(f"{self.source} is of type {config.model_type}. The {role} is a {need} model.")

    def with_processor(
        self, kind: str, device: str | None, dtype: str | None = None, on_gpu: str = "float32"
    ) -> tuple[Any, Any]:
        if device == "meta":  # It stands for a GPU, and needs no weights.
            with self._loading() as transformers, without_hub_kernels():
                require_only_data(locate(self.source))
                loader, config = getattr(transformers, kind), self.any_config()
                build = getattr(loader, "from_config", None) or loader._from_config
                model = weightless(lambda: build(config, dtype=getattr(torch, dtype or on_gpu)))
                return model.eval(), self._part(transformers.AutoProcessor)
        device, precision = device_and_dtype(device, dtype, on_gpu=on_gpu)
        with self._loading() as transformers:
            processor = self._part(transformers.AutoProcessor)
            model = load_weights(getattr(transformers, kind), self.source, precision)
        return model.to(device).eval(), processor

    def named(self, model: Any, *options: object) -> str:
        with self._loading():
            return " ".join(map(str, (identity(self.source), model.dtype, *options)))


def require_finite(values: torch.Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} gave NaN or infinite values. Check its weights, or try float32.")
