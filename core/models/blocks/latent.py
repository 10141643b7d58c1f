"""DeepSeek's attention: latent (MLA), sparse with an indexer (V3.2), and compressed (V4)."""

from dataclasses import replace

from hwbed.core.models.blocks.family import NOTHING, SLIDING, Site, joined
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import FP32, Attention, Layer, Matrix

SPARSE_COMPRESSED, DENSE_COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {SLIDING: 0, SPARSE_COMPRESSED: 4, DENSE_COMPRESSED: 128}


def latent_attention(site: Site) -> Layer:
    config, hidden = site.config, site.hidden
    heads = config.size("num_attention_heads")
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query_rank = config.size("q_lora_rank", otherwise=0)
    if query_rank:
        matrices = [
            Matrix("self_attn.q_a_proj", hidden, query_rank, "none", "fused_qkv_a_proj"),
            Matrix("self_attn.kv_a_proj_with_mqa", hidden, rank + rope, "none", "fused_qkv_a_proj"),
            Matrix("self_attn.q_b_proj", query_rank, heads * (plain + rope), "outputs"),
        ]
    else:
        matrices = [
            Matrix("self_attn.q_proj", hidden, heads * (plain + rope), "outputs"),
            Matrix("self_attn.kv_a_proj_with_mqa", hidden, rank + rope, "none"),
        ]
    matrices.append(Matrix("self_attn.kv_b_proj", rank, heads * (plain + value), "outputs"))
    if config.flag("mla_use_output_gate"):
        matrices.append(Matrix("self_attn.g_proj", hidden, heads * value, "outputs"))
    matrices.append(Matrix("self_attn.o_proj", heads * value, hidden, "inputs"))
    # Prefill expands the latent vector into heads; decode attends to it directly.
    prefill_flops, decode_flops = 2 * heads * (plain + rope + value), 2 * heads * (2 * rank + rope)
    keys = Attention(heads, 1, rank + rope, prefill_flops, decode_flops, "latent")
    return Layer(tuple(matrices), (keys,), small_parameters=rank + query_rank, blocks=1)


def sparse_latent_attention(site: Site) -> Layer:
    config, layer = site.config, latent_attention(site)
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    dense = layer.attention[0]
    keys = replace(
        dense,
        prefill_flops_per_pair=dense.decode_flops_per_pair,  # Queries differ in their keys: none is expanded.
        top_keys=config.size("index_topk"),
        fp8_bytes=_scaled_fp8_bytes(rank) + 2 * rope,
    )
    layer = replace(layer, attention=(keys,))
    if not _has_indexer(site):
        return layer
    heads, width = config.size("index_n_heads"), config.size("index_head_dim")
    matrices = (
        Matrix("self_attn.indexer.wq_b", config.size("q_lora_rank"), heads * width, "none"),
        Matrix("self_attn.indexer.wk", site.hidden, width, "none", "wk_weights_proj", quantizable=False),
        Matrix(
            "self_attn.indexer.weights_proj", site.hidden, heads, "none", "wk_weights_proj", quantizable=False
        ),
    )
    return joined(layer, Layer(matrices, (_indexer_keys(config),), small_parameters=2 * width, blocks=0))


