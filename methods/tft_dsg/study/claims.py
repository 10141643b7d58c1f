"""The `tft-dsg` study's claims. Scores are percentages, and differences are paired by seed."""

from collections.abc import Iterator

import pandas as pd

from hwbed.core.claims import Claim, check, claim_above, claim_between
from hwbed.methods.shared.experiment.comparison import Comparison, compare, lead
from hwbed.methods.tft_dsg.study.settings import BLIND, BOTH, COSINE, FULL, HANDCRAFTED, MLP, SINE, TOO_FINE

MEASURES = {"acc_25": "Acc@0.25", "acc_50": "Acc@0.5", "miou": "mIoU"}
RIVALS = {
    BLIND: "a text-blind model",
    "adapters": "text-free adapters of TFT's size",
    "late-fusion": "late fusion",
    "no-dsg": "no DSG",
    "handcrafted": "handcrafted relations",
}
_CLEARLY = 20
_IN_POINTS = "in points of Acc@0.5"
_KINDS = {"colour": "adapters", "distance": "no-dsg"}
"""The kind of sentence that each module seems to help, and its control. Both are picked from results."""


_ON_RELATIONS = [
    Comparison(f"On the relation task, DSG beats {name}, in points", "all", BOTH, rival, style="+.1f")
    for rival, name in {
        HANDCRAFTED: "the handcrafted five",
        MLP: "an MLP",
        TOO_FINE: "a start at σ = 2",
    }.items()
]


def of_grounding(scores: pd.DataFrame, weights: "pd.Series[int]") -> Iterator[Claim]:
    """Take the scores of the main split, and each arm's count of trained weights."""
    whole, hard = (scores[scores["subset"] == subset] for subset in ("all", "multiple"))
    if {FULL, "adapters"} <= set(weights.index):
        counts = f"{weights['adapters']:,} and {weights[FULL]:,}"
        same = bool(weights["adapters"] == weights[FULL])
        yield check("Text-free adapters have as many trained weights as TFT", "equal", counts, holds=same)
    for rival, name in RIVALS.items():
        beats, bound = ("clearly beats", _CLEARLY) if rival == BLIND else ("beats", 0)
        for column, measure in MEASURES.items():
            statement = f"The full model {beats} {name}, in points of {measure}"
            if len(leads := lead(whole, column, FULL, rival)):
                yield claim_above(statement, leads, bound, "+.1f")
    if len(full := hard[hard["arm"] == FULL]):
        statement = "Among same-class distractors, it beats a guess among their true boxes"
        yield claim_above(f"{statement}, {_IN_POINTS}", full["acc_50"] - full["class_chance"], 0, "+.1f")
    for kind, rival in _KINDS.items():
        statement = f"On {kind} sentences, a subset chosen after the fact, it beats {RIVALS[rival]}"
        comparison = Comparison(f"{statement}, {_IN_POINTS}", "acc_50", FULL, rival, style="+.1f")
        yield from compare(scores[scores["subset"] == kind], [comparison])


def of_relations(rows: pd.DataFrame) -> Iterator[Claim]:
    for statement, arm, column, least, most in (
        ("Both parts together solve the relation task", BOTH, "all", 95, float("inf")),
        ("Cosines alone cannot tell direction", COSINE, "direction", -float("inf"), 45),
        ("Sines alone cannot tell near from far", SINE, "near_far", -float("inf"), 45),
    ):
        if len(own := rows.loc[rows["arm"] == arm, column]):
            expected = f"at least {least}%" if least > 0 else f"at most {most}%"
            yield claim_between(statement, expected, own, least, most, ".1f")
    yield from compare(rows, _ON_RELATIONS)
