"""The layers of one model, timed inside vLLM: the tables of LLMServingSim's profiler."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.hardware.calibration import SEPARATE, SLOWDOWNS
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Attention
from hwbed.sim.calibration import samples
from hwbed.sim.calibration.kernel_tables import (
    attention_of,
    attention_samples,
    expert_samples,
    matmul_samples,
    small_samples,
    whole_prompts,
)
from hwbed.sim.calibration.samples import Samples, columns, groups_of, thinned
from hwbed.sim.calibration.source import Source
from hwbed.sim.cost.attention import slowdown_kind
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.kernels import Real, small_kernel_bytes

_SMALL_LAYERS = {"layernorm": 2, "rotary_emb": 1, "act_fn": 1}  # with the calls of each in a layer
_FEWEST_UNEVEN = 16


def _terms(kernel: str) -> tuple[str, ...]:
    return tuple(name for name in SLOWDOWNS if name.startswith(f"{kernel}."))


def _attention(source: Source) -> Attention:
    """Return the model's attention. A table has no column that would tell several kinds apart."""
    model = source.server().model
    kinds = {replace(each, window=0, chunked=False) for _, each in model.attentions()}
    if len(kinds) != 1:
        problem = f"this times one kind of attention layer, and {model.name} has {len(kinds)}."
        raise source.error(problem, skippable=True)
    return kinds.pop()


def read_layers(source: Source) -> Iterator[Samples]:
    """Read the times of a block's layers by tokens, or of the output head by sequences."""
    server = source.server()
    model, gpus = server.model, server.engine.tensor_parallel_size
    rows = source.rows(positive=("tokens", "sequences", "time_us")).rename(columns={"sequences": "tokens"})
    attention = _attention(source)
    head_size = attention.kv_elements_per_head // 2
    query, key = attention.query_heads * head_size, max(attention.kv_heads, gpus) * head_size
    widths = {
        "qkv_proj": query + 2 * key,
        "o_proj": query,
        "gate_up_proj": 2 * model.ffn_width,
        "down_proj": model.ffn_width,
    }
    widths = ({} if attention.kind == "latent" else widths) | {"lm_head": model.vocab_size}
    products = rows[rows["layer"].isin(list(widths))]
    if len(products):
        tokens, time_us = columns(products, "tokens", "time_us")
        weights = products["layer"].map(widths).to_numpy(float) * model.hidden_size / gpus
        found = matmul_samples(time_us / 1e6, tokens, weights, "bf16", 2, np.log2(tokens).astype(int))
        # A step's time is their sum, so a large product counts for more than a small one.
        found = replace(found, weights=weights, extent=found.extent.of(model))
        yield replace(found, stack=server.stack, kernels=_terms("dense.bf16"))
    small = rows[rows["layer"].isin(list(_SMALL_LAYERS))].pivot_table("time_us", "tokens", "layer").dropna()
    if "layernorm" in small and len(small):
        calls = np.array([_SMALL_LAYERS[name] for name in small.columns])
        moved = small_kernel_bytes(model.hidden_size, model.ffn_width / gpus if "act_fn" in small else 0.0)
        found = small_samples(
            small.to_numpy() @ calls / 1e6, small.index.to_numpy(float) * moved, calls.sum()
        )
        yield replace(found, stack=server.stack, kernels=_terms("norms"))


def read_batches(source: Source) -> Iterator[Samples]:
    """Read one layer's attention over a prefill chunk, some decodes, or both."""
    rows = source.rows(positive=("time_us", "num_heads", "num_key_value_heads", "head_dim"))
    rows = rows[rows["prefill_chunk"] + rows["n_decode"] > 0]
    apart = rows["kernel"] == SEPARATE if "kernel" in rows else pd.Series(False, rows.index)
    kinds = [rows["prefill_chunk"] > 0, rows["n_decode"] > 0, apart]
    for (has_prefill, has_decodes, is_apart), group in rows.groupby(kinds):
        part = thinned(group)
        if "num_heads" in part and "num_key_value_heads" in part:
            attention, gpus, stack = attention_of(part), 1, None
        else:
            server = source.server()
            attention, gpus, stack = _attention(source), server.engine.tensor_parallel_size, server.stack
        chunk, cached, decodes, context, time_us = columns(
            part, "prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"
        )
        prefill = whole_prompts(np.ones(len(part)), chunk, cached) if has_prefill else None
        groups = groups_of(part, "prefill_chunk", "n_decode")
        two_kernels = bool(is_apart and has_decodes)
        found = attention_samples(
            time_us / 1e6,
            attention,
            decodes,
            context,
            prefill,
            groups,
            gpus=gpus,
            apart=two_kernels,
            stack=stack,
        )
        yield replace(found, kernels=_terms(f"attention.{slowdown_kind(attention)}") if stack else ())


def read_uneven_batches(source: Source) -> Iterator[Samples]:
    """Read attention over unequal contexts, beside that over equal ones of the same mean."""
    rows = source.rows(positive=("t_skew_us", "t_mean_us"))
    rows = thinned(rows[(rows["n"] >= _FEWEST_UNEVEN) & (rows["pc"] > 0)])
    if rows.empty:
        source.note(f"it is left out: no row has a prefill and {_FEWEST_UNEVEN} decodes or more.")
        return
    uneven_us, even_us = columns(rows, "t_skew_us", "t_mean_us")

    def predict(gpu: Gpu, constants: Constants) -> Real:
        return even_us / 1e6 * (1 + constants.uneven_context_cost)

    yield Samples(samples.UNEVEN, uneven_us / 1e6, predict, groups_of(rows, "n"))


def read_touched_experts(source: Source) -> Iterator[Samples]:
    server, rows = source.server(), source.rows(positive=("tokens", "activated_experts", "time_us"))
    model = server.model
    if not model.expert_count:
        raise source.error(f"this times experts, and {model.name} has none.")
    tokens, touched, time_us = columns(rows, "tokens", "activated_experts", "time_us")
    yield expert_samples(
        time_us / 1e6,
        visits=tokens * model.experts_per_token,
        touched=touched,
        hidden=model.hidden_size,
        width=model.expert_width,
        gpus=server.engine.tensor_parallel_size,
        groups=groups_of(rows, "tokens"),
    )
