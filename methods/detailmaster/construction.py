"""Turns captioned pictures into long prompts with annotations. The wording of every request is ours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd
from PIL.Image import Image

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.methods.detailmaster import questions, replies
from hwbed.methods.detailmaster.boxes import Box, position_text, region_of
from hwbed.methods.detailmaster.items import Item
from hwbed.methods.detailmaster.locating import locate
from hwbed.methods.detailmaster.panel import Panel, convened
from hwbed.methods.detailmaster.pictures import Picture, opened, outlined
from hwbed.methods.detailmaster.protocols import Detector, Judge, Matcher
from hwbed.methods.detailmaster.records import CLASSES, SCENE, Record, as_record
from hwbed.methods.detailmaster.rules import BOXES

T = TypeVar("T")

UNREADABLE = "unreadable"
_CLASS_TOKENS = 6
_AS_LIST = "Give only short phrases, separated by commas."
_PASSES = {"attributes": CLASSES, "locations": ("location",), "scene": (*SCENE, "relation")}
_SCENE_WORDS = dict(zip(SCENE, ("background", "lighting", "style"), strict=True))


class Captioned(NamedTuple):
    image_id: str
    picture: Picture
    caption: str


@dataclass(frozen=True, eq=False)
class Construction:
    """The records that `construct` made, and the log of its decisions."""

    records: tuple[Record, ...] = field(repr=False)
    log: pd.DataFrame = field(repr=False)
    """A row for each decision: the picture, the step, what it was about, the outcome and the reply."""
    reused: int = 0
    """The number of replies that the cache had from other runs."""


def statement(item: Item) -> str:
    if item.kind in CLASSES:
        return f"The {item.character} has this attribute: {item.text}."
    return f"The {item.character} is in {item.text.lower()}." if item.kind == "location" else item.text


@dataclass
class _Draft:
    """One picture on its way through the steps."""

    panel: Panel
    source: Captioned
    max_tokens: int
    log: list[tuple[str, str, str, str, str]]
    boxes: dict[str, Box] = field(default_factory=dict)

    def note(self, step: str, about: str, outcome: str, reply: str = "") -> None:
        self.log.append((self.source.image_id, step, about, outcome, reply))

    def read(self, step: str, about: str, reply: str, reader: Callable[[str], T | None]) -> T | None:
        found = reader(reply)
        self.note(step, about, UNREADABLE if found is None else "read", reply)
        return found

    def ask(self, image: Image | None, *requests: str) -> list[str]:
        asked = [f"Caption: {self.source.caption}\n{request}" for request in requests]
        return self.panel.ask(image, asked, self.max_tokens)

    def names(self, image: Image) -> list[str] | None:
        """If the list made from the picture is unreadable, try the caption alone."""
        for view, source in ((image, "image"), (None, "caption")):
            request = f"List the main things in the {source}, whether objects, animals or people. {_AS_LIST}"
            (reply,) = self.ask(view, request)
            if names := self.read("characters", source, reply, replies.phrases):
                return names
        return None

    def of_character(self, image: Image, name: str) -> Iterator[Item]:
        crop = image.crop(self.boxes[name])
        request = f"List the visible attributes of the {name}, such as its colour, shape and material."
        (listed,) = self.ask(crop, f"{request} {_AS_LIST}")
        question = f"Is the {name} an object, an animal or a person? Answer with one word."
        texts = self.read("attributes", name, listed, replies.phrases) or []
        (reply,) = self.panel.ask(crop, [question], _CLASS_TOKENS)
        if kind := self.read("class", name, reply, replies.character_class):
            yield from (Item(kind, name, text) for text in texts if text.casefold() != name.casefold())
        region = region_of(self.boxes[name], size=image.size)
        self.note("region", name, region or "none")
        if region:
            yield Item("location", name, position_text(region))

    def of_scene(self, image: Image) -> Iterator[Item]:
        requests = [f"Describe the {word} of the image in one sentence." for word in _SCENE_WORDS.values()]
        for kind, reply in zip(SCENE, self.ask(image, *requests), strict=True):
            if texts := self.read("scene", kind, reply, replies.sentences):
                yield Item(kind, "", " ".join(texts))
        if len(self.boxes) > 1:
            (reply,) = self.ask(
                outlined(image, self.boxes.values()),
                f"Red boxes mark these: {', '.join(self.boxes)}. Say where they are relative to each other, "
                "and how they interact, in short sentences. Do not mention the boxes.",
            )
            texts = self.read("scene", "relations", reply, replies.sentences) or []
            yield from (Item("relation", "", text) for text in texts)

    def rewritten(self, items: Sequence[Item]) -> str:
        prompt = self.source.caption
        for name, kinds in _PASSES.items():
            if details := [statement(item) for item in items if item.kind in kinds]:
                request = (
                    f"Description: {prompt}\nDetails: {' '.join(details)}\nRewrite the description so that "
                    "it keeps all that it says and includes every detail. Give only the new description."
                )
                (reply,) = self.panel.ask(None, [request], self.max_tokens)
                prompt = " ".join(self.read("rewrite", name, reply, replies.sentences) or [prompt])
        return prompt

    def confirmed(self, prompt: str, items: Sequence[Item]) -> Iterator[Item]:
        asked = [
            f'{prompt}\nQuestion: Is "{statement(item)}" mentioned in the text above? {questions.YES_OR_NO}'
            for item in items
        ]
        for item, reply in zip(items, self.panel.ask(None, asked, questions.ANSWER_TOKENS), strict=True):
            answer = replies.yes_or_no(reply)
            outcome = {True: "kept", False: "dropped", None: UNREADABLE}[answer]
            self.note("check", statement(item), outcome, reply)
            if answer:
                yield item

    def annotations(self, prompt: str, items: Sequence[Item]) -> dict[str, Any]:
        described: dict[tuple[str, str], list[str]] = {}
        for item in items:
            described.setdefault((item.character, item.kind), []).append(item.text)
        scene = [{"scene_attribute": item.kind, "content": item.text} for item in items if item.kind in SCENE]
        spatial = {"scene_attribute": "spatial", "content": described.get(("", "relation"), [])}
        return {
            "polished_prompt": prompt,
            "character_attributes": [
                {"main_character": name, "characteristics_list": texts, "cls": kind}
                for (name, kind), texts in described.items()
                if kind in CLASSES
            ],
            "character_locations": [
                {"main_character": item.character, "bbox": self.boxes[item.character], "position": item.text}
                for item in items
                if item.kind == "location"
            ],
            "scene_attributes": [*scene, spatial],
        }

    def built(self, characters: tuple[int, int], rule: str) -> dict[str, Any] | str:
        """Return the annotations, or why the picture is dropped."""
        image = opened(self.source.picture)
        if (names := self.names(image)) is None:
            return "its list of characters was unreadable"
        if not characters[0] <= len(names) <= characters[1]:
            return f"it has too {'few' if len(names) < characters[0] else 'many'} characters"
        for name, found in locate(self.panel, image, names, rule=rule, floor=True).items():
            outcome = {True: "found", False: "dropped", None: UNREADABLE}[found.present]
            self.note("box", name, outcome, found.reason)
            self.boxes |= {name: found.box} if found.box else {}
        if items := [item for name in self.boxes for item in self.of_character(image, name)]:
            items += self.of_scene(image)
            prompt = self.rewritten(items)
            kept = list(self.confirmed(prompt, items))
            if any(item.character for item in kept):
                return self.annotations(prompt, kept)
        return "no attribute or location is left"


def _bare(source: Captioned, dataset: str) -> dict[str, Any]:
    return {
        "image_id": source.image_id,
        "ori_prompt": source.caption,
        "polished_prompt": source.caption,
        **dict.fromkeys(("character_attributes", "character_locations", "scene_attributes"), ()),
        "dataset_target": dataset,
    }


def checked_sources(sources: Sequence[tuple[str, Picture, str]], dataset: str) -> list[Captioned]:
    found: dict[str, Captioned] = {}
    for each in sources:
        if not isinstance(each, tuple | list) or len(each) != 3:
            raise InputError(f"each source is (image_id, picture, caption); got {each!r}.")
        source = Captioned(str(each[0]), *each[1:])
        if not isinstance(source.caption, str) or not source.caption.strip():
            raise InputError(f"{source.image_id} has no caption.")
        if found.setdefault(source.image_id, source) is not source:
            raise InputError(f"{source.image_id} is listed twice. Give each picture one caption.")
        as_record(_bare(source, dataset), source.image_id)
        opened(source.picture)
    if not found:
        raise InputError("there are no captioned pictures.")
    return list(found.values())


def construct(
    sources: Sequence[tuple[str, Picture, str]],
    *,
    detector: Detector,
    judge: Judge,
    matcher: Matcher | None = None,
    dataset: str = "own",
    characters: tuple[int, int] = (4, 8),
    boxes: str = "similarity",
    max_tokens: int = 1024,
    cache: str | Path | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Construction:
    """Make a record of each (image_id, picture, caption) that has between `characters` main characters.

    `max_tokens` limits each reply, and so the prompt. `boxes` is as in `Rules`, and `cache` as in `evaluate`.
    """
    require_choice("boxes", boxes, BOXES)
    require_count("max_tokens", max_tokens)
    require_count("the fewest characters", characters[0])
    require_count("the most characters", characters[1], least=characters[0])
    captioned, records = checked_sources(sources, dataset), []
    log: list[tuple[str, str, str, str, str]] = []
    with convened(detector, judge, matcher, cache) as panel:
        for done, source in enumerate(captioned, 1):
            draft = _Draft(panel, source, max_tokens, log)
            if isinstance(built := draft.built(characters, boxes), str):
                draft.note("filter", "", "dropped", built)
            else:
                draft.note("filter", "", "kept")
                records.append(as_record(_bare(source, dataset) | built, source.image_id))
            progress(done / len(captioned))
    decisions = pd.DataFrame(log, columns=["image", "step", "about", "outcome", "reply"])
    return Construction(tuple(records), decisions, panel.reused)
