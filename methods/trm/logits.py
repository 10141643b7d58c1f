"""From logits over a whole vocabulary to one number a token.

Only response positions are read, a few at a time, so padding may hold anything and no float32 copy of
the logits is ever made. Position t must hold the logits that predict response token t.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError
from hwbed.methods.trm.tensors import checked_mask, refuse, require_aligned, working_dtype

CHUNK_VALUES = 2**22
_NOT_A_DISTRIBUTION = "hold NaN or +inf, or nothing but -inf,"


def _chunks(mask: Tensor, vocabulary: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield the rows and the positions of some response tokens."""
    for places in torch.split(mask.nonzero(), max(CHUNK_VALUES // vocabulary, 1)):
        yield places.unbind(1)


def _log_softmax(logits: Tensor, at: tuple[Tensor, ...], temperature: float) -> Tensor:
    return logits[at].to(working_dtype(logits)).div_(temperature).log_softmax(-1)  # Indexing copies.


@torch.no_grad()
def token_kl(
    logits: Tensor, rollout_logits: Tensor, response_mask: Tensor, *, temperature: float = 1.0
) -> Tensor:
    """Return KL(rollout ‖ trainer) at each position, [responses, tokens], with zeros for padding.

    Both sides are [responses, tokens, vocabulary], and are divided by the sampling `temperature`. The
    result has no gradient. It is infinite where the trainer rules out a token that the rollout allows.
    `rollout_logits` may be kept on another device, such as the CPU.
    """
    mask = checked_mask(response_mask)
    require_number("temperature", temperature)
    require_aligned("logits", logits, mask, vocabulary=True)
    there = mask.to(getattr(rollout_logits, "device", mask.device))
    require_aligned("rollout_logits", rollout_logits, there, vocabulary=True)
    if (vocabulary := logits.shape[2]) != rollout_logits.shape[2]:
        raise InputError(
            f"logits has a vocabulary of {vocabulary:,}, and rollout_logits of {rollout_logits.shape[2]:,}."
        )
    kl = torch.zeros_like(mask, dtype=working_dtype(logits))
    faulty, rollout_faulty = torch.zeros_like(mask), torch.zeros_like(mask)
    for at, stored_at in zip(_chunks(mask, vocabulary), _chunks(there, vocabulary), strict=True):
        new = _log_softmax(logits, at, temperature)
        old = _log_softmax(rollout_logits, stored_at, temperature).to(new)
        faulty[at], rollout_faulty[at] = new[:, 0].isnan(), old[:, 0].isnan()  # A bad value spoils its row.
        terms = (old - new).mul_(old.exp())
        kl[at] = terms.nan_to_num_(0, torch.inf, 0).sum(-1)  # 0 × ∞, at an impossible token, counts as 0.
    refuse(faulty, f"logits {_NOT_A_DISTRIBUTION}")
    refuse(rollout_faulty, f"rollout_logits {_NOT_A_DISTRIBUTION}")
    return kl.clamp_(min=0)


class _LogProbs(torch.autograd.Function):
    """Recomputes the softmax in the backward pass, where autograd would have kept it in float32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, mask: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, tokens, mask)
        ctx.temperature = temperature
        chosen = torch.zeros_like(mask, dtype=working_dtype(logits))
        for at in _chunks(mask, logits.shape[2]):
            chosen[at] = _log_softmax(logits, at, temperature).gather(1, tokens[at][:, None])[:, 0]
        return chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, tokens, mask = ctx.saved_tensors
        gradient = torch.zeros_like(logits)
        for at in _chunks(mask, logits.shape[2]):
            weight = upstream[at][:, None] / ctx.temperature
            rows = _log_softmax(logits, at, ctx.temperature).exp_().mul_(-weight)
            gradient[at] = rows.scatter_add_(1, tokens[at][:, None], weight).to(logits.dtype)
        return gradient, None, None, None


def token_log_probs(
    logits: Tensor, tokens: Tensor, response_mask: Tensor, *, temperature: float = 1.0
) -> Tensor:
    """Return each response token's log-probability, [responses, tokens], with zeros for padding.

    It is in at least float32, and carries the gradient to `logits`, [responses, tokens, vocabulary].
    """
    mask = checked_mask(response_mask)
    require_number("temperature", temperature)
    require_aligned("logits", logits, mask, vocabulary=True)
    require_aligned("tokens", tokens, mask)
    if tokens.is_floating_point():
        raise InputError(f"tokens must be integer ids; got {tokens.dtype}.")
    tokens, vocabulary = tokens.long(), logits.shape[2]
    refuse(mask & ((tokens < 0) | (tokens >= vocabulary)), f"tokens is outside 0 to {vocabulary - 1:,}")
    chosen: Tensor = _LogProbs.apply(logits, tokens, mask, temperature)  # type: ignore[no-untyped-call]
    refuse(chosen.isnan(), f"logits {_NOT_A_DISTRIBUTION}")
    return chosen
