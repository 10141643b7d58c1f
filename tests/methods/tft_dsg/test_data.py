"""The generator, the readers and the grouping. plyfile is the independent reader and writer."""

import ast
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from plyfile import PlyData, PlyElement
from scipy.spatial import KDTree

from hwbed.core.errors import InputError
from hwbed.methods import tft_dsg
from hwbed.methods.tft_dsg import generated, phrasing, rooms
from hwbed.methods.tft_dsg.options import Network
from hwbed.methods.tft_dsg.proposals import overlaps_of, proposals_of
from hwbed.methods.tft_dsg.scans import box_of

SCENE = "scene0707_01"
VERTEX = [(name, "f4") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue", "alpha")]
# The first two coincide and the last is in no face, so a reader that tidies the mesh renumbers them.
POINTS = [(1, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3), (4, 4, 4)]


def write_ply(path, **options):
    vertices = np.array([(*point, 51 * at, 0, 255, 255) for at, point in enumerate(POINTS)], VERTEX)
    faces = np.array([([3, 1, 2],), ([0, 2, 3],)], [("vertex_indices", "i4", 3)])
    PlyData([PlyElement.describe(vertices, "vertex"), PlyElement.describe(faces, "face")], **options).write(
        path
    )


@pytest.fixture
def scene(tmp_path):
    (folder := tmp_path / SCENE).mkdir()
    write_ply(folder / f"{SCENE}_vh_clean_2.ply")
    groups = [
        {"id": 0, "objectId": 0, "segments": [70, 5], "label": "office chair"},
        {"id": 1, "objectId": 12, "segments": [9], "label": " Bed"},
    ]
    (folder / f"{SCENE}.aggregation.json").write_text(json.dumps({"segGroups": groups}))
    (folder / f"{SCENE}_vh_clean_2.0.010000.segs.json").write_text('{"segIndices": [9, 70, 5, 9, 33]}')
    (folder / f"{SCENE}.txt").write_text(
        "axisAlignment = 0 -1 0 10 1 0 0 20 0 0 1 30 0 0 0 1\ncolorHeight = 968\n"
    )
    return folder


@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}])
def test_a_scannet_scene_is_aligned_and_keeps_its_order(scene, options):
    write_ply(scene / f"{SCENE}_vh_clean_2.ply", **options)
    scan = tft_dsg.read_scan(scene)
    np.testing.assert_array_equal(scan.points, [(10 - y, 20 + x, 30 + z) for x, y, z in POINTS])
    np.testing.assert_allclose(scan.colours, [(at / 5, 0, 1) for at in range(5)], atol=1e-6)
    assert {name: own.tolist() for name, own in scan.objects.items()} == {"0": [1, 2], "12": [0, 3]}
    assert scan.labels == {"0": "office chair", "12": "bed"}
    for raw in (tft_dsg.read_scan(scene, align=False), tft_dsg.read_scan(scene / f"{SCENE}_vh_clean_2.ply")):
        np.testing.assert_array_equal(raw.points, POINTS)


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        (".txt", lambda raw: raw[raw.index(b"color") :], "no axisAlignment"),
        (".txt", lambda raw: raw.replace(b" 30", b""), "16 numbers"),
        (".txt", lambda raw: raw.replace(b"-1", b"1"), "a rotation and a shift"),
        (".ply", lambda raw: raw[:-40], "damaged"),
        (".ply", lambda raw: b"solid cube", "not a PLY file"),
        (".ply", lambda raw: raw.replace(b"uchar red", b"uchar heat"), "red, green and blue"),
        ("segs.json", lambda raw: raw.replace(b", 33", b""), "4 segIndices, for 5 vertices"),
        ("segs.json", lambda raw: raw.replace(b"33", b"null"), "whole numbers"),
        ("aggregation.json", lambda raw: raw.replace(b"[9]", b"[8]"), "segment of object 12"),
        ("aggregation.json", lambda raw: raw.replace(b"12", b"0"), "two objects"),
    ],
)
def test_a_damaged_scene_names_its_file(scene, ending, change, message):
    [path] = scene.glob(f"*{ending}")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message) as caught:
        tft_dsg.read_scan(scene)
    assert caught.value.where == str(path)


def test_sentences_in_each_published_layout(tmp_path):
    path, text = tmp_path / "sentences", 'the "big" bed, on the left'
    record = {"scene_id": SCENE, "object_id": "12", "ann_id": "0", "description": text, "token": ["the"]}
    path.write_text(json.dumps([record, record | {"object_id": 12}], indent=4))
    assert tft_dsg.read_references(path) == [tft_dsg.Reference(SCENE, "12", text)] * 2
    table = pd.DataFrame(
        [{"assignmentid": 1, "utterance": text, "scan_id": SCENE, "target_id": 12.0, "tokens": ["a"]}]
    )
    table.to_csv(path)
    assert tft_dsg.read_references(path) == [tft_dsg.Reference(SCENE, "12", text)]
    table.assign(anchor_ids="[0, 3]", coarse_reference_type="between").to_csv(path, sep=";")
    assert tft_dsg.read_references(path) == [tft_dsg.Reference(SCENE, "12", text, ("0", "3"), "between")]
    for column, value in (("utterance", ""), ("target_id", "bed"), ("anchor_ids", "[bed]")):
        table.assign(**{column: value}).to_csv(path)
        with pytest.raises(InputError, match=f"line 2: {column}"):
            tft_dsg.read_references(path)


