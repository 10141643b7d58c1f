import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from hwbed.core.display.join_tables import joined_tables
from hwbed.core.io.csv_writer import csv_bytes


def rows(table):
    return list(csv.reader(io.StringIO(csv_bytes(table).decode(), newline="")))


@given(st.lists(st.tuples(st.floats(), st.text(st.characters(codec="utf-8", min_codepoint=1))), min_size=1))
def test_numbers_read_back_exactly_and_text_starts_no_formula(pairs):
    for (number, text), row in zip(pairs, rows(pd.DataFrame(pairs))[1:], strict=True):
        assert repr(float(row[0] or "nan")) == repr(number)
        assert row[1] in (text, f"'{text}")
        assert not row[1].lstrip().startswith(("=", "@"))


def test_it_writes_what_pandas_does():
    table = pd.DataFrame(
        {
            "a,b": [0.1, np.nan, -np.inf],
            "small": np.float32([0.1, 2, np.nan]),
            "n": [1, -2, 2**62],
            "mixed": [1, 1.0, True],
            "text": ['say "hi"', None, "two\nlines"],
            "flag": [True, False, True],
            "nullable": pd.array([1, None, 3], "Int64"),
        }
    )
    for part in (pd.concat([table] * 1500), table[["text"]], table.iloc[:0]):
        assert csv_bytes(part).decode() == part.to_csv(index=False, lineterminator="\n")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "@SUM(1)", " =1", "\t1"])
def test_a_formula_stays_text(text):
    assert rows(pd.DataFrame({text: [text, "-1.5", "+3%"]})) == [
        [f"'{text}"],
        [f"'{text}"],
        ["-1.5"],
        ["+3%"],
    ]


def test_joined_tables_equal_those_joined_one_by_one():
    numbers, other = (
        pd.DataFrame({"a": [1, 2], "b": [0.5, 1]}, [7, 9]),
        pd.DataFrame({"a": [0.5], "x": ["own"]}),
    )
    parts = [
        ({"x": 1}, numbers),
        ({"x": 2.5}, numbers),
        ({}, other),
        ({"y": "k"}, numbers),
        ({"y": "l"}, numbers / 2),
    ]
    for count in range(1, len(parts) + 1):
        keyed = [
            pd.concat([pd.DataFrame(keys, index=table.index), table], axis=1) for keys, table in parts[:count]
        ]
        joined = joined_tables(("t", *part) for part in parts[:count])["t"]
        pd.testing.assert_frame_equal(joined, pd.concat(keyed, ignore_index=True))
