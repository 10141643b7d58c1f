"""Estimates steps of a real size from their configs, and then measures them on the GPU."""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from hwbed import sim
from hwbed.sim.calibration.eager import median_seconds

_WARM_UPS, _ROUNDS = 3, 7
_LLAMA = {  # Llama-3.2-1B's shape
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
    },
}


class Case(NamedTuple):
    build: Callable[[], Any]
    shape: tuple[int, ...]
    """Of the tokens, or of the images."""
    trains: bool = True
    autocast: bool = False
    checkpoints: bool = False


def _llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA, use_cache=False)).bfloat16()


def _images(kind: str) -> Callable[[], Any]:
    config = transformers.AutoConfig.for_model(kind, num_labels=1000)
    return lambda: transformers.AutoModelForImageClassification.from_config(config)


def cases() -> dict[str, Case]:
    images = (64, 3, 224, 224)
    return {
        "Llama 1B, training": Case(_llama, (2, 2048)),
        "Llama 1B, training with checkpoints": Case(_llama, (1, 8192), checkpoints=True),
        "Llama 1B, a short prompt": Case(_llama, (1, 16), trains=False),
        "Llama 1B, long prompts": Case(_llama, (4, 2048), trains=False),
        "ResNet-50, training under autocast": Case(_images("resnet"), images, autocast=True),
        "ConvNeXt-T, training under autocast": Case(_images("convnext"), images, autocast=True),
        "ViT-B, training under autocast": Case(_images("vit"), images, autocast=True),
        "ViT-B, inference in float32": Case(_images("vit"), images, trains=False),
    }


def _step(case: Case, device: str) -> Callable[[], None]:
    with torch.device(device):
        model, is_text = case.build().train(case.trains), len(case.shape) == 2
        inputs = torch.randint(1000, case.shape) if is_text else torch.randn(case.shape)
        labels = inputs if is_text else torch.randint(1000, case.shape[:1])
    if case.checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        with torch.set_grad_enabled(case.trains), torch.autocast("cuda", torch.bfloat16, case.autocast):
            loss = model(inputs, labels=labels).loss
        if case.trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def check_step(name: str, profile: str) -> dict[str, Any]:
    case = cases()[name]
    estimate = sim.estimate_step(sim.record_operations(sim.weightless(lambda: _step(case, "meta"))), profile)
    try:
        step = _step(case, "cuda")
        median_seconds([step], "cuda", _WARM_UPS)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        (seconds,) = median_seconds([step], "cuda", _ROUNDS)
    except torch.OutOfMemoryError:
        faults = ["it was estimated to fit"] if estimate.fits else []
        return {"faults": faults, "note": "out of memory", "steps": []}
    row = {"step": name, "estimated_ms": 1e3 * estimate.seconds, "measured_ms": 1e3 * seconds}
    row |= {"estimated_gb": estimate.peak_bytes / 1e9, "measured_gb": torch.cuda.max_memory_allocated() / 1e9}
    inside = estimate.low_s <= seconds <= estimate.high_s
    return {"faults": [], "note": f"{'inside' if inside else 'outside'} its band", "steps": [row]}


def check_steps(profile: str) -> dict[str, Any]:
    found = {name: check_step(name, profile) for name in cases()}
    return {
        "faults": [f"{name}: {fault}" for name, each in found.items() for fault in each["faults"]],
        "note": "; ".join(f"{name}: {each['note']}" for name, each in found.items()),
        "steps": [row for each in found.values() for row in each["steps"]],
    }
