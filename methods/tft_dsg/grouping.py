"""Finds candidate objects in bare points, by geometry and colour. Nothing here is learned, or sees a label.

The floor, ceiling and outer walls (the shell) are removed. The rest is split into connected groups, and those
again where the colour jumps.
Both are proposed, so that a thing of two colours and two things that touch can each be found.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from hwbed.core.arrays import Mask
from hwbed.methods.tft_dsg.options import Grouping
from hwbed.methods.tft_dsg.scans import Indices, Reals

_NEIGHBOURS = 10
_SHELL_DEPTH_M = 0.3
_SHELL_CELL_M = 0.5
_SHELL_AREA_M2 = 4.0
_SAME = 0.9
"""A part that is this much of its whole is not proposed again."""


def _shell(points: Reals, thickness: float) -> Mask:
    """Mark the densest layer near each face of the cloud's box, if it is large enough to be the room's."""
    found = np.zeros(len(points), dtype=bool)
    ends = np.quantile(points, [0.002, 0.998], axis=0)  # A few stray points must not move a face.
    for axis in range(3):
        for end in ends[:, axis]:
            values = points[:, axis]
            near = np.sort(values[abs(values - end) < _SHELL_DEPTH_M])
            if not len(near):
                continue
            stops = np.searchsorted(near, near + thickness)
            start = (stops - np.arange(len(near))).argmax()
            layer = abs(values - near[(start + stops[start] - 1) // 2]) < thickness
            cells = np.delete(points[layer], axis, axis=1) // _SHELL_CELL_M
            if len(np.unique(cells[:, 0] + 1j * cells[:, 1])) * _SHELL_CELL_M**2 >= _SHELL_AREA_M2:
                found |= layer
    return found


def _components(count: int, starts: Indices, ends: Indices) -> Indices:
    graph = coo_array((np.ones(len(starts), dtype=bool), (starts, ends)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.intp)


def propose(points: Reals, colours: Reals, options: Grouping) -> list[Indices]:
    """Return each proposal's points, the largest first. If nothing stands out, that is the whole cloud."""
    points = points - points.min(0)
    inside = np.flatnonzero(~_shell(points, options.shell))
    if len(inside) <= _NEIGHBOURS:
        return [np.arange(len(points))]
    cubes = (points[inside] // options.voxel).astype(np.int64)
    codes = np.ravel_multi_index(tuple(cubes.T), tuple(cubes.max(0) + 1))
    _, first, voxel_of = np.unique(codes, return_index=True, return_inverse=True)
    # A mean colour would blur the edge between two things, and so join them.
    places, shades = points[inside[first]], colours[inside[first]]
    distances, neighbours = map(np.asarray, KDTree(places).query(places, _NEIGHBOURS + 1))
    starts, ranks = np.nonzero(distances < options.reach * np.median(distances[:, 6]))
    ends = neighbours[starts, ranks]
    alike = np.square(shades[starts] - shades[ends]).sum(1) < options.colour_step**2
    wholes = _components(len(places), starts, ends)
    parts = _components(len(places), starts[alike], ends[alike])
    whole_sizes, part_sizes = np.bincount(wholes), np.bincount(parts)
    part_sizes[parts[part_sizes[parts] >= _SAME * whole_sizes[wholes]]] = 0
    groups = [
        (sizes[label], labels, label)
        for labels, sizes in ((wholes[voxel_of], whole_sizes), (parts[voxel_of], part_sizes))
        for label in np.flatnonzero(sizes >= options.least_voxels)
    ]
    groups.sort(key=lambda group: -group[0])
    found = [inside[labels == label] for _, labels, label in groups[: options.most]]
    return found or [np.arange(len(points))]
