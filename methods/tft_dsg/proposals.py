"""A scan's proposals as the network takes them, and how they overlap its true objects."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from hwbed.core.errors import InputError
from hwbed.methods.tft_dsg.grouping import propose
from hwbed.methods.tft_dsg.options import Grouping, Network
from hwbed.methods.tft_dsg.scans import Indices, Reals, Scan, box_iou, box_of

MATCH = 0.5
"""A proposal is an object if their masks overlap this much."""
_ROOMS_M = (2.5, 20)
"""The widths that the default lengths suit."""
_ROOM_M = 6
_LARGEST_M = 50


@dataclass(frozen=True, eq=False)
class Proposals:
    members: list[Indices]
    boxes: Reals
    """[proposals, 2, 3]"""
    places: Reals
    """[proposals, 3]: each box's centre, from the middle of the floor."""
    samples: Reals
    """[proposals, points, 6], from the lowest up: the offset from the box's centre, and the colour."""


@dataclass(frozen=True, eq=False)
class Overlaps:
    """By object, its IoU with each proposal."""

    boxes: dict[str, Reals]
    masks: dict[str, Reals]
    matched: list[str | None]
    """The object that each proposal is, if any."""


_FOUND: WeakKeyDictionary[Scan, dict[tuple[Grouping, int, float], Proposals]] = WeakKeyDictionary()
_OVERLAPS: WeakKeyDictionary[Proposals, Overlaps] = WeakKeyDictionary()


def _width(scan: Scan) -> float:
    return float(np.ptp(scan.points, axis=0).max())


def scale_for(scans: Iterable[Scan], network: Network) -> float:
    """Return the `scale` for a model that is trained on these."""
    if network.scale:
        return network.scale
    usual, width = Network(), float(np.median([_width(scan) for scan in scans]))
    has_own_lengths = (network.sigma, network.grouping) != (usual.sigma, usual.grouping)
    if has_own_lengths or not width or _ROOMS_M[0] <= width <= _ROOMS_M[1]:
        return 1.0
    return _ROOM_M / width


def proposals_of(scan: Scan, network: Network) -> Proposals:
    """Return what the network sees. It is kept for as long as the scan lives."""
    scale = network.scale or 1.0
    known, key = _FOUND.setdefault(scan, {}), (network.grouping, network.points, scale)
    if key not in known:
        if scale * _width(scan) > _LARGEST_M:
            raise InputError(
                f"the cloud is {_width(scan):,.0f} across, and this model takes at most "
                f"{_LARGEST_M / scale:g}. Give it a room at a time, in metres or the training scans' unit."
            )
        members = list(scan.proposals) or propose(scale * scan.points, scan.colours, network.grouping)
        boxes, samples = np.stack([box_of(scan.points[own]) for own in members]), []
        for own, box in zip(members, boxes, strict=True):
            ranks = (np.arange(network.points) + 0.5) * len(own) / network.points
            chosen = own[scan.points[own, 2].argsort(kind="stable")[ranks.astype(int)]]
            offsets = scale * (scan.points[chosen] - box.mean(0))
            samples.append(np.hstack([offsets, scan.colours[chosen] - 0.5]))
        room = box_of(scan.points)
        places = scale * (boxes.mean(1) - [*room.mean(0)[:2], room[0, 2]])
        known[key] = Proposals(members, boxes, places.astype(np.float32), np.array(samples, np.float32))
    return known[key]


def _incidence(groups: list[Indices], count: int) -> csr_array:
    starts = np.cumsum([0, *map(len, groups)])
    return csr_array((np.ones(starts[-1]), np.concatenate(groups), starts), shape=(len(groups), count))


def overlaps_of(scan: Scan, found: Proposals) -> Overlaps:
    if found not in _OVERLAPS:
        names, truths, count = list(scan.objects), list(scan.objects.values()), len(scan.points)
        shared = (_incidence(truths, count) @ _incidence(found.members, count).T).toarray()
        masks = shared / (np.add.outer([*map(len, truths)], [*map(len, found.members)]) - shared)
        boxes = box_iou(np.stack([box_of(scan.points[own]) for own in truths])[:, None], found.boxes)
        matched = [names[column.argmax()] if column.max() >= MATCH else None for column in masks.T]
        box_ious, mask_ious = (dict(zip(names, each, strict=True)) for each in (boxes, masks))
        _OVERLAPS[found] = Overlaps(box_ious, mask_ious, matched)
    return _OVERLAPS[found]
