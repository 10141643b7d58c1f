"""Compares matrices of marks. Only edges between variables count."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from hwbed.methods.ifci.graphs import Admg, augmented
from hwbed.methods.ifci.pag import CIRCLE, HEAD, NONE, TAIL, Marks
from hwbed.methods.ifci.result import Discovery
from hwbed.methods.ifci.stages import STAGES


def shd(found: Marks, truth: Marks) -> int:
    """The structural Hamming distance: the pairs whose edges differ, in presence or in either mark."""
    differs = found != truth
    return int(np.triu(differs | differs.T).sum())


def endpoint_f1(found: Marks, truth: Marks) -> float:
    """F1 over arrowheads and tails. It is 1 if neither graph has any."""
    total = (found > CIRCLE).sum() + (truth > CIRCLE).sum()
    return float(2 * ((found == truth) & (truth > CIRCLE)).sum() / total) if total else 1.0


def wrong_marks(found: Marks, truth: Marks) -> int:
    """Count the ends that differ from the truth, other than by being left as circles."""
    return int(((found != truth) & ((found != CIRCLE) | (truth == NONE))).sum())


def true_marks(graph: Admg) -> Marks:
    """Return the mark that each end would have, for every pair: a tail at an ancestor."""
    mixed, nodes = augmented(graph), range(len(graph.nodes))
    return np.array([[TAIL if mixed.ancestors(a) >> b & 1 else HEAD for b in nodes] for a in nodes], np.int8)


def stage_counts(found: Discovery) -> pd.DataFrame:
    kinds = {"tails": TAIL, "arrowheads": HEAD, "circles": CIRCLE}
    return pd.DataFrame(
        {"stage": STAGES[stage], "edges": np.count_nonzero(marks) // 2}
        | {name: int((marks == mark).sum()) for name, mark in kinds.items()}
        for stage, marks in found.marks.items()
    )


def against_known(found: Discovery, known: Collection[tuple[str, str]]) -> pd.DataFrame:
    """By stage: the known edges found, and whether the marks on them are those of cause --> effect."""
    causes, effects = np.array([[found.variables.index(name) for name in edge] for edge in known]).T
    rows = []
    for stage, marks in found.marks.items():
        at_cause, at_effect = marks[effects, causes], marks[causes, effects]
        edges, known_found = np.count_nonzero(marks) // 2, np.count_nonzero(at_cause)
        agreeing = int((at_cause == TAIL).sum() + (at_effect == HEAD).sum())
        opposed = int((at_cause == HEAD).sum() + (at_effect == TAIL).sum())
        rows.append((STAGES[stage], len(known), edges, known_found, agreeing, opposed))
    columns = ["stage", "known_edges", "edges", "known_edges_found", "marks_agreeing", "marks_opposed"]
    return pd.DataFrame(rows, columns=columns)
