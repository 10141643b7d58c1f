"""The steps that run a language model of transformers', or one of the same shape."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hwbed import sim


def _decoder(kind: str, hidden: int, width: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    return {"model_type": kind, "num_attention_heads": heads} | sizes | others


CONFIGS = {
    "facebook/opt-350m": _decoder(
        "opt", 1024, 4096, 24, 16, ffn_dim=4096, word_embed_proj_dim=512, do_layer_norm_before=False
    ),
    "meta-llama/Llama-3.2-3B": _decoder(
        "llama", 3072, 8192, 28, 24, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True
    ),
    "meta-llama/Llama-3.1-8B": _decoder(
        "llama", 4096, 14336, 32, 32, num_key_value_heads=8, vocab_size=128256
    ),
    "Qwen/Qwen2-VL-7B-Instruct": _decoder(
        "qwen2", 3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=152064
    ),
    "Qwen/Qwen2-VL-2B-Instruct": _decoder(
        "qwen2", 1536, 8960, 28, 12, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True
    ),
}
"""Of Qwen2-VL, only the language model runs in a decode step."""


def tokens_of(batch: int, length: int) -> Tensor:
    return torch.empty(int(batch), int(length), dtype=torch.long, device="meta")


def _opt_attention_of_2024(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **__: Any) -> Any:
    """Up to transformers 4.45, OPT clamped its masked scores, and so kept one more copy of them."""
    scores = query @ key.mT if mask is None else query @ key.mT + mask
    scores = torch.max(scores, torch.tensor(torch.finfo(scores.dtype).min, device=scores.device))
    weights = functional.softmax(scores, dim=-1, dtype=torch.float32).to(query.dtype)
    return (weights @ value).transpose(1, 2).contiguous(), None


@functools.lru_cache(2)
def _model(name: str, dtype: torch.dtype, attention: str) -> Any:
    if "bert" in name:
        from transformers import BertConfig, BertForMaskedLM

        return sim.weightless(lambda: BertForMaskedLM(BertConfig(attn_implementation=attention)).to(dtype))
    return sim.weightless_model(CONFIGS[name], dtype, attention=attention)


def _decode(network: Any, batch: int, context: int) -> pd.DataFrame:
    """Return a decode step, with the memory of the prompt's pass if that is more."""
    cache: list[Any] = []
    keyword = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"

    def prompt() -> None:
        cache.append(network(tokens_of(batch, context)).past_key_values)

    def step() -> None:
        logits = network(tokens_of(batch, 1), **{keyword: cache[0]}).logits
        logits[:, -1].float().argmax(-1).tolist()

    with torch.no_grad():
        most = sim.record_operations(prompt)["live_activations"].max()
        operations = sim.record_operations(step)
    return operations.assign(live_activations=operations["live_activations"].clip(lower=most))


def attention_step(model: str, task: str, batch: int, sequence: int, attention: str) -> pd.DataFrame:
    """The benchmarks in transformers' documentation."""
    network = _model(model, torch.float16, attention).train(task == "forward_backward")
    tokens = tokens_of(batch, sequence)

    def step() -> None:
        output = network(tokens, attention_mask=tokens)
        if task == "forward_backward":
            output.logits.sum().backward()
            network.zero_grad()

    with patch("transformers.models.opt.modeling_opt.eager_attention_forward", _opt_attention_of_2024):
        if task == "generate":
            return _decode(network, batch, sequence)
        return sim.record_operations(torch.set_grad_enabled(task == "forward_backward")(step))


def qwen_step(model: str, sequence: int, new_tokens: int) -> pd.DataFrame:
    return _decode(_model(model, torch.bfloat16, "sdpa").eval(), 1, sequence + new_tokens // 2)


def _checkpoint_layers(network: Any, **options: Any) -> None:
    for layer in network.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **options)


def _loss(network: Any, tokens: Tensor, chunks: int) -> Tensor:
    hidden = network.model(tokens, use_cache=False).last_hidden_state
    logits = [network.lm_head(part) for part in hidden.chunk(chunks, 1)]
    losses = [
        functional.cross_entropy(part.flatten(0, 1).float(), labels.flatten())
        for part, labels in zip(logits, tokens.chunk(chunks, 1), strict=True)
    ]
    return torch.stack(losses).sum()


def torchtune_step(
    model: str, batch: int, sequence: int, optimizer: str, checkpointing: str, note: str
) -> pd.DataFrame:
    """The table adds one technique at a time. Its third row cuts the loss into eight chunks."""
    if checkpointing not in ("none", "full"):
        raise ValueError("its optimiser is not stated, or it offloads activations")
    network, tokens = sim.weightless_model(CONFIGS[model]), tokens_of(batch, sequence)
    if checkpointing == "full":
        _checkpoint_layers(network)
    in_backward = "in backward" in optimizer
    groups = [[each] for each in network.parameters()] if in_backward else [list(network.parameters())]
    optimizers = [torch.optim.AdamW(group, fused=True) for group in groups]

    def update(one: torch.optim.Optimizer, *_: Any) -> None:
        one.step()
        one.zero_grad()

    if in_backward:
        for (weight,), one in zip(groups, optimizers, strict=True):
            weight.register_post_accumulate_grad_hook(functools.partial(update, one))

    def step() -> None:
        _loss(network, tokens, 1 if note in ("+ Packed Dataset", "+ Compile") else 8).backward()
        if not in_backward:
            update(optimizers[0])

    return sim.record_operations(step)


def _keep_every_other_product() -> Any:
    """torchtitan's policy keeps attention's results, and those of every second product."""
    counts = {False: itertools.count(1), True: itertools.count(1)}

    def keeps(context: Any, operation: Any, *_: Any, **__: Any) -> bool:
        if operation is torch.ops.aten.mm.default:
            return next(counts[context.is_recompute]) % 2 == 1
        return "scaled_dot_product" in str(operation)

    return create_selective_checkpoint_contexts(keeps)


def torchtitan_step(model: str, precision: str, micro_batch: int, sequence: int) -> pd.DataFrame:
    if precision == "fp8":
        raise ValueError("FP8 through torchao is not recorded")
    network, tokens = sim.weightless_model(CONFIGS[model]), tokens_of(micro_batch, sequence)
    _checkpoint_layers(network, context_fn=_keep_every_other_product)
    return sim.record_operations(training(network, lambda: _loss(network, tokens, 1)))


def training(network: Any, loss_of: Callable[[], Tensor]) -> Callable[[], None]:
    trained = [each for each in network.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained)

    def step() -> None:
        loss = loss_of()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step
