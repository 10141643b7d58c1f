"""ETF-LoRA: start a LoRA adapter from an equiangular tight frame, or from a tight frame that comes near one.

From Ding et al., "Towards Understanding the Dynamics of Low-Rank Adaptation", PMLR 306.
docs/methods/etf-lora.md says what is reconstructed. Names load on first use, because they need torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
