"""How well each score finds bad replies, beside entropy alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core import bootstrap
from hwbed.core.arrays import Floats
from hwbed.core.bootstrap import Estimate
from hwbed.core.claims import Claim
from hwbed.methods.fatigue.study.point import EARLY_TOKENS, Point

POOLED = "all decodings"
SPEARMAN = "Spearman with word repetition"
BASELINES = ("entropy penalty alone", "low entropy alone")
SCORES = {
    "published index": ("published", 1),
    "calibrated index": ("calibrated", 1),
    BASELINES[0]: ("entropy_penalty", 1),
    BASELINES[1]: ("entropy", -1),
    "drift alone": ("drift", 1),
    "low attention alone": ("attention_mean", -1),
    f"published, first {EARLY_TOKENS} tokens": ("early", 1),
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

    def gain(self, score: str, baseline: str = BASELINES[0]) -> Estimate:
        return Estimate.of(self.scores[score] - self.scores[baseline])


Measures = dict[tuple[str, str], Measured]


def main_label(point: Point) -> str:
    return f"AUROC for word repetition ≥ {point.settings.severe:g}"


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
    estimates = ("value", "low", "high", "over_entropy_penalty", "over_low", "over_high")
    rows = [
        (group, statistic, each.replies, each.positives, score, *each[score], *each.gain(score))
        for (group, statistic), each in found.items()
        for score in each.scores
    ]
    return pd.DataFrame(rows, columns=[*keys, *estimates]).round(4)


def headline_table(point: Point, found: Measures) -> pd.DataFrame:
    widest, columns = next((group for group, _ in found), ""), dict[str, dict[str, str]]()
    for statistic in (main_label(point), SPEARMAN):
        if each := found.get((widest, statistic)):
            columns[statistic] = {score: each[score].text() for score in each.scores}
            gains = {score: each.gain(score).text("+.3f") for score in each.scores}
            columns[f"{statistic.split()[0]} over the entropy penalty's"] = gains | {BASELINES[0]: ""}
    return pd.DataFrame(columns).rename_axis("score").reset_index()


def detection_claims(point: Point, found: Measures) -> Iterator[Claim]:
    """The bounds are the lowest that the paper reports, rounded down."""
    bounds = {main_label(point): 0.95, SPEARMAN: 0.8}
    for (group, statistic), each in found.items():
        if statistic not in bounds:
            continue
        if group in (POOLED, point.settings.decodings[0].name):
            statement = f"The published index has the paper's {statistic} ({group})"
            yield each["published index"].above(statement, bounds[statistic], ".3f", each.questions)
        # Pooled, a score gains by telling the decodings apart. So each decoding is judged alone too.
        for preset in point.presets if group == POOLED else ["published"]:
            for baseline in BASELINES if group == POOLED else BASELINES[:1]:
                statement = f"The {preset} index beats {baseline} in {statistic} ({group})"
                yield each.gain(f"{preset} index", baseline).above(statement, 0, "+.3f", each.questions)
