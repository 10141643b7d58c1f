"""Mixed batching (MB), exclusive batching (EB) and the hybrid EB+: schedulers and closed forms.

After Zhang, Nie, Pang, Ma and Wu, "Threshold-Based Exclusive Batching for LLM Inference", ICML 2026.
`docs/batching.md` lists what is reconstructed and where we depart from the authors' code.
"""

from hwbed.methods.batching.probe import linear_cost
from hwbed.methods.batching.schedulers import scheduler
from hwbed.methods.batching.theory import (
    LinearCost,
    crossover_batch_size,
    eb_advantage,
    eb_throughput,
    mb_throughput,
    optimal_threshold,
    paper_safe_batch_size,
    safe_batch_size,
    threshold_correction,
)

__all__ = [
    "LinearCost",
    "crossover_batch_size",
    "eb_advantage",
    "eb_throughput",
    "linear_cost",
    "mb_throughput",
    "optimal_threshold",
    "paper_safe_batch_size",
    "safe_batch_size",
    "scheduler",
    "threshold_correction",
]
