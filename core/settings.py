"""The base of every settings model, and validation whose errors name a file and line."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.io.documents import SHORTHAND, Document, inline
from hwbed.core.io.files import InputFile, parquet_files
from hwbed.core.memory import Need

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

T = TypeVar("T")
MOST_COUNT = 2_000_000_000
UNKNOWN_KEY = "unknown key."
MISSING = "this is required, and missing."
_WITH_UNIT = re.compile(r"\d[\d,. ]*[^\d,. ].*|\d{1,3}(,\d{3})+")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"expected a number, got {inline(value)}.")
    return value


def _countable(count: int) -> int:
    """As `Field(le=...)`, this limit would replace a field's own lower one."""
    if count > MOST_COUNT:
        raise InputError(f"must be at most {MOST_COUNT:,}; got {count}.")
    return count


def require_version(version: int, newest: int = 1) -> int:
    if not 1 <= version <= newest:
        known = " or ".join(map(str, range(1, newest + 1)))
        raise InputError(f"this hwbed reads format version {known}, not {version}. Upgrade hwbed.")
    return version


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean), AfterValidator(_countable)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_boolean)]
OpenShare = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_not_boolean)]
FormatVersion = Annotated[Whole, AfterValidator(require_version)]
FormatVersion2 = Annotated[Whole, AfterValidator(lambda version: require_version(version, 2))]


def require_distinct(items: tuple[T, ...], *key: str) -> tuple[T, ...]:
    names = [getattr(item, "name", item) for item in items]
    for index, name in enumerate(names):
        if name in names[:index]:
            remedy = " Give each its own `name`." if isinstance(items[index], Settings) else ""
            raise InputError(f"{name} is listed twice.{remedy}", key=(*key, index))
    return items


Distinct = Annotated[tuple[T, ...], Field(min_length=1), AfterValidator(require_distinct)]


def one_of(what: str, *choices: str) -> BeforeValidator:
    """Accept one of `choices` in any letter case, and suggest the nearest otherwise."""

    def choose(value: Any) -> str:
        if str(value).lower() not in choices:
            raise InputError(f"unknown {what} '{inline(value)}'. {suggest(value, choices)}")
        return str(value).lower()

    return BeforeValidator(choose)


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    nest = "Nest it: only `sweep` and --set take keys with dots."
    return InputError(f"{UNKNOWN_KEY} {nest if '.' in key else suggest(key, known)}", key=(key,))


class Because(str):
    """A reason that `Settings.unused` gives, with the change that would put the setting to use."""

    remedy: str

    def __new__(cls, reason: str, remedy: str = "") -> Self:
        made = super().__new__(cls, reason)
        made.remedy = remedy
        return made


def why_unused(reason: str) -> str:
    """Return the reason as a sentence, and then its remedy."""
    if isinstance(reason, Because):
        return f"{reason}. To use it, {reason.remedy}; otherwise remove it."
    return f"{reason}. Remove it."


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys. A field's docstring is what `hwbed show` prints."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    shorthand: ClassVar[str] = ""
    """The field that a bare value stands for, as `eb` stands for `{name: eb}`."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, cls):
            return data
        if not isinstance(data, dict):
            data = {} if data is None else {SHORTHAND: data}
        if SHORTHAND in data:
            if not cls.shorthand:
                keys = ", ".join(cls.model_fields)
                raise InputError(f"expected a mapping with keys from {keys}; got {inline(data[SHORTHAND])}.")
            data = {cls.shorthand: data[SHORTHAND]} | {k: v for k, v in data.items() if k != SHORTHAND}
        data, known = cls.spelled(data), cls.model_fields
        version = data.get("format_version") if "format_version" in known else None
        newer = isinstance(version, int) and version > 1  # Its version is the fault, not its new keys.
        for key in data:
            if key not in known and not newer:
                raise unknown_key(key, known)
        return cls.completed({k: v for k, v in data.items() if v is not None}, Sources.of(info))

    @classmethod
    def spelled(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Return the data under this class's own keys; a subclass may know other programs' names for them."""
        return data

    @classmethod
    def completed(cls, data: dict[str, Any], sources: "Sources") -> dict[str, Any]:
        """Return the data to validate; a subclass may fill it in from other files."""
        return data

    def unused(self) -> Iterator[tuple[Key, str]]:
        """Yield each key that these settings would ignore if it were given, with the reason.

        The error tells the user to remove the key. A reason that is a `Because` names another remedy first.
        """
        for prefix, inner in self._inner():
            yield from (((*prefix, *key), why) for key, why in inner.unused())

    def memory(self) -> Iterator[Need]:
        """Yield what the sizes among these settings ask of memory. It is called before any cell is made."""
        for prefix, inner in self._inner():
            yield from (need._replace(key=(*prefix, *need.key)) for need in inner.memory())

    def _inner(self) -> Iterator[tuple[Key, "Settings"]]:
        for name in _nested_fields(type(self)):
            value = getattr(self, name)
            if isinstance(value, Settings):
                yield (name,), value
            elif isinstance(value, tuple):
                yield from (((name, at), item) for at, item in enumerate(value) if isinstance(item, Settings))


