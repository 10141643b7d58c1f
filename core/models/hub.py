"""Fetches models' files from the Hugging Face Hub, at one revision for a whole run."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hwbed.core.errors import InputError, missing_extra

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@([\w./-]+))?")
_FIRST_FILES = ("config.json", "model_index.json", "tokenizer_config.json")
"""A model, a diffusers pipeline and a tokenizer each have one of these."""
_commits: ContextVar[dict[str, str]] = ContextVar("commits")


class Location(NamedTuple):
    """What the loaders of transformers and diffusers take."""

    name: str
    """A folder, or an id with no revision."""
    revision: str | None = None


def is_hub_id(name: str) -> bool:
    """Return whether this is owner/name, or owner/name@revision."""
    return _HUB_ID.fullmatch(name) is not None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def as_named(source: str) -> Location:
    """Split an id from the revision that it names, if any. Nothing is fetched."""
    found = _HUB_ID.fullmatch(source)
    return Location(source) if not found or Path(source).is_dir() else Location(found[1], found[2])


@contextmanager
def pinned(commits: dict[str, str]) -> Iterator[None]:
    """Within this block an id stands for its commit in `commits`. An id that is not there yet is added."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def locate(source: str) -> Location:
    """Return a folder as it is, and an id with the commit that it stands for."""
    if Path(source).is_dir() or not is_hub_id(source):
        return Location(source)
    commits, named = _commits.get({}), as_named(source)
    if source not in commits:
        with _fetching(source, "config.json"):
            commits[str(source)] = _current_commit(named)
    return Location(named.name, commits[source])


def _current_commit(named: Location) -> str:
    """Ask through a file, so that the cache answers when the Hub cannot. A snapshot's name is its commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in _FIRST_FILES[:-1]:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(named.name, file, revision=named.revision)).parent.name
    return Path(hf_hub_download(named.name, _FIRST_FILES[-1], revision=named.revision)).parent.name


@contextmanager
def _fetching(model_id: str, what: str) -> Iterator[None]:
    if find_spec("huggingface_hub") is None:
        raise missing_extra(f"'{model_id}' is not on disk, and Hugging Face ids need", "huggingface_hub")
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's, and OSError.
        raise InputError(
            f"'{model_id}' is not on disk, and its {what} could not be fetched from Hugging Face "
            f"({first_line(error)}). Check the id, log in for a gated model, or give a path."
        ) from error


def fetch_file(model_id: str, name: str) -> Path:
    location = locate(model_id)
    with _fetching(model_id, name):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(location.name, name, revision=location.revision))


class Sought(NamedTuple):
    """A file that a model may lack."""

    path: Path | None
    certain: bool = True
    """False when the Hub could not be asked, and the cache does not know either."""


def fetch_if_present(model_id: str, name: str) -> Sought:
    location = locate(model_id)
    with _fetching(model_id, name):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Sought(Path(hf_hub_download(location.name, name, revision=location.revision)))
        except LocalEntryNotFoundError:
            remembered = try_to_load_from_cache(location.name, name, revision=location.revision)
            return Sought(None, certain=remembered is not None)
        except EntryNotFoundError:
            return Sought(None)


def fetch_folder(model_id: str, patterns: Sequence[str]) -> Path:
    """Fetch the top-level files that match, and return the folder of the cache that holds them."""
    named = as_named(model_id)
    revision = _commits.get({}).get(model_id, named.revision)
    with _fetching(model_id, "files"):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            named.name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    return Path(folder)
