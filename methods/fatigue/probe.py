"""Reads the three signals from a model's forward passes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.fatigue.attention import last_attention_layer, run_and_read
from hwbed.methods.fatigue.index import SIGNALS, Preset


def generating_model(model: Any) -> Any:
    """Return the transformers model inside any wrapper, such as peft's, if its signals can be read."""
    from transformers import GenerationMixin

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found: Any = next((module for module in modules if isinstance(module, GenerationMixin)), None)
    if found is None or found.config.is_encoder_decoder:
        raise InputError(f"expected a causal language model from transformers; got {type(model).__name__}.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("the monitor cannot place the prompt behind a prompt-learning adapter's own tokens.")
    last_attention_layer(found.get_decoder())
    return found


@contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one object for a while. Its class, and so every other model, is untouched."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)


class Probe:
    """Follows one batch. Call `start` after the prompt's pass, then `read` after any later one."""

    def __init__(self, model: Any, preset: Preset) -> None:
        self._decoder, self._preset = model.get_decoder(), preset
        self._layer = last_attention_layer(self._decoder)
        self._weights: torch.Tensor | None = None
        self._hidden: torch.Tensor | None = None
        self.listening = False
        """Whether the next pass will be read. Otherwise attention runs with nothing added."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        forward, thread = self._layer.forward, threading.get_ident()

        def attend(*args: Any, **kwargs: Any) -> Any:
            if not self.listening or threading.get_ident() != thread:
                return forward(*args, **kwargs)
            output, self._weights = run_and_read(forward, *args, **kwargs)
            return output

        def keep(module: Any, args: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                self._hidden = output[0][:, -1].to(torch.float32, copy=True)

        with shadowed(self._layer, "forward", attend), self._decoder.register_forward_hook(keep):
            yield

    def forget(self) -> None:
        """Drop what earlier passes left, so that it cannot be taken for the next one's."""
        self._weights = self._hidden = None

    def start(self, mask: torch.Tensor) -> None:
        """Take the prompt's attention mask, [rows, tokens], and its last hidden state as the origin."""
        self._origin = self._present(self._hidden, "hidden state")
        self._start = (mask.bool() & (mask.cumsum(1) <= self._preset.prompt_start)).float()

    def read(self, logits: torch.Tensor, step: int) -> Floats:
        """Return `SIGNALS` for each row, [rows, 4], after `step` tokens past the prompt."""
        weights = self._present(self._weights, "attention")
        hidden = self._present(self._hidden, "hidden state")
        start = self._start.to(weights.device)
        # A sliding window's cache has dropped the first keys, and a static one has spare keys at its end.
        kept = start[:, max(start.shape[1] + step - weights.shape[1], 0) :]
        total = (weights[:, : kept.shape[1]] * kept).sum(1)
        logs = logits.float().log_softmax(-1).clamp_(min=-80)  # A token that is ruled out adds 0, not NaN.
        entropy = -logs.exp().mul_(logs).sum(-1)
        signals = (total / start.sum(1), total, entropy, (hidden - self._origin).norm(dim=-1))
        return np.array(torch.stack([each.to(logits.device) for each in signals], dim=1).tolist())

    def _present(self, value: torch.Tensor | None, what: str) -> torch.Tensor:
        if value is None:
            raise InputError(
                f"{type(self._decoder).__name__} gave no {what} that the monitor can read. Use a model that "
                "is not compiled, or try model.set_attn_implementation('eager')."
            )
        return value


def require_finite(signals: Floats, step: int) -> None:
    for name, values in zip(SIGNALS, signals.T, strict=True):
        if not np.isfinite(values).all():
            raise InputError(
                f"the model's {name.partition('_')[0]} is NaN or infinite at step {step}. Check its weights, "
                "and whether float16 overflows."
            )
