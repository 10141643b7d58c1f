"""Adaptive entropy scheduling: set a learner's temperature from its TD errors, for worlds that drift.

From Wang, Xia, Chen and Liu, "Tracking Drift: Variation-Aware Entropy Scheduling for Non-Stationary
Reinforcement Learning", ICML 2026, arXiv 2601.19624. docs/methods/aes.md says what is reconstructed, and what
is ours. Names load on first use. `Scheduler` needs only numpy, and the others need the `rl` extra.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
