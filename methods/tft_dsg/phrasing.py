"""The generator's sentences. Held-out ones share no frame and no relation's phrase with training's."""

from typing import NamedTuple

import numpy as np


class Phrasing(NamedTuple):
    frames: tuple[str, ...]
    links: tuple[str, ...]
    colours: tuple[str, ...]
    relations: dict[str, tuple[str, ...]]

    def sentence(
        self, rng: np.random.Generator, name: str, *, colour: str = "", relation: str = "", anchor: str = ""
    ) -> str:
        def any_of(choices: tuple[str, ...]) -> str:
            return choices[rng.integers(len(choices))]

        thing = any_of(self.colours).format(colour=colour, name=name) if colour else name
        if relation:
            thing = f"{name}{any_of(self.links)} {any_of(self.relations[relation])} the {anchor}"
        return any_of(self.frames).format(thing)


TRAINING = Phrasing(
    (
        "the {}",
        "find the {}",
        "it is the {}.",
        "please pick the {}",
        "i am looking for the {}.",
        "in this room, choose the {}",
        "the {} is what i want",
        "go to the {} and stop.",
    ),
    ("", " that is", " standing"),
    ("{colour} {name}", "{name} that is {colour}", "{name} painted {colour}"),
    {
        "left": ("left of", "to the left of", "on the left side of"),
        "right": ("right of", "to the right of", "on the right side of"),
        "front": ("in front of", "to the front of", "on the front side of"),
        "behind": ("behind", "to the back of", "on the rear side of"),
        "nearest": ("nearest to", "closest to", "near"),
        "farthest": ("farthest from", "furthest away from", "far from"),
        "two metres": ("two metres from", "about two metres away from", "at two metres from"),
        "three metres": ("three metres from", "about three metres away from", "at three metres from"),
    },
)
HELD_OUT = Phrasing(
    ("select the {}", "can you show me the {}?", "the {} is the one to fetch.", "we need the {} now"),
    (" which is", " located"),
    ("{colour} coloured {name}", "{name} which is {colour}"),
    {
        "left": ("on the left of", "at the left hand of"),
        "right": ("on the right of", "at the right hand of"),
        "front": ("at the front of", "out in front of"),
        "behind": ("at the back of", "somewhere behind"),
        "nearest": ("closer than the rest to", "at the nearest spot to"),
        "farthest": ("farther than the rest from", "most distant from"),
        "two metres": ("roughly two metres from", "some two metres off"),
        "three metres": ("roughly three metres from", "some three metres off"),
    },
)
