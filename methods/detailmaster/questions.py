"""What the judge is asked in scoring. The wording is ours."""

from hwbed.methods.detailmaster.boxes import Box
from hwbed.methods.detailmaster.items import Item

YES_OR_NO = "Answer yes or no."
ANSWER_TOKENS = 4
BOX_TOKENS = 64


def box_of(name: str) -> str:
    return f"Give the bounding box of the {name} in pixels, only as JSON: [x1, y1, x2, y2]."


def shows(name: str) -> str:
    return f"Does this image show the following: {name}? {YES_OR_NO}"


def attribute(item: Item) -> str:
    return f'Does the {item.character} in this image have the attribute "{item.text}"? {YES_OR_NO}'


def location(item: Item, shares: Box) -> str:
    corners = ", ".join(f"{share:.2f}" for share in shares)
    return (
        f"The {item.character} is in the red box, at [{corners}] (left, top, right and bottom, from 0 to 1). "
        f"Is it in {item.text[0].lower()}{item.text[1:].rstrip('.')}? {YES_OR_NO}"
    )


def scene(item: Item) -> str:
    return f'Is this true of the image\'s {item.kind}? "{item.text}" {YES_OR_NO}'


def relation(item: Item) -> str:
    return f'Red boxes mark the main characters. Is this true of the image? "{item.text}" {YES_OR_NO}'
