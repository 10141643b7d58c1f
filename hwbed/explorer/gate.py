"""Every scenario from the page passes here, on its way to a study or to a file that the user keeps."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError, Key, about, suggest
from hwbed.core.hardware.gpu import shipped_gpus
from hwbed.core.io.documents import inline, yaml_text
from hwbed.core.models import hub
from hwbed.core.models.catalog import shipped_models
from hwbed.explorer.allowed import STUDIES, Kind, Rewriter, Rule, is_number_key
from hwbed.explorer.files import Files, name_in

SCHEDULERS = ("default", "mb", "eb", "eb+", "prefill-first", "pd")
_MOST_TEXT = 200
_SPELLED_NUMBER = re.compile(r"-?\d{1,16}(\.\d{1,9})?[kmgt]?|auto", re.IGNORECASE | re.ASCII)


class MissingFile(InputError):
    """A link names a file that has not been uploaded here."""


def is_plain_hub_id(name: str) -> bool:
    """The loader tries every name as a path first, so an id must not lead out of the empty working folder."""
    return (
        len(name) <= _MOST_TEXT
        and name.isascii()
        and hub.is_hub_id(name)
        and ".." not in name
        and "@/" not in name  # A revision is also the name of a file in the Hub's cache.
        and Path(name).suffix != ".json"
    )


def is_shipped(kind: Kind, name: str) -> bool:
    if kind is Kind.GPU:
        return name.lower() in shipped_gpus()
    if kind is Kind.MODEL:
        return name.lower() in shipped_models()
    return kind is Kind.SCHEDULER and name.lower() in SCHEDULERS


@functools.cache
def _at_one_commit(hub_id: str) -> str:
    """The Hub is asked about an id once, and not at each move of a slider."""
    location = hub.locate(hub_id)
    return f"{location.name}@{location.revision}"


@dataclass
class Gate:
    files: Files
    schedulers: dict[str, str] = field(default_factory=dict)
    """The command line's own schedulers: what the page calls each, and its name with an absolute path."""
    settings: list[tuple[str | int, Any]] = field(default_factory=list)
    """The command line's keys that have no rule, with their values. The page may keep or drop them."""
    opened: dict[str, tuple[str, Key]] = field(default_factory=dict)
    """For each path that a job has been given: the file's name, and the key that named it."""

    def checked(self, rule: Rule, value: Any) -> Any:
        """Return a part of a scenario as the page has it, once nothing in it is refused."""
        return self._rewriter(lambda kind, name, key: name).rewrite(rule, value)

    def runnable(self, scenario: Mapping[str, Any], *, pins_hub: bool = True) -> dict[str, Any]:
        def located(kind: Kind, name: str, key: Key) -> str:
            if path := self.files.path(name):
                self.opened[str(path)] = name_in(name) or name, key
                return str(path)
            if kind is Kind.MODEL and pins_hub and not is_shipped(kind, name):
                with about(*key):
                    return _at_one_commit(name)
            return self.schedulers.get(name, name) if kind is Kind.SCHEDULER else name

        return self._whole(scenario, located)

    def exported(self, scenario: Mapping[str, Any]) -> str:
        """Return YAML for `hwbed run`. It names an upload as a file beside itself."""
        uploads: dict[str, str] = {}

        def written(kind: Kind, name: str, key: Key) -> str:
            if name in self.files.given:
                return str(self.files.given[name])
            if own := name_in(name):
                is_taken = uploads.get(name) != own and own in uploads.values()
                uploads[name] = f"{name[5:13]}-{own}" if is_taken else own
                return f"./{uploads[name]}"
            return self.schedulers.get(name, name) if kind is Kind.SCHEDULER else name

        text = yaml_text(self._whole(scenario, written))
        remarks = (f"# Put {' '.join(name.split())} beside this file.\n" for name in uploads.values())
        return "".join(remarks) + text

    def _whole(self, scenario: Mapping[str, Any], named: Callable[[Kind, str, Key], str]) -> dict[str, Any]:
        study, rest = scenario["study"], {key: value for key, value in scenario.items() if key != "study"}
        made = self._rewriter(named, shortens=True).rewrite(STUDIES[study], rest)
        for dotted in [*made.get("sweep", ()), *([made["axis"]["key"]] if "axis" in made else [])]:
            require_number_key(dotted)
        return {"study": study, **made}

    def _rewriter(self, named: Callable[[Kind, str, Key], str], *, shortens: bool = False) -> Rewriter:
        def listed(kind: Kind, value: Any, key: Key) -> Any:
            if kind in (Kind.NUMBER, Kind.TEXT):
                return _plain(kind, value, key)
            return named(kind, self._known(kind, value, key), key)

        return Rewriter(listed, self._as_given, shortens)

    def _as_given(self, value: Any, key: Key) -> Any:
        if value is not None and (key[-1], value) not in self.settings:
            problem = "the page cannot set this. Put it in a scenario, and start `hwbed explore SCENARIO`."
            raise InputError(problem, key=key)
        return value

    def _known(self, kind: Kind, name: Any, key: Key) -> str:
        if not isinstance(name, str):
            raise InputError(f"expected a name; got {inline(name)[:_MOST_TEXT]}.", key=key)
        if is_shipped(kind, name) or (kind is Kind.MODEL and is_plain_hub_id(name)):
            return name
        if kind is Kind.SCHEDULER:
            if name in self.schedulers:
                return name
            remedy = "For your own, name it in a scenario, and start `hwbed explore SCENARIO`."
            raise InputError(f"the page runs no code but the shipped schedulers. {remedy}", key=key)
        if own := name_in(name):
            if self.files.path(name):
                return name
            raise MissingFile(f"this needs the file {own}, which a link does not hold. Upload it.", key=key)
        shown = name[:_MOST_TEXT]
        if kind is Kind.GPU:
            problem = f"'{shown}' is not a shipped GPU. {suggest(shown, shipped_gpus())}"
        elif kind is Kind.MODEL:
            problem = f"'{shown}' is neither a shipped model nor a Hugging Face id (owner/name)."
        else:
            problem = f"'{shown}' has not been uploaded."
        raise InputError(f"{problem} The page reads no path: upload the file.", key=key)

    def without_paths(self, text: str) -> str:
        """Call each file by its name, in a message about it."""
        for path, (name, _) in self.opened.items():
            text = text.replace(path, name)
        return re.sub(rf"{re.escape(str(self.files.uploads))}[/\\]\w+", "the upload", text)

    def key_of(self, error: InputError) -> Key:
        """A fault inside a file is blamed on the key that named the file."""
        return next((key for path, (_, key) in self.opened.items() if path in error.where), error.key)


def require_number_key(dotted: Any) -> None:
    if not isinstance(dotted, str) or not is_number_key(dotted) or dotted in ("seed", "repeats"):
        raise InputError("only a number of the set-up can be swept.", key=("axis", "key"))


def _plain(kind: Kind, value: Any, key: Key) -> Any:
    if kind is Kind.NUMBER:
        if value == "":
            raise InputError("a number is needed here.", key=key)
        is_spelled = isinstance(value, str) and _SPELLED_NUMBER.fullmatch(value)
        if not is_spelled and type(value) not in (int, float):
            raise InputError(f"expected a number; got {inline(value)[:_MOST_TEXT]}.", key=key)
    elif not isinstance(value, str | int | float) or len(str(value)) > _MOST_TEXT:
        raise InputError(f"expected a word, or text of up to {_MOST_TEXT} characters.", key=key)
    return value
