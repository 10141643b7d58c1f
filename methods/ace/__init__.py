"""Adaptive Complementary Exploration: trains a GFlowNet beside an explorer of what it samples too little.

From Dall'Antonia, da Silva, Csillag, Lahlou and Mesquita, "Avoid What You Know: Divergent Trajectory Balance
for GFlowNets", ICML 2026, arXiv 2602.17827. docs/methods/ace.md says what is reconstructed, and what is ours.
Names load on first use, and need torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
