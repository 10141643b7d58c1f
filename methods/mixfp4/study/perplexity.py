"""Perplexity over windows of a text, and paired intervals on its change."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.core.arrays import Floats
from hwbed.core.claims import mean_of
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.shared.language.model import bare_tokens, token_windows


def text_windows(tokenizer: Any, text: str, length: int) -> NDArray[np.int64]:
    """Return `token_windows` as [windows, length], if the text has enough for an interval."""
    windows = token_windows(tokenizer, text, length)
    if len(windows) < 2:
        raise InputError(
            f"the text has {len(bare_tokens(tokenizer, text)):,} tokens, and an interval needs two windows "
            f"of {length:,}. Give a longer text, or lower window_tokens."
        )
    return np.array(windows, np.int64)


def window_losses(
    model: Any, windows: NDArray[np.int64], progress: Callable[[float], None] = unwatched
) -> Floats:
    """Return each window's mean loss in nats, over every token but the first.

    Windows run one at a time, so that no padding or other window sets an activation's tensor scale.
    """
    import torch

    losses = np.empty(len(windows))
    with torch.inference_mode():
        for index, window in enumerate(windows):
            tokens = torch.tensor(window, device=model.device)
            logits = model(tokens[None], use_cache=False).logits[0, :-1]
            losses[index] = torch.nn.functional.cross_entropy(logits.float(), tokens[1:]).item()
            if not math.isfinite(losses[index]):
                raise InputError(f"the model's loss is {losses[index]}. Check its weights for NaN and Inf.")
            progress((index + 1) / len(windows))
    return losses


class Change(NamedTuple):
    """A relative change in perplexity, with its 95% interval. The ends are NaN on too few windows."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.low):
            return f"{self.mean:+.1%} (too few windows for an interval)"
        return f"{self.mean:+.1%} ({self.low:+.1%} to {self.high:+.1%})"


def paired_change(losses: ArrayLike, baseline: ArrayLike) -> Change:
    """Compare two models on the same windows. Pairing removes how hard each window is."""
    return Change(*map(math.expm1, mean_of(np.subtract(losses, baseline))[:3]))
