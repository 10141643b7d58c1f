"""Rendered scenes of shapes, and prompts for them with planted errors. Every answer is known."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from PIL import Image, ImageDraw

from hwbed.methods.detailmaster.boxes import Box, as_box, position_text
from hwbed.methods.detailmaster.items import Item, items_of
from hwbed.methods.detailmaster.records import Record

SIZE = (512, 416)  # Not square, so that mixing up the two sides shows.
CORNERS = {"circle": 60, "square": 4, "triangle": 3, "star": 10}
COLOURS = {"red": "#e01818", "green": "#14a028", "blue": "#1840e8", "yellow": "#f5d400", "purple": "#8c20c0"}
_CENTRES = {
    "upper": (0.5, 0.17),
    "lower": (0.5, 0.83),
    "left": (0.17, 0.5),
    "right": (0.83, 0.5),
    "middle": (0.5, 0.5),
    "upper left": (0.18, 0.18),
    "lower left": (0.18, 0.82),
    "upper right": (0.82, 0.18),
    "lower right": (0.82, 0.82),
}
# Each aspect of a scene is one of two, so a planted error is the other.
LOOKS = {
    "background": ("The background is plain, with no pattern.", "The background has horizontal stripes."),
    "light": ("The image is brightly lit.", "The image is dark and dimly lit."),
    "style": ("The style is a smooth vector drawing.", "The style is blocky pixel art."),
}
DIMMED = 0.8  # Any darker, and yellow would be olive.
_FAR, _APART = 0.4, 0.25


@dataclass(frozen=True)
class Shape:
    name: str
    colour: str
    region: str
    radius: int

    @property
    def centre(self) -> tuple[float, float]:
        return _CENTRES[self.region][0] * SIZE[0], _CENTRES[self.region][1] * SIZE[1]

    @property
    def outline(self) -> list[tuple[float, float]]:
        (x, y), corners = self.centre, CORNERS[self.name]
        points = []
        for at in range(corners):
            turn = 2 * math.pi * (at + 0.5 if self.name == "square" else at) / corners
            reach = self.radius * (0.42 if self.name == "star" and at % 2 else 1)
            points.append((x + reach * math.sin(turn), y - reach * math.cos(turn)))
        return points

    @property
    def box(self) -> Box:
        return as_box([*np.min(self.outline, axis=0), *np.max(self.outline, axis=0)])


@dataclass(frozen=True)
class Scene:
    name: str
    shapes: tuple[Shape, ...]
    looks: tuple[int, ...]
    """For each of `LOOKS`, which of its two."""

    def picture(self) -> Image.Image:
        striped, dim, blocky = self.looks
        image = Image.new("RGB", (2 * SIZE[0], 2 * SIZE[1]), "#383838" if dim else "white")
        draw = ImageDraw.Draw(image)
        for top in range(0, image.height, 96) if striped else ():
            draw.rectangle((0, top, image.width, top + 47), fill="#141414" if dim else "#c4c4c4")
        for shape in self.shapes:
            draw.polygon([(2 * x, 2 * y) for x, y in shape.outline], fill=COLOURS[shape.colour])
        if blocky:
            image = image.resize((SIZE[0] // 8, SIZE[1] // 8), Image.Resampling.NEAREST)
        image = image.resize(SIZE, Image.Resampling.BOX)
        return image.point(lambda level: round(DIMMED * level)) if dim else image

    @property
    def caption(self) -> str:
        names = [f"a {shape.name}" for shape in self.shapes]
        return f"{', '.join(names[:-1])} and {names[-1]}.".capitalize()

    def relations(self, *, reversed_: bool = False) -> Iterator[str]:
        for first, second in permutations(self.shapes, 2):
            for axis, words in enumerate((("to the left of", "to the right of"), ("above", "below"))):
                gap = _CENTRES[first.region][axis] - _CENTRES[second.region][axis]
                if abs(gap) > _APART:
                    yield f"The {first.name} is {words[(gap > 0) != reversed_]} the {second.name}."

    def record(self, *, located: int, relations: Sequence[str], missing: Collection[str] = ()) -> Record:
        """Describe the scene, with the places of the first `located` shapes."""
        looks = {kind: LOOKS[kind][which] for kind, which in zip(LOOKS, self.looks, strict=True)}
        placed = self.shapes[:located]
        sentences = [
            self.caption,
            *(f"There is also a {name}." for name in missing),
            *(f"The {shape.name} is {shape.colour}." for shape in self.shapes),
            *(f"The {shape.name} is in {position_text(shape.region).lower()}." for shape in placed),
            *looks.values(),
            *relations,
        ]
        # The benchmark writes attributes both ways. One such as "round" could be guessed from the name.
        described = [(shape.name, [shape.colour, f"color:{shape.colour}"]) for shape in self.shapes]
        described += [(name, []) for name in missing]
        return Record.model_validate(
            {
                "image_id": f"{self.name}.png",
                "ori_prompt": self.caption,
                "polished_prompt": " ".join(sentences),
                "character_attributes": [
                    {"main_character": name, "characteristics_list": texts, "cls": "object"}
                    for name, texts in described
                ],
                "character_locations": [
                    {"main_character": s.name, "bbox": map(round, s.box), "position": position_text(s.region)}
                    for s in placed
                ],
                "scene_attributes": [
                    {"scene_attribute": kind, "content": content}
                    for kind, content in (looks | {"spatial": list(relations)}).items()
                ],
                "dataset_target": "shapes",
            }
        )

    def faithful(self) -> Record:
        return self.record(located=len(self.shapes), relations=list(self.relations()))

    def truths(self) -> set[Item]:
        return set(items_of(self.faithful()))


def random_scenes(count: int, shapes: int, seed: int) -> list[Scene]:
    """Each of the two looks of an aspect is in half of the scenes."""
    rng = np.random.default_rng(seed)
    looks = np.transpose([rng.permutation(count) % 2 for _ in LOOKS]).tolist()
    scenes = []
    for index in range(count):
        names, colours, regions = (rng.permutation(list(of)).tolist() for of in (CORNERS, COLOURS, _CENTRES))
        made = [Shape(names[at], colours[at], regions[at], int(rng.integers(54, 67))) for at in range(shapes)]
        scenes.append(Scene(f"{seed}-{index}", tuple(made), tuple(looks[index])))
    return scenes


def _altered(scene: Scene, rng: np.random.Generator, *, swap: bool) -> Scene:
    """Return a scene that differs in every statement. False words are drawn from the true ones' lists."""
    shapes = []
    for at, shape in enumerate(scene.shapes):
        others = [each for each in COLOURS if each != shape.colour]
        colours = [scene.shapes[at - 1].colour] if swap else others
        regions = [name for name, to in _CENTRES.items() if math.dist(to, _CENTRES[shape.region]) > _FAR]
        colour, region = (str(rng.choice(each)) for each in (colours, regions))
        shapes.append(replace(shape, colour=colour, region=region))
    return Scene(scene.name, tuple(shapes), tuple(1 - which for which in scene.looks))


def prompts_for(scene: Scene, rng: np.random.Generator) -> list[Record]:
    """Return a true prompt, two that are wrong in every detail, and one that names shapes left out.

    A judge's cost is in the views that it reads, so these share theirs: one shape has a location, and
    those left out have no details.
    """
    reversed_ = list(scene.relations(reversed_=True))
    missing = [name for name in CORNERS if name not in {shape.name for shape in scene.shapes}]
    return [
        scene.record(located=1, relations=list(scene.relations())),
        *(_altered(scene, rng, swap=swap).record(located=1, relations=reversed_) for swap in (True, False)),
        scene.record(located=0, relations=[], missing=missing),
    ]
