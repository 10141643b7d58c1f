"""Finds characters: a box from the detector, a box from the judge, and a rule for when they disagree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL.Image import Image

from hwbed.methods.detailmaster import questions, replies
from hwbed.methods.detailmaster.boxes import Box, area, iou
from hwbed.methods.detailmaster.panel import Panel

_AGREEMENT = 0.7
_LEAST_SIMILARITY = 0.4
NO_JUDGE_BOX = "the judge gave no readable box"


class Found(NamedTuple):
    present: bool | None
    """None where that cannot be told."""
    reason: str
    box: Box | None = None


def _similarity(panel: Panel, crop: Image, name: str) -> float:
    """Without a matcher, the judge's yes is 1 and its no is 0. An unreadable reply is NaN."""
    if panel.matcher is not None:
        return panel.match(crop, name)
    answer = replies.yes_or_no(panel.ask(crop, [questions.shows(name)], questions.ANSWER_TOKENS)[0])
    return math.nan if answer is None else float(answer)


def _most_alike(panel: Panel, image: Image, name: str, boxes: dict[str, Box], floor: bool) -> Found:
    scores = {reason: _similarity(panel, image.crop(box), name) for reason, box in boxes.items()}
    best = max(scores, key=lambda reason: 0 if math.isnan(scores[reason]) else scores[reason])
    if not floor or scores[best] >= _LEAST_SIMILARITY:
        return Found(True, best, boxes[best])
    if any(map(math.isnan, scores.values())):
        return Found(None, "the judge's reply on the crop was unreadable")
    return Found(False, "no crop is like the name")


def _settled(
    panel: Panel, image: Image, name: str, detected: Box, reply: str, *, rule: str, floor: bool
) -> Found:
    told = replies.box(reply, image.size)
    if told and iou(detected, told) > _AGREEMENT:
        return Found(True, "the boxes agree", max(detected, told, key=area))
    if rule == "official":  # Its fallback on BLIP always raises, and the error is swallowed.
        return Found(False, "the boxes disagree") if told else Found(None, NO_JUDGE_BOX)
    if told:
        rivals = {"the detector's crop is as alike or more": detected, "the judge's crop is more alike": told}
        return _most_alike(panel, image, name, rivals, floor)
    reason = "the detector's box" if rule == "detector" else f"the detector's box, as {NO_JUDGE_BOX}"
    if floor:
        return _most_alike(panel, image, name, {reason: detected}, floor)
    return Found(True, reason, detected)


def locate(
    panel: Panel, image: Image, names: Sequence[str], *, rule: str, floor: bool = False
) -> dict[str, Found]:
    """`floor` drops a character whose crops are unlike its name, as construction does."""
    found = dict.fromkeys(names, Found(False, "the detector found no box"))
    boxes = {name: box for name, box in zip(names, panel.detect(image, names), strict=True) if box}
    asked = [questions.box_of(name) for name in boxes]
    told = [""] * len(asked) if rule == "detector" else panel.ask(image, asked, questions.BOX_TOKENS)
    for (name, box), reply in zip(boxes.items(), told, strict=True):
        found[name] = _settled(panel, image, name, box, reply, rule=rule, floor=floor)
    return found
