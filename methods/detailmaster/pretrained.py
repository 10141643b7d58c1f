"""Loads a `transformers` model and its processor. Only safetensors are read, and no remote code runs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hwbed.core.errors import InputError, require_choice
from hwbed.core.memory import machine_bytes, require_memory
from hwbed.core.models.hub import locate
from hwbed.emu.checkpoint.safe_loading import load_weights, require_only_data, without_hub_kernels
from hwbed.methods.detailmaster import default_judge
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

    def require_judge(self, device: str | None, dtype: str | None) -> None:
        """Refuse a wrong model, or one too large for the CPU's memory, before its weights are fetched."""
        if device == "meta" and self.source == default_judge.JUDGE:
            return
        self.require_type("judge")
        if device == "meta":
            return
        device, precision = device_and_dtype(device, dtype, on_gpu="bfloat16")
        if device == "cpu":
            model = self._weightless("AutoModelForImageTextToText", self.any_config(), precision)
            halved = "dtype bfloat16, which halves that, " if precision == torch.float32 else ""
            remedy = f"Use a GPU, {halved}or a smaller judge."
            needed = sum(each.numel() for each in model.parameters()) * precision.itemsize
            require_memory(needed, machine_bytes(), f"on the CPU, the judge {self.source}", remedy)

    def _weightless(self, kind: str, config: Any, precision: torch.dtype) -> Any:
        with self._loading() as transformers, without_hub_kernels():
            loader = getattr(transformers, kind)
            build = getattr(loader, "from_config", None) or loader._from_config
            return weightless(lambda: build(config, dtype=precision)).eval()

    def _processor(self) -> Any:
        is_qwen = self.any_config().model_type == "qwen2_5_vl"
        with self._loading() as transformers:
            return self._part(default_judge.for_pictures() if is_qwen else transformers.AutoProcessor)

    def with_processor(
        self, kind: str, device: str | None, dtype: str | None = None, on_gpu: str = "float32"
    ) -> tuple[Any, Any]:
        if device == "meta":  # It stands for a GPU, and needs no weights.
            if self.source == default_judge.JUDGE:
                config, processor = default_judge.outline()
            else:
                with self._loading():
                    require_only_data(locate(self.source))
                config, processor = self.any_config(), self._processor()
            return self._weightless(kind, config, getattr(torch, dtype or on_gpu)), processor
        device, precision = device_and_dtype(device, dtype, on_gpu=on_gpu)
        processor = self._processor()
        with self._loading() as transformers:
            model = load_weights(getattr(transformers, kind), self.source, precision)
        return model.to(device).eval(), processor

    def named(self, model: Any, *options: object) -> str:
        if model.device.type == "meta":  # It gives no replies to keep.
            return self.source
        with self._loading():
            return " ".join(map(str, (identity(self.source), model.dtype, *options)))


def require_finite(values: torch.Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} gave NaN or infinite values. Check its weights, or try float32.")
