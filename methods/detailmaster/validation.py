"""Measures the evaluator itself, on rendered scenes with planted errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.detailmaster.boxes import iou
from hwbed.methods.detailmaster.evaluation import Evaluation, in_order
from hwbed.methods.detailmaster.items import Item
from hwbed.methods.detailmaster.panel import Panel, convened
from hwbed.methods.detailmaster.protocols import Detector, Judge, Matcher
from hwbed.methods.detailmaster.rates import rate
from hwbed.methods.detailmaster.rules import Rules, checked_rules
from hwbed.methods.detailmaster.scenes import Scene, prompts_for, random_scenes
from hwbed.methods.detailmaster.scoring import scored

_RIGHT_BOX = 0.5


def distinct(items: pd.DataFrame) -> pd.DataFrame:
    """A statement that several prompts make of one picture counts once."""
    return items.drop_duplicates(["image", *Item._fields])


def of_judge(items: pd.DataFrame) -> pd.DataFrame:
    """Return the questions that the judge was asked, less those about a wrong box."""
    return distinct(items[(items["question"] != "") & ~items["wrong_box"]])


def accuracy_row(items: pd.DataFrame) -> dict[str, Any]:
    true, false = items[items["truth"]], items[~items["truth"]]
    row: dict[str, Any] = {}
    for name, right, own in (("sensitivity", true["passed"], true), ("specificity", ~false["passed"], false)):
        row |= zip((name, f"{name}_low", f"{name}_high"), rate(right, own["image"]), strict=True)
    counts = {"true_items": len(true), "false_items": len(false), "images": items["image"].nunique()}
    return row | counts | {"unscorable": items["passed"].isna().mean()}


def accuracy(items: pd.DataFrame, by: str) -> pd.DataFrame:
    groups = [*in_order(items, by), ("all", items)]
    return pd.DataFrame({by: name} | accuracy_row(own) for name, own in groups)


@dataclass(frozen=True, eq=False)
class Validation:
    """Sensitivity is the share of true statements passed, and specificity that of false ones failed."""

    items: pd.DataFrame = field(repr=False)
    """As an `Evaluation`'s, with `truth`, and `wrong_box` where a character's box has an IoU under 0.5."""
    reused: int = 0
    """The number of replies that the cache had from other runs."""

    def judge(self, *, by: str = "dimension") -> pd.DataFrame:
        """The judge alone: the questions that reached it, with the right box."""
        return accuracy(of_judge(self.items), by)

    def evaluator(self, *, by: str = "dimension") -> pd.DataFrame:
        """The detector, the rules and the judge together: every statement."""
        return accuracy(distinct(self.items), by)


def with_truth(
    panel: Panel, scenes: Sequence[Scene], seed: int, rules: Rules, progress: Callable[[float], None]
) -> Evaluation:
    if rules.mini:
        raise InputError("the rendered scenes have no mini targets. Leave `mini` off.")
    rng = np.random.default_rng([seed, 1])
    records, by_key = [], {}
    for scene in scenes:
        records += prompts_for(scene, rng)
        by_key[records[-1].key] = scene
    pictures = {key: scene.picture() for key, scene in by_key.items()}
    items = scored(panel, records, pictures, rules, progress).items
    truths = {key: scene.truths() for key, scene in by_key.items()}
    boxes = {(key, shape.name): shape.box for key, scene in by_key.items() for shape in scene.shapes}
    rows = items[["image", *Item._fields]].itertuples(index=False, name=None)
    items["truth"] = [Item(*item) in truths[image] for image, *item in rows]
    real = map(boxes.get, zip(items["image"], items["character"], strict=True))
    items["wrong_box"] = [
        box is not None and (true is None or iou(box, true) < _RIGHT_BOX)
        for box, true in zip(items["box"], real, strict=True)
    ]
    return Evaluation(items, tuple(records))


def validate(
    *,
    detector: Detector,
    judge: Judge,
    matcher: Matcher | None = None,
    rules: Rules | None = None,
    scenes: int = 40,
    seed: int = 0,
    cache: str | Path | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Validation:
    """Score pictures of two shapes against true and false prompts, just as `evaluate` would."""
    require_count("scenes", scenes)
    require_count("seed", seed, least=0)
    rules = checked_rules(rules)
    with convened(detector, judge, matcher, cache) as panel:
        made = random_scenes(scenes, 2, seed)
        return Validation(with_truth(panel, made, seed, rules, progress).items, panel.reused)
