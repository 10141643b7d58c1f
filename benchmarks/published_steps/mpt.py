"""LLM Foundry's MPT: a GPT with learned positions, and layer norms and a loss that stay in 16 bits."""

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hwbed import sim

VOCABULARY = 50_368


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            weight, bias = self.weight.bfloat16(), self.bias.bfloat16()
            return functional.layer_norm(x.bfloat16(), self.normalized_shape, weight, bias)


class Block(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(Norm(hidden), nn.Linear(hidden, 3 * hidden))
        self.out = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            Norm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Mpt(nn.Module):
    def __init__(self, hidden: int, layers: int, heads: int, positions: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, hidden), nn.Embedding(positions, hidden)
        self.blocks = nn.ModuleList(Block(hidden, heads) for _ in range(layers))
        self.norm = Norm(hidden)

    def forward(self, tokens: Tensor, checkpoints: bool) -> Tensor:
        x = self.words(tokens) + self.places(tokens[:1])
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
        return functional.linear(self.norm(x), self.words.weight)


def mpt_step(
    hidden: int, layers: int, heads: int, precision: str, micro_batch: int, sequence: int, checkpointing: str
) -> pd.DataFrame:
    if precision == "amp_fp8":
        raise ValueError("FP8 through Transformer Engine is not recorded")
    mixed = precision == "amp_bf16"
    model = sim.weightless(lambda: Mpt(hidden, layers, heads, sequence).to(None if mixed else torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.empty(micro_batch, sequence, dtype=torch.long, device="meta")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            logits = model(tokens, checkpointing == "full")
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return sim.record_operations(step)
