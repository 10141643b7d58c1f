"""Trust Region Masking: leave out of a policy update every response that strays from its rollout policy.

From Li et al., "Trust Region Masking for Long-Horizon LLM Reinforcement Learning", ICML 2026,
arXiv 2512.23075. docs/methods/trm.md says what is reconstructed. Names load on first use; all but
`TrustRegion`, `error_bounds` and `Bounds` need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.trm.bounds import Bounds, error_bounds
    from hwbed.methods.trm.logits import token_kl, token_log_probs
    from hwbed.methods.trm.masking import SequenceMask, sequence_mask, trm_loss
    from hwbed.methods.trm.mismatch import Mismatch, measure_mismatch
    from hwbed.methods.trm.region import TrustRegion

__all__ = [
    "Bounds",
    "Mismatch",
    "SequenceMask",
    "TrustRegion",
    "error_bounds",
    "measure_mismatch",
    "sequence_mask",
    "token_kl",
    "token_log_probs",
    "trm_loss",
]

_HOMES = {
    "Bounds": "bounds",
    "Mismatch": "mismatch",
    "SequenceMask": "masking",
    "TrustRegion": "region",
    "error_bounds": "bounds",
    "measure_mismatch": "mismatch",
    "sequence_mask": "masking",
    "token_kl": "logits",
    "token_log_probs": "logits",
    "trm_loss": "masking",
}
__getattr__ = lazy_names(__name__, _HOMES)
