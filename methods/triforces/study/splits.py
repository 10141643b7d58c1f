"""The study's data, split so that no test structure, or copy of one, is trained or pretrained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile
from hwbed.core.study import Context
from hwbed.methods.triforces.frames import Frame, at, frames_of, require_elements
from hwbed.methods.triforces.labels import label
from hwbed.methods.triforces.options import Labels
from hwbed.methods.triforces.study import alloys
from hwbed.methods.triforces.study.settings import Data, Generated, Probes, Triforces

_SAME = 1e-4
_SAME_ATOM = 3e-3  # Rounded positions move one atom's figures more than they move the mean.
_QUANTILES = (0, 0.5**1.5, 0.5**0.5, 1)  # Irrational inside, so that none falls between two atoms.
_LEAST_PROBED = 10
_SETS = ("train", "test", "transfer")


def fingerprint(frame: Frame) -> Floats:
    """Return figures that rotating, shifting, reordering or repeating a structure leaves as they are.

    They are a mean and quantiles over its atoms. In a large cell the mean alone hides a small rattle.
    """
    tags = np.sin(np.outer(frame.numbers, [1.0, 2.3, 3.7]))  # Any that tell elements apart would do.
    lengths = np.linalg.norm(frame.vectors, axis=1, keepdims=True)
    sent = tags[frame.neighbours] * np.cos(lengths * [0, 1.5, 3]) * (frame.reach - lengths)
    around = np.stack([np.bincount(frame.centres, column, len(tags)) for column in sent.T], 1)
    atoms = np.hstack([tags, around, tags * around, np.hypot(1, around)])
    quantiles = np.quantile(around, _QUANTILES, axis=0, method="inverted_cdf")
    return np.append(atoms.mean(0), quantiles * (_SAME / _SAME_ATOM))


def without_copies(frames: Sequence[Frame], held: Sequence[Frame]) -> list[Frame]:
    known = KDTree([fingerprint(frame) for frame in held])
    gaps, _ = known.query(np.array([fingerprint(frame) for frame in frames]), p=np.inf)
    return [frames[index] for index in np.flatnonzero(gaps > _SAME).tolist()]


def shuffled(frames: Sequence[Frame], rng: np.random.Generator) -> list[Frame]:
    """Shuffle, but put first those that bring a new element, so that the first few have every element."""
    first: list[Frame] = []
    rest: list[Frame] = []
    seen: set[int] = set()
    for index in rng.permutation(len(frames)):
        elements = set(frames[index].numbers.tolist())
        (rest if elements <= seen else first).append(frames[index])
        seen |= elements
    return first + rest


def _divided(frames: Sequence[Frame], share: float) -> tuple[list[Frame], list[Frame]]:
    """Return the frames to learn from, and those held out. A frame's neighbours in time would give it away.

    Successive frames with the same atoms are taken for a trajectory. Short ones are held out whole, at
    random. One that would be over half of the test gives its last frames, so that the test stays varied.
    """
    wanted = max(round(share * len(frames)), 1)
    if wanted == len(frames):
        raise InputError(f"{len(frames)} structures are too few to hold some out.", where=frames[0].place)
    kept: list[Frame] = []
    held: list[Frame] = []
    short: dict[Frame, list[Frame]] = {}
    for _, group in groupby(frames, lambda frame: frame.numbers.tobytes()):
        run = list(group)
        if len(run) > max(wanted / 2, 1 / share):
            cut = len(run) - int(share * len(run))
            kept += run[:cut]
            held += run[cut:]
        else:
            short[run[0]] = run
    rest = [frame for first in shuffled(list(short), np.random.default_rng(0)) for frame in short[first]]
    cut = max(len(rest) - (wanted - len(held)), 0)
    return kept + rest[:cut], held + rest[cut:]


def elements_in(frames: Sequence[Frame]) -> set[int]:
    return set(np.concatenate([frame.numbers for frame in frames]).tolist())


def _read(file: InputFile, cutoff: float, labels: Labels | None = None) -> list[Frame]:
    return frames_of(Context().path(file), cutoff, labels)


@dataclass(frozen=True)
class Corpus:
    train: list[Frame]
    unlabelled: list[Frame]
    tests: dict[str, list[Frame]]
    copies: int
    """How many structures were left out, as copies of test structures."""

    def training_set(self, size: int, context: Context) -> list[Frame]:
        """A seed's smaller sets are within its larger ones, and are the same in every arm."""
        return shuffled(self.train, context.rng("training structures"))[:size]


@lru_cache(maxsize=1)
def _corpus(data: Data | Generated, cutoff: float) -> Corpus:
    others = None
    if isinstance(data, Generated):
        made = {name: alloys.generated(name, getattr(data, name), data.elements, cutoff) for name in _SETS}
        pool, tests = made.pop("train"), made
    else:
        pool, tests = _read(data.train, cutoff, data.labels), {}
        if data.test:
            tests["test"] = _read(data.test, cutoff, data.labels)
        else:
            tests["test"] = _divided([frame for frame in pool if frame.is_labelled], data.held_out)[1]
            taken = set(tests["test"])
            pool = [frame for frame in pool if frame not in taken]
        if data.transfer:
            tests["transfer"] = _read(data.transfer, cutoff, data.labels)
        others = _read(data.unlabelled, cutoff) if data.unlabelled else None
    held = [frame for frames in tests.values() for frame in frames]
    clean = without_copies(pool, held)
    unlabelled = without_copies(others, held) if others else clean
    train = [frame for frame in clean if frame.is_labelled]
    if not train or not unlabelled:
        key = ("data", "unlabelled" if train else "train")
        raise InputError("all its structures are copies of test structures.", key=key)
    require_elements(held, elements_in(train), "no training structure has")
    copies = len(pool) - len(clean) + len(others or unlabelled) - len(unlabelled)
    return Corpus(train, unlabelled, tests, copies)


def corpus_of(settings: Triforces) -> Corpus:
    return _corpus(settings.data or settings.generated, settings.architecture.cutoff)


@dataclass(frozen=True)
class Probed:
    library: list[Frame]
    held_out: list[Frame]
    targets: pd.DataFrame
    """The library's rows, and then the others'."""
    copies: int


@lru_cache(maxsize=1)
def _probed(plan: Probes, generated: Generated, cutoff: float) -> Probed:
    if plan.data:
        frames = _read(plan.data, cutoff)
    else:
        frames = alloys.generated("probed", generated.probed, generated.elements, cutoff)
    keys, rows = (plan.targets or ()) if plan.data else alloys.TARGETS, {}
    for frame in frames:
        with at(frame.place):
            rows[frame] = [float(label(frame.stored, key, ())) for key in keys]
    pool, held_out = _divided(frames, plan.held_out)
    library = without_copies(pool, held_out)
    if len(library) < (least := max(_LEAST_PROBED, plan.matches + 1)):
        message = f"{len(library)} structures are left to learn from and search, and {least} are needed."
        raise InputError(message, key=("probes",))
    require_elements(held_out, elements_in(library), "no other structure has")
    targets = pd.DataFrame([rows[frame] for frame in library + held_out], columns=list(keys), dtype=float)
    for key in keys:
        if not np.ptp(targets[key].to_numpy()[: len(library)]):
            raise InputError(f"'{key}' is the same in every structure.", key=("probes", "targets"))
    return Probed(library, held_out, targets, len(pool) - len(library))


def probed_of(settings: Triforces) -> Probed:
    return _probed(settings.probes, settings.generated, settings.architecture.cutoff)
