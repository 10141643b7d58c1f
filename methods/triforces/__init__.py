"""TriForces: composition and structure streams around any interaction network for atoms.

From Ramlaoui et al., "TriForces: Augmenting Atomistic GNNs for Transferable Representations", arXiv
2605.20581. docs/methods/triforces.md says what is reconstructed, and what is ours. Names load on first use,
and need torch, ase and safetensors.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.triforces.calculator import Calculator
    from hwbed.methods.triforces.fitting import fit
    from hwbed.methods.triforces.graph import Graph
    from hwbed.methods.triforces.model import Model
    from hwbed.methods.triforces.options import Architecture, Labels, Pretraining, Training
    from hwbed.methods.triforces.physics import check_physics
    from hwbed.methods.triforces.prediction import evaluate
    from hwbed.methods.triforces.pretraining import pretrain
    from hwbed.methods.triforces.retrieval import Index, embed

__all__ = [
    "Architecture",
    "Calculator",
    "Graph",
    "Index",
    "Labels",
    "Model",
    "Pretraining",
    "Training",
    "check_physics",
    "embed",
    "evaluate",
    "fit",
    "pretrain",
]

_HOMES = {
    "Architecture": "options",
    "Calculator": "calculator",
    "Graph": "graph",
    "Index": "retrieval",
    "Labels": "options",
    "Model": "model",
    "Pretraining": "options",
    "Training": "options",
    "check_physics": "physics",
    "embed": "retrieval",
    "evaluate": "prediction",
    "fit": "fitting",
    "pretrain": "pretraining",
}
__getattr__ = lazy_names(__name__, _HOMES)
