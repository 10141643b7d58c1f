"""Mixed batching (MB), exclusive batching (EB) and the hybrid EB+: schedulers and closed forms.

After Zhang, Nie, Pang, Ma and Wu, "Threshold-Based Exclusive Batching for LLM Inference", ICML 2026.
`docs/batching.md` lists what is reconstructed and where we depart from the authors' code.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
