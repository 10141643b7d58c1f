"""Scores pictures against their records, item by item."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from PIL.Image import Image

from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.detailmaster import boxes, questions, replies
from hwbed.methods.detailmaster.boxes import REGIONS, Box, position_text
from hwbed.methods.detailmaster.evaluation import Evaluation
from hwbed.methods.detailmaster.items import DIMENSIONS, Item, characters_of, items_of, numbered
from hwbed.methods.detailmaster.locating import NO_JUDGE_BOX, Found, locate
from hwbed.methods.detailmaster.panel import Panel, convened
from hwbed.methods.detailmaster.pictures import Picture, find_pictures, opened, outlined
from hwbed.methods.detailmaster.protocols import Detector, Judge, Matcher
from hwbed.methods.detailmaster.records import CLASSES, SCENE, Record, checked
from hwbed.methods.detailmaster.rules import Rules, checked_rules

_REGION_NAMED = {text.lower(): region for region in REGIONS for text in (region, position_text(region))}


class _Verdict(NamedTuple):
    passed: bool | None
    reason: str
    question: str = ""
    reply: str = ""


class _View(NamedTuple):
    crop: Box | None = None
    drawn: tuple[Box, ...] = ()

    def of(self, image: Image) -> Image:
        return image.crop(self.crop) if self.crop else outlined(image, self.drawn)


class _Question(NamedTuple):
    view: _View
    text: str


def _relation(item: Item, cast: Sequence[Found]) -> _Verdict | _Question:
    if drawn := tuple(sorted({each.box for each in cast if each.box})):
        return _Question(_View(drawn=drawn), questions.relation(item))
    if unknown := [each for each in cast if each.present is None]:
        return _Verdict(None, unknown[0].reason)
    return _Verdict(False, "no character was found")


def _of_character(item: Item, found: Found, size: tuple[int, int], rules: Rules) -> _Verdict | _Question:
    if item.kind == "presence" or found.box is None:
        return _Verdict(found.present, found.reason)
    if item.kind in CLASSES:
        return _Question(_View(crop=found.box), questions.attribute(item))
    wanted = _REGION_NAMED.get(item.text.lower().strip(" ."))
    if rules.location == "regions":
        if wanted is None:
            return _Verdict(None, "the position is none of the nine regions")
        return _Verdict(boxes.region_of(found.box, size=size) == wanted, "the region rule")
    if rules.location == "nearest" and wanted:
        return _Verdict(boxes.nearest_region(found.box, size) == wanted, "the nearest region")
    return _Question(_View(drawn=(found.box,)), questions.location(item, boxes.normalised(found.box, size)))


def _answered(panel: Panel, image: Image, plans: Sequence[_Verdict | _Question]) -> list[_Verdict]:
    """Ask all of a view's questions together, so that the judge reads it once."""
    asked: dict[_View, list[str]] = {_View(): []}  # The whole picture is first: the judge has just read it.
    for plan in plans:
        if isinstance(plan, _Question):
            asked.setdefault(plan.view, []).append(plan.text)
    verdicts = {}
    for view, texts in asked.items():
        for text, reply in zip(texts, panel.ask(view.of(image), texts, questions.ANSWER_TOKENS), strict=True):
            answer = replies.yes_or_no(reply)
            reason = "the reply is neither yes nor no" if answer is None else "the judge's answer"
            verdicts[_Question(view, text)] = _Verdict(answer, reason, text, reply)
    return [verdicts[plan] if isinstance(plan, _Question) else plan for plan in plans]


_Work = list[tuple[int, Record, Item]]


def _verdicts(
    panel: Panel, image: Image, work: _Work, rules: Rules
) -> tuple[list[_Verdict], dict[str, Found]]:
    names = [item.character for _, _, item in work if item.character]
    names += [name for _, record, item in work if item.kind == "relation" for name in characters_of(record)]
    found = locate(panel, image, list(dict.fromkeys(names)), rule=rules.boxes)

    def plan(record: Record, item: Item) -> _Verdict | _Question:
        if item.kind in SCENE:
            return _Question(_View(), questions.scene(item))
        if item.kind == "relation":
            return _relation(item, [found[name] for name in characters_of(record)])
        return _of_character(item, found[item.character], image.size, rules)

    return _answered(panel, image, [plan(record, item) for _, record, item in work]), found


def _rows(panel: Panel, picture: Picture | None, work: _Work, rules: Rules) -> Iterator[dict[str, Any]]:
    found: dict[str, Found] = {}
    image, fault = None, "missing" if picture is None else "unreadable"
    with suppress(InputError):
        image = None if picture is None else opened(picture)
    if image is None:
        verdicts = [_Verdict(None, f"the picture is {fault}")] * len(work)
    else:
        verdicts, found = _verdicts(panel, image, work, rules)
    cuts = getattr(panel.detector, "cuts", lambda name: False)
    for (index, record, item), verdict in zip(work, verdicts, strict=True):
        yield {
            "record": index,
            "image": record.key,
            "dimension": DIMENSIONS[item.kind],
            **item._asdict(),
            **verdict._asdict(),
            "box": found[item.character].box if item.character in found else None,
            "name_cut": bool(item.character) and cuts(item.character),
        }


def work_by_picture(records: Sequence[Record], rules: Rules) -> dict[str, _Work]:
    work: dict[str, _Work] = {}
    for index, record in numbered(records, mini=rules.mini).items():
        for item in items_of(record, repeated_names=rules.repeated_names, mini=rules.mini):
            work.setdefault(record.key, []).append((index, record, item))
    if not work:
        raise InputError("the records have no annotation to score.")
    return work


def scored(
    panel: Panel,
    records: Sequence[Record],
    images: str | Path | Mapping[str, Picture],
    rules: Rules,
    progress: Callable[[float], None] = unwatched,
) -> Evaluation:
    work, rows = work_by_picture(records, rules), []
    pictures = find_pictures(images, work)
    for done, (key, own) in enumerate(work.items(), 1):
        rows += list(_rows(panel, pictures.get(key), own, rules))
        progress(done / len(work))
    return Evaluation(pd.DataFrame(rows).astype({"passed": "boolean"}), tuple(records), panel.reused)


def bias_warnings(items: pd.DataFrame) -> Iterator[str]:
    if count := (items["reason"] == NO_JUDGE_BOX).sum():
        yield (
            f"Under the box rule 'official', {count:,} items of detected characters are unscorable, as "
            f"{NO_JUDGE_BOX}. Undetected characters still fail, so scores and their intervals are biased "
            "down. Read `if_unscorable_fail` and `if_unscorable_pass` as the bounds, or use another rule."
        )


def evaluate(
    records: Sequence[Record],
    images: str | Path | Mapping[str, Picture],
    *,
    detector: Detector,
    judge: Judge,
    matcher: Matcher | None = None,
    rules: Rules | None = None,
    cache: str | Path | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Evaluation:
    """Score a folder of pictures, each named by its record's key; or a mapping of keys to paths or images.

    With `cache`, a file, each reply is saved as it comes, and a later call asks only what is new.
    `progress` takes the share that is done.
    """
    records, rules = checked(records), checked_rules(rules)
    with convened(detector, judge, matcher, cache) as panel:
        result = scored(panel, records, images, rules, progress)
    for text in bias_warnings(result.items):
        warnings.warn(text, stacklevel=2)
    return result
