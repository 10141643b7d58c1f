"""Counts a model's parameters and attention work from its Hugging Face `config.json`."""

from typing import NamedTuple

from hwbed.core.io.documents import Document, inline
from hwbed.core.models.families import FAMILIES, Family
from hwbed.core.models.hf_config import Config
from hwbed.core.models.model import Attention, Model
from hwbed.core.models.precision import stored_weights


def model_from_config(document: Document, name: str) -> Model:
    outer = Config(document)
    text = outer.section("text_config") or outer
    family = _family(text, outer)
    tied = {key: document.data[key] for key in ["tie_word_embeddings"] if key in document.data}
    config = Config(text.document, {**family.defaults, **tied})

    layers = config.size("num_hidden_layers", "n_layer")
    hidden = config.size("hidden_size", "n_embd")
    vocab = config.size("vocab_size")
    positions = config.size("max_position_embeddings", "n_positions")
    describe = _latent_attention if config.get("kv_lora_rank") else _grouped_attention
    attention, attention_parameters = describe(config, family, hidden)
    ffn = _feed_forward(config, family, hidden, layers)
    norms = (layers * family.norms_per_layer + 1) * hidden * (1 + family.norm_bias)
    tables = (1 if config.flag("tie_word_embeddings") else 2) * vocab + family.learned_positions * positions
    sliding_layers, window = _sliding(config, layers)
    dense, experts = stored_weights(
        outer.section("quantization_config") or text.section("quantization_config"),
        dense=layers * attention_parameters + ffn.dense + norms,
        experts=ffn.routed,
    )
    vision = _vision_parameters(outer, hidden)
    return Model(
        name=name,
        layers=layers,
        hidden_size=hidden,
        ffn_width=ffn.width,
        vocab_size=vocab,
        max_length=max(positions, _yarn_length(config)),
        attention=attention,
        sliding_layers=sliding_layers,
        window=window,
        dense=dense,
        experts=experts,
        expert_layers=ffn.expert_layers,
        expert_count=ffn.expert_count,
        experts_per_token=ffn.experts_per_token,
        embedding_parameters=tables * hidden,
        vision_parameters=vision or 0,
        notes=() if vision is not None else (f"The memory of {name}'s vision tower is not counted.",),
    )


def _family(text: Config, outer: Config) -> Family:
    kind = text.get("model_type")
    if kind is None:
        raise text.error("model_type", "this is required, and missing. Is this a Hugging Face config.json?")
    classes = [str(name) for name in outer.items("architectures")]
    if str(kind) not in FAMILIES:
        named = f"'{kind}'" + "".join(f" ({name})" for name in classes[:1])
        raise text.error("model_type", f"cannot cost the architecture {named}. Known: {', '.join(FAMILIES)}.")
    if classes and not classes[0].endswith(("CausalLM", "ConditionalGeneration", "LMHeadModel")):
        raise outer.error("architectures", f"cannot cost {classes[0]}: it does not generate text.")
    if text.get("cross_attention_layers"):
        raise text.error("cross_attention_layers", f"cannot cost '{kind}' with cross-attention layers.")
    return FAMILIES[kind]


