"""Structures from any file that ASE reads, checked, with their neighbour lists and labels."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.io.files import unreadable
from hwbed.methods.triforces.labels import label, label_keys, stored
from hwbed.methods.triforces.neighbours import Indices, neighbour_list
from hwbed.methods.triforces.options import Labels

ELEMENTS = 119
"""Atomic numbers from 1 to 118, and 0 for a masked atom."""

Structures: TypeAlias = "str | os.PathLike[str] | Atoms | Iterable[Atoms]"


@dataclass(frozen=True, eq=False)
class Frame:
    """A structure with its edges up to `reach`. A label that it lacks, or that nobody asked for, is None."""

    atoms: Any
    """A copy: the caller's may move on, as in molecular dynamics."""
    stored: dict[str, Any]
    place: str
    reach: float
    centres: Indices
    neighbours: Indices
    vectors: Floats
    energy: float | None = None
    forces: Floats | None = None

    @property
    def numbers(self) -> Indices:
        return np.asarray(self.atoms.numbers, dtype=np.int64)

    @property
    def is_labelled(self) -> bool:
        return self.energy is not None or self.forces is not None


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.message, where=place) from error


def _unread_line(path: Path, structures: Sequence[Any]) -> int | None:
    """Return the blank line at which ASE silently stopped reading an XYZ file, if more follows it."""
    from ase.io.formats import filetype, open_with_compression

    if filetype(str(path)) != "extxyz":
        return None
    used = sum(len(atoms) + 2 for atoms in structures)
    with open_with_compression(str(path)) as file:
        rest = map(str.strip, islice(file, used, None))
        return used + 1 if not next(rest, "") and any(rest) else None


def _read(path: Path) -> list[Any]:
    import ase.io

    try:
        path.stat()  # ASE would make a database that is not there.
        structures = list(ase.io.read(path, ":", do_not_split_by_at_sign=True))
        blank = _unread_line(path, structures)
    except Exception as error:  # Each of ASE's readers fails in its own way.
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from error
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        remedy = "ASE takes the format from the file's ending, and text must be plain UTF-8"
        raise InputError(f"ASE cannot read it ({cause}). {remedy}.", where=str(path)) from error
    if blank:
        raise InputError("ASE reads nothing after this blank line. Remove it.", where=f"{path}, line {blank}")
    return structures


def _frame(atoms: Any, place: str, reach: float) -> Frame:
    if not isinstance(atoms, Atoms):
        raise InputError(f"expected ASE's Atoms, got {type(atoms).__name__}.")
    if not len(atoms):
        raise InputError("it has no atoms.")
    if len(odd := np.flatnonzero((atoms.numbers < 1) | (atoms.numbers >= ELEMENTS))):
        raise InputError(f"atom {odd[0]} has the atomic number {atoms.numbers[odd[0]]}, which is no element.")
    if len(odd := np.flatnonzero(~np.isfinite(atoms.positions).all(1))):
        raise InputError(f"the position of atom {odd[0]} is not finite.")
    occupancy = atoms.info.get("occupancy")  # From a CIF. ASE keeps only each site's commonest element.
    sites = occupancy.values() if isinstance(occupancy, dict) else ()
    if any(isinstance(site, dict) and abs(max(site.values()) - 1) > 1e-3 for site in sites):
        raise InputError("it has partly occupied sites. Make an ordered cell of it first.")
    return Frame(atoms.copy(), stored(atoms), place, reach, *neighbour_list(atoms, reach))


def _labelled(frame: Frame, keys: tuple[str, str], *, partial: bool) -> Frame:
    def take(key: str, *shape: int) -> Floats | None:
        remedy = "Name the key in `labels`, or set `partial` there to go without it."
        return None if partial and key not in frame.stored else label(frame.stored, key, shape, remedy)

    with at(frame.place):
        energy, forces = take(keys[0]), take(keys[1], len(frame.atoms), 3)
    return replace(frame, energy=None if energy is None else float(energy), forces=forces)


def _with_labels(frames: Sequence[Frame], labels: Labels, source: str) -> list[Frame]:
    with at(source):
        keys = label_keys(labels, {key for frame in frames for key in frame.stored})
    frames = [_labelled(frame, keys, partial=labels.partial) for frame in frames]
    if not any(frame.is_labelled for frame in frames):
        found = ", ".join(frames[0].stored) or "no labels"
        raise InputError(f"no structure has '{keys[0]}' or '{keys[1]}'. The first has {found}.", where=source)
    return frames


def frames_of(structures: Structures, reach: float, labels: Labels | None = None) -> list[Frame]:
    """Check the structures, and find their edges. Frames may be among them, and keep their labels."""
    source = ""
    if isinstance(structures, str | os.PathLike):
        source, structures = os.fspath(structures), _read(Path(structures))
    elif isinstance(structures, Atoms):
        structures = [structures]
    elif not isinstance(structures, Iterable):
        raise InputError(f"expected a file, Atoms or a list of Atoms; got {type(structures).__name__}.")
    frames = []
    for index, item in enumerate(structures):
        if isinstance(item, Frame):
            if item.reach != reach:
                centres, neighbours, vectors = neighbour_list(item.atoms, reach)
                item = replace(item, reach=reach, centres=centres, neighbours=neighbours, vectors=vectors)
            frames.append(item)
            continue
        with at(place := f"{source}, structure {index}".removeprefix(", ")):
            frames.append(_frame(item, place, reach))
    if not frames:
        raise InputError("there are no structures.", where=source)
    # The study hands its frames back to `fit` and `evaluate`, which do not know its keys.
    if labels is None or any(frame.is_labelled for frame in frames):
        return frames
    return _with_labels(frames, labels, source)


def element_counts(frames: Sequence[Frame]) -> Floats:
    """Return [structures, 119]."""
    return np.array([np.bincount(frame.numbers, minlength=ELEMENTS) for frame in frames], dtype=np.float64)


def require_elements(frames: Sequence[Frame], known: Iterable[int], lack: str) -> None:
    """Refuse other elements. `lack` ends the sentence "it has Fe, which"."""
    known = set(known)
    for frame in frames:
        if unknown := set(frame.numbers.tolist()) - known:
            new, old = (", ".join(chemical_symbols[z] for z in sorted(each)) for each in (unknown, known))
            raise InputError(f"it has {new}, which {lack} (only {old}).", where=frame.place)
