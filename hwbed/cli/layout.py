"""Lays text out in a terminal's columns, and never breaks a word or a number."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

WIDTH = 100
"""The most columns that a table takes."""
GAP = 2
"""The spaces between columns."""
_NARROWEST = 20
_LABEL_SHARE = 0.4
_PROSE_WIDTH = 24
"""A column of sentences gets at least this, so that it does not run down the page a word at a time."""
_NO_SPACES = "\u3041-\u30ff\u3400-\u9fff"
"""Japanese and Chinese, in which a line may end after any character, though not before a closing mark."""
_CLOSING = "、。，．：；！？）」』ー,.:;!?)"
_PIECE = re.compile(rf" *(?:[{_NO_SPACES}][{_CLOSING}]*|[^ {_NO_SPACES}]+)")


def screen_width() -> int:
    """Return the width to fill: the terminal's or that of $COLUMNS, if either is under `WIDTH`."""
    return max(min(shutil.get_terminal_size((WIDTH, 0)).columns, WIDTH), _NARROWEST)


def wrap(text: str, width: int) -> list[str]:
    """Return the text's lines. A word that is longer than `width` has a line to itself, and stays whole."""
    lines = []
    for paragraph in text.splitlines() or [""]:
        line = ""
        for piece in _PIECE.findall(paragraph.replace("\t", " ")):
            if line and cell_len(line + piece) > width:
                lines.append(line)
                line = piece.lstrip(" ")
            else:
                line += piece
        lines.append(line)
    return lines


def widest(texts: Sequence[str], width: int) -> int:
    """Return the columns that the texts take when they wrap at `width`."""
    return max((cell_len(line) for text in texts for line in wrap(text, width)), default=0)


def padded(text: str, width: int, *, right: bool = False) -> str:
    fill = " " * (width - cell_len(text))
    return fill + text if right else text + fill


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    is_numeric: bool = False

    def least_width(self, width: int) -> int:
        """Return the narrowest that it reads well, in a table that may be `width` wide."""
        return max(widest([self.heading], 1), widest(self.cells, min(_PROSE_WIDTH, width // 4)), 1)


@dataclass(frozen=True)
class Block:
    """Columns that fit side by side, as lines of text."""

    headings: list[str]
    rule: str
    rows: list[str]


def table_blocks(columns: Sequence[Column], keys: int, width: int) -> list[Block]:
    """Lay a table out. One that is too wide becomes several blocks, one under another.

    The first `keys` columns tell the rows apart, and each block repeats them. Where they would take
    most of the width, each block has the rows' numbers instead.
    """
    if _least_width(columns, width) <= width:
        return [_block(columns, width)]
    repeated, rest = list(columns[:keys]), columns[keys:]
    if len(columns[0].cells) == 1:
        repeated, rest = [], columns
    elif not _can_repeat(repeated, rest, width):
        repeated, rest = [_row_numbers(columns)], columns
    groups: list[list[Column]] = [[]]
    for column in rest:
        if groups[-1] and _least_width([*repeated, *groups[-1], column], width) > width:
            groups.append([])
        groups[-1].append(column)
    return [_block([*repeated, *group], width) for group in groups]


def _can_repeat(keys: Sequence[Column], rest: Sequence[Column], width: int) -> bool:
    if not rest or _least_width(keys, width) > 0.6 * width:
        return False
    return all(_least_width([*keys, column], width) <= width for column in rest)


def _row_numbers(columns: Sequence[Column]) -> Column:
    return Column("Row", [str(row + 1) for row in range(len(columns[0].cells))], is_numeric=True)


def _least_width(columns: Sequence[Column], width: int) -> int:
    return sum(column.least_width(width) + GAP for column in columns) - GAP


def _widths(columns: Sequence[Column], width: int) -> list[int]:
    """Share out the spare width: first to the cells that wrap, and then to the headings."""
    widths = [column.least_width(width) for column in columns]
    spare = width - _least_width(columns, width)
    for texts in ([column.cells for column in columns], [[column.heading] for column in columns]):
        wanted = [widest(each, width) for each in texts]
        while spare > 0 and (short := [i for i, most in enumerate(wanted) if widths[i] < most]):
            widths[min(short, key=widths.__getitem__)] += 1
            spare -= 1
    return [
        widest([column.heading, *column.cells], each) for column, each in zip(columns, widths, strict=True)
    ]


def _block(columns: Sequence[Column], width: int) -> Block:
    widths = _widths(columns, width)

    def lines(texts: Sequence[str], *, at_foot: bool = False) -> list[str]:
        wrapped = [wrap(text, each) for text, each in zip(texts, widths, strict=True)]
        height = max(map(len, wrapped))
        stacks = []
        for own, column, each in zip(wrapped, columns, widths, strict=True):
            blank = [""] * (height - len(own))
            stack = blank + own if at_foot else own + blank
            stacks.append([padded(line, each, right=column.is_numeric) for line in stack])
        return [(" " * GAP).join(parts).rstrip() for parts in zip(*stacks, strict=True)]

    rows = zip(*(column.cells for column in columns), strict=True)
    return Block(
        lines([column.heading for column in columns], at_foot=True),
        "─" * min(sum(widths) + GAP * (len(widths) - 1), width),
        [line for row in rows for line in lines(row)],
    )


def labelled_lines(entries: Sequence[tuple[str, str]], width: int) -> list[tuple[str, str]]:
    """Set each text beside its label, and return each line as its padded label and its text.

    A label that leaves too little room has lines of its own, with the text under it.
    """
    labels = [cell_len(label) for label, _ in entries]
    indent = max((each for each in labels if each <= _LABEL_SHARE * width), default=0) + GAP
    indent = max(min(indent, width - widest([text for _, text in entries], 1)), GAP)
    lines = []
    for label, text in entries:
        beside = label
        if cell_len(label) + GAP > indent:
            hanging = len(label) - len(label.lstrip()) + GAP
            first, *others = wrap(label, width - hanging)
            lines += [(first, ""), *((" " * hanging + line, "") for line in others)]
            beside = ""
        for line in wrap(text, width - indent):
            if beside or line:
                lines.append((padded(beside, indent) if line else beside, line))
            beside = ""
    return lines
