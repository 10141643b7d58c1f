"""Adaptive entropy scheduling: set a learner's temperature from its TD errors, for worlds that drift.

From Wang, Xia, Chen and Liu, "Tracking Drift: Variation-Aware Entropy Scheduling for Non-Stationary
Reinforcement Learning", ICML 2026, arXiv 2601.19624. docs/methods/aes.md says what is reconstructed, and what
is ours. Names load on first use. `Scheduler` needs only numpy, and the others need the `rl` extra.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.aes.agents import PPO, SAC
    from hwbed.methods.aes.drift import Drift, MujocoDrift
    from hwbed.methods.aes.multi_goal import GoalDrift, MultiGoal
    from hwbed.methods.aes.scheduler import Scheduler
    from hwbed.methods.aes.soft_q import SoftQ

__all__ = ["PPO", "SAC", "Drift", "GoalDrift", "MujocoDrift", "MultiGoal", "Scheduler", "SoftQ"]

_HOMES = {
    "PPO": "agents",
    "SAC": "agents",
    "Drift": "drift",
    "GoalDrift": "multi_goal",
    "MujocoDrift": "drift",
    "MultiGoal": "multi_goal",
    "Scheduler": "scheduler",
    "SoftQ": "soft_q",
}
__getattr__ = lazy_names(__name__, _HOMES)
