"""A generated data set, in memory or written as ScanNet, ScanRefer, Nr3D and Sr3D store theirs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.staging import replace_bytes, replace_text
from hwbed.methods.tft_dsg import phrasing, rooms, scannet
from hwbed.methods.tft_dsg.options import LEAST_POINTS
from hwbed.methods.tft_dsg.scans import Reference, Scan


def scenes(
    train: int,
    test: int,
    points: int,
    sentences: int,
    rng: np.random.Generator,
    test_phrasing: phrasing.Phrasing = phrasing.TRAINING,
) -> Iterator[tuple[str, Scan, list[Reference]]]:
    """Yield each scene with its sentences. The last `test` scenes have `test_phrasing`."""
    for at in range(train + test):
        name, room = f"scene{at:04}_00", rooms.room(points, rng)
        words = phrasing.TRAINING if at < train else test_phrasing
        yield name, room.scan, rooms.describe(name, room, sentences, words, rng)


def _write_scan(folder: Path, scan: Scan, rng: np.random.Generator) -> None:
    """As in ScanNet, the stored points are askew until the alignment is applied."""
    import trimesh

    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}.") from error
    matrix = trimesh.transformations.rotation_matrix(2 * np.pi * rng.random(), [0, 0, 1])
    matrix[:3, 3] = rng.uniform(-3, 3, 3)
    askew = (scan.points - matrix[:3, 3]) @ matrix[:3, :3]
    cloud = trimesh.PointCloud(askew, (255 * scan.colours).round().astype(np.uint8))
    segments, groups = np.zeros(len(askew), dtype=int), []
    for name, own in scan.objects.items():
        for half in np.array_split(own[scan.points[own, 2].argsort()], 2):
            segments[half] = half[0]  # A segment is named after one of its vertices.
        parts = np.unique(segments[own]).tolist()
        groups.append({"id": int(name), "objectId": int(name), "segments": parts, "label": scan.labels[name]})
    replace_bytes(scannet.file_of(folder, scannet.CLOUD), cloud.export(file_type="ply"))
    segmentation = {"sceneId": folder.name, "segIndices": segments.tolist()}
    aggregation = {"sceneId": f"scannet.{folder.name}", "segGroups": groups}
    alignment = " ".join(f"{value:.9f}" for value in matrix.flat)
    replace_text(scannet.file_of(folder, scannet.SEGMENTS), json.dumps(segmentation))
    replace_text(scannet.file_of(folder, scannet.AGGREGATION), json.dumps(aggregation))
    replace_text(scannet.file_of(folder, scannet.FACTS), f"axisAlignment = {alignment}\n")


def _records(scan: Scan, references: list[Reference]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each as ScanRefer has it, and as Sr3D does."""
    for at, each in enumerate(references):
        label, tokens = scan.labels[each.object_id], re.findall(r"\w+|\S", each.text)
        others = [name for name, own in scan.labels.items() if own == label and name != each.object_id]
        scanrefer = {
            "scene_id": each.scene_id,
            "object_id": each.object_id,
            "object_name": label,
            "ann_id": str(sum(earlier.object_id == each.object_id for earlier in references[:at])),
            "description": each.text,
            "token": tokens,
        }
        sr3d = {
            "scan_id": each.scene_id,
            "target_id": each.object_id,
            "utterance": each.text,
            "tokens": tokens,
            "instance_type": label,
            "stimulus_id": "-".join([each.scene_id, label, str(len(others) + 1), each.object_id, *others]),
            "coarse_reference_type": each.kind,
            "anchor_ids": [int(name) for name in each.anchor_ids],
            "distractor_ids": [int(name) for name in others],
        }
        yield scanrefer, sr3d


def write_scenes(
    folder: str | Path,
    *,
    train: int = 400,
    test: int = 100,
    points: int = 3000,
    sentences: int = 10,
    seed: int = 0,
) -> None:
    """Fill a new or empty folder with generated rooms, and `sentences` about each.

    It gets scans/, ScanRefer_train.json, ScanRefer_val.json, nr3d.csv, sr3d.csv and scannetv2_val.txt.
    The `test` rooms have held-out phrasings.
    """
    for name, count in (("train", train), ("test", test), ("sentences", sentences)):
        require_count(name, count)
    require_count("points", points, least=LEAST_POINTS)
    require_count("seed", seed, least=0)
    require_packages("writing PLY files needs one more package", "trimesh")
    folder = Path(folder)
    if folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Name a new folder.")
    rng, skews = np.random.default_rng(seed).spawn(2)
    records: dict[str, list[tuple[dict[str, Any], dict[str, Any]]]] = {"train": [], "val": []}
    for at, (name, scan, said) in enumerate(scenes(train, test, points, sentences, rng, phrasing.HELD_OUT)):
        _write_scan(folder / "scans" / name, scan, skews)
        records["train" if at < train else "val"] += _records(scan, said)
    for part, own in records.items():
        replace_text(folder / f"ScanRefer_{part}.json", json.dumps([first for first, _ in own], indent=1))
    table = pd.DataFrame([second for own in records.values() for _, second in own])
    replace_text(folder / "sr3d.csv", table.to_csv(index=False, lineterminator="\n"))
    replace_text(folder / "nr3d.csv", table.loc[:, :"stimulus_id"].to_csv(index=False, lineterminator="\n"))
    held_out = dict.fromkeys(first["scene_id"] for first, _ in records["val"])
    replace_text(folder / "scannetv2_val.txt", "".join(f"{name}\n" for name in held_out))
