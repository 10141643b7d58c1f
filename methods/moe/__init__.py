"""How many experts per token to train with: a convergence bound, its fit, and a training step's time.

After Zhu, Shi, Wei, Wang, Zhou and Zhang, "Rethinking Convergence in MoE Training: The Role of Routing
Sparsity", ICML 2026. `docs/moe.md` lists what is reconstructed. The torch layer is `layer.SparseMoe`.
"""

from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import Fit, fit_bound
from hwbed.methods.moe.job import Job, training_job
from hwbed.methods.moe.logs import read_logs
from hwbed.methods.moe.solvable import solvable_errors
from hwbed.methods.moe.step import Step, simulate_step

__all__ = [
    "Bound",
    "Fit",
    "Job",
    "Step",
    "fit_bound",
    "read_logs",
    "simulate_step",
    "solvable_errors",
    "training_job",
]