@functools.cache
def _nested_fields(model: type[Settings]) -> list[str]:
    """Every point of a sweep is walked, and few of its fields can hold settings."""
    return [name for name, each in model.model_fields.items() if settings_in(each.annotation)]


def settings_in(annotation: Any) -> type[Settings] | None:
    """Return the settings model that a field holds, alone, optionally or as a list."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(settings_in, get_args(annotation))), None)


class CallerText(str):
    """Text from the command line or a caller. As a path, it starts at the working folder."""


@dataclass
class Sources:
    """Finds the files that settings name, reads each once, and records them.

    Whatever a cell reads must be recorded here. That is how it reaches a cluster's workers, and how a
    resumed run knows that it is unchanged.
    """

    folder: Path = Path()
    files: dict[Path, InputFile] = field(default_factory=dict)
    folders: dict[Path, tuple[str, ...]] = field(default_factory=dict)
    """Folders that may be too large to hash, each with the endings of the files that cells read in it."""
    written: set[Path] = field(default_factory=set)
    """Folders in which cells leave files for the user."""
    _loaded: dict[tuple[str, str, Path | None], Any] = field(default_factory=dict)

    @staticmethod
    def of(info: ValidationInfo) -> "Sources":
        return info.context if isinstance(info.context, Sources) else Sources()

    def path(self, name: str | Path) -> Path:
        return (Path() if isinstance(name, CallerText) else self.folder) / Path(name).expanduser()

    def record(self, path: Path) -> InputFile:
        if path.is_dir():
            for part in parquet_files(path):
                self.record(part)
            return self.once("folder", str(path), lambda: InputFile.at(path))
        if path not in self.files:
            self.files[path] = InputFile.at(path)
        return self.files[path]

    def record_folder(self, path: Path, *endings: str) -> Path:
        """Record the files with these endings, or all, at any depth."""
        self.folders[path] = endings
        return path

    def once(self, kind: str, name: str, load: Callable[[], T]) -> T:
        key = (kind, name, None if isinstance(name, CallerText) else self.folder)
        if key not in self._loaded:
            self._loaded[key] = load()
        loaded: T = self._loaded[key]
        return loaded


def _input_file(value: Any, info: ValidationInfo) -> InputFile:
    if isinstance(value, InputFile):
        return value
    if not isinstance(value, str | Path):
        raise InputError(f"expected a file's path, got {inline(value)}.")
    sources = Sources.of(info)
    return sources.record(sources.path(value))


FileSetting = Annotated[InputFile, PlainValidator(_input_file), PlainSerializer(lambda file: str(file.path))]

S = TypeVar("S", bound=BaseModel)


def validate(model: type[S], document: Document, sources: Sources | None = None) -> S:
    """Turn a document into settings, or raise an `InputError` for its first fault."""
    try:
        return model.model_validate(document.data, context=sources)
    except ValidationError as error:
        fault = error.errors()[0]
    key: Key = fault["loc"]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        if cause.where:
            raise cause
        key, message = (*key, *cause.key), cause.message
    elif fault["type"] == "missing":
        message = MISSING
    elif fault["type"] == "tuple_type":
        message = f"expected a list, such as [{inline(fault['input'])}]."
    else:
        rule = fault["msg"].replace("Input should", "must").replace("Tuple should", "the list must")
        rule = re.sub(r" after validation|, unable to .*|, got .*", "", rule)
        message = f"{rule}; got {inline(fault['input'])}.{_remedy(fault)}"
    raise InputError(message, where=document.place(key), key=key)


def _remedy(fault: "ErrorDetails") -> str:
    given, context = fault["input"], fault.get("ctx", {})
    if fault["type"] == "bool_parsing":
        return " Write true or false."
    if fault["type"] in ("float_parsing", "int_parsing") and _WITH_UNIT.fullmatch(str(given)):
        return " Write the whole figure in digits, with no unit or thousands mark."
    is_share = 1 in (context.get("le"), context.get("lt"))
    if is_share and isinstance(given, int | float) and 2 <= given < 100:
        return f" For {given:g}%, write {given / 100:g}."
    return ""
