"""Where `hwbed import` finds its text."""

import shlex
import sys
from pathlib import Path

from hwbed.core.errors import InputError
from hwbed.core.io.files import read_text, text_of
from hwbed.serving.commands.reading.command import is_there
from hwbed.serving.commands.reading.pasted import MOST_CHARACTERS

_MOST_BYTES = 4 * MOST_CHARACTERS


def command_text(words: list[str]) -> tuple[str, Path]:
    """Return the text, and the folder at which its paths start."""
    if words in ([], ["-"]):
        if not words and sys.stdin.isatty():
            raise InputError('give a command in quotes, as in hwbed import "vllm serve MODEL", or a file.')
        return text_of(sys.stdin.buffer.read(_MOST_BYTES), "standard input"), Path()
    if len(words) > 1:
        return shlex.join(words), Path()
    path = Path(words[0])
    if is_there(path) or len(words[0].split()) == 1:
        return read_text(path, most_bytes=_MOST_BYTES), path.parent
    return words[0], Path()
