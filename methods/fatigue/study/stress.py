"""Paired changes under a longer context, moved evidence and 4-bit weights; and the monitor's overhead."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core import bootstrap
from hwbed.core.bootstrap import Estimate
from hwbed.core.claims import Claim, median_of
from hwbed.methods.fatigue.study.point import Point

_CHANGES = ("published", "calibrated", "attention_sum", "entropy", "drift", "repetition", "answer_f1")
MONITOR, CONTROL = "monitor", "plain again"


@dataclass(frozen=True)
class Contrast:
    """The stressed arm minus its control, on the same questions and random numbers."""

    name: str
    changes: dict[str, Estimate]
    questions: int


def _pairs(point: Point) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    if len(asked := point.of("context")):
        arms = dict(list(asked.groupby(["filler_tokens", "position"])))
        shortest = min(point.settings.context.filler_tokens)
        for length, place in point.settings.context.arms:
            if place == "middle":
                name, better = f"{length:,} tokens of filler against {shortest:,}", (shortest, place)
            else:
                name, better = f"evidence in the middle against the {place}", (length, place)
            worse = length, "middle"
            if worse != better and worse in arms and better in arms:
                yield name, arms[worse], arms[better]
    if len(rounded := point.of("precision")):
        plain = point.of("detection")
        for format, rows in rounded.groupby("format", sort=False):
            name = f"{format!s} weights (emulated) against {point.settings.dtype}"
            yield name, rows, plain[plain["decoding"] == point.settings.decodings[0].name]


def contrasts(point: Point) -> list[Contrast]:
    found = []
    for name, worse, better in _pairs(point):
        columns = [column for column in _CHANGES if column in worse]
        first, second = (rows.set_index(["repeat", "question"])[columns] for rows in (worse, better))
        if len(gaps := (first - second).dropna(subset="published")):
            questions = gaps.index.get_level_values("question")
            weights = bootstrap.resamples(questions)
            changes = {}
            for column in columns:
                known = weights * gaps[column].notna().to_numpy()
                changes[column] = Estimate.of(bootstrap.mean(gaps[column].fillna(0), known))
            found.append(Contrast(name, changes, questions.nunique()))
    return found


def stress_table(found: list[Contrast]) -> pd.DataFrame:
    rows = []
    for each in found:
        texts = {name: gap.text("+.3f") for name, gap in each.changes.items() if np.isfinite(gap.value)}
        rows.append({"change": each.name, "questions": each.questions, **texts})
    return pd.DataFrame(rows)


def stress_claims(found: list[Contrast]) -> Iterator[Claim]:
    for each in found:
        statement = f"The published index is higher with {each.name}"
        yield each.changes["published"].above(statement, 0, "+.3f", each.questions)


def overheads(point: Point) -> pd.DataFrame:
    """Return each arm's time over the plain run's in the same round: the median, which no one stall moves."""
    rows = []
    for each in point.part("overhead"):
        times = each.result.tables["timings"].pivot(index="round", columns="arm", values="step_ms")
        for arm in (MONITOR, CONTROL):
            ratio = median_of(times[arm] / times["plain"], "rounds")[:3]
            sizes = {"batch": each.cell.labels["batch"], "arm": arm, "rounds": len(times)}
            plain = {"plain_step_ms": times["plain"].median()}
            rows.append(sizes | plain | dict(zip(("ratio", "low", "high"), ratio, strict=True)))
    return pd.DataFrame(rows).round(4)
