"""A model's tokenizer and chat template, which turn messages into the tokens that a server would count."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.documents import read_json
from hwbed.core.io.files import InputFile, PathText, read_text
from hwbed.core.models.hub import fetch_file, fetch_if_present, first_line, is_hub_id
from hwbed.core.models.hub_ids import HUB_IDS
from hwbed.core.settings import Sources
from hwbed.sim.traffic.chats import Message

Tokens = NDArray[np.uint32]
_VOCABULARY = "tokenizer.json"
_COMPANIONS = ("tokenizer_config.json", "chat_template.json", "chat_template.jinja")
"""A template in a later one replaces an earlier one's."""
_DAY = datetime.date(2026, 1, 1)
"""Some templates write today's date, which would make the counts differ from day to day."""
_PROBE = "a probe of the template"


@dataclass(frozen=True)
class TokenizerFiles:
    source: str
    """What a scenario can give to find them again."""
    vocabulary: InputFile
    companions: tuple[InputFile, ...]


def _find(name: str, sources: Sources) -> TokenizerFiles:
    path, hub_id = sources.path(name), HUB_IDS.get(name.lower(), name)
    if path.exists():
        is_vocabulary = path.is_file() and not path.name.endswith("config.json")
        folder = (path.parent if path.is_file() else path).resolve()
        vocabulary = folder / (path.name if is_vocabulary else _VOCABULARY)
        if not vocabulary.exists():
            raise InputError(f"{folder} has no {_VOCABULARY}.")
        companions = [folder / each for each in _COMPANIONS if (folder / each).exists()]
        source: str = PathText(vocabulary)
    elif is_hub_id(hub_id) and not name.endswith(".json"):
        source, vocabulary = name, fetch_file(hub_id, _VOCABULARY)
        companions = [found for each in _COMPANIONS if (found := fetch_if_present(hub_id, each).path)]
    else:
        raise InputError(f"'{name}' is not a shipped model, a file, a folder or a Hugging Face id.")
    return TokenizerFiles(source, sources.record(vocabulary), tuple(map(sources.record, companions)))


def find_tokenizer(name: str, sources: Sources) -> TokenizerFiles:
    require_packages("counting a trace's text needs", "tokenizers")
    return sources.once("tokenizer", name, lambda: _find(name, sources))


def _setting(value: Any, info: ValidationInfo) -> TokenizerFiles:
    if isinstance(value, TokenizerFiles):
        return value
    if not isinstance(value, str | Path):
        raise InputError("expected a Hugging Face id, or a folder with a tokenizer.json.")
    return find_tokenizer(value if isinstance(value, str) else str(value), Sources.of(info))


TokenizerSetting = Annotated[
    TokenizerFiles, PlainValidator(_setting), PlainSerializer(lambda files: files.source)
]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _compiled(template: str) -> Callable[..., str]:
    """Give a template what transformers gives it, in the same sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **keys: json.dumps(value, **{"ensure_ascii": False} | keys)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_DAY.strftime)
    # These tags only mark an answer for training.
    template = re.sub(r"(\{%-?\s*)generation(?=\s*-?%\})", r"\1if true", template)
    return sandbox.from_string(re.sub(r"(\{%-?\s*end)generation", r"\1if", template)).render


def plain_text(message: Message) -> str:
    """Return all that a message says: its reasoning, its content and its tool calls."""
    calls = (
        json.dumps(each["function"], ensure_ascii=False, default=str)
        for each in message.get("tool_calls", ())
    )
    return "\n".join(filter(None, (message.get("reasoning_content"), message["content"], *calls)))


class Tokenizer:
    def __init__(self, files: TokenizerFiles) -> None:
        import tokenizers

        try:
            self._own = tokenizers.Tokenizer.from_str(read_text(files.vocabulary.path))
        except Exception as error:  # It raises plain Exception.
            problem = f"not a {_VOCABULARY} ({first_line(error)})."
            raise InputError(problem, where=str(files.vocabulary.path)) from None
        self._own.no_truncation()
        self._own.no_padding()
        self._read_templates(files)
        added = self._own.get_added_tokens_decoder().values()
        marks = sorted((it.content for it in added if it.special and not it.lstrip), key=len, reverse=True)
        self._before_marks = re.compile(f"(?={'|'.join(map(re.escape, marks)) or '(?!)'})")
        self._wants_parts = False
        if self.has_template and _PROBE not in (self.prompt([{"role": "user", "content": _PROBE}]) or ""):
            self._wants_parts = True

    def _read_templates(self, files: TokenizerFiles) -> None:
        config: dict[str, Any] = {}
        for path in (each.path for each in files.companions):
            is_bare = path.suffix == ".jinja"
            config |= {"chat_template": read_text(path)} if is_bare else read_json(path, lines=False).data
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        self._special = {key: it.get("content") if isinstance(it, dict) else it for key, it in tokens.items()}
        given = config.get("chat_template") or []
        try:
            named = (
                {"default": given} if isinstance(given, str) else {it["name"]: it["template"] for it in given}
            )
            self._templates = {name: _compiled(text) for name, text in named.items()}
        except Exception as error:  # from Jinja, or from a list of another shape
            problem = f"its chat template cannot be read ({first_line(error)})."
            raise InputError(problem, where=str(files.source)) from None

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def prompt(self, messages: Sequence[Message], tools: list[Any] | None = None) -> str | None:
        """Return the text that the model continues, or None if no template takes these messages."""
        render = self._templates.get("tool_use" if tools else "default") or self._templates.get("default")
        if self._wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            keys = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
            return render(self._special | keys) if render else None
        except Exception:  # A template is a program, and may raise anything. Its message may quote the text.
            return None

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Cut each text before its special tokens, and encode each distinct piece once.

        No token spans such a cut. The turns of a conversation repeat all that came before them.
        """
        pieces = [self._before_marks.split(text) for text in texts]
        distinct = list(dict.fromkeys(piece for each in pieces for piece in each))
        # JSON may hold half an emoji.
        clean = [piece.encode(errors="replace").decode() for piece in distinct]
        encoded = self._own.encode_batch_fast(clean, add_special_tokens=False)
        ids = {piece: np.array(each.ids, np.uint32) for piece, each in zip(distinct, encoded, strict=True)}
        return [np.concatenate([ids[piece] for piece in each]) for each in pieces]

    @property
    def added_tokens(self) -> int:
        """How many it puts around a prompt that has no template, such as one to begin it."""
        return int(self._own.num_special_tokens_to_add(False))
