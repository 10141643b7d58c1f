"""A generator and a judge that make no mistakes on rendered scenes, so that only the prompt's cut can."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ImageColor
from PIL.Image import Image

from hwbed.core.arrays import Mask
from hwbed.methods.detailmaster.boxes import REGIONS, Box
from hwbed.methods.detailmaster.scenes import COLOURS, CORNERS, DIMMED, LOOKS, SIZE, Scene, Shape

_SIDES = {"to the left of": (0, -1), "to the right of": (0, 1), "above": (1, -1), "below": (1, 1)}
_APART = 0.16
"""As a share of the picture's side. Neighbouring regions are twice as far apart."""
_LEAST_PIXELS = 200


def _chosen(names: Sequence[str], told: dict[str, str], choices: Sequence[str]) -> dict[str, str]:
    """Give each name what the text tells, or else the next of the choices that no shape has."""
    free = (each for each in choices if each not in told.values())
    return {name: told.get(name) or next(free) for name in names}


def drawn_from(text: str, rng: np.random.Generator) -> Scene:
    """Follow each finished statement of a scene's prompt, and guess the rest.

    Every text takes the same numbers from `rng`. Relations are not read: they follow from the places, which
    the prompt gives first.
    """
    colours, regions = (rng.permutation(list(each)).tolist() for each in (COLOURS, REGIONS))
    radii, guesses = rng.integers(54, 67, len(CORNERS)).tolist(), rng.integers(2, size=len(LOOKS)).tolist()
    names = list(dict.fromkeys(re.findall(rf"\b({'|'.join(CORNERS)})\b", text)))
    colour = _chosen(names, dict(re.findall(rf"The (\w+) is ({'|'.join(COLOURS)})\b", text)), colours)
    region = _chosen(names, dict(re.findall(r"The (\w+) is in the ([a-z ]+) part", text)), regions)
    looks = [
        next((which for which, look in enumerate(pair) if look.removesuffix(".") in text), guess)
        for pair, guess in zip(LOOKS.values(), guesses, strict=True)
    ]
    shapes = (Shape(name, colour[name], region[name], radii[at]) for at, name in enumerate(names))
    return Scene("", tuple(shapes), tuple(looks))


def _masks(image: Image) -> dict[str, Mask]:
    """Return the pixels of each colour that the picture has, in bright or dim light."""
    pixels, masks = np.asarray(image.convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF, {}
    for colour, code in COLOURS.items():
        bright, dim = (
            int.from_bytes(bytes(round(light * level) for level in ImageColor.getrgb(code)), "little")
            for light in (1, DIMMED)
        )
        if np.count_nonzero(mask := (pixels == bright) | (pixels == dim)) >= _LEAST_PIXELS:
            masks[colour] = mask
    return masks


def _name_of(inside: Mask) -> str:
    """Name a shape by how it fills its box. Only a star has a gap at the middle of its foot."""
    height, width = inside.shape
    if not inside[int(0.93 * height), width // 2]:
        return "star"
    if inside.mean() > 0.94:
        return "square"
    return "circle" if inside.mean() > 0.68 else "triangle"


def _boxes(image: Image) -> dict[str, Box]:
    found: dict[str, Box] = {}
    for mask in _masks(image).values():
        (left, right), (top, bottom) = (np.flatnonzero(mask.any(axis))[[0, -1]].tolist() for axis in (0, 1))
        found[_name_of(mask[top : bottom + 1, left : right + 1])] = (left, top, right + 1, bottom + 1)
    return found


def _looks(image: Image) -> list[str]:
    pixels = np.asarray(image)
    edge = pixels[:, -1, 0]
    striped, dim, blocky = np.ptp(edge) > 0, edge.max() < 128, (pixels[::8, ::8] == pixels[7::8, 7::8]).all()
    return [pair[int(which)] for pair, which in zip(LOOKS.values(), (striped, dim, blocky), strict=True)]


def _is_placed(boxes: dict[str, Box], first: str, side: str, second: str) -> bool:
    if first not in boxes or second not in boxes:
        return False
    axis, sign = _SIDES[side]
    own, other = ((boxes[name][axis] + boxes[name][axis + 2]) / 2 for name in (first, second))
    return sign * (own - other) > _APART * SIZE[axis]


class ExactJudge:
    """A detector and a judge that read a rendered scene's pixels. It never sees the answer key."""

    def detect(self, image: Image, names: Sequence[str]) -> list[Box | None]:
        boxes = _boxes(image)
        return [boxes.get(name) for name in names]

    def ask(self, image: Any, questions: Sequence[str], max_tokens: int) -> list[str]:
        """Answer the questions about one view: a shape's crop, the outlined picture, or the plain one."""
        statements = [question.split('"')[1] for question in questions]
        relations = [re.fullmatch(rf"The (\w+) is ({'|'.join(_SIDES)}) the (\w+)\.", s) for s in statements]
        if image.size != SIZE:
            masks = _masks(image)
            colour = max(masks, key=lambda name: np.count_nonzero(masks[name]))
            answers = [each.removeprefix("color:") == colour for each in statements]
        elif all(relations):
            boxes = _boxes(image)
            answers = [_is_placed(boxes, *each.groups()) for each in relations if each]
        else:
            looks = _looks(image)
            answers = [each in looks for each in statements]
        return ["Yes" if answer else "No" for answer in answers]
