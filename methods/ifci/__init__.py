"""Causal discovery from soft interventions with known targets, when there may be hidden confounders.

I-FCI, local rules that orient more, and an enumeration that finds every compelled mark. After Zhou and
Kocaoglu, "Towards Completeness in Causal Discovery from Soft Interventions with Known Targets", ICML 2026.
docs/methods/ifci.md says what is reconstructed.
"""

from hwbed.methods.ifci.discovery import discover, discover_from_graph
from hwbed.methods.ifci.graphs import Admg
from hwbed.methods.ifci.result import Discovery

__all__ = ["Admg", "Discovery", "discover", "discover_from_graph"]
