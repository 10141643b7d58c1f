"""The truncation audit: how much of each prompt a text encoder's window holds."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.detailmaster.items import DIMENSIONS, items_of, numbered
from hwbed.methods.detailmaster.records import Record, checked
from hwbed.methods.shared.language.model import LanguageModel

TOKENIZER = "google/owlvit-base-patch32"
"""It has CLIP's vocabulary, as Stable Diffusion does."""


def tokenizer_of(tokenizer: Any) -> Any:
    loaded = LanguageModel(str(tokenizer)).tokenizer() if isinstance(tokenizer, str | Path) else tokenizer
    if not getattr(loaded, "is_fast", False) or len(loaded) <= len(loaded.all_special_ids):
        raise InputError(f"expected a Hugging Face fast tokenizer, its id or its folder; got {tokenizer}.")
    return loaded


def token_ends(tokenizer: Any, text: str) -> list[int]:
    """Return the offset in the text at which each token ends. Special tokens are left out."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [end for _, end in encoded["offset_mapping"]]


def start_of(tokenizer: Any, text: str, window: int) -> str:
    """Return as much of the text as the window holds beside the special tokens."""
    ends, room = token_ends(tokenizer, text), window - tokenizer.num_special_tokens_to_add()
    return text[: ends[room - 1]] if len(ends) > room else text


def mention(text: str, prompt: str) -> re.Match[str] | None:
    """Find the first place where the prompt has the text word for word, in any letter case."""
    return re.search(rf"(?<!\w){re.escape(text.strip())}(?!\w)", prompt, re.IGNORECASE)


def _annotations(record: Record, kept: int) -> Iterator[tuple[str, bool, bool]]:
    """Yield each one's kind, whether the prompt has its words, and whether its first `kept` letters do."""
    for item in items_of(record):
        found = mention(item.text, record.polished_prompt)
        yield item.kind, found is not None, found is not None and found.end() <= kept


def audit(records: Sequence[Record], *, tokenizer: Any = TOKENIZER, window: int = 77) -> pd.DataFrame:
    """Count the tokens, whole prompts and annotations that fit a window, which includes special tokens.

    An annotation can be `placed` only if the prompt has it word for word. It `fits` if its first such
    mention ends inside the window, and `share` is of those placed. A repeated prompt counts once.
    """
    records, loaded = checked(records), tokenizer_of(tokenizer)
    special = loaded.num_special_tokens_to_add()
    require_count("window", window, least=special + 1)
    room, rows = window - special, []
    for record in numbered(records).values():
        ends = token_ends(loaded, record.polished_prompt)
        rows += [("tokens", len(ends), len(ends), min(len(ends), room)), ("prompts", 1, 1, len(ends) <= room)]
        kept = len(start_of(loaded, record.polished_prompt, window))
        rows += [(kind, 1, placed, fits) for kind, placed, fits in _annotations(record, kept)]
    totals = pd.DataFrame(rows, columns=["kind", "total", "placed", "fits"]).set_index("kind").astype(int)
    order = [kind for kind in ("tokens", "prompts", *DIMENSIONS) if kind in totals.index]
    table = totals.groupby("kind").sum().loc[order].reset_index()
    return table.assign(share=table["fits"] / table["placed"])
