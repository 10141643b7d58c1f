"""The sequence mask, and the loss that uses it.

    M_i = 1 if response i's token KLs are within the trust region, else 0
    loss = −(1/N) Σ_i M_i Σ_t A_it ρ_it,    N counting the rejected responses too

Without the exact KL, the sampled tokens stand in: k₂ = ½(ln ρ)² for the maximum, as it treats ρ and 1/ρ
alike, and k₃ = ρ − 1 − ln ρ for the mean, as it is unbiased. The cap on ρ is ours.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hwbed.core.errors import require_choice
from hwbed.methods.trm.region import TrustRegion, as_region
from hwbed.methods.trm.tensors import checked_mask, inside, log_ratios, refuse, require_tensor

MOST_LOG_RATIO = 20.0
"""A very rare token can have a huge ρ and a small KL. This keeps the loss finite."""
_KL_ROUNDING = 1e-3


@dataclass(frozen=True, kw_only=True)
class SequenceMask:
    """The verdict on a batch. Tensors are [responses], with no gradient."""

    accepted: Tensor
    """Booleans. A row with no response token is not accepted."""
    max_kl: Tensor
    mean_kl: Tensor
    acceptance: float
    """The share accepted, of the rows that have a response token. Log it: at 0, nothing is learned."""


def _judge(log_ratio: Tensor, mask: Tensor, region: TrustRegion, kl: Tensor | None) -> SequenceMask:
    if kl is None:
        for_max, for_mean = log_ratio.square() / 2, log_ratio.expm1() - log_ratio
    else:
        for_max = for_mean = inside("kl", kl, mask).detach()
        refuse(for_max < -_KL_ROUNDING, "kl is negative", "Give the KL over the whole vocabulary, or none.")
    lengths = mask.sum(1)
    max_kl, mean_kl = for_max.amax(1), for_mean.sum(1) / lengths.clamp(min=1)
    accepted = present = lengths > 0
    for values, limit in ((max_kl, region.max_kl), (mean_kl, region.mean_kl)):
        if limit is not None:
            accepted = accepted & (values <= limit)
    acceptance = int(accepted.sum()) / max(int(present.sum()), 1)
    return SequenceMask(accepted=accepted, max_kl=max_kl, mean_kl=mean_kl, acceptance=acceptance)


def sequence_mask(
    log_probs: Tensor,
    rollout_log_probs: Tensor,
    response_mask: Tensor,
    *,
    region: str | TrustRegion = "wide",
    kl: Tensor | None = None,
) -> SequenceMask:
    """Say which responses are within the trust region, for use with a loss of your own.

    Tensors are [responses, tokens]. The log-probabilities are those of the sampled tokens, under the
    trainer and under the policy that sampled them. `response_mask` is 0 on prompts, padding and tool
    output, where the others may hold anything. `region` is a `TrustRegion`, our "wide", or the paper's
    "max", "mean" or "combined", which need a rollout policy that is nearly the trainer. `kl` is the exact
    KL from `token_kl`; without it, the sampled estimators are used.

    Raises `InputError` for a wrong shape, and for NaN within a response.
    """
    mask = checked_mask(response_mask)
    return _judge(log_ratios(log_probs, rollout_log_probs, mask).detach(), mask, as_region(region), kl)


def trm_loss(
    log_probs: Tensor,
    rollout_log_probs: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    *,
    region: str | TrustRegion = "wide",
    kl: Tensor | None = None,
    per: str = "response",
) -> tuple[Tensor, SequenceMask]:
    """Return the loss to minimise, and the mask in it. The other arguments are `sequence_mask`'s.

    `advantages` are [responses], [responses, 1] or [responses, tokens]. The sum is divided by the number
    of responses, as in the paper, or with `per="token"` by that of their tokens. Rejected ones count in
    both. If all are rejected, the loss and its gradient are zero.
    """
    require_choice("value of per", per, ("response", "token"))
    mask = checked_mask(response_mask)
    log_ratio = log_ratios(log_probs, rollout_log_probs, mask)
    verdict = _judge(log_ratio.detach(), mask, as_region(region), kl)
    require_tensor("advantages", advantages)
    if advantages.shape in ((len(mask),), (len(mask), 1)):
        advantages = advantages.reshape(-1, 1).expand(mask.shape)
    weights = inside("advantages", advantages, mask).detach()
    refuse(weights.isinf(), "advantages is infinite")
    kept = mask & verdict.accepted[:, None]
    terms = torch.where(kept, -weights * log_ratio.clamp(max=MOST_LOG_RATIO).exp(), 0)
    count = mask.any(1).sum() if per == "response" else mask.sum()
    return terms.sum() / count.clamp(min=1), verdict
