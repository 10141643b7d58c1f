"""Text-aware feature tuning (TFT). The formula is our reconstruction of the paper's module."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.tft_dsg.padding import require_shape, without_padding


class TextAwareTuning(nn.Module):
    """Goes after a frozen visual block, and is the identity until it is trained.

    V ← V + W_up GELU(Z + Attention(Z, T W_t, T W_t)), where Z = LayerNorm(V) W_down.
    The `bottleneck` is by default a quarter of the width.
    """

    def __init__(self, width: int, text_width: int, *, bottleneck: int | None = None) -> None:
        super().__init__()
        require_count("width", width)
        require_count("text_width", text_width)
        bottleneck = max(width // 4, 1) if bottleneck is None else bottleneck
        require_count("bottleneck", bottleneck)
        self.norm = nn.LayerNorm(width)
        self.down = nn.Linear(width, bottleneck, bias=False)
        self.text = nn.Linear(text_width, bottleneck, bias=False)
        self.up = nn.Linear(bottleneck, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, visual: Tensor, text: Tensor, text_mask: Tensor | None = None) -> Tensor:
        """Take [batch, ..., width] and [batch, words, text_width]. The mask is true or 1 at real words."""
        if visual.ndim < 2 or visual.shape[-1] != self.down.in_features:
            wanted = f"[batch, ..., {self.down.in_features}]"
            raise InputError(f"visual must have the shape {wanted}; got {list(visual.shape)}.")
        require_shape("text", text, len(visual), "words", self.text.in_features)
        text, text_mask = without_padding("text_mask", text, text_mask)
        narrow, words = self.down(self.norm(visual)), self.text(text)
        logits = narrow.reshape(len(visual), -1, words.shape[-1]) @ words.mT / words.shape[-1] ** 0.5
        if text_mask is not None:
            logits = logits.masked_fill(~text_mask[:, None], -torch.inf)
        heard = (logits.softmax(-1) @ words).view_as(narrow)
        tuned: Tensor = visual + self.up(functional.gelu(narrow + heard))
        return tuned
