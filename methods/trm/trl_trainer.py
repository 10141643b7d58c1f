"""Trust Region Masking in TRL's GRPO trainer.

TRL multiplies each token's loss by what `get_off_policy_mask` returns, and leaves its divisor alone, as the
paper does. So the mask goes in there, and needs no forward pass of its own. TRL's ratio is against `old`, the
trainer's weights when it asked for the responses. The paper's is against the sampler, so the mask also
carries π_old/π_sampler.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hwbed.core.errors import InputError, require_choice, require_packages
from hwbed.methods.trm.masking import SequenceMask, sequence_mask
from hwbed.methods.trm.region import TrustRegion, as_region

require_packages("TrmTrainer needs one more package", "trl")

from trl import GRPOTrainer  # noqa: E402

# These differ only in what divides the sum of −A·ρ.
_RATIO_LOSSES = ("dapo", "grpo", "bnpo", "dr_grpo")


class TrmTrainer(GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`, leaving out each response that strays from the policy that sampled it.

    It takes `GRPOTrainer`'s arguments, and two more:

    - `region`: as for `sequence_mask`. Responses are judged by the sampled estimators.
    - `loss`: "trm" is the paper's −A·ρ, in place of TRL's clipping and its correction for vLLM. "trl" keeps
      the loss that you configured, and only adds the mask.

    It turns dropout off, which would count as straying. It logs `trm/acceptance`, `trm/max_kl` and
    `trm/mean_kl`, as means over the responses.
    """

    def __init__(
        self, *arguments: Any, region: str | TrustRegion = "wide", loss: str = "trm", **options: Any
    ) -> None:
        require_choice("loss", loss, ("trm", "trl"))
        self._region, self._is_papers_loss = as_region(region), loss == "trm"
        super().__init__(*arguments, **options)
        if self._is_papers_loss:
            _require_plain_ratio(self.args)
            self.epsilon_low = self.epsilon_high = math.inf
            self.vllm_importance_sampling_correction = False
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        self.off_policy_mask_threshold = math.inf  # With None, TRL would not ask for a mask.
        self._old: Tensor | None = None
        self._is_masked = False

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        """Return TRL's loss for a batch, under the mask."""
        self._old, self._is_masked = inputs.get("old_per_token_logps"), False
        loss = super().compute_loss(model, inputs, *arguments, **options)
        if not self._is_masked:
            raise InputError("this release of TRL did not apply the mask. Install trl 1.21, which does.")
        return loss

    def get_off_policy_mask(
        self,
        advantages: Tensor,
        per_token_logps: Tensor,
        sampling_per_token_logps: Tensor,
        mask: Tensor,
        off_policy_threshold: float,
    ) -> Tensor:
        """Return each token's weight in the loss. TRL's own mask applies too, if you configured it."""
        now = per_token_logps.detach()
        old = now if self._old is None else self._old
        # vLLM gives NaN for a token that it could not score. Like TRL, we take it to agree with the trainer.
        sampled = torch.where(sampling_per_token_logps.isnan(), old, sampling_per_token_logps)
        verdict = sequence_mask(now, sampled, mask, region=self._region)
        self._record(verdict, mask.any(1))
        weights = (old - sampled).exp() if self._is_papers_loss else torch.ones_like(now)
        if (threshold := self.args.off_policy_mask_threshold) is not None:
            weights *= super().get_off_policy_mask(advantages, now, sampling_per_token_logps, mask, threshold)
        self._is_masked = True
        return torch.where(verdict.accepted[:, None] & mask.bool(), weights, 0)

    def _record(self, verdict: SequenceMask, present: Tensor) -> None:
        columns = torch.stack([present, verdict.accepted, verdict.max_kl, verdict.mean_kl]).float()
        count, *sums = self.accelerator.reduce(columns.sum(1), reduction="sum").tolist()
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name, total in zip(("acceptance", "max_kl", "mean_kl"), sums, strict=True):
            metrics[f"trm/{name}"].append(total / count if count else math.nan)  # TRL's log skips NaN.


def _require_plain_ratio(config: Any) -> None:
    differs = {
        "loss_type": config.loss_type not in _RATIO_LOSSES,
        "importance_sampling_level": config.importance_sampling_level != "token",
        "delta": config.delta is not None,
    }
    for name, is_other in differs.items():
        if is_other:
            raise InputError(
                f"the paper's loss cannot have {name}={getattr(config, name)!r}. "
                "Leave that out, or pass loss='trl' to add only the mask."
            )
