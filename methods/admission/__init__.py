"""SP-UCB–OLP: choose a configuration for each request, then accept or reject it, within a budget.

From Shen, Xu, Ye, Glynn and Jaillet, "A Two-Layer Framework for Joint Online Configuration Selection
and Admission Control", ICML 2026, arXiv 2602.07663. docs/admission.md says what is reconstructed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
