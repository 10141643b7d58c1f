"""Text data in its usual forms: tables, chats, SQuAD's JSON, plain text, and folders of documents."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import is_json, json_records
from hwbed.core.io.tables.binary import is_parquet, is_workbook
from hwbed.core.io.tables.reader import Layout, read_table, value_text
from hwbed.core.settings import Sources

_PLAIN = (".txt", ".md", ".rst", ".text")
_TABLES = {".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"}
_PAIRS = (
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_TEXTS = ("text", "context", "input")
_LAYOUTS = (
    *(Layout("questions and answers", pair, (*_TEXTS, "id")) for pair in _PAIRS),
    *(Layout("questions", (name,), (*_TEXTS, "id")) for name in ("question", "prompt")),
    Layout("texts", ("text",), ("id",)),
)


@dataclass(frozen=True)
class Record:
    """A text, a question with its answer, or both. What the file lacks is empty."""

    id: str
    """The file's own id. Otherwise a document's path in its folder, or the record's line."""
    text: str = ""
    question: str = ""
    answer: str = ""

    @property
    def request(self) -> str:
        """What a model is asked: any text, then the question."""
        return "\n\n".join(filter(None, (self.text, self.question)))


def read_records(path: str | Path, *, empty_cells: bool = False) -> list[Record]:
    """Read a table, chats, SQuAD, plain text (a record a paragraph) or a folder (a record a text file).

    `empty_cells` lets a table have them, as a corpus with a row for each line does.
    """
    path = Path(path)
    if path.is_dir():
        return [_document(file, path) for file in _documents(path)]
    if not is_parquet(path) and not is_workbook(path):
        text = read_text(path)
        if not text.strip():
            raise InputError("the file is empty.", where=str(path))
        if is_json(text):
            _, first = next(json_records(path, text))
            if isinstance(first.get("data"), list):
                return _squad(path, first["data"])
            if isinstance(first.get("answers"), dict):
                return [_squad_row(each, line, path) for line, each in json_records(path, text)]
            if "messages" in first:
                return [_chat(each.get("messages"), line, path) for line, each in json_records(path, text)]
        if _is_plain(path):
            return paragraphs(text)
    return list(_rows(path, empty_cells))


def calibration_texts(path: Path) -> list[str]:
    """Read a table, JSON records, chats or a folder of documents. Any other file is one plain text."""
    is_table = not _TABLES.isdisjoint(suffix.lower() for suffix in path.suffixes)
    if not path.is_dir() and not is_table and not is_json(text := read_text(path)):
        texts = [text]
    else:
        records = read_records(path, empty_cells=True)
        texts = ["\n\n".join(filter(None, (record.request, record.answer))) for record in records]
    if not any(map(str.strip, texts)):
        raise InputError("there is no text in it.", where=str(path))
    return [text for text in texts if text]


def paragraphs(text: str) -> list[Record]:
    found = re.finditer(r"(?:[^\n]*\S[^\n]*(?:\n|$))+", text)
    records, line, counted = [], 1, 0
    for match in found:
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        records.append(Record(f"line {line}", match[0].strip()))
    return records


def python_reference() -> str:
    """Return the language reference that comes with Python: prose that people wrote, on every machine."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics.values())


def _is_plain(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _PLAIN


def _documents(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and _is_plain(file))
    if not files:
        raise InputError(f"the folder has no {', '.join(_PLAIN)} files.", where=str(folder))
    return files


def _document(file: Path, folder: Path) -> Record:
    if not (text := read_text(file).strip()):
        raise InputError("the file is empty.", where=str(file))
    return Record(file.relative_to(folder).as_posix(), text)


def _rows(path: Path, empty_cells: bool) -> Iterator[Record]:
    table = read_table(path, _LAYOUTS)
    required = table.layout.required
    asked = () if required == ("text",) else required
    for row, line in enumerate(table.lines):
        values = {name: value_text(column[row]) for name, column in table.columns.items()}
        for name in required:
            if not values[name] and not empty_cells:
                raise table.error(name, row, "is empty.")
        text = next((values[name] for name in _TEXTS if values.get(name)), "")
        yield Record(values.get("id") or f"{table.line_word} {line}", text, *(values[name] for name in asked))


def _chat(turns: Any, line: int, path: Path) -> Record:
    """The last exchange is the question and its answer, and the turns before it are the text."""
    try:
        roles, texts = [turn["role"] for turn in turns], [turn["content"].strip() for turn in turns]
        asked = max(index for index, role in enumerate(roles) if role == "user")
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        message = "`messages` must be a list of turns, each with a role and text content, and one the user's."
        raise InputError(message, where=f"{path}, line {line}") from error
    return Record(f"line {line}", "\n".join(texts[:asked]), texts[asked], "\n".join(texts[asked + 1 :]))


def _squad_row(row: Any, line: int, path: Path) -> Record:
    """Read SQuAD as Hugging Face's datasets exports it."""
    try:
        texts = row["context"], row["question"], *row["answers"]["text"][:1]
        return Record(value_text(row.get("id")) or f"line {line}", *(text.strip() for text in texts))
    except (KeyError, TypeError, AttributeError) as error:
        message = "expected SQuAD's context, question, and answers with a list `text`."
        raise InputError(message, where=f"{path}, line {line}") from error


def _squad(path: Path, articles: Any) -> list[Record]:
    try:
        records = [
            Record(str(qa["id"]), part["context"].strip(), qa["question"].strip(), answer["text"].strip())
            for article in articles
            for part in article["paragraphs"]
            for qa in part["qas"]
            for answer in qa["answers"][:1] or [{"text": ""}]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        layout = "data, paragraphs, context, and qas with id, question and answers"
        message = f"expected SQuAD's layout: {layout} ({type(error).__name__}: {error})."
        raise InputError(message, where=str(path)) from error
    if not records:
        raise InputError("there are no questions in it.", where=str(path))
    return records


@dataclass(frozen=True)
class Records:
    """A setting's file or folder, read when the scenario is."""

    path: Path
    items: Sequence[Record]

    def having(self, *fields: str) -> Sequence[Record]:
        """Return the records, if every one has these fields."""
        for record in self.items:
            for name in fields:
                if not getattr(record, name):
                    message = f"{record.id} has no {name}. Each record needs: {', '.join(fields)}."
                    raise InputError(message, where=str(self.path))
        return self.items


def _setting(value: Any, info: ValidationInfo) -> Records:
    if isinstance(value, Records):
        return value
    if not isinstance(value, str | Path):
        raise InputError(f"expected the path of a file or folder, got {inline(value)}.")
    sources = Sources.of(info)
    path = sources.path(value)
    for file in _documents(path) if path.is_dir() else [path]:
        sources.record(file)
    return sources.once("records", str(path), lambda: Records(path, read_records(path)))


RecordsSetting = Annotated[Records, PlainValidator(_setting), PlainSerializer(lambda found: str(found.path))]
