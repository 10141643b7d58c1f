"""Generates furnished rooms, and sentences that each fit exactly one piece.

A room has three pieces each of two classes, and one each of three more. Left is −x and front is −y, as for
someone who looks along y.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from hwbed.methods.tft_dsg import furniture
from hwbed.methods.tft_dsg.phrasing import Phrasing
from hwbed.methods.tft_dsg.scans import Reals, Reference, Scan, box_of

COLOURS = {
    "red": (0.8, 0.15, 0.15),
    "green": (0.15, 0.65, 0.2),
    "blue": (0.15, 0.25, 0.85),
    "yellow": (0.9, 0.85, 0.15),
    "white": (0.92, 0.92, 0.92),
    "black": (0.1, 0.1, 0.1),
}
GIVEN_DISTANCE = "given distance"
KINDS = {"shape": 0.1, "colour": 0.2, "direction": 0.25, "near or far": 0.25, GIVEN_DISTANCE: 0.2}
"""How often each is drawn, if the room allows it."""
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "front": (0, -1), "behind": (0, 1)}
DISTANCES_M = {"two metres": 2, "three metres": 3}
_ABOUT_M = 0.4
"""A piece is at a given distance if it is off by less than this."""
_SIDE_M = 6.0
_MARGIN_M = 0.3
_TOUCHING = 0.15
_NOISE_M = 0.005


@dataclass(frozen=True)
class Room:
    scan: Scan
    colours: list[str]
    """Of the pieces, which are the scan's first objects. The floor and the walls follow."""


def _pushed(piece: Reals, against: Reals, rng: np.random.Generator) -> Reals:
    """Slide a piece towards another, from a random side, until they touch."""
    angle = 2 * np.pi * rng.random()
    way = np.array([np.cos(angle), np.sin(angle), 0])
    piece, tree = piece + against.mean(0) * [1, 1, 0] + 1.5 * way, KDTree(against)
    for _ in range(8):
        if (gap := float(np.min(tree.query(piece[:: len(piece) // 100 + 1])[0]))) < 0.05:
            break
        piece = piece - way * (gap - 0.02)
    return np.asarray(piece)


def _arranged(pieces: list[Reals], rng: np.random.Generator) -> list[Reals]:
    placed: list[Reals] = []
    spots = np.empty((0, 2))
    for piece in pieces:
        while True:
            other = int(rng.integers(len(placed))) if placed and rng.random() < _TOUCHING else None
            if other is None:
                moved = piece + np.append(rng.uniform(-_SIDE_M / 2, _SIDE_M / 2, 2), 0)
            else:
                moved = _pushed(piece, placed[other], rng)
            spot = moved.mean(0)[:2]
            clear = np.hypot(*(spots - spot).T) > 1.1
            if other is not None:
                clear[other] = np.hypot(*(spots[other] - spot)) > 0.35
            if clear.all() and abs(moved[:, :2]).max() < _SIDE_M / 2:
                break
        placed.append(moved)
        spots = np.vstack([spots, spot])
    return placed


def room(points: int, rng: np.random.Generator) -> Room:
    """Two thirds of the points lie on the furniture."""
    classes = rng.permutation(furniture.CLASSES)
    names = [str(name) for name in rng.permutation(np.repeat(classes[:5], [3, 3, 1, 1, 1]))]
    areas = np.array([furniture.area_of(name) for name in names])
    counts = (2 / 3 * points * areas / areas.sum()).astype(int)
    parts = _arranged([furniture.piece(*each, rng) for each in zip(names, counts, strict=True)], rng)
    rest = points - int(counts.sum())
    parts += [furniture.floor(_SIDE_M, rest // 2, rng), furniture.walls(_SIDE_M, rest - rest // 2, rng)]
    colours = [str(name) for name in rng.choice(list(COLOURS), len(names))]
    paints = np.array([*(COLOURS[name] for name in colours), (0.5, 0.4, 0.3), (0.75, 0.72, 0.65)])
    owner = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    order = rng.permutation(points)  # A point's number must not give its object away.
    owner, cloud = owner[order], np.vstack(parts)[order] + rng.normal(0, _NOISE_M, (points, 3))
    light = 0.85 + 0.15 * np.sin(cloud @ rng.normal(0, 1, 3))[:, None]
    rgb = (paints + rng.normal(0, 0.04, paints.shape))[owner] * light + rng.normal(0, 0.02, (points, 3))
    labels = {str(at): name for at, name in enumerate([*names, "floor", "wall"])}
    objects = {name: owner == int(name) for name in labels}
    return Room(Scan(cloud, (255 * rgb.clip(0, 1)).astype(np.uint8), objects=objects, labels=labels), colours)


def _facts(room: Room) -> dict[str, list[tuple[int, str, int | None]]]:
    """Return, by kind, each target with the colour or relation that singles it out, and the anchor."""
    scan = room.scan
    ids = [str(at) for at in range(len(room.colours))]
    names = np.array([scan.labels[name] for name in ids])
    centres = np.array([box_of(scan.points[scan.objects[name]]).mean(0)[:2] for name in ids])
    groups = [np.flatnonzero(names == name) for name in dict.fromkeys(names)]
    alone = [int(group[0]) for group in groups if len(group) == 1]
    facts: dict[str, list[tuple[int, str, int | None]]] = {kind: [] for kind in KINDS}
    facts["shape"] = [(at, "", None) for at in alone]
    for group in (group for group in groups if len(group) > 1):
        colours = [room.colours[at] for at in group]
        unique = [at for at in group if colours.count(room.colours[at]) == 1]
        facts["colour"] += [(int(at), room.colours[at], None) for at in unique]
        for anchor in alone:
            delta = centres[group] - centres[anchor]
            for relation, way in DIRECTIONS.items():
                along = delta @ way
                if along.max() > _MARGIN_M and np.sort(along)[-2] < 0:
                    facts["direction"].append((group[along.argmax()], relation, anchor))
            for relation, sign in (("nearest", -1), ("farthest", 1)):
                merit = sign * np.hypot(*delta.T)
                if merit.max() - np.sort(merit)[-2] > _MARGIN_M:
                    facts["near or far"].append((group[merit.argmax()], relation, anchor))
            for relation, metres in DISTANCES_M.items():
                misses = abs(np.hypot(*delta.T) - metres)
                best, second = np.sort(misses)[:2]
                if best < _ABOUT_M and second > _ABOUT_M + _MARGIN_M:
                    facts[GIVEN_DISTANCE].append((group[misses.argmin()], relation, anchor))
    return {kind: own for kind, own in facts.items() if own}


def describe(
    scene_id: str, room: Room, count: int, phrasing: Phrasing, rng: np.random.Generator
) -> list[Reference]:
    facts, labels, references = _facts(room), room.scan.labels, []
    odds = np.array([KINDS[kind] for kind in facts])
    for kind in map(str, rng.choice(list(facts), count, p=odds / odds.sum())):
        target, word, anchor = facts[kind][rng.integers(len(facts[kind]))]
        if anchor is None:
            text = phrasing.sentence(rng, labels[str(target)], colour=word)
        else:
            text = phrasing.sentence(rng, labels[str(target)], relation=word, anchor=labels[str(anchor)])
        anchors = () if anchor is None else (str(anchor),)
        references.append(Reference(scene_id, str(target), text, anchors, kind))
    return references
