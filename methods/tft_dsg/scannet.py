"""Reads ScanNet's scenes, and the sentences of ScanRefer, Nr3D and Sr3D."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.documents import read_json
from hwbed.core.io.files import read_text, unreadable
from hwbed.core.io.tables.reader import Layout, read_table, value_text
from hwbed.methods.tft_dsg.scans import Indices, Reals, Reference, Scan

CLOUD, SEGMENTS = "_vh_clean_2.ply", "_vh_clean_2.0.010000.segs.json"
AGGREGATION, FACTS = ".aggregation.json", ".txt"
_LAYOUTS = (
    Layout("ScanRefer", ("scene_id", "object_id", "description")),
    Layout("Nr3D or Sr3D", ("scan_id", "target_id", "utterance"), ("anchor_ids", "coarse_reference_type")),
)


def file_of(folder: Path, ending: str) -> Path:
    return folder / f"{folder.absolute().name}{ending}"


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _cloud(path: Path) -> Scan:
    require_packages("reading PLY files needs one more package", "trimesh")
    from trimesh.exchange.ply import load_ply

    try:
        with path.open("rb") as file:  # A mesh made from this would merge vertices, and so renumber them.
            loaded = load_ply(file, fix_texture=False, skip_materials=True, prefer_color="vertex")
        stored = loaded["metadata"]["_ply_raw"]["vertex"] if "vertices" in loaded else None
    except OSError as error:
        raise unreadable(path, error) from error
    except Exception as error:  # trimesh raises errors of many kinds for a damaged file.
        raise InputError(f"this is not a PLY file, or it is damaged ({error}).", where=str(path)) from error
    if stored is None or not {"red", "green", "blue"} <= set(stored["properties"]):
        raise InputError("it needs vertices with x, y, z, red, green and blue.", where=str(path))
    if (count := len(loaded["vertices"])) != stored["length"]:
        raise InputError(f"it is cut short, at {count:,} of {stored['length']:,} vertices.", where=str(path))
    try:
        return Scan(loaded["vertices"], loaded["vertex_colors"][:, :3])
    except InputError as error:
        raise InputError(error.message, where=str(path)) from error


def read_alignment(folder: Path) -> Reals:
    path = file_of(folder, FACTS)
    line = re.search(r"^\s*axisAlignment\s*=(.*)$", read_text(path), re.MULTILINE)
    if not line:
        problem = "there is no axisAlignment. To read the scan as it is, turn `align` off."
        raise InputError(problem, where=str(path))
    try:
        matrix = np.array(line[1].split(), dtype=float).reshape(4, 4)
    except ValueError as error:
        raise InputError("axisAlignment must be 16 numbers.", where=str(path)) from error
    turn = matrix[:3, :3]
    rigid = np.isfinite(matrix).all() and np.allclose(turn @ turn.T, np.eye(3), atol=0.01)
    if not rigid or np.linalg.det(turn) < 0 or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise InputError("axisAlignment must be a rotation and a shift, row by row.", where=str(path))
    return matrix


def _whole_numbers(values: Any, name: str, path: Path) -> NDArray[np.int64]:
    if not isinstance(values, list) or not set(map(type, values)) <= {int}:
        raise InputError(f"{name} must be a list of whole numbers.", where=str(path))
    return np.array(values, dtype=np.int64)


def read_groups(folder: Path) -> dict[str, tuple[str, NDArray[np.int64]]]:
    """Return each object's class and segments. Objects may share segments, as in ScanNet's scene0217_00."""
    path, found = file_of(folder, AGGREGATION), {}
    groups = read_json(path, lines=False).data.get("segGroups")
    if not isinstance(groups, list):
        raise InputError("there is no list of segGroups.", where=str(path))
    for at, group in enumerate(groups):
        name = str(group.get("objectId")) if isinstance(group, dict) else ""
        if not name.isdecimal() or not isinstance(group.get("label"), str) or not group["label"].strip():
            raise InputError(f"segGroups[{at}] needs a whole objectId and a label.", where=str(path))
        if name in found:
            raise InputError(f"there are two objects with the objectId {name}.", where=str(path))
        label = unicodedata.normalize("NFKC", _tidy(group["label"])).casefold().rstrip(".")
        found[name] = label, _whole_numbers(group.get("segments"), f"segGroups[{at}].segments", path)
    return found


def _objects(folder: Path, count: int) -> tuple[dict[str, Indices], dict[str, str]]:
    path, groups = file_of(folder, SEGMENTS), read_groups(folder)
    segments = _whole_numbers(read_json(path, lines=False).data.get("segIndices"), "segIndices", path)
    if len(segments) != count:
        raise InputError(f"it has {len(segments):,} segIndices, for {count:,} vertices.", where=str(path))
    objects = {name: np.flatnonzero(np.isin(segments, own)) for name, (_, own) in groups.items()}
    for name, members in objects.items():
        if not len(members):
            where = str(file_of(folder, AGGREGATION))
            raise InputError(f"no vertex is in a segment of object {name}.", where=where)
    return objects, {name: label for name, (label, _) in groups.items()}


def read_scan(path: str | Path, *, align: bool = True) -> Scan:
    """Read a ScanNet scene's folder, with its objects if it has an aggregation. Or read any one PLY file.

    A folder's points are moved by its axis alignment, unless `align` is off. A file's never are.
    """
    path = Path(path)
    if not path.is_dir():
        return _cloud(path)
    matrix = read_alignment(path) if align else np.eye(4)
    cloud = _cloud(file_of(path, CLOUD))
    objects, labels = _objects(path, len(cloud.points)) if file_of(path, AGGREGATION).exists() else ({}, {})
    points = cloud.points @ matrix[:3, :3].T + matrix[:3, 3]
    return Scan(points, cloud.colours, objects=objects, labels=labels)


def read_references(path: str | Path) -> list[Reference]:
    """Read every row of ScanRefer's JSON, or of Nr3D's or Sr3D's CSV. Object ids become strings."""
    table = read_table(Path(path), _LAYOUTS)
    scene, target, text = table.layout.required
    columns = {name: [_tidy(value_text(value)) for value in values] for name, values in table.columns.items()}
    for name in (scene, text):
        if "" in columns[name]:
            raise table.error(name, columns[name].index(""), "is empty.")
    blank = [""] * len(table.lines)
    anchors = [re.findall(r"[^\s,;\[\]'\"]+", value) for value in columns.get("anchor_ids", blank)]
    for row, own in enumerate(anchors):
        if not all(map(str.isdecimal, own)):
            raise table.error("anchor_ids", row, f"must be like [3, 7]; got {columns['anchor_ids'][row]}.")
    kinds, targets = columns.get("coarse_reference_type", blank), map(str, table.counts(target))
    rows = zip(columns[scene], targets, columns[text], map(tuple, anchors), kinds, strict=True)
    return [Reference(*row) for row in rows]
