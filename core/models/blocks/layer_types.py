"""Each family's rule for the type of a layer, where its config has no `layer_types`."""

from hwbed.core.models.blocks.family import FULL, LINEAR, SLIDING
from hwbed.core.models.hf_config import Config


def by_window(config: Config, index: int) -> str:
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return FULL
    pattern = config.get("sliding_window_pattern")
    if pattern and isinstance(pattern, str):  # L for local and G for global, repeated
        return SLIDING if pattern[index % len(pattern)] == "L" else FULL
    if period := config.size("sliding_window_pattern", otherwise=0):
        return SLIDING if (index + 1) % period else FULL
    return SLIDING if index >= config.size("max_window_layers", otherwise=0) else FULL


def all_full(config: Config, index: int) -> str:
    return FULL


def bamba(config: Config, index: int) -> str:
    return FULL if index in config.items("attn_layer_indices") else LINEAR


def jamba(config: Config, index: int) -> str:
    place = index % config.size("attn_layer_period")
    return FULL if place == config.size("attn_layer_offset", otherwise=0) else LINEAR


def kimi_linear(config: Config, index: int) -> str:
    linear = config.section("linear_attn_config")
    return LINEAR if linear is not None and index + 1 in linear.items("kda_layers") else FULL


def lfm2(config: Config, index: int) -> str:
    return FULL if config.get("full_attn_idxs") is None or index in config.items("full_attn_idxs") else "conv"


def llama4(config: Config, index: int) -> str:
    """Despite its name, `no_rope_layers` marks the local layers, which have a rotary embedding."""
    if config.items("no_rope_layers"):
        local = config.of_layer("no_rope_layers", index)
    else:
        local = (index + 1) % config.size("no_rope_layer_interval")
    return "chunked_attention" if local else FULL


def mimo_v2(config: Config, index: int) -> str:
    if config.get("hybrid_layer_pattern") is None:
        return SLIDING if index and (index + 1) % 6 else FULL
    return SLIDING if config.of_layer("hybrid_layer_pattern", index) else FULL


def minimax_m3(config: Config, index: int) -> str:
    sparse = config.part("sparse_attention_config").of_layer("sparse_attention_freq", index)
    return "indexed_attention" if sparse else FULL


def nemotron_h(config: Config, index: int) -> str:
    pattern = config.text("hybrid_override_pattern")
    if len(pattern) != config.size("num_hidden_layers"):
        layers = config.size("num_hidden_layers")
        raise config.error("hybrid_override_pattern", f"{len(pattern)} letters for {layers} layers.")
    kinds = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
    if pattern[index] not in kinds:
        raise config.error("hybrid_override_pattern", f"cannot cost layers of the type '{pattern[index]}'.")
    return kinds[pattern[index]]


def qwen3_next(config: Config, index: int) -> str:
    return LINEAR if (index + 1) % config.size("full_attention_interval") else FULL
