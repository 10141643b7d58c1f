"""Removing a document changes at most one shard, whatever holds the documents."""

import io
import uuid
from collections import deque

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings, strategies as st
from pearl_parts import CORPUS, QUESTION, TOKENIZER

from hwbed import InputError
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.shared.language.records import Record, read_records


class Words:
    """A tokenizer quick enough to build thousands of indexes."""

    def __call__(self, text, **_):
        return {"input_ids": [int(word[1:]) for word in text.split()]}

    def decode(self, tokens):
        return " ".join(f"w{token}" for token in tokens)


def retrieved(documents, shards=16):
    return Index(Words(), documents, shards, 3).retrieve(QUESTION)


def changed(one, other):
    return sum(a != b for a, b in zip(one, other, strict=True))


def filled(documents):
    return sum(map(bool, retrieved(documents)))


# Each is built from (a number that lasts, a text). Many ignore it, and number the documents afresh.
CONTAINERS = {
    "list": lambda rows: [text for _, text in rows],
    "tuple": lambda rows: tuple(text for _, text in rows),
    "set": lambda rows: {text for _, text in rows},
    "deque": lambda rows: deque(text for _, text in rows),
    "generator": lambda rows: (text for _, text in rows),
    "open file": lambda rows: io.StringIO("\n".join(text for _, text in rows)),
    "array": lambda rows: np.array([text for _, text in rows]),
    "object array": lambda rows: np.array([text for _, text in rows], dtype=object),
    "pandas index": lambda rows: pd.Index([text for _, text in rows]),
    "dict": dict,
    "dict's values": lambda rows: dict(rows).values(),
    "dict by uuid": lambda rows: {uuid.UUID(int=key): text for key, text in rows},
    "dict by position": lambda rows: {n: text for n, (_, text) in enumerate(rows)},
    "dict by position from 1": lambda rows: {n: text for n, (_, text) in enumerate(rows, 1)},
    "dict by position in words": lambda rows: {f"doc {n}": text for n, (_, text) in enumerate(rows)},
    "records": lambda rows: [Record(f"person {key // 2}", text) for key, text in rows],
    "records by line": lambda rows: [Record(f"line {n}", text) for n, (_, text) in enumerate(rows)],
    "records by position": lambda rows: [Record(n, text) for n, (_, text) in enumerate(rows)],
    "records with questions": lambda rows: [Record(f"q{n}", row[1], "Why?") for n, row in enumerate(rows)],
    "series": lambda rows: pd.Series([text for _, text in rows]),
    "series of categories": lambda rows: pd.Series([text for _, text in rows], dtype="category"),
    "series by key": lambda rows: pd.Series(dict(rows)),
    "series by named position": lambda rows: pd.Series([text for _, text in rows]).rename_axis("row"),
    "series with gaps": lambda rows: pd.Series([row[1] for row in rows], [key or None for key, _ in rows]),
    "series by group and position": lambda rows: pd.concat({"a": pd.Series([text for _, text in rows])}),
}
INDEXES = {
    "range": pd.RangeIndex,
    "stepped range": lambda count: pd.RangeIndex(100, 100 + 2 * count, 2),
    "named range": lambda count: pd.RangeIndex(count, name="id"),
    "integers": lambda count: pd.Index(np.arange(count)[::-1]),
    "floats": lambda count: pd.Index([np.nan, *range(1, count)]),
    "strings": lambda count: pd.Index([f"person {n // 2}" for n in range(count)]),
    "categories": lambda count: pd.CategoricalIndex([f"person {n % 3}" for n in range(count)]),
    "mixed": lambda count: pd.Index([n if n % 2 else f"p{n}" for n in range(count)]),
    "dates": lambda count: pd.date_range("2020-01-01", periods=count, freq="12h"),
    "two levels": lambda count: pd.MultiIndex.from_arrays([["a"] * count, range(count)]),
}
corpora = st.lists(st.sampled_from(CORPUS[:6]), min_size=2, max_size=8)  # Few texts, so many are copies.


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@settings(max_examples=10)
@given(texts=corpora)
@example(texts=CORPUS[:6])
def test_removing_a_document_changes_at_most_one_shard(container, texts):
    rows = list(enumerate(texts))
    whole = retrieved(container(rows))
    assert any(whole)
    assert retrieved(container(rows[::-1])) == whole
    for gone in range(len(rows)):
        assert changed(whole, retrieved(container(rows[:gone] + rows[gone + 1 :]))) <= 1


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@settings(max_examples=10)
@given(texts=corpora)
@example(texts=CORPUS[:6])
def test_dropping_a_row_of_a_series_changes_at_most_one_shard(index, texts):
    series = pd.Series(texts, index(len(texts)))
    whole = retrieved(series)
    assert retrieved(series.iloc[::-1]) == whole
    for gone in range(len(texts)):
        assert changed(whole, retrieved(series[np.arange(len(texts)) != gone])) <= 1


def test_dropping_one_of_300_rows_changes_one_of_64_shards_or_none():
    series = pd.Series([f"w1 w{n + 3}" for n in range(300)])
    whole = retrieved(series, 64)
    assert {changed(whole, retrieved(series.drop(gone), 64)) for gone in range(0, 300, 15)} == {0, 1}


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
def test_removing_any_document_of_a_file_changes_at_most_one_shard(tmp_path, suffix):
    def read(texts):
        path = tmp_path / f"documents{suffix}"
        path.write_text("\n\n".join(texts) if suffix == ".txt" else "\n".join(["text", *texts]))
        return Index(TOKENIZER, read_records(path), 4, 3).retrieve(QUESTION)

    whole = read(CORPUS[:10])
    assert {changed(whole, read(CORPUS[:n] + CORPUS[n + 1 : 10])) for n in range(10)} == {0, 1}
    assert read(CORPUS[9::-1]) == whole


def test_a_missing_id_in_a_table_does_not_rename_the_others(tmp_path):
    def read(ids):
        pd.DataFrame({"id": ids, "text": CORPUS[: len(ids)]}).to_csv(tmp_path / "table.csv", index=False)
        return retrieved(read_records(tmp_path / "table.csv"))

    assert changed(read([*range(100, 110), None]), read(range(100, 110))) <= 1


def test_what_shares_an_id_or_is_an_unlabelled_copy_fills_one_shard():
    assert filled([Record(f"q{n}", "w1 w5", f"question {n}", "w5") for n in range(30)]) == 1
    assert filled([Record("patient 7", text) for text in CORPUS]) == 1
    assert filled({n: Record("patient 7", text) for n, text in enumerate(CORPUS)}) == 1
    assert filled(pd.Series(CORPUS, ["patient 7"] * 20)) == 1
    assert filled(pd.Series("w1 w5", pd.Index([7] * 30, name="patient"))) == 1
    assert filled(["w1 w5"] * 30) == filled(pd.Series(["w1 w5"] * 30).drop(3)) == 1


def test_copies_under_their_own_keys_count_separately():
    assert filled(dict.fromkeys(range(1000, 1100), "w1 w5")) == 16
    assert filled(pd.Series("w1 w5", pd.RangeIndex(100, name="id"))) == 16


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (pd.Series(["w1", "w2"], [7, 7]), "7 is the id of several texts, but a number may be a position"),
        ([Record(7, "w1"), Record(7, "w2")], "give the ids as strings"),
        ([Record("p7", text, "Why?", "So.") for text in ("w1", "w2")], "'p7' is the id of several texts"),
        (np.array("w1"), "list of texts"),
    ],
)
def test_texts_that_cannot_be_kept_together_are_refused(documents, message):
    with pytest.raises(InputError, match=message):
        retrieved(documents)
