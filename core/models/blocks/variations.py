"""Where one family's layers depart from the usual blocks, or differ among themselves."""

from dataclasses import replace
from typing import Any

from hwbed.core.errors import Key
from hwbed.core.io.documents import Document
from hwbed.core.models.blocks.attention import grouped_attention, shares_keys
from hwbed.core.models.blocks.family import FULL, NOTHING, SLIDING, Site, joined
from hwbed.core.models.blocks.feed_forward import dense, dense_or_routed, has_experts, mlp, routed
from hwbed.core.models.blocks.recurrent import mamba2
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Layer, Matrix


def _rounded_up(width: float, multiple: int) -> int:
    return -(-int(width) // multiple) * multiple


def ernie_keys(site: Site) -> dict[str, Any]:
    config, index = site.config, site.index
    last = site.layers if config.get("moe_layer_end_index", -1) == -1 else config.size("moe_layer_end_index")
    within = config.size("moe_layer_start_index", otherwise=0) <= index <= last
    return {"moe_layers": [index] if within and (index + 1) % config.size("moe_layer_interval") == 0 else []}


def falcon_h1_mixer(site: Site) -> Layer:
    """Attention and Mamba-2 run side by side."""
    return replace(joined(grouped_attention(site), mamba2(site)), blocks=1)


def gemma3n_keys(site: Site) -> dict[str, Any]:
    return {"intermediate_size": site.config.of_layer("intermediate_size", site.index)}


def gemma3n_feed_forward(site: Site) -> Layer:
    hidden, rank, streams = site.hidden, site.config.size("laurel_rank"), site.config.size("altup_num_inputs")
    matrices = (
        Matrix("laurel.linear_left", hidden, rank, "outputs"),
        Matrix("laurel.linear_right", rank, hidden, "inputs"),
        Matrix("altup.modality_router", hidden, streams, "none", quantizable=False),
    )
    small = 3 * hidden + streams**2 * (streams + 1)
    return joined(dense(site), _per_layer_input(site), Layer(matrices, small_parameters=small, blocks=0))


def gemma4_keys(site: Site) -> dict[str, Any]:
    config = site.config
    keys: dict[str, Any] = {}
    if config.flag("use_double_wide_mlp") and shares_keys(site):
        keys["intermediate_size"] = 2 * config.size("intermediate_size")
    if site.kind != FULL:
        return {**keys, "attention_k_eq_v": False}
    if config.get("per_layer_config") is None:
        keys["head_dim"] = config.size("global_head_dim")
        if config.flag("attention_k_eq_v"):
            keys["num_key_value_heads"] = config.size("num_global_key_value_heads", "num_key_value_heads")
    return keys


def gemma4_feed_forward(site: Site) -> Layer:
    """Any experts run beside the dense block."""
    layer = joined(dense(site), _per_layer_input(site))
    if not site.config.flag("enable_moe_block"):
        return layer
    scales = Layer((), small_parameters=4 * site.hidden + site.config.size("num_experts"))
    return replace(joined(layer, routed(site), scales), blocks=1)


def _per_layer_input(site: Site) -> Layer:
    if not (width := site.config.size("hidden_size_per_layer_input", otherwise=0)):
        return NOTHING
    matrices = (
        Matrix("per_layer_input_gate", site.hidden, width, "none"),
        Matrix("per_layer_projection", width, site.hidden, "none"),
    )
    return Layer(matrices, small_parameters=site.hidden, blocks=0)


def gemma_extras(config: Config) -> tuple[int, int]:
    """Each layer has an input table of its own. Gemma 3n also projects into and out of its streams."""
    hidden, width = config.size("hidden_size"), config.size("hidden_size_per_layer_input", otherwise=0)
    streams = 2 * (config.size("altup_num_inputs", otherwise=1) - 1) * hidden**2
    inputs = config.size("num_hidden_layers") * width
    return config.size("vocab_size_per_layer_input") * inputs, hidden * inputs + width + streams


def granite_feed_forward(site: Site) -> Layer:
    """The shared block lies beside the experts, and a model may have either alone."""
    width = site.config.size("shared_intermediate_size", otherwise=0)
    shared = mlp(site, "shared_mlp", width) if width else NOTHING
    if not has_experts(site):
        return shared
    alone = replace(site, config=site.config.fixing(shared_intermediate_size=0))
    return replace(joined(routed(alone), shared), blocks=1)


def hunyuan_keys(site: Site) -> dict[str, Any]:
    keys = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts")
    return {key: site.config.of_layer(key, site.index) for key in keys}


def jamba_keys(site: Site) -> dict[str, Any]:
    config = site.config
    place = site.index % config.size("expert_layer_period")
    sparse = config.size("num_experts") > 1 and place == config.size("expert_layer_offset", otherwise=0)
    return {"moe_layers": [site.index] if sparse else []}


def kimi_feed_forward(site: Site) -> Layer:
    """Kimi-K3's blocks also attend over earlier residuals, each with a norm and a vector."""
    vectors = 4 if site.config.get("attn_res_block_size") else 0
    return joined(dense_or_routed(site), Layer((), small_parameters=vectors * site.hidden, blocks=0))


def lfm2_keys(site: Site) -> dict[str, Any]:
    config = site.config
    if not config.flag("block_auto_adjust_ff_dim"):
        return {}
    width = 2 * config.size("intermediate_size") // 3
    if config.get("block_ffn_dim_multiplier") is not None:
        width = _rounded_up(
            config.number("block_ffn_dim_multiplier") * width, config.size("block_multiple_of")
        )
    return {"intermediate_size": width}


def mimo_v2_keys(site: Site) -> dict[str, Any]:
    config = site.config
    if site.kind != SLIDING:
        return {"attention_sinks": config.flag("add_full_attention_sink_bias")}
    same = ("num_attention_heads", "head_dim", "v_head_dim")
    kv_heads = config.size("swa_num_key_value_heads", otherwise=2 * config.size("num_key_value_heads"))
    return {
        **{key: config.size(f"swa_{key}", key) for key in same},
        "num_key_value_heads": kv_heads,
        "attention_sinks": config.flag("add_swa_attention_sink_bias"),
    }


def _nas_block(site: Site, name: str) -> Config:
    """Return the part of `block_configs` for one block of a layer."""
    entry = site.config.of_layer("block_configs", site.index)
    place: dict[Key, str] = {(): site.config.document.place(("block_configs", site.index))}
    if not isinstance(entry, dict):
        raise site.config.error("block_configs", "expected a mapping for each layer.")
    return Config(Document(entry, place)).part(name)


def _nas_stand_in(site: Site, block: Config, module: str) -> Layer | None:
    if block.flag("no_op"):
        return NOTHING
    if block.flag("replace_with_linear"):
        return Layer((Matrix(module, site.hidden, site.hidden, "none"),), blocks=1)
    return None


def nas_attention(site: Site) -> Layer:
    block = _nas_block(site, "attention")
    if stand_in := _nas_stand_in(site, block, "self_attn.linear_attn"):
        return stand_in
    kv_heads = site.config.size("num_attention_heads") // block.size("n_heads_in_group")
    return grouped_attention(replace(site, config=site.config.fixing(num_key_value_heads=kv_heads)))


def nas_feed_forward(site: Site) -> Layer:
    block = _nas_block(site, "ffn")
    if stand_in := _nas_stand_in(site, block, "mlp.linear_mlp"):
        return stand_in
    if block.get("ffn_mult") is None:
        return mlp(site, "mlp", block.size("intermediate_size"))
    return mlp(site, "mlp", _rounded_up(2 * block.number("ffn_mult") * site.hidden / 3, 256))


def step_keys(site: Site) -> dict[str, Any]:
    config = site.config
    keys: dict[str, Any] = {}
    if (listed := config.get("moe_layers_enum")) is not None:
        numbers = listed.split(",") if isinstance(listed, str) else config.items("moe_layers_enum")
        keys["moe_layers"] = (
            [site.index] if str(site.index) in (str(each).strip() for each in numbers) else []
        )
    if config.items("partial_rotary_factors") and not site.is_mtp:
        keys["partial_rotary_factor"] = config.of_layer("partial_rotary_factors", site.index)
    if site.kind == SLIDING:
        usual = config.size("num_sliding_attention_heads", "num_attention_heads")
        keys["num_attention_heads"] = config.part("attention_other_setting").size(
            "num_attention_heads", otherwise=usual
        )
    return keys
