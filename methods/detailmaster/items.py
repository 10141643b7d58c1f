"""The things that a record asks of a picture. Each is scored alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwbed.core.errors import InputError, require_choice
from hwbed.methods.detailmaster.records import CLASSES, SCENE, Record

REPEATED_NAMES = ("all", "last")
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
# The nine scores, each with its dimension. Presence belongs to none of the four.
DIMENSIONS = {
    "presence": "presence",
    **dict.fromkeys(CLASSES, "attributes"),
    "location": "location",
    **dict.fromkeys(SCENE, "scene"),
    "relation": "relations",
}


class Item(NamedTuple):
    kind: str
    character: str
    text: str


def characters_of(record: Record) -> list[str]:
    names = [each.main_character for each in record.character_attributes]
    return list(dict.fromkeys(names + [each.main_character for each in record.character_locations]))


def _every_item(record: Record, repeated_names: str) -> Iterator[Item]:
    attributes, locations = record.character_attributes, record.character_locations
    if repeated_names == "last":
        attributes = tuple({each.main_character: each for each in attributes}.values())
        locations = tuple({each.main_character: each for each in locations}.values())
    yield from (Item("presence", name, name) for name in characters_of(record))
    for each in attributes:
        yield from (Item(each.cls, each.main_character, text) for text in each.characteristics_list)
    yield from (Item("location", each.main_character, each.position) for each in locations)
    for part in record.scene_attributes:
        kind = "relation" if part.scene_attribute == "spatial" else part.scene_attribute
        yield from (Item(kind, "", text) for text in part.sentences)


def items_of(record: Record, *, repeated_names: str = "all", mini: bool = False) -> list[Item]:
    require_choice("repeated_names", repeated_names, REPEATED_NAMES)
    items = list(_every_item(record, repeated_names))
    if not mini:
        return items
    if record.mini_bench_target is None:
        raise InputError(f"{record.key} has no mini_bench_target, so it cannot be scored in mini mode.")
    target = record.mini_bench_target.replace("entity_relationship", "relation")
    return [item for item in items if item.kind == target]


def numbered(records: Sequence[Record], *, mini: bool = False) -> dict[int, Record]:
    """Return the records by their index, less any that would score the same items again.

    The mini set lists a prompt once for each of its targets.
    """
    first: dict[object, int] = {}
    for index, record in enumerate(records):
        first.setdefault((record.key, record.polished_prompt, *items_of(record, mini=mini)), index)
    return {index: records[index] for index in first.values()}
