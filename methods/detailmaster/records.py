"""The benchmark's records, in the official JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, model_validator

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import json_records
from hwbed.core.io.staging import replace_text
from hwbed.core.settings import one_of, validate

CLASSES = ("object", "animal", "person")
SCENE = ("background", "light", "style")
TARGETS = (*CLASSES, "location", *SCENE, "entity_relationship")


def _not_blank(text: str) -> str:
    if not text.strip():
        raise InputError("this text is empty.")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
NamePart = Annotated[Text, StringConstraints(pattern=r"^[^/\\\x00]+$")]  # It goes into a file's name.


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)


class Attributes(_Part):
    main_character: Text
    characteristics_list: tuple[Text, ...]
    cls: Annotated[str, one_of("class", *CLASSES)]


class Location(_Part):
    main_character: Text
    bbox: tuple[int | float, ...] = ()
    """In the source picture's pixels. Scoring does not use it."""
    position: Text


class SceneAttribute(_Part):
    scene_attribute: Annotated[str, one_of("scene attribute", *SCENE, "spatial")]
    content: Any

    @property
    def sentences(self) -> list[str]:
        texts = [self.content] if isinstance(self.content, str) else self.content
        return [text for text in texts if text.strip()]

    @model_validator(mode="after")
    def _holds_text(self) -> Self:
        texts = self.content if isinstance(self.content, list | tuple) else [self.content]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"expected text, or a list of texts; got {self.content!r}.", key=("content",))
        return self


class Record(_Part):
    """A prompt and its annotations, under the official names. Other keys are kept as they are."""

    image_id: NamePart
    ori_prompt: str = ""
    polished_prompt: Text
    character_attributes: tuple[Attributes, ...]
    character_locations: tuple[Location, ...]
    scene_attributes: tuple[SceneAttribute, ...]
    dataset_target: NamePart
    mini_bench_target: Annotated[str, one_of("target", *TARGETS)] | None = None

    @property
    def key(self) -> str:
        """The name of its picture. Records may share one."""
        return f"{self.dataset_target}_{self.image_id}"


def as_record(data: Any, where: str) -> Record:
    if not isinstance(data, dict):
        raise InputError("expected a mapping, with keys such as polished_prompt.", where=where)
    return validate(Record, Document(data, {(): where}))


def checked(records: Iterable[Record | dict[str, Any]]) -> list[Record]:
    """Take a caller's records, which may be plain mappings."""
    if isinstance(records, str | Path | Record | dict):
        raise InputError("expected a list of records, such as `read_records` returns.")
    found = [r if isinstance(r, Record) else as_record(r, f"record {n}") for n, r in enumerate(records, 1)]
    if not found:
        raise InputError("there are no records.")
    return found


def read_records(path: str | Path) -> list[Record]:
    """Read the official JSON list, or a record a line."""
    values = [value for _, value in json_records(Path(path), read_text(Path(path)))]
    if not values:
        raise InputError("there are no records.", where=str(path))
    return [as_record(value, f"{path}, record {number}") for number, value in enumerate(values, 1)]


def records_text(records: Sequence[Record]) -> str:
    plain = [record.model_dump(mode="json", exclude_unset=True) for record in records]
    return json.dumps(plain, indent=1) + "\n"  # ASCII, so that any reader's default encoding does.


def write_records(records: Sequence[Record], path: str | Path, *, overwrite: bool = False) -> None:
    """Write the official JSON."""
    if Path(path).exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass overwrite=True.")
    replace_text(Path(path), records_text(checked(records)))
