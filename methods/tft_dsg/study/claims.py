"""The `tft-dsg` study's claims. Scores are percentages, and differences are paired by seed."""

from collections.abc import Iterator

import pandas as pd

from hwbed.core.claims import Claim, check, claim_between
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide
from hwbed.methods.tft_dsg.study.settings import (
    BASELINE,
    BLIND,
    BOTH,
    CONTROL,
    COSINE,
    FULL,
    HANDCRAFTED,
    MLP,
    SINE,
    TOO_FINE,
)


def _beats(statement: str, arm: str, rival: str) -> Comparison:
    return Comparison(f"{statement}, in points of Acc@0.5", "acc_50", arm, rival, style="+.1f")


HEADLINE = _beats(
    "TFT with DSG beats the baseline of text-free adapters and handcrafted relations", FULL, BASELINE
)
_CONTROL = _beats("The baseline scores higher than it does with fewer scenes and steps", BASELINE, CONTROL)
_ABLATIONS = [
    _beats(f"The full model beats {name}", FULL, rival)
    for rival, name in {
        BLIND: "a text-blind model",
        "adapters": "text-free adapters of TFT's size",
        "late-fusion": "late fusion",
        "no-dsg": "no DSG",
        "handcrafted": "handcrafted relations",
    }.items()
]
_ON_RELATIONS = [
    Comparison(f"On the relation task, DSG beats {name}, in points", "all", BOTH, rival, style="+.1f")
    for rival, name in {
        HANDCRAFTED: "the handcrafted five",
        MLP: "an MLP",
        TOO_FINE: "a start at σ = 2",
    }.items()
]


def of_grounding(whole: pd.DataFrame, weights: "pd.Series[int]", matters: float) -> Iterator[Claim]:
    """Take the scores on all test sentences, and each arm's count of trained weights."""
    if {FULL, "adapters"} <= set(weights.index):
        counts = f"{weights['adapters']:,} and {weights[FULL]:,}"
        same = bool(weights["adapters"] == weights[FULL])
        yield check("Text-free adapters have as many trained weights as TFT", "equal", counts, holds=same)
    yield from decide(whole, HEADLINE, _CONTROL, matters=matters)
    yield from compare(whole, _ABLATIONS)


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
