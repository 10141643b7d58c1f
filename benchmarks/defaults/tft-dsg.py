"""The default `Grounder` on two generated tasks unlike its own rooms, beside one with neither module.

Neither task is real: both are made of trimesh's solids. One is a table top, 0.8 m across. The other is a
store room that lies askew to the axes, with textured things that stand against its walls.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import trimesh
from scipy.spatial.transform import Rotation

from hwbed.methods import tft_dsg

SOLIDS = {
    "box": trimesh.creation.box((1, 0.7, 0.8)),
    "can": trimesh.creation.cylinder(0.35, 1.2),
    "cone": trimesh.creation.cone(0.5, 1.2),
    "ring": trimesh.creation.torus(0.4, 0.15),
}
PAINTS = {
    "orange": (0.9, 0.5, 0.1),
    "purple": (0.5, 0.2, 0.7),
    "brown": (0.4, 0.25, 0.1),
    "pink": (1, 0.6, 0.7),
}
THINGS, TRAIN, TEST = 6, 200, 50
ARMS: dict[str, dict[str, Any]] = {"default": {}, "neither module": {"tuning": "none", "relations": "none"}}
UNSCALED = {"lengths as given": {"scale": 1}}  # In a room, that is the default.

Parts = tuple[list[np.ndarray], np.ndarray, float]
"""Each thing's points, the surroundings' points, and the spread of a surface's colour."""


def solid(name: str, size: float, rng: np.random.Generator) -> np.ndarray:
    points = trimesh.sample.sample_surface(SOLIDS[name], 400, seed=int(rng.integers(2**31)))[0]
    points = points * size * rng.uniform(0.85, 1.15)
    return np.asarray(points - [0, 0, points[:, 2].min()])


def table_top(names: list[str], rng: np.random.Generator) -> Parts:
    spots = (np.column_stack(np.divmod(rng.permutation(16), 4)) - 1.5) * 0.2 + rng.uniform(
        -0.02, 0.02, (16, 2)
    )
    things = [solid(name, 0.09, rng) + np.append(spot, 0) for name, spot in zip(names, spots, strict=False)]
    return things, rng.uniform(-0.4, 0.4, (2000, 3)) * [1, 1, 0], 0.01


def store_room(names: list[str], rng: np.random.Generator) -> Parts:
    things = []
    for name, place in zip(names, rng.permutation(12), strict=False):
        points = solid(name, 0.6, rng)
        points += [2 - points[:, 0].max(), 1.1 * (place % 3 - 1), 0]
        things.append(Rotation.from_rotvec([0, 0, np.pi / 2 * (place // 3)]).apply(points))
    shell = trimesh.creation.box(bounds=[[-2, -2, 0], [2, 2, 2.4]])
    walls = trimesh.sample.sample_surface(shell, 8000, seed=int(rng.integers(2**31)))[0]
    askew = Rotation.from_rotvec([0, 0, rng.uniform(0, 2 * np.pi)])
    return [askew.apply(each) for each in things], askew.apply(walls), 0.08


def sentences(names: list[str], paints: list[str], centres: np.ndarray) -> Iterator[tuple[int, str]]:
    looks = list(zip(paints, names, strict=True))
    unique = [at for at, look in enumerate(looks) if looks.count(look) == 1]
    for at in unique:
        yield at, f"hand me the {paints[at]} {names[at]}"
    for name in dict.fromkeys(names):
        alike = [at for at, each in enumerate(names) if each == name]
        anchors = [at for at, each in enumerate(names) if names.count(each) == 1]
        if len(alike) > 1 and anchors:
            distances = np.linalg.norm(centres[alike] - centres[anchors[0]], axis=1)
            yield alike[distances.argmin()], f"hand me the {name} next to the {names[anchors[0]]}"


def scenes(
    build: Callable[[list[str], np.random.Generator], Parts],
) -> tuple[dict[str, tft_dsg.Scan], list[tft_dsg.Reference]]:
    rng, scans, references = np.random.default_rng(0), {}, []
    for scene in map(str, range(TRAIN + TEST)):
        names, paints = (rng.choice(list(each), THINGS).tolist() for each in (SOLIDS, PAINTS))
        things, around, texture = build(names, rng)
        owner = np.repeat(np.arange(THINGS + 1), [*map(len, things), len(around)])
        points = np.vstack([*things, around])
        colours = np.array([*(PAINTS[each] for each in paints), (0.7, 0.7, 0.7)])[owner]
        scans[scene] = tft_dsg.Scan(
            points + rng.normal(0, 0.001 * np.ptp(points[:, 0]), points.shape),
            (colours + rng.normal(0, texture, colours.shape)).clip(0, 1),
            objects={str(at): owner == at for at in range(THINGS)},
            labels={str(at): name for at, name in enumerate(names)},
        )
        said = sentences(names, paints, np.array([each.mean(0) for each in things]))
        references += [tft_dsg.Reference(scene, str(at), text) for at, text in said]
    return scans, references


def main() -> None:
    encoder, rows = tft_dsg.TextEncoder(), []
    for build, arms in ((table_top, ARMS | UNSCALED), (store_room, ARMS)):
        scans, references = scenes(build)
        train = [each for each in references if int(each.scene_id) < TRAIN]
        for arm, design in arms.items():
            model = tft_dsg.Grounder(encoder, **design)
            model.fit(scans, train)
            answers = model.evaluate(scans, references[len(train) :])
            shares = 100 * (answers[["box_iou", "best_box_iou"]] >= 0.5).mean()
            scores = {"Acc@0.5": shares["box_iou"], "recall": shares["best_box_iou"]}
            rows.append({"task": build.__name__, "arm": arm, "sentences": len(answers)} | scores)
    print(f"One seed, measured. A guess among the things scores {100 / THINGS:.1f}.")
    print(pd.DataFrame(rows).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
