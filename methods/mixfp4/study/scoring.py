"""How far a quantized model's predictions are from its base model's, window by window."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.emu.calibrated.walk import Walk, moved
from hwbed.emu.models.matrices import find_matrices

_TOKENS_AT_ONCE = 32  # Their probabilities stay in the processor's cache.


class Base:
    """A base model's predictions on some windows. It takes the model over.

    Logits are too large to keep, and running the model again for each rival would double the work. So it
    keeps the last block's outputs, and the model without its blocks.
    """

    @torch.no_grad()
    def __init__(
        self, model: Any, windows: NDArray[np.int64], progress: Callable[[float], None] = unwatched
    ) -> None:
        self.windows, self._dtype = torch.tensor(windows), model.dtype
        self._walk = walk = Walk(model, windows, {each.name for each in find_matrices(model)}, model.device)
        self._outputs: list[Any] = []
        if not walk.blocks:
            return
        last = list(walk.blocks.values())[-1]
        for index, window in enumerate(self.windows):
            with last.register_forward_hook(self._keep):
                real = walk.forward(window[None]).logits
            if not index and not torch.equal(self.logits(0), real[0]):  # The head reads other blocks too.
                self._outputs.clear()
                return
            progress((index + 1) / len(windows))
        for block in walk.blocks.values():
            block.to("meta")

    def _keep(self, block: Any, args: Any, output: Any) -> None:
        self._outputs.append(moved(output, torch.device("cpu"), self._dtype))

    @torch.no_grad()
    def logits(self, index: int) -> torch.Tensor:
        walk, window = self._walk, self.windows[index, None]
        if self._outputs:
            output = walk.resumed(window, len(walk.blocks), walk.at_home(self._outputs[index]))
        else:
            output = walk.forward(window)
        logits: torch.Tensor = output.logits[0]
        return logits

    @torch.no_grad()
    def score(self, model: Any = None, progress: Callable[[float], None] = unwatched) -> pd.DataFrame:
        """Return a row for each window, of means over its predictions. With no model, score the base.

        `loss` and `kl`, which is KL(base ‖ model), are in nats. `agreement` is the share of tokens at which
        the two models have the same first choice.
        """
        rows = []
        for index, window in enumerate(self.windows):
            expected = self.logits(index)[:-1]
            found = expected
            if model is not None:
                found = model(window[None].to(model.device), use_cache=False).logits[0, :-1]
            if found.shape != expected.shape:
                raise InputError(
                    f"it predicts {found.shape[-1]:,} tokens, and the base model {expected.shape[-1]:,}."
                )
            pieces = (each.to(found.device).split(_TOKENS_AT_ONCE) for each in (expected, found, window[1:]))
            sums = torch.stack(list(map(_sums, *pieces))).sum(0)
            if not sums.isfinite().all():
                raise InputError(f"the model's loss is {sums[0]}. Check its weights for NaN and Inf.")
            rows.append((sums / len(found)).tolist())
            progress((index + 1) / len(self.windows))
        return pd.DataFrame(rows, columns=["loss", "kl", "agreement"])


def _sums(expected: torch.Tensor, found: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    log_p, log_q = expected.float().log_softmax(-1), found.float().log_softmax(-1)
    p = log_p.exp()
    terms = (
        -log_q.gather(1, tokens[:, None]),
        torch.where(p > 0, p * (log_p - log_q), 0).sum(-1),
        expected.argmax(-1) == found.argmax(-1),
    )
    return torch.stack([each.double().sum() for each in terms])
