"""The study's scans and sentences, split so that no room is in both training and test."""

import math
from dataclasses import dataclass

import numpy as np

from hwbed.core.errors import InputError, about
from hwbed.core.io.files import read_text
from hwbed.core.study import Context
from hwbed.methods.tft_dsg import generated, scannet
from hwbed.methods.tft_dsg.scans import Reference, Scan, require_objects
from hwbed.methods.tft_dsg.study.settings import Data, TftDsg


@dataclass(frozen=True)
class Corpus:
    scans: dict[str, Scan]
    train: list[Reference]
    test: list[Reference]

    def train_of(self, share: float) -> list[Reference]:
        """Return the sentences about this share of the training scenes."""
        scenes = list(dict.fromkeys(each.scene_id for each in self.train))
        kept = set(scenes[: math.ceil(share * len(scenes))])
        return [each for each in self.train if each.scene_id in kept]


def _room(scene_id: str) -> str:
    """ScanNet's scene0001_00 and scene0001_01 are scans of one room."""
    stem, _, number = scene_id.rpartition("_")
    return stem if number.isdecimal() and stem.startswith("scene") and stem[5:].isdecimal() else scene_id


def _split(data: Data, context: Context) -> tuple[list[Reference], list[Reference]]:
    train = scannet.read_references(context.path(data.train))
    if data.test:
        test = scannet.read_references(context.path(data.test))
    else:
        if data.test_scenes:
            listed = set(read_text(context.path(data.test_scenes)).split())
        else:
            rooms = context.rng("held out").permutation(sorted({_room(each.scene_id) for each in train}))
            drawn = set(rooms[: int(np.ceil(data.held_out * len(rooms)))])
            listed = {each.scene_id for each in train if _room(each.scene_id) in drawn}
        test = [each for each in train if each.scene_id in listed]
        train = [each for each in train if each.scene_id not in listed]
    if not train or not test:
        raise InputError(f"the split leaves {len(train):,} sentences to train on, and {len(test):,} to test.")
    if both := {_room(each.scene_id) for each in train} & {_room(each.scene_id) for each in test}:
        problem = f"{min(both)} is in both training and test ({len(both):,} in all)."
        raise InputError(f"{problem} Keep rooms apart.")
    return train, test


def require_usable(data: Data) -> list[Reference]:
    """Check the sentences, and each scene's small files. The clouds are read before any training."""
    with about("data"):
        references = [each for part in _split(data, Context()) for each in part]
        groups = {}
        for name in dict.fromkeys(each.scene_id for each in references):
            for ending in (scannet.CLOUD, scannet.SEGMENTS, scannet.AGGREGATION):
                if not (path := scannet.file_of(data.scans / name, ending)).is_file():
                    raise InputError(f"the sentences are about {name}, and {path} is missing.")
            groups[name] = scannet.read_groups(data.scans / name)
            if data.align:
                scannet.read_alignment(data.scans / name)
        require_objects(groups, references)
        scannet.read_scan(data.scans / references[0].scene_id, align=data.align)
    return references


def corpus_of(settings: TftDsg, context: Context, *, most_scenes: int | None = None) -> Corpus:
    """With `most_scenes`, return only that many training scenes."""
    if data := settings.data:
        train, test = _split(data, context)
        names = list(dict.fromkeys(each.scene_id for each in (train if most_scenes else train + test)))
        scans = {name: scannet.read_scan(data.scans / name, align=data.align) for name in names[:most_scenes]}
        train = [each for each in train if each.scene_id in scans]
        return Corpus(scans, train, [] if most_scenes else test)
    sizes, corpus = settings.generated, Corpus({}, [], [])
    counts = (min(most_scenes, sizes.train), 0) if most_scenes else (sizes.train, sizes.test)
    made = generated.scenes(*counts, sizes.points, sizes.sentences, context.rng("scenes"))
    for at, (name, scan, said) in enumerate(made):
        corpus.scans[name] = scan
        (corpus.train if at < counts[0] else corpus.test).extend(said)
    return corpus