def _grouped_attention(config: Config, family: Family, hidden: int) -> tuple[Attention, int]:
    heads = config.size("num_attention_heads", "n_head")
    kv_heads = config.size("num_key_value_heads", otherwise=heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} attention heads.")
    head_dim = config.size("head_dim", otherwise=hidden // heads)
    query, key = heads * head_dim, kv_heads * head_dim
    parameters = 2 * hidden * (query + key) + family.attention_sinks * heads
    if family.qkv_bias:
        parameters += query + 2 * key
    elif config.flag("attention_bias"):
        parameters += query + 2 * key + family.output_bias * hidden
    qk_norm = "per head" if config.flag("use_qk_norm") else family.qk_norm
    parameters += {"none": 0, "per head": 2 * head_dim, "whole": query + key}[qk_norm]
    return Attention(heads, kv_heads, 2 * head_dim, 4 * query, 4 * query), parameters


def _latent_attention(config: Config, family: Family, hidden: int) -> tuple[Attention, int]:
    heads = config.size("num_attention_heads")
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query = heads * (plain + rope)
    query_rank = config.size("q_lora_rank", otherwise=0)
    parameters = query_rank * (hidden + 1 + query) if query_rank else hidden * query
    parameters += hidden * (rank + rope) + rank * (1 + heads * (plain + value)) + heads * value * hidden
    # Prefill expands the latent vector into heads; decode attends to it directly.
    prefill_flops, decode_flops = 2 * heads * (plain + rope + value), 2 * heads * (2 * rank + rope)
    return Attention(heads, 1, rank + rope, prefill_flops, decode_flops, latent=True), parameters


class _FeedForward(NamedTuple):
    dense: int
    routed: int
    width: int
    expert_layers: int = 0
    expert_count: int = 0
    experts_per_token: int = 0


def _feed_forward(config: Config, family: Family, hidden: int, layers: int) -> _FeedForward:
    biased = config.flag("mlp_bias")

    def block(width: int) -> int:
        inputs = 1 + family.gated
        return (inputs + 1) * hidden * width + biased * (inputs * width + hidden)

    width = config.size("intermediate_size", "n_inner", otherwise=None if family.gated else 4 * hidden)
    count = config.size("num_experts", "num_local_experts", "n_routed_experts", otherwise=0)
    if not count:
        return _FeedForward(layers * block(width), 0, width)
    chosen = config.size("num_experts_per_tok", "experts_per_token")
    if chosen > count:
        raise config.error("num_experts_per_tok", f"{chosen} is more than the {count} experts.")
    expert_width = config.size("moe_intermediate_size", otherwise=width)
    first = config.size("first_k_dense_replace", otherwise=0)
    step, frequency = (config.size(key, otherwise=1) for key in ("decoder_sparse_step", "moe_layer_freq"))
    sparse = sum(
        (layer + 1) % step == 0 and layer % frequency == 0 and layer not in config.items("mlp_only_layers")
        for layer in range(first, layers)
    )
    if not sparse:
        return _FeedForward(layers * block(width), 0, width)
    gated_shared_width = config.size("shared_expert_intermediate_size", otherwise=0)
    shared_width = gated_shared_width + config.size("n_shared_experts", otherwise=0) * expert_width
    always = (hidden + biased) * count  # the router
    if shared_width:
        always += block(shared_width) + bool(gated_shared_width) * hidden
    return _FeedForward(
        dense=(layers - sparse) * block(width) + sparse * always,
        routed=sparse * count * block(expert_width),
        width=max(chosen * expert_width + shared_width, width if sparse < layers else 0),
        expert_layers=sparse,
        expert_count=count,
        experts_per_token=chosen,
    )


def _sliding(config: Config, layers: int) -> tuple[int, int]:
    """Return how many layers have a sliding window, and its length."""
    kinds = config.items("layer_types")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise config.error("layer_types", f"cannot cost layers of the type '{inline(kind)}'.")
    if kinds and len(kinds) != layers:
        raise config.error("layer_types", f"{len(kinds)} entries for {layers} layers.")
    window = config.size("sliding_window", otherwise=0)
    if not window or config.get("use_sliding_window") is False:
        return 0, 0
    if kinds:
        sliding = kinds.count("sliding_attention")
    elif pattern := config.size("sliding_window_pattern", otherwise=0):
        sliding = layers - layers // pattern
    else:
        sliding = max(layers - config.size("max_window_layers", otherwise=0), 0)
    return (sliding, window) if sliding else (0, 0)


def _yarn_length(config: Config) -> int:
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    if rope is None or rope.get("rope_type", rope.get("type")) != "yarn":
        return 0
    factor = rope.get("factor", 1)
    if not isinstance(factor, int | float):
        raise rope.error("factor", f"expected a number, got {inline(factor)}.")
    return int(factor * rope.size("original_max_position_embeddings", otherwise=0))


def _vision_parameters(outer: Config, text_hidden: int) -> int | None:
    """Count Gemma 3's SigLIP tower and projector. Return None for a tower that we cannot count."""
    vision = outer.section("vision_config")
    if vision is None:
        return 0
    if outer.get("model_type") != "gemma3":
        return None
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size")
    patch = vision.size("patch_size")
    embeddings = (3 * patch**2 + 1 + (vision.size("image_size") // patch) ** 2) * hidden
    layer = 4 * hidden * (hidden + 1) + 2 * hidden * width + width + hidden + 4 * hidden
    return embeddings + vision.size("num_hidden_layers") * layer + 2 * hidden + hidden * (text_hidden + 1)
