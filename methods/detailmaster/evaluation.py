"""The verdicts on a set of pictures, and the scores that they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.detailmaster.items import DIMENSIONS
from hwbed.methods.detailmaster.rates import rate
from hwbed.methods.detailmaster.records import Record
from hwbed.methods.detailmaster.truncation import TOKENIZER, token_ends, tokenizer_of


def in_order(items: pd.DataFrame, by: str) -> list[tuple[str, pd.DataFrame]]:
    """Split items by `kind` or by `dimension`, in the benchmark's order."""
    require_choice("grouping", by, ("kind", "dimension"))
    names = dict.fromkeys(DIMENSIONS if by == "kind" else DIMENSIONS.values())
    groups = dict(list(items.groupby(by)))
    return [(name, groups[name]) for name in names if name in groups]


def joined_under(label: str, tables: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """Join tables, with their keys as a first column."""
    return joined_tables(("", {label: key}, table) for key, table in tables.items())[""]


def _score(items: pd.DataFrame) -> dict[str, Any]:
    score, low, high = rate(items["passed"], items["image"])
    found = items.loc[items["box"].notna() & (items["kind"] != "presence"), "passed"]
    return {
        "score": score,
        "low": low,
        "high": high,
        "items": len(items),
        "images": items["image"].nunique(),
        "unscorable": items["passed"].isna().mean(),
        "if_unscorable_fail": items["passed"].sum() / len(items),
        "if_unscorable_pass": items["passed"].fillna(True).sum() / len(items),
        "among_found": found.astype(float).mean(),
    }


def scores(items: pd.DataFrame, by: str) -> pd.DataFrame:
    return pd.DataFrame({by: name} | _score(own) for name, own in in_order(items, by))


def length_bands(lengths: "pd.Series[int]", bins: int | Sequence[int]) -> "pd.Series[int]":
    """Number each length's band. A count of bins gives about equal ones, and an edge starts a band."""
    if isinstance(bins, Sequence):
        for edge in bins:
            require_count("an edge of bins", edge)
        if any(low >= high for low, high in pairwise(bins)):
            raise InputError(f"the edges of bins must rise; got {list(bins)}.")
        edges = np.asarray(bins, dtype=float)
    else:
        require_count("bins", bins)
        edges = np.quantile(lengths, np.arange(1, bins) / bins)
    return pd.Series(np.searchsorted(edges, lengths.to_numpy(), side="right"), index=lengths.index)


def scores_by_length(items: pd.DataFrame, bins: int | Sequence[int], by: str) -> pd.DataFrame:
    """`items` has its prompts' `tokens`."""
    lengths = items.groupby("record")["tokens"].first()
    rows = []
    for _, band in lengths.groupby(length_bands(lengths, bins)):
        span = {"min_tokens": band.min(), "max_tokens": band.max(), "mean_tokens": band.mean()}
        own = items[items["record"].isin(band.index)]
        rows += [{by: name} | span | _score(part) for name, part in in_order(own, by)]
    return pd.DataFrame(rows)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The verdicts that `evaluate` reached, and the scores that they add up to."""

    items: pd.DataFrame = field(repr=False)
    """A row for each item. `passed` is missing where it could not be scored, and `reason` always says why."""
    records: tuple[Record, ...] = field(repr=False)
    """The records, which the column `record` of `items` numbers from 0."""
    reused: int = 0
    """The number of replies that the cache had from other runs."""

    @property
    def unscorable(self) -> float:
        """The share of items that could not be scored. No score counts them."""
        return float(self.items["passed"].isna().mean())

    def scores(self, *, by: str = "kind") -> pd.DataFrame:
        """Return the nine scores, or with by="dimension", presence and the four dimensions."""
        return scores(self.items, by)

    def by_length(
        self, *, tokenizer: Any = TOKENIZER, bins: int | Sequence[int] = 4, by: str = "dimension"
    ) -> pd.DataFrame:
        """Return the scores in bands of prompt length: `bins` about equal ones, or those with these edges."""
        return scores_by_length(with_tokens(self, tokenizer), bins, by)


def with_tokens(evaluation: Evaluation, tokenizer: Any) -> pd.DataFrame:
    loaded = tokenizer_of(tokenizer)
    lengths = np.array([len(token_ends(loaded, record.polished_prompt)) for record in evaluation.records])
    return evaluation.items.assign(tokens=lengths[evaluation.items["record"]])
