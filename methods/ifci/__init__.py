"""Causal discovery from soft interventions with known targets, when there may be hidden confounders.

I-FCI, local rules that orient more, and an enumeration that finds every compelled mark. After Zhou and
Kocaoglu, "Towards Completeness in Causal Discovery from Soft Interventions with Known Targets", ICML 2026.
docs/methods/ifci.md says what is reconstructed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
