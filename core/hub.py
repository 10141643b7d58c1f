"""Fetches models' files from the Hugging Face Hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from hwbed.core.errors import InputError, missing_extra


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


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
    with _fetching(model_id, name):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model_id, name))


def fetch_folder(model_id: str, patterns: Sequence[str]) -> Path:
    """Fetch the top-level files that match, and return the folder of the cache that holds them."""
    with _fetching(model_id, "files"):
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model_id, allow_patterns=list(patterns), ignore_patterns="*/*"))
