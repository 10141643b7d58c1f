"""How well each score finds bad replies, beside entropy alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hwbed.core import bootstrap
from hwbed.core.arrays import Floats
from hwbed.core.bootstrap import Estimate
from hwbed.core.claims import Claim, Evidence, bootstrapped, control_claim, headline_claim, undecided
from hwbed.methods.fatigue.study.point import Point

POOLED = "all decodings"
SPEARMAN = "Spearman with word repetition"
INDEX, RIVAL, EARLY = "published index", "low entropy alone", "low entropy, first two thirds"
AUROC_THAT_MATTERS = 0.02
"""Entropy ranks about 6 pairs of replies in 100 wrongly. This mends a third of them."""
SCORES = {
    INDEX: ("published", 1),
    "calibrated index": ("calibrated", 1),
    RIVAL: ("entropy", -1),
    "entropy penalty alone": ("entropy_penalty", 1),
    "drift alone": ("drift", 1),
    "low attention alone": ("attention_mean", -1),
    EARLY: ("early_entropy", -1),
}
"""Each score's column of a reply's means, and the sign that makes it rise with fatigue."""
_FEWEST_OF_A_CLASS = 5
_WRONG_F1 = 0.1


@dataclass(frozen=True)
class Measured:
    """One statistic of every score, on the same resamples of one group of replies."""

    scores: dict[str, Floats]
    questions: int
    replies: int
    positives: int | None = None

    def __getitem__(self, score: str) -> Estimate:
        return Estimate.of(self.scores[score])

    def gain(self, score: str, baseline: str = RIVAL) -> Estimate:
        return Estimate.of(self.scores[score] - self.scores[baseline])

    def evidence(self, score: str, baseline: str) -> Evidence:
        return bootstrapped(*self.gain(score, baseline), self.questions, "questions")


Measures = dict[tuple[str, str], Measured]


def main_label(point: Point) -> str:
    return f"AUROC for word repetition ≥ {point.settings.severe:g}"


def widest(point: Point) -> str:
    """Return the name of the group that has every reply."""
    decodings = point.of("detection").get("decoding", pd.Series()).unique()
    return str(decodings[0]) if len(decodings) == 1 else POOLED


def measures(point: Point) -> Measures:
    """Return what can be measured, by group and statistic. An AUROC needs five replies of each class."""
    found, replies, severe = Measures(), point.of("detection"), point.settings.severe
    if replies.empty:
        return found
    groups = {str(name): rows for name, rows in replies.groupby("decoding", sort=False)}
    for group, rows in ({POOLED: replies} | groups if len(groups) > 1 else groups).items():
        weights, sizes = bootstrap.resamples(rows["question"]), (rows["question"].nunique(), len(rows))
        scores = {name: sign * rows[column] for name, (column, sign) in SCORES.items() if column in rows}
        everyone, f1 = pd.Series(True, rows.index), rows["answer_f1"]
        labels = {
            main_label(point): (rows["repetition"] >= severe, everyone),
            f"AUROC for token repetition ≥ {severe:g}": (rows["token_repetition"] >= severe, everyone),
            f"AUROC for answer F1 ≤ {_WRONG_F1:g}": (f1 <= _WRONG_F1, f1.notna()),
        }
        for label, (bad, known) in labels.items():
            if min(bad.sum(), known.sum() - bad.sum()) >= _FEWEST_OF_A_CLASS:
                used = weights * np.asarray(known)
                areas = {name: bootstrap.auroc(score, bad, used) for name, score in scores.items()}
                found[group, label] = Measured(areas, sizes[0], int(known.sum()), int(bad.sum()))
        repeated = rows["repetition"]
        if repeated.nunique() > 1:
            ranks = {name: bootstrap.spearman(score, repeated, weights) for name, score in scores.items()}
            found[group, SPEARMAN] = Measured(ranks, *sizes)
    return found


def detection_table(found: Measures) -> pd.DataFrame:
    keys = ("group", "statistic", "replies", "positives", "score")
    estimates = ("value", "low", "high", "over_entropy", "over_low", "over_high")
    rows = [
        (group, statistic, each.replies, each.positives, score, *each[score], *each.gain(score))
        for (group, statistic), each in found.items()
        for score in each.scores
    ]
    return pd.DataFrame(rows, columns=[*keys, *estimates]).round(4)


def headline_table(point: Point, found: Measures) -> pd.DataFrame:
    columns: dict[str, dict[str, str]] = {}
    for statistic in (main_label(point), SPEARMAN):
        if each := found.get((widest(point), statistic)):
            columns[statistic] = {score: each[score].text() for score in each.scores}
            gains = {score: each.gain(score).text("+.3f") for score in each.scores}
            columns[f"{statistic.split()[0]} over entropy's"] = gains | {RIVAL: ""}
    return pd.DataFrame(columns).rename_axis("score").reset_index()


def detection_claims(point: Point, found: Measures) -> Iterator[Claim]:
    """The control is known: loops come late, so a score that misses a reply's end finds fewer of them."""
    label = main_label(point)
    statement = f"The published index beats entropy alone in {label}"
    if not (each := found.get((widest(point), label))):
        why = f"an AUROC needs {_FEWEST_OF_A_CLASS} replies of each kind"
        yield replace(undecided(statement, "a gain", why), role="headline")
        return
    known = "Entropy over a whole reply beats entropy over its first two thirds, in the same AUROC"
    control = control_claim(known, each.evidence(RIVAL, EARLY), "+.3f")
    gain = each.evidence(INDEX, RIVAL)
    yield headline_claim(statement, gain, "+.3f", matters=AUROC_THAT_MATTERS, control=control)
    yield control
