"""Strict readers of a judge's replies. Each returns None for what it cannot read, and runs nothing."""

import json
import re
from typing import Any

from hwbed.core.errors import InputError
from hwbed.methods.detailmaster.boxes import Box, as_box, whole_pixels
from hwbed.methods.detailmaster.records import CLASSES

_YES_OR_NO = re.compile(r"""[\s*"']*(yes|no)[*"' ]*(?:$|[.,!;:\n])(.*)""", re.DOTALL)
_FENCE = re.compile(r"^```(?:json)?|```$")
_BULLET = re.compile(r"^\s*(?:[-*•]|(?:\d+|[A-H])[.)])\s+")
_LEAD_IN = re.compile(
    r"^the (image (contains|shows)|(main|visible) [\w ]+ (are|include)):?\s+", re.IGNORECASE
)
_ARTICLE = re.compile(r"^(an?|the) ", re.IGNORECASE)
_NAME_WORDS = 20
_SLACK = 0.05  # Models that see a resized picture overshoot its edge a little.


def yes_or_no(reply: str) -> bool | None:
    """The reply must open with the one word, set apart, and must not go on to the other."""
    if not (found := _YES_OR_NO.fullmatch(reply.lower())):
        return None
    yes = found[1] == "yes"
    return None if re.search(r"\bno\b" if yes else r"\byes\b", found[2]) else yes


def _json(reply: str) -> Any:
    try:
        return json.loads(_FENCE.sub("", reply.strip()).strip().removesuffix("."))
    except (ValueError, RecursionError):
        return None


def box(reply: str, size: tuple[int, int]) -> Box | None:
    """Read [x1, y1, x2, y2], bare or under Qwen's `bbox_2d`. Numbers up to 1 are shares of the picture."""
    value = _json(reply)
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bbox_2d", value.get("bbox"))
    if not isinstance(value, list) or not all(type(number) in (int, float) for number in value):
        return None
    try:
        found = as_box(value)
    except InputError:
        return None
    sides = (*size, *size)
    if max(found) <= 1:
        found = as_box([share * side for share, side in zip(found, sides, strict=True)])
    inside = all(-_SLACK <= at / side <= 1 + _SLACK for at, side in zip(found, sides, strict=True))
    return whole_pixels(found, size) if inside else None


def _listed(reply: str, separators: str) -> list[str] | None:
    value = _json(reply)
    if value is None and not reply.strip().startswith(("[", "{", "```")):
        lines = [_BULLET.sub("", line) for line in reply.splitlines() if not line.rstrip().endswith(":")]
        value = [part for line in lines for part in re.split(separators, line)]
    if not isinstance(value, list) or not all(isinstance(part, str) for part in value):
        return None
    return [part.strip() for part in value if re.search(r"[^\W\d_]", part)]


def phrases(reply: str) -> list[str] | None:
    """Read a JSON list, or short phrases between commas or on lines. Repeats are dropped."""
    parts = _listed(_LEAD_IN.sub("", reply.strip()), r"[,;]\s*(?:and\s+)?| and (?=an? )")
    if not parts or any(len(part.split()) > _NAME_WORDS or ". " in part for part in parts):
        return None
    bare = [_ARTICLE.sub("", part).rstrip(".") for part in parts]
    return list({part.casefold(): part for part in bare}.values())


def sentences(reply: str) -> list[str] | None:
    """Read a JSON list, or prose. A last sentence that was cut short is dropped."""
    parts = _listed(reply, r"(?<=[.!?])\s+") or []
    if len(parts) > 1 and parts[-2].endswith(".") and not parts[-1].endswith((".", "!", "?")):
        parts.pop()
    return list(dict.fromkeys(parts)) or None


def character_class(reply: str) -> str | None:
    word = _ARTICLE.sub("", reply.lower().strip(" \n.*\"'"))
    return word if word in CLASSES else None
