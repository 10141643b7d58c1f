"""TriForces: composition and structure streams around any interaction network for atoms.

From Ramlaoui et al., "TriForces: Augmenting Atomistic GNNs for Transferable Representations", arXiv
2605.20581. docs/methods/triforces.md says what is reconstructed, and what is ours. Names load on first use,
and need torch, ase and safetensors.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
