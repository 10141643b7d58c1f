"""SP-UCB–OLP: choose a configuration for each request, then accept or reject it, within a budget.

From Shen, Xu, Ye, Glynn and Jaillet, "A Two-Layer Framework for Joint Online Configuration Selection
and Admission Control", ICML 2026, arXiv 2602.07663. docs/admission.md says what is reconstructed.
"""

from hwbed.methods.admission.gate import Gate
from hwbed.methods.admission.oracle import Certificate, Oracle, fluid_oracle

__all__ = ["Certificate", "Gate", "Oracle", "fluid_oracle"]
