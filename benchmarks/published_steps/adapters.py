"""PEFT's comparison of its methods, on Llama-3.2-3B and on FLUX.2's transformer."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from hwbed import sim
from published_steps.language import CONFIGS, tokens_of, training

FLUX = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "joint_attention_dim": 7680,
    "guidance_embeds": False,
}
PIXELS_PER_TOKEN = 16


def _flux() -> Any:
    from diffusers import Flux2Transformer2DModel

    network = sim.weightless(lambda: Flux2Transformer2DModel(**FLUX).bfloat16())
    network.enable_gradient_checkpointing()
    return network


def _flux_loss(network: Any, batch: int, sequence: int, image_size: int) -> Callable[[], Tensor]:
    patches = (int(image_size) // PIXELS_PER_TOKEN) ** 2
    with torch.device("meta"):
        latents = torch.empty(batch, patches, 128, dtype=torch.bfloat16)
        inputs = {
            "encoder_hidden_states": torch.empty(batch, sequence, 7680, dtype=torch.bfloat16),
            "timestep": torch.empty(batch),
            "img_ids": torch.empty(batch, patches, 4),
            "txt_ids": torch.empty(batch, sequence, 4),
        }
    return lambda: (network(hidden_states=latents, **inputs).sample.float() - latents).square().mean()


def _llama_loss(network: Any, batch: int, sequence: int) -> Callable[[], Tensor]:
    """The batch is padded, so attention takes a mask."""
    tokens, mask = tokens_of(batch, sequence), torch.ones(batch, sequence, dtype=torch.long)
    mask[0, -1] = 0
    return lambda: network(input_ids=tokens, attention_mask=mask.to("meta"), labels=tokens).loss


def _adapted(base: Any, keys: dict[str, Any], adapters_float32: bool) -> Any:
    import peft

    keys.pop("rank_pattern" if keys["peft_type"] == "ADALORA" else "", None)  # as it was at the end
    config = peft.PeftConfig.from_peft_type(**keys)
    return sim.weightless(lambda: peft.get_peft_model(base, config, autocast_adapter_dtype=adapters_float32))


def peft_step(
    model: str,
    batch: int,
    sequence: int,
    image_size: int,
    optimizer: str,
    adapters_float32: bool,
    trainable_parameters: int,
    peft_config: str,
) -> pd.DataFrame:
    if optimizer != "AdamW":
        raise ValueError("it has an optimiser of its own")
    is_flux, keys = "FLUX" in model, json.loads(peft_config)
    with warnings.catch_warnings(action="ignore"):
        network = _flux() if is_flux else sim.weightless_model(CONFIGS[model])
        network = (_adapted(network, keys, adapters_float32) if keys else network).train()
        trained = sum(each.numel() for each in network.parameters() if each.requires_grad)
        if abs(trained / trainable_parameters - 1) > 0.01:
            raise ValueError("today's adapter has other parameters")
        if is_flux:
            return sim.record_operations(training(network, _flux_loss(network, batch, sequence, image_size)))
        return sim.record_operations(training(network, _llama_loss(network, batch, sequence)))
