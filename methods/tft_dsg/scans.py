"""Scans, the sentences that refer to their objects, and overlaps between boxes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.core.errors import InputError

Reals = NDArray[np.floating[Any]]  # float32 or float64
Indices = NDArray[np.intp]


def _triples(name: str, values: ArrayLike) -> NDArray[np.float64]:
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if array.ndim != 2 or array.shape[1] != 3 or not len(array):
        raise InputError(f"{name} must have the shape [n, 3], with n above 0; got {list(array.shape)}.")
    if (bad := ~np.isfinite(array).all(1)).any():
        raise InputError(f"{name} has NaN or infinite values, first in row {bad.argmax()}.")
    return array


def _members(name: str, given: ArrayLike, count: int) -> Indices:
    array = np.asarray(given)
    if array.dtype == bool and array.shape == (count,):
        array = np.flatnonzero(array)
    if not array.size:
        raise InputError(f"{name} has no points.")
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= count:
        raise InputError(f"{name} must be {count:,} booleans, or indices of points below {count:,}.")
    members = np.unique(array).astype(np.intp)
    if len(array) == count > 2 and members[-1] <= 1:
        raise InputError(f"{name} looks like a mask of 0 and 1. Give it as booleans.")
    return members


class Scan:
    """A coloured point cloud, with z up, in metres or any unit that all your scans share.

    Do not change one once it is made.
    `colours` are whole numbers to 255, or floats to 1. `objects` maps an id to its points, as indices or a
    boolean mask, and `labels` maps it to its class. Only training and scoring look at those two.
    `proposals`, such as your detector's masks, take the place of the model's own grouping.
    """

    def __init__(
        self,
        points: ArrayLike,
        colours: ArrayLike,
        *,
        objects: Mapping[str, ArrayLike] | None = None,
        labels: Mapping[str, str] | None = None,
        proposals: Sequence[ArrayLike] | None = None,
    ) -> None:
        self.points, rgb = _triples("points", points), _triples("colours", colours)
        count = len(self.points)
        if len(rgb) != count:
            raise InputError(f"there are {count:,} points and {len(rgb):,} colours.")
        rgb /= 255 if np.asarray(colours).dtype.kind in "iu" else 1
        if rgb.min() < 0 or rgb.max() > 1:
            raise InputError("colours must be whole numbers from 0 to 255, or floats from 0 to 1.")
        self.colours = rgb.astype(np.float32)
        self.points.flags.writeable = self.colours.flags.writeable = False
        self.objects: Mapping[str, Indices] = {
            str(name): _members(f"object {name}", own, count) for name, own in (objects or {}).items()
        }
        self.labels: Mapping[str, str] = {str(name): label for name, label in (labels or {}).items()}
        if unlabelled := self.objects.keys() - self.labels.keys():
            raise InputError(f"object {min(unlabelled)} has no class in `labels`.")
        if proposals is not None and not len(proposals):
            raise InputError("proposals is empty. Leave it out, and the model finds its own.")
        given = () if proposals is None else proposals
        self.proposals = tuple(_members(f"proposal {at}", own, count) for at, own in enumerate(given))


@dataclass(frozen=True)
class Reference:
    """A sentence, and the object that it means."""

    scene_id: str
    object_id: str
    text: str
    anchor_ids: tuple[str, ...] = ()
    """The other objects that it mentions, where they are known. They help training."""
    kind: str = ""
    """Such as Sr3D's coarse reference type. Scores are also given for each."""


def require_scans(scans: object) -> None:
    if not isinstance(scans, Mapping) or not all(isinstance(each, Scan) for each in scans.values()):
        raise InputError("scans must map each scene's id to its Scan, such as `read_scan` returns.")


def listed(references: Iterable[Reference]) -> list[Reference]:
    """Take a caller's references, which may come from a generator."""
    found = list(references) if isinstance(references, Iterable) else None
    if found is None or not all(isinstance(each, Reference) for each in found):
        raise InputError("expected a list of references, such as `read_references` returns.")
    return found


def require_objects(objects: Mapping[str, Mapping[str, Any]], references: Sequence[Reference]) -> None:
    """Refuse a reference to a scene or an object that is not there."""
    if not references:
        raise InputError("there are no references.")
    for each in references:
        if each.scene_id not in objects:
            raise InputError(f"there is no scan '{each.scene_id}', which '{each.text}' is about.")
        for name in (each.object_id, *each.anchor_ids):
            if name not in objects[each.scene_id]:
                hint = "" if isinstance(name, str) else " Ids are strings."
                raise InputError(f"{each.scene_id} has no object {name!r}, which '{each.text}' needs.{hint}")


def box_of(points: Reals) -> Reals:
    """Return the lowest and the highest corner, as [2, 3]."""
    return np.stack([points.min(0), points.max(0)])


def box_iou(first: ArrayLike, second: ArrayLike) -> Reals:
    """Return the volume overlap of axis-aligned boxes [..., 2, 3]: the lowest corner, then the highest."""
    a, b = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    for box in (a, b):
        if box.shape[-2:] != (2, 3) or not (np.isfinite(box).all() and (np.diff(box, axis=-2) >= 0).all()):
            raise InputError("a box must be its lowest and highest corners, as finite numbers [..., 2, 3].")
    sides = np.minimum(a[..., 1, :], b[..., 1, :]) - np.maximum(a[..., 0, :], b[..., 0, :])
    shared = sides.clip(0).prod(-1)
    either = np.ptp(a, axis=-2).prod(-1) + np.ptp(b, axis=-2).prod(-1) - shared
    return np.asarray(shared / np.where(either > 0, either, 1))
