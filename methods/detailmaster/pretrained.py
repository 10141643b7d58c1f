"""Loads a `transformers` model and its processor. Only safetensors are read, and no remote code runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hwbed.core.errors import InputError, require_choice
from hwbed.core.language_model import LanguageModel


def device_and_dtype(device: str | None, dtype: str | None, *, on_gpu: str) -> tuple[str, torch.dtype]:
    device = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("torch sees no CUDA device. Leave `device` out, to use the CPU.")
    dtype = dtype or ("float32" if device == "cpu" else on_gpu)
    require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    return device, getattr(torch, dtype)


def identity(source: str | Path) -> str:
    """Name a model so that the name changes if a folder's files do."""
    if not (folder := Path(source)).is_dir():
        return str(source)
    files = [file.stat() for suffix in ("json", "safetensors") for file in folder.rglob(f"*.{suffix}")]
    newest = max((file.st_mtime_ns for file in files), default=0)
    return f"{folder.resolve()} ({sum(file.st_size for file in files)} bytes, changed {newest})"


@dataclass(frozen=True)
class Pretrained(LanguageModel):
    def require_type(self, role: str, *types: str) -> None:
        """With no `types`, it must be a model that writes about images."""
        with self._loading() as transformers:
            config = transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)
        writes = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not (config.model_type in types if types else writes):
            need = " or ".join(types) or "vision-language"
            raise InputError(f"{self.source} is of type {config.model_type}. The {role} is a {need} model.")

    def with_processor(self, kind: str, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
        with self._loading() as transformers:
            processor = transformers.AutoProcessor.from_pretrained(self.source, trust_remote_code=False)
            model, found = getattr(transformers, kind).from_pretrained(
                self.source,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := found["missing_keys"]:
            raise InputError(f"{self.source} lacks {len(missing):,} of its weights, such as {min(missing)}.")
        return model.to(device).eval(), processor

    def named(self, model: Any, *options: object) -> str:
        revision = getattr(model.config, "_commit_hash", None) or ""
        return " ".join(map(str, (identity(self.source), revision, model.dtype, *options)))


def require_finite(values: torch.Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} gave NaN or infinite values. Check its weights, or try float32.")
