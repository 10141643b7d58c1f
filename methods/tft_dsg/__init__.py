"""3D visual grounding, with text-aware feature tuning (TFT) and decomposed spectral geometry (DSG).

From He et al., "DSGCR: Decomposed Spectral Geometry-Aware Cross-Modal Semantic Representation for 3D Visual
Grounding", PMLR 306. Both modules' formulas are our reconstruction, and the model around them is ours: see
docs/methods/tft-dsg.md. Names load on first use, and need the `vision` extra.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.tft_dsg.generated import write_scenes
    from hwbed.methods.tft_dsg.grounder import Grounder, Grounding
    from hwbed.methods.tft_dsg.relations import RelationAttention, SpectralGeometry
    from hwbed.methods.tft_dsg.scannet import read_references, read_scan
    from hwbed.methods.tft_dsg.scans import Reference, Scan, box_iou
    from hwbed.methods.tft_dsg.text import TextEncoder
    from hwbed.methods.tft_dsg.tuning import TextAwareTuning

__all__ = [
    "Grounder",
    "Grounding",
    "Reference",
    "RelationAttention",
    "Scan",
    "SpectralGeometry",
    "TextAwareTuning",
    "TextEncoder",
    "box_iou",
    "read_references",
    "read_scan",
    "write_scenes",
]

_HOMES = {
    "Grounder": "grounder",
    "Grounding": "grounder",
    "Reference": "scans",
    "RelationAttention": "relations",
    "Scan": "scans",
    "SpectralGeometry": "relations",
    "TextAwareTuning": "tuning",
    "TextEncoder": "text",
    "box_iou": "scans",
    "read_references": "scannet",
    "read_scan": "scannet",
    "write_scenes": "generated",
}
__getattr__ = lazy_names(__name__, _HOMES)
