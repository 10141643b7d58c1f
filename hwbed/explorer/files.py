"""The files that the page may name: those that it uploaded, and those that the command line gave.

The page knows a file as `file:DIGEST/NAME`, and never by its path. The digest is of the content, so a link
works wherever the same file is uploaded again.
"""

import hashlib
import re
import tempfile
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from pathlib import Path

from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile

MOST_UPLOAD_BYTES = 200_000_000
MOST_KEPT_BYTES = 2_000_000_000
_DIGEST_LENGTH = 16
_READ_BESIDE_A_TOKENIZER = ("chat_template", "tokenizer_config")
_REFERENCE = re.compile(rf"file:([0-9a-f]{{{_DIGEST_LENGTH}}})/([^/\x00-\x1f]{{1,255}})")


def _reference(sha256: str, name: str) -> str:
    return f"file:{sha256[:_DIGEST_LENGTH]}/{name}"


def name_in(reference: str) -> str | None:
    """Return the file's name, or None if this is no reference to a file."""
    found = _REFERENCE.fullmatch(reference)
    return found[2] if found else None


def _stored_as(name: str) -> str:
    """Keep what every file system allows. No upload may pass for a part of a checkpoint's folder."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".")[-100:] or "file"
    if plain.lower() == "config.json":
        return "uploaded-model.json"
    return f"uploaded-{plain}" if plain.lower().startswith(_READ_BESIDE_A_TOKENIZER) else plain


@dataclass
class Files:
    folder: Path
    """Private to this user, and removed when the server stops."""
    given: dict[str, Path] = field(default_factory=dict)
    """The command line's files, by their references."""

    @property
    def uploads(self) -> Path:
        return self.folder / "uploads"

    def give(self, path: Path) -> str:
        """Let the page name a file or a folder from the command line."""
        config = path / "config.json"
        reference = _reference(InputFile.at(config if config.is_file() else path).sha256, path.name)
        self.given[reference] = path
        return reference

    def path(self, reference: str) -> Path | None:
        """Return where the file is, if it is here under any name."""
        if reference in self.given:
            return self.given[reference]
        if not (found := _REFERENCE.fullmatch(reference)):
            return None
        copies = self.uploads / found[1]
        own = copies / _stored_as(found[2])
        return own if own.is_file() else next(copies.glob("*"), None)

    async def upload(self, name: str, content: AsyncIterable[bytes]) -> str:
        name = re.sub(r"[/\\\x00-\x1f]", "_", name)[-255:] or "file"
        self.uploads.mkdir(exist_ok=True)
        kept = sum(path.stat().st_size for path in self.uploads.glob("*/*"))
        digest, size = hashlib.sha256(), 0
        with tempfile.TemporaryDirectory(dir=self.folder) as staging:
            with (staged := Path(staging, "upload")).open("wb") as file:
                async for block in content:
                    size += len(block)
                    _require_room(size, kept)
                    digest.update(block)
                    file.write(block)
            target = self.uploads / digest.hexdigest()[:_DIGEST_LENGTH] / _stored_as(name)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():  # Another tab may be reading it.
                staged.rename(target)
        return _reference(digest.hexdigest(), name)


def _require_room(size: int, kept: int) -> None:
    remedy = "Name it in a scenario, and start `hwbed explore SCENARIO`."
    if size > MOST_UPLOAD_BYTES:
        raise InputError(f"an upload may have {MOST_UPLOAD_BYTES / 1e6:,.0f} MB at most. {remedy}")
    if size + kept > MOST_KEPT_BYTES:
        raise InputError(f"the uploads would pass {MOST_KEPT_BYTES / 1e9:,.0f} GB in all. {remedy}")
