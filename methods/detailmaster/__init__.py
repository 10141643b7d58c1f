"""DetailMaster: does a text-to-image model follow a long prompt? The benchmark's construction and scoring.

From Jiao et al., "DetailMaster: Can Your Text-to-Image Model Handle Long Prompts?", ICML 2026, arXiv
2505.16915. docs/methods/detailmaster.md says what is reconstructed, and what is ours. Names load on first
use. They need the `vision` extra, and `generate` the `diffusers` extra.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.detailmaster.boxes import region_of
    from hwbed.methods.detailmaster.construction import Construction, construct
    from hwbed.methods.detailmaster.detectors import BlipMatcher, OwlDetector
    from hwbed.methods.detailmaster.evaluation import Evaluation
    from hwbed.methods.detailmaster.generation import generate
    from hwbed.methods.detailmaster.judges import VisionJudge
    from hwbed.methods.detailmaster.protocols import Detector, Judge, Matcher
    from hwbed.methods.detailmaster.records import Record, read_records, write_records
    from hwbed.methods.detailmaster.rules import Rules
    from hwbed.methods.detailmaster.scoring import evaluate
    from hwbed.methods.detailmaster.truncation import audit
    from hwbed.methods.detailmaster.validation import Validation, validate

__all__ = [
    "BlipMatcher",
    "Construction",
    "Detector",
    "Evaluation",
    "Judge",
    "Matcher",
    "OwlDetector",
    "Record",
    "Rules",
    "Validation",
    "VisionJudge",
    "audit",
    "construct",
    "evaluate",
    "generate",
    "read_records",
    "region_of",
    "validate",
    "write_records",
]

_HOMES = {
    "region_of": "boxes",
    **dict.fromkeys(("Construction", "construct"), "construction"),
    **dict.fromkeys(("BlipMatcher", "OwlDetector"), "detectors"),
    "Evaluation": "evaluation",
    "generate": "generation",
    "VisionJudge": "judges",
    **dict.fromkeys(("Detector", "Judge", "Matcher"), "protocols"),
    **dict.fromkeys(("Record", "read_records", "write_records"), "records"),
    "Rules": "rules",
    "evaluate": "scoring",
    "audit": "truncation",
    **dict.fromkeys(("Validation", "validate"), "validation"),
}
__getattr__ = lazy_names(__name__, _HOMES)
