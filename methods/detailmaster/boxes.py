"""Boxes, and the nine regions that name a place in a picture. y points down."""

import math
from collections.abc import Sequence

from hwbed.core.errors import InputError

Box = tuple[float, float, float, float]
"""x₁, y₁, x₂, y₂."""

# In the official order, which breaks ties.
REGIONS: dict[str, Box] = {
    "upper": (0.3, 0, 0.7, 0.5),
    "lower": (0.3, 0.5, 0.7, 1),
    "left": (0, 0.3, 0.5, 0.7),
    "right": (0.5, 0.3, 1, 0.7),
    "middle": (0.3, 0.3, 0.7, 0.7),
    "upper left": (0, 0, 0.4, 0.4),
    "lower left": (0, 0.6, 0.4, 1),
    "upper right": (0.6, 0, 1, 0.4),
    "lower right": (0.6, 0.6, 1, 1),
}
_LEAST_INSIDE = 0.75


def area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _overlap(a: Box, b: Box) -> float:
    return area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))


def iou(a: Box, b: Box) -> float:
    return _overlap(a, b) / (area(a) + area(b) - _overlap(a, b))


def as_box(values: Sequence[float]) -> Box:
    try:
        x1, y1, x2, y2 = map(float, values)
    except (TypeError, ValueError):
        x1 = y1 = x2 = y2 = math.nan
    if not (x1 < x2 and y1 < y2 and math.isfinite(x1 + y1 + x2 + y2)):
        raise InputError(f"a box is four finite numbers, with x1 < x2 and y1 < y2; got {values!r}.")
    return x1, y1, x2, y2


def whole_pixels(box: Box, size: tuple[int, int]) -> Box | None:
    """Return the pixels of the picture that the box touches, if there are any."""
    x1, y1, x2, y2 = (round(value, 6) for value in box)
    left, top = max(math.floor(x1), 0), max(math.floor(y1), 0)
    inside = left, top, min(math.ceil(x2), size[0]), min(math.ceil(y2), size[1])
    return inside if area(inside) else None


def normalised(box: Box, size: tuple[int, int]) -> Box:
    """Divide x by the width, and y by the height. The official evaluation divides both by the width."""
    return box[0] / size[0], box[1] / size[1], box[2] / size[0], box[3] / size[1]


def region_of(box: Sequence[float], *, size: tuple[int, int] = (1, 1)) -> str | None:
    """Return the region that holds most of the box, if it holds over 75%. `size` is (width, height)."""
    shares = normalised(as_box(box), size)
    if min(shares) < -0.05 or max(shares) > 1.05:
        raise InputError(f"the box {tuple(box)} is outside a picture of size {size}. Give its `size`.")
    # Rounding keeps a tie a tie.
    inside = {name: round(_overlap(shares, region) / area(shares), 9) for name, region in REGIONS.items()}
    best = max(inside, key=inside.__getitem__)
    return best if inside[best] > _LEAST_INSIDE else None


def nearest_region(box: Box, size: tuple[int, int]) -> str:
    """Return the box's region or, if no region holds it, the one whose centre is nearest to its own."""

    def centre(of: Box) -> tuple[float, float]:
        return (of[0] + of[2]) / 2, (of[1] + of[3]) / 2

    own = centre(normalised(box, size))
    return region_of(box, size=size) or min(REGIONS, key=lambda name: math.dist(centre(REGIONS[name]), own))


def position_text(region: str) -> str:
    return f"The {region} part of the image"