def test_written_scenes_read_back(tmp_path):
    tft_dsg.write_scenes(tmp_path, train=1, test=1, sentences=4, seed=3)
    made = list(generated.scenes(1, 1, 3000, 4, np.random.default_rng(3).spawn(2)[0], phrasing.HELD_OUT))
    name, scan, _ = made[1]
    read = tft_dsg.read_scan(tmp_path / "scans" / name)
    np.testing.assert_allclose(read.points, scan.points, atol=1e-5)
    assert read.labels == scan.labels
    assert all(np.array_equal(read.objects[each], scan.objects[each]) for each in scan.objects)
    stored = PlyData.read(tmp_path / "scans" / name / f"{name}_vh_clean_2.ply", mmap=False)["vertex"]
    np.testing.assert_allclose(stored["green"] / 255, scan.colours[:, 1], atol=1e-6)
    assert abs(stored["x"] - scan.points[:, 0]).max() > 0.5

    said = made[0][2] + made[1][2]
    assert tft_dsg.read_references(tmp_path / "sr3d.csv") == said
    plain = [tft_dsg.Reference(each.scene_id, each.object_id, each.text) for each in said]
    assert tft_dsg.read_references(tmp_path / "nr3d.csv") == plain
    assert tft_dsg.read_references(tmp_path / "ScanRefer_val.json") == plain[4:]
    assert json.loads((tmp_path / "ScanRefer_train.json").read_text())[0]["object_id"] == said[0].object_id
    assert ast.literal_eval(pd.read_csv(tmp_path / "nr3d.csv")["tokens"][0])[0] == said[0].text.split()[0]
    shutil.rmtree(tmp_path / "scans")
    with pytest.raises(InputError, match="not empty"):
        tft_dsg.write_scenes(tmp_path)


def test_each_sentence_fits_its_target_alone():
    rng, kinds = np.random.default_rng(0), set()
    for room in (rooms.room(2000, rng) for _ in range(6)):
        scan = room.scan
        at = {name: box_of(scan.points[own]).mean(0)[:2] for name, own in scan.objects.items()}
        for each in rooms.describe("", room, 20, phrasing.HELD_OUT, rng):
            words = set(each.text.rstrip(".?").split())
            fits = [name for name in scan.objects if scan.labels[name] == scan.labels[each.object_id]]
            for colour in words & set(rooms.COLOURS):
                fits = [name for name in fits if room.colours[int(name)] == colour]
            for anchor in each.anchor_ids:
                assert list(scan.labels.values()).count(scan.labels[anchor]) == 1
                x, y = np.transpose([at[name] - at[anchor] for name in fits])
                near, far = np.hypot(x, y) == np.hypot(x, y).min(), np.hypot(x, y) == np.hypot(x, y).max()
                tests = {"left": x < 0, "right": x > 0, "front": y < 0, "back": y > 0, "behind": y > 0}
                tests |= {"closer": near, "nearest": near, "farther": far, "distant": far}
                tests |= {"two": abs(np.hypot(x, y) - 2) < 0.7, "three": abs(np.hypot(x, y) - 3) < 0.7}
                [word] = words & set(tests)
                fits = list(np.array(fits)[tests[word]])
            assert fits == [each.object_id]
            kinds.add(each.kind)
    assert kinds == set(rooms.KINDS)


def test_held_out_phrasings_are_new():
    def phrases(words):
        return {*words.frames, *words.links, *words.colours}.union(*words.relations.values())

    assert not phrases(phrasing.TRAINING) & phrases(phrasing.HELD_OUT)


def test_touching_objects_are_told_apart_in_50000_points():
    room = rooms.room(50_000, np.random.default_rng(1))
    scan, pieces = room.scan, [room.scan.points[room.scan.objects[str(at)]] for at in range(9)]
    touching = [
        (a, b)
        for a in range(9)
        for b in range(a)
        if KDTree(pieces[a]).query(pieces[b], distance_upper_bound=0.05)[0].min() < 0.05
    ]
    assert touching and all(room.colours[a] != room.colours[b] for a, b in touching)
    found = proposals_of(tft_dsg.Scan(scan.points, scan.colours), Network())
    overlaps = overlaps_of(scan, found)
    assert min(overlaps.masks[str(at)].max() for at in range(9)) > 0.8
    best, true = set(found.members[overlaps.masks["0"].argmax()]), set(scan.objects["0"])
    assert overlaps.masks["0"].max() == pytest.approx(len(best & true) / len(best | true))


@pytest.mark.parametrize(
    "points", [np.zeros((1, 3)), np.zeros((50, 3)), np.mgrid[:4:0.1, :4:0.1, :1].reshape(3, -1).T]
)
def test_a_cloud_with_nothing_in_it_is_its_own_proposal(points):
    [only] = proposals_of(tft_dsg.Scan(points, 0 * points), Network()).members
    assert len(only) == len(points)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"points": np.full((4, 3), np.nan)}, "NaN"),
        ({"points": np.zeros((3, 4))}, r"\[n, 3\]"),
        ({"points": np.zeros((5, 3))}, "5 points and 4 colours"),
        ({"points": 3000 * np.eye(4, 3)}, "in metres"),
        ({"colours": np.full((4, 3), 200.0)}, "floats from 0 to 1"),
        ({"objects": {"a": [0]}}, "no class"),
        ({"proposals": [[4]]}, "indices of points below 4"),
        ({"proposals": [[0, 1, 1, 0]]}, "as booleans"),
    ],
)
def test_bad_scans(changes, message):
    with pytest.raises(InputError, match=message):
        proposals_of(tft_dsg.Scan(**{"points": np.eye(4, 3), "colours": np.eye(4, 3)} | changes), Network())
