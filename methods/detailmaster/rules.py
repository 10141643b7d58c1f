"""The choices in scoring, where the official code and its intent differ."""

from dataclasses import dataclass

from hwbed.core.errors import InputError, require_choice
from hwbed.methods.detailmaster.items import REPEATED_NAMES

BOXES = ("similarity", "official", "detector")
LOCATIONS = ("nearest", "judge", "regions")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How `evaluate` scores, where the official code and its intent differ."""

    boxes: str = "similarity"
    """When the detector's and the judge's boxes have an IoU of 0.7 or less. `similarity` keeps the crop more
    like the name, as the official code intends. `official` calls the character absent, as that code does.
    `detector` never asks the judge for a box."""
    repeated_names: str = "all"
    """`all` scores every entry of a name that a record repeats. `last` is the official behaviour."""
    location: str = "nearest"
    """`regions` applies `region_of` to the box, as construction does, so a large box is nowhere. `nearest`
    gives such a box the region nearest its centre, and asks the judge about a position that names no region.
    `judge` always asks, and is official."""
    mini: bool = False
    """Score only each record's `mini_bench_target`."""

    def __post_init__(self) -> None:
        require_choice("boxes", self.boxes, BOXES)
        require_choice("repeated_names", self.repeated_names, REPEATED_NAMES)
        require_choice("location", self.location, LOCATIONS)
        if not isinstance(self.mini, bool):
            raise InputError(f"mini must be True or False; got {self.mini!r}.")


def checked_rules(rules: object) -> Rules:
    if not isinstance(rules, Rules | None):
        raise InputError(f"rules must be made with `Rules(...)`; got {rules!r}.")
    return rules or Rules()
