"""Grouped-query attention, with its windows, gates and shared keys."""

from dataclasses import replace

from hwbed.core.models.blocks.family import SLIDING, Site, joined
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Attention, Layer, Matrix


def head_width(config: Config) -> int:
    even_share = config.size("hidden_size") // config.size("num_attention_heads")
    if not (width := config.size("head_dim", "attention_head_dim", otherwise=0) or even_share):
        raise config.error("num_attention_heads", "there are more heads than the hidden size has elements.")
    return width


def shares_keys(site: Site) -> bool:
    """Return whether the layer reads an earlier layer's keys, as Gemma's last layers may."""
    return 0 < site.layers - site.config.size("num_kv_shared_layers", otherwise=0) <= site.index < site.layers


def _window(site: Site) -> int:
    if site.kind == "chunked_attention":
        return site.config.size("attention_chunk_size", otherwise=0)
    if site.kind == SLIDING and site.config.get("use_sliding_window") is not False:
        return site.config.size("sliding_window", otherwise=0)
    return 0


def grouped_attention(site: Site) -> Layer:
    config, family, hidden, module = site.config, site.family, site.hidden, site.family.names.attention
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", otherwise=heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} attention heads.")
    key_width = head_width(config)
    value_width = config.size("v_head_dim", otherwise=key_width)
    shared = shares_keys(site)

    gate = heads * value_width if config.flag("attn_output_gate") else 0
    inputs = [Matrix(f"{module}.q_proj", hidden, heads * key_width + gate, "outputs", "qkv_proj")]
    if not shared:
        inputs.append(
            Matrix(f"{module}.k_proj", hidden, kv_heads * key_width, "outputs", "qkv_proj", kv_heads)
        )
    if not shared and not config.flag("attention_k_eq_v"):
        inputs.append(
            Matrix(f"{module}.v_proj", hidden, kv_heads * value_width, "outputs", "qkv_proj", kv_heads)
        )
    output = Matrix(f"{module}.{family.names.output}", heads * value_width, hidden, "inputs")

    sinks = family.attention_sinks or config.flag("attention_sinks")
    small = _qk_norms(site, heads, 0 if shared else kv_heads) * key_width + (heads if sinks else 0)
    if family.qkv_bias or config.flag("attention_bias"):
        small += sum(matrix.outputs for matrix in inputs)
    if config.flag("attention_out_bias") or (family.output_bias and config.flag("attention_bias")):
        small += hidden

    flops, window = 2 * heads * (key_width + value_width), _window(site)
    chunked = window > 0 and site.kind == "chunked_attention"
    keys = Attention(
        heads,
        kv_heads,
        key_width + value_width,
        flops,
        flops,
        window=window,
        chunked=chunked,
        shared=shared,
        sinks=sinks,
    )
    return Layer((*inputs, output), (keys,), small_parameters=small, blocks=1)


def _qk_norms(site: Site, heads: int, kv_heads: int) -> int:
    """Return the size of the norms on queries and keys, in heads."""
    if "use_qk_norm" in site.family.defaults and not site.config.flag("use_qk_norm"):
        return 0
    return {"none": 0, "per head": 2 if kv_heads else 1, "whole": heads + kv_heads}[site.family.qk_norm]


def head_gated_attention(site: Site) -> Layer:
    """Step's: a gate scales each head's output."""
    layer = grouped_attention(site)
    if not site.config.flag("use_head_wise_attn_gate"):
        return layer
    gate = Matrix(
        "self_attn.g_proj", site.hidden, layer.attention[0].query_heads, "outputs", quantizable=False
    )
    return joined(layer, Layer((gate,), blocks=0))


def block_sparse_attention(site: Site) -> Layer:
    """MiniMax-M3's: an indexer with 16-bit keys chooses whole blocks of keys."""
    config, sparse = site.config, site.config.part("sparse_attention_config")
    heads = sparse.size("sparse_num_index_heads", otherwise=config.size("index_n_heads"))
    width = sparse.size("sparse_index_dim", otherwise=config.size("index_head_dim"))
    blocks = sparse.size("sparse_topk_blocks", otherwise=config.size("index_topk_blocks"))
    block_keys = sparse.size("sparse_block_size", otherwise=config.size("index_block_size"))
    layer = grouped_attention(site)
    matrices = (
        Matrix("self_attn.index_q_proj", site.hidden, heads * width, "outputs", "qkv_proj", heads),
        Matrix("self_attn.index_k_proj", site.hidden, width, "outputs", "qkv_proj", 1),
    )
    indexer = Attention(
        heads, 1, width, 2 * heads * width, 2 * heads * width, "indexer", fixed_bytes=2 * width
    )
    chosen = replace(layer.attention[0], top_keys=blocks * block_keys)
    return joined(
        replace(layer, attention=(chosen,)), Layer(matrices, (indexer,), small_parameters=2 * width, blocks=0)
    )
