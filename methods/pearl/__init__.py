"""PEARL: differentially private answers from a corpus, regulated by the confidence gap.

From Joo, Koh and Jung, "PEARL: Differentially Private and Entropy-Aware Regulated Language Generation",
ICML 2026. Every constant is reconstructed: docs/methods/pearl.md says what is ours.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.pearl.accounting import BudgetError, Ledger
    from hwbed.methods.pearl.calibration import Calibration, calibrate
    from hwbed.methods.pearl.mechanism import Answer, Sentence, Thresholds
    from hwbed.methods.pearl.rag import PrivateRag
    from hwbed.methods.pearl.templates import Example

__all__ = [
    "Answer",
    "BudgetError",
    "Calibration",
    "Example",
    "Ledger",
    "PrivateRag",
    "Sentence",
    "Thresholds",
    "calibrate",
]

_HOMES = {
    "Answer": "mechanism",
    "BudgetError": "accounting",
    "Calibration": "calibration",
    "Example": "templates",
    "Ledger": "accounting",
    "PrivateRag": "rag",
    "Sentence": "mechanism",
    "Thresholds": "mechanism",
    "calibrate": "calibration",
}
__getattr__ = lazy_names(__name__, _HOMES)
