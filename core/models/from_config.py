"""Describes a model's layers from its Hugging Face `config.json`."""

from hwbed.core.io.documents import Document, inline
from hwbed.core.models.families import FAMILIES, Family
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Attention, Experts, Layer, Matrix
from hwbed.core.models.model import Model
from hwbed.core.models.precision import as_stored, grouped


def model_from_config(document: Document, name: str) -> Model:
    outer = Config(document)
    text = outer.section("text_config") or outer
    family = _family(text, outer)
    tied = {key: document.data[key] for key in ["tie_word_embeddings"] if key in document.data}
    config = Config(text.document, {**family.defaults, **tied})
    count = config.size("num_hidden_layers", "n_layer")
    hidden = config.size("hidden_size", "n_embd")
    vocab = config.size("vocab_size")
    positions = config.size("max_position_embeddings", "n_positions")
    norm = hidden * (1 + family.norm_bias)
    layers = []
    for index in range(count):
        describe = _latent_attention if config.get("kv_lora_rank") else _grouped_attention
        mixer = describe(config, family, hidden, _window(config, index, count))
        ffn = _feed_forward(config, family, hidden, index)
        small = mixer.small_parameters + ffn.small_parameters + family.norms_per_layer * norm
        matrices = mixer.matrices + ffn.matrices
        layers.append(Layer(matrices, mixer.attention, None, ffn.experts, ffn.mlp_width, small))
    rotary = config.size("qk_rope_head_dim", otherwise=0) or layers[0].attention[0].kv_elements_per_head // 2
    model = Model(
        name=name,
        hidden_size=hidden,
        vocab_size=vocab,
        max_length=positions,
        yarn_length=_yarn_length(config),
        groups=grouped(enumerate(layers)),
        head=Matrix("lm_head", hidden, vocab, "outputs"),
        tied_head=config.flag("tie_word_embeddings"),
        table_parameters=(vocab + family.learned_positions * positions) * hidden,
        small_parameters=norm,
        tower_parameters=_vision_parameters(outer, hidden) or 0,
        rope_bytes=0 if family.learned_positions else 2 * positions * rotary,
    )
    return as_stored(model, outer.section("quantization_config") or text.section("quantization_config"))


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


def _grouped_attention(config: Config, family: Family, hidden: int, window: int) -> Layer:
    heads = config.size("num_attention_heads", "n_head")
    kv_heads = config.size("num_key_value_heads", otherwise=heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} attention heads.")
    head_dim = config.size("head_dim", otherwise=hidden // heads)
    query, key = heads * head_dim, kv_heads * head_dim
    small = family.attention_sinks * heads
    if family.qkv_bias:
        small += query + 2 * key
    elif config.flag("attention_bias"):
        small += query + 2 * key + family.output_bias * hidden
    qk_norm = "per head" if config.flag("use_qk_norm") else family.qk_norm
    small += {"none": 0, "per head": 2 * head_dim, "whole": query + key}[qk_norm]
    matrices = (
        Matrix("self_attn.q_proj", hidden, query, "outputs", "qkv_proj"),
        Matrix("self_attn.k_proj", hidden, key, "outputs", "qkv_proj", kv_heads),
        Matrix("self_attn.v_proj", hidden, key, "outputs", "qkv_proj", kv_heads),
        Matrix("self_attn.o_proj", query, hidden, "inputs"),
    )
    keys = Attention(
        heads, kv_heads, 2 * head_dim, 4 * query, 4 * query, window=window, sinks=family.attention_sinks
    )
    return Layer(matrices, (keys,), small_parameters=small)


def _latent_attention(config: Config, family: Family, hidden: int, window: int) -> Layer:
    heads = config.size("num_attention_heads")
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query = heads * (plain + rope)
    query_rank = config.size("q_lora_rank", otherwise=0)
    matrices = [Matrix("self_attn.q_proj", hidden, query, "outputs")]
    if query_rank:
        matrices = [
            Matrix("self_attn.q_a_proj", hidden, query_rank, "none", "fused_qkv_a_proj"),
            Matrix("self_attn.q_b_proj", query_rank, query, "outputs"),
        ]
    matrices += [
        Matrix("self_attn.kv_a_proj_with_mqa", hidden, rank + rope, "none", "fused_qkv_a_proj"),
        Matrix("self_attn.kv_b_proj", rank, heads * (plain + value), "outputs"),
        Matrix("self_attn.o_proj", heads * value, hidden, "inputs"),
    ]
    keys = Attention(
        heads, 1, rank + rope, 2 * heads * (plain + rope + value), 2 * heads * (2 * rank + rope), "latent"
    )
    return Layer(tuple(matrices), (keys,), small_parameters=rank + query_rank)


def _feed_forward(config: Config, family: Family, hidden: int, index: int) -> Layer:
    biased = config.flag("mlp_bias")

    def block(name: str, width: int) -> Layer:
        inputs = ("gate_proj", "up_proj") if family.gated else ("up_proj",)
        first = (
            Matrix(f"{name}.{each}", hidden, width, "outputs", f"{name}.gate_up_proj") for each in inputs
        )
        matrices = (*first, Matrix(f"{name}.down_proj", width, hidden, "inputs"))
        return Layer(matrices, mlp_width=width, small_parameters=biased * (len(inputs) * width + hidden))

    width = config.size("intermediate_size", "n_inner", otherwise=None if family.gated else 4 * hidden)
    count = config.size("num_experts", "num_local_experts", "n_routed_experts", otherwise=0)
    step, frequency = (config.size(key, otherwise=1) for key in ("decoder_sparse_step", "moe_layer_freq"))
    first = config.size("first_k_dense_replace", otherwise=0)
    if (
        not count
        or index < first
        or (index + 1) % step
        or index % frequency
        or index in config.items("mlp_only_layers")
    ):
        return block("mlp", width)
    chosen = config.size("num_experts_per_tok", "experts_per_token")
    if chosen > count:
        raise config.error("num_experts_per_tok", f"{chosen} is more than the {count} experts.")
    expert = block("mlp.experts.0", config.size("moe_intermediate_size", otherwise=width))
    gated_width = config.size("shared_expert_intermediate_size", otherwise=0)
    shared_width = gated_width + config.size("n_shared_experts", otherwise=0) * expert.mlp_width
    shared = block("mlp.shared_experts", shared_width) if shared_width else Layer(())
    return Layer(
        (Matrix("mlp.gate", hidden, count, "none", quantizable=False), *shared.matrices),
        experts=Experts(count, chosen, expert.matrices, expert.small_parameters),
        mlp_width=shared_width,
        small_parameters=shared.small_parameters + biased * count + bool(gated_width) * hidden,
    )


def _window(config: Config, index: int, layers: int) -> int:
    kinds = config.items("layer_types")
    if kinds and len(kinds) != layers:
        raise config.error("layer_types", f"{len(kinds)} entries for {layers} layers.")
    if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
        raise config.error("layer_types", f"cannot cost layers of the type '{inline(kinds[index])}'.")
    window = config.size("sliding_window", otherwise=0)
    if config.get("use_sliding_window") is False:
        return 0
    if kinds:
        return window if kinds[index] == "sliding_attention" else 0
    if pattern := config.size("sliding_window_pattern", otherwise=0):
        return window if (index + 1) % pattern else 0
    return window if index >= config.size("max_window_layers", otherwise=0) else 0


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
