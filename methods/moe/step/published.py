"""Published training steps, as jobs. `docs/moe.md` says where they are from."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hwbed.core.hardware.gpu import load_gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model, shipped_config
from hwbed.core.models.from_config import model_from_config
from hwbed.core.models.model import Model
from hwbed.methods.moe.step.job import Job, training_job

_SOURCES = ("megatron-bridge", "nemo-automodel")
_IDS = {
    "DeepSeek V3 671B": "deepseek-ai/DeepSeek-V3",
    "Kimi K2": "moonshotai/Kimi-K2-Instruct",
    "Nemotron V3 Nano 30B (26.02)": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "Nemotron V3 Super 120B (26.02)": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "Nemotron V3 Ultra 550B (26.04)": "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16",
}
_MOONLIGHT = "Moonlight-16B-A3B"
_MOONLIGHT_SIZES = {  # where its config differs from DeepSeek-V3's
    **{"num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 11264, "num_attention_heads": 16},
    **{"q_lora_rank": None, "vocab_size": 163840, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    **{
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
}
_PRECISIONS = {"fp8-mx": "mxfp8", "fp8-cs": "fp8"}
_NOTES = {"w/o MTP": {"mtp": False}, "no overlap": {"overlap": False}, "overlap": {"overlap": True}}


class Published(NamedTuple):
    job: Job
    seconds: float
    memory_gb: float
    """NaN where the source gives none."""


def _model(name: str, data: Path) -> Model | None:
    if name == _MOONLIGHT:
        return model_from_config(Document(shipped_config("deepseek-v3") | _MOONLIGHT_SIZES), name)
    folder = data / "model-folders" / _IDS.get(name, name).replace("/", "--")
    return load_model(folder) if folder.is_dir() else None


def _recipe(row: dict[Any, Any]) -> dict[str, Any]:
    """Only what the row states is fixed. The rest is left to the defaults, as a user would leave it."""
    release = row["versions"].removeprefix("NeMo container ")
    megatron = f"megatron-{release}" if release else "megatron"
    recipe = {
        "sequences": int(row["batch"]),
        "sequence_tokens": int(row["sequence"]),
        "micro_batch": int(row["micro_batch"]),
        "framework": "automodel" if row["library"] == "nemo-automodel" else megatron,
        "precision": _PRECISIONS.get(row["precision"], row["precision"]),
        "layout": row["layout"],
        "imbalance": 0,
    }
    if row["checkpointing"] in ("full", "none"):
        recipe["recompute"] = row["checkpointing"] == "full"
    for note in row.get("note", "").split("; "):
        recipe |= _NOTES.get(note, {})
    return recipe


def published_steps(data: Path) -> Iterator[Published]:
    """Yield the pre-training steps of MoE models. Fine-tuning rows state no length, and are passed over."""
    model_of, gpu_of = functools.cache(functools.partial(_model, data=data)), functools.cache(load_gpu)
    for source in _SOURCES:
        rows = pd.read_csv(data / "torch_steps" / source / "runs.csv", dtype=str, keep_default_na=False)
        for row in rows[rows["task"] == "train"].to_dict("records"):
            if (model := model_of(row["model"])) and model.expert_count:
                job = training_job(gpu_of(row["gpu"]), model, int(row["gpus"]), **_recipe(row))
                yield Published(job, float(row["step_ms"]) / 1e3, float(row["peak_memory_gb"] or "nan"))