def _scaled_fp8_bytes(elements: int) -> int:
    return elements + 4 * -(-elements // 128)


def _indexer_keys(config: Config, stride: int = 1) -> Attention:
    heads, width = config.size("index_n_heads"), config.size("index_head_dim")
    flops = 2 * heads * width
    return Attention(
        heads, 1, width, flops, flops, "indexer", stride=stride, fixed_bytes=_scaled_fp8_bytes(width)
    )


def _has_indexer(site: Site) -> bool:
    """A layer without an indexer takes the keys that the last one chose."""
    config = site.config
    if site.is_mtp:
        return True
    for key in ("indexer_types", "index_topk_pattern"):
        if listed := config.get(key):
            listing = config.fixing(**{key: list(listed)}) if isinstance(listed, str) else config
            kind = listing.of_layer(key, site.index)
            if kind not in ("full", "F", "shared", "S"):
                raise config.error(key, f"cannot cost indexers of the type '{kind}'.")
            return kind in ("full", "F")
    since = site.index - config.size("index_skip_topk_offset", otherwise=0) + 1
    return max(since, 0) % config.size("index_topk_freq", otherwise=1) == 0


def compressed_layer_type(config: Config, index: int) -> str:
    ratio = config.of_layer("compress_ratios", index)
    for kind, known in _RATIOS.items():
        if ratio == known:
            return kind
    raise config.error("compress_ratios", f"expected 0, 4 or 128 for each layer, got {ratio}.")


def compressed_attention(site: Site) -> Layer:
    """DeepSeek-V4's: a short window of whole keys, and in most layers a key for every few tokens."""
    config, hidden = site.config, site.hidden
    heads, width = config.size("num_attention_heads"), config.size("head_dim")
    query_rank, output_rank, groups = (config.size(key) for key in ("q_lora_rank", "o_lora_rank", "o_groups"))
    matrices = (
        Matrix("attn.wq_a", hidden, query_rank, "none", "fused_wqa_wkv"),
        Matrix("attn.wkv", hidden, width, "none", "fused_wqa_wkv"),
        Matrix("attn.wq_b", query_rank, heads * width, "outputs"),
        Matrix("attn.wo_a", heads * width // groups, groups * output_rank, "outputs"),
        Matrix("attn.wo_b", groups * output_rank, hidden, "inputs"),
    )
    rope = config.size("qk_rope_head_dim")
    key_bytes = (
        width + rope + width // 64
    )  # FP8, but for 16-bit rotary elements, and a scale byte for each 64
    keys = Attention(heads, 1, width, 4 * heads * width, 4 * heads * width, "latent", fixed_bytes=key_bytes)
    window = replace(keys, window=config.size("sliding_window"), sinks=True)
    layer = Layer(matrices, (window,), small_parameters=heads + query_rank + width, blocks=1)
    return joined(layer, _compressed_keys(site, keys), _hyper_connections(site))


def _compressed_keys(site: Site, keys: Attention) -> Layer:
    if site.kind == SLIDING:
        return NOTHING
    config = site.config
    stride = config.part("compress_rates").size(site.kind, otherwise=_RATIOS[site.kind])

    def compressor(module: str, width: int, keys: Attention) -> Layer:
        outputs = 2 * width if site.kind == SPARSE_COMPRESSED else width  # Short stretches overlap.
        matrices = tuple(
            Matrix(
                f"{module}.{name}",
                site.hidden,
                outputs,
                "none",
                f"{module}.fused_wkv_wgate",
                quantizable=False,
            )
            for name in ("wkv", "wgate")
        )
        return Layer(matrices, (keys,), small_parameters=stride * outputs + width, blocks=0)

    if site.kind == DENSE_COMPRESSED:
        return compressor("attn.compressor", keys.kv_elements_per_head, replace(keys, stride=stride))
    chosen = replace(keys, stride=stride, top_keys=config.size("index_topk"))
    heads, width = config.size("index_n_heads"), config.size("index_head_dim")
    scoring = (
        Matrix("attn.indexer.wq_b", config.size("q_lora_rank"), heads * width, "none"),
        Matrix("attn.indexer.weights_proj", site.hidden, heads, "none", quantizable=False),
    )
    return joined(
        compressor("attn.compressor", keys.kv_elements_per_head, chosen),
        compressor("attn.indexer.compressor", width, _indexer_keys(config, stride)),
        Layer(scoring, blocks=0),
    )


def _hyper_connections(site: Site) -> Layer:
    """The residual is several streams, and each block weighs them for every token."""
    streams = site.config.size("hc_mult")
    weights = (2 + streams) * streams
    matrices = tuple(
        Matrix(name, streams * site.hidden, weights, "none", precision=FP32, quantizable=False)
        for name in ("hc_attn_fn", "hc_ffn_fn")
    )
    return Layer(matrices, small_parameters=2 * (weights + 3), blocks=0)


def hyper_connection_head(config: Config) -> tuple[int, int]:
    streams = config.size("hc_mult")
    return 0, streams * (streams * config.size("hidden_size") + 1) + 1
