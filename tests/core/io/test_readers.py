"""The table and document readers: properties over files that pandas and ruamel.yaml wrote, and limits."""

import gzip
import io
import json
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from ruamel.yaml import YAML

from hwbed import InputError
from hwbed.core.io import files
from hwbed.core.io.documents import parse_yaml, read_json, read_yaml
from hwbed.core.io.json_text import json_records
from hwbed.core.io.tables import reader
from hwbed.core.io.tables.reader import ANY_COLUMNS, Layout, read_table
from hwbed.core.io.tables.text_column import BATCH_ROWS
from hwbed.sim import read_trace

SAVING = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
REQUESTS = st.lists(
    st.tuples(st.integers(0, 10**7), st.integers(0, 5000), st.integers(0, 10**8)), min_size=1, max_size=8
)
WORDS = st.text("abeNO é€:#,-'\"[{&*0159.\n", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
DOCUMENTS = st.dictionaries(st.text("abc_", min_size=1, max_size=4), VALUES, min_size=1, max_size=4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "saved"


def save(path, text, saving=("utf-8", "\n", False)):
    encoding, line_end, packed = saving
    raw = text.replace("\n", line_end).encode(encoding)
    path.write_bytes(gzip.compress(raw) if packed else raw)
    return path


@given(
    REQUESTS,
    SAVING,
    st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|."]),
    st.permutations(["input_tokens", "output_tokens", "arrival_s", "note"]),
    st.sampled_from([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "]),
    st.sampled_from(["", "Requêtes, mars\n\n", "# exported\n"]),
    st.sampled_from([int, float]),
    WORDS,
)
def test_a_trace_reads_the_same_however_it_was_saved(
    path, rows, saving, marks, order, spell, title, kind, note
):
    inputs, outputs, times = np.array(rows).T
    frame = pd.DataFrame({"input_tokens": inputs, "output_tokens": outputs}).astype(kind)
    frame = frame.assign(arrival_s=times / 100, note=note)[order].rename(columns=spell)
    text = frame.to_csv(index=False, sep=marks[0], decimal=marks[1], lineterminator="\n")
    traffic = read_trace(
        save(path, title + text.replace("\n", f"\n\n{marks[0] * 3}\n", 1), saving), keep_bursts=True
    )
    expected = sorted(rows, key=lambda row: row[2])
    assert list(zip(traffic.input_tokens, traffic.output_tokens, strict=True)) == [r[:2] for r in expected]
    assert traffic.arrival_s == pytest.approx((np.sort(times) - times.min()) / 100, abs=1e-9)


SPELLINGS = {
    "%Y-%m-%dT%H:%M:%S.%f%z": None,
    "%Y/%m/%d %H:%M:%S,%f": None,
    "%a, %d %b %Y %H:%M:%S.%f GMT": None,
    "%a %b %d %H:%M:%S.%f %Y": None,
    "%a %b %d %Y %H:%M:%S.%f GMT%z": None,
    "%d/%b/%Y:%H:%M:%S.%f %z": None,
    "%B %d, %Y at %I:%M:%S.%f %p PST": None,
    "%d.%m.%Y %H:%M:%S.%f": "day-first",
    "%d/%m/%y %H:%M:%S.%f": "day-first",
    "%m/%d/%Y %I:%M:%S.%f %p": "month-first",
    "%y-%m-%d %H:%M:%S.%f": "year-first",
}


@settings(max_examples=150)
@given(
    st.datetimes(datetime(2015, 1, 1), datetime(2035, 1, 1)),
    st.lists(st.tuples(st.integers(0, 3 * 86_400 * 10**6), st.integers(-11, 12)), min_size=2, max_size=4),
    st.sampled_from(list(SPELLINGS)),
)
def test_a_timestamp_is_read_right_or_the_setting_is_named(path, start, steps, spelling):
    times = [start + timedelta(microseconds=step) for step, _ in steps]
    if "%z" in spelling:
        zones = [timezone(timedelta(hours=hours)) for _, hours in steps]
        times = [(time + z.utcoffset(None)).replace(tzinfo=z) for time, z in zip(times, zones, strict=True)]
    rows = "".join(f"{time.strftime(spelling)}\t1\t1\n" for time in times)
    save(path, f"TIMESTAMP\tContextTokens\tGeneratedTokens\n{rows}")
    try:
        traffic = read_trace(path, keep_bursts=True, time_zone="UTC")
    except InputError as error:
        assert "`date_order`" in str(error) and SPELLINGS[spelling] in str(error)
        traffic = read_trace(path, date_order=SPELLINGS[spelling], keep_bursts=True, time_zone="UTC")
    assert traffic.arrival_s.tolist() == sorted((time - min(times)).total_seconds() for time in times)


@given(
    st.lists(st.integers(-(10**8), 10**8) | st.integers(1000, 999_999), min_size=1, max_size=4),
    st.integers(0, 4),
    st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), ("\u202f", ","), ("'", ".")]),
)
def test_a_number_is_read_right_or_refused_as_doubtful(path, wholes, decimals, marks):
    values = [whole / 10**decimals for whole in wholes]
    texts = [f"{value:,.{decimals}f}".translate(dict(zip(b",.", marks, strict=True))) for value in values]
    table = read_table(save(path, "x;y\n" + "".join(f"{text};1\n" for text in texts)), [ANY_COLUMNS])
    try:
        assert table.numbers("x").tolist() == values
    except InputError as error:
        assert "a decimal mark or a thousands mark" in str(error)
        assert decimals in (0, 3) and all(len(text.lstrip("-")) < 8 for text in texts)


@settings(max_examples=200)
@given(
    st.text('019,;.\t"\n :-e#x{}', max_size=30), st.sampled_from(["input_tokens,output_tokens,time\n", '{"'])
)
def test_any_text_gives_traffic_or_an_input_error_with_the_file(path, text, start):
    try:
        assert 0 < len(read_trace(save(path, start + text), time_unit="s")) <= text.count("\n") + 1
    except InputError as error:
        assert str(error).startswith(str(path))


@settings(max_examples=30)
@given(st.integers(0, 3 * BATCH_ROWS - 1), st.sets(st.integers(0, 3 * BATCH_ROWS - 1), max_size=6))
def test_a_fault_has_its_line_in_any_batch(path, bad, odd):
    rows = [f'{"x" if row == bad else row},"a"\n' for row in range(3 * BATCH_ROWS)]
    for row in odd:
        rows[row] = "\n# a remark\n" + rows[row] if row % 2 else rows[row].replace("a", "a\n\nb")
    text = "n,note\n" + "".join(rows)
    table = read_table(save(path, text), [Layout("test", ("n",))])
    assert len(table.lines) == len(rows)
    line = text[: text.index("x")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {line}: n must be a number"):
        table.counts("n")


def test_a_late_row_settles_the_mark_and_the_order_of_earlier_ones(path):
    head, rows = "input_tokens;output_tokens;arrival_s\n", 2 * BATCH_ROWS
    assert (
        read_trace(save(path, head + "1;1;1,250\n" * rows + "1;1;2,5\n"), keep_bursts=True).arrival_s[-1]
        == 1.25
    )
    late = head + "1;1;11/02/2024 10:00\n" * rows + "1;1;13/02/2024 10:00\n"
    assert read_trace(save(path, late), keep_bursts=True).arrival_s[-1] == 2 * 86_400


@settings(max_examples=50)
@given(st.lists(DOCUMENTS, min_size=1, max_size=3), st.sampled_from([None, 1]), st.booleans())
def test_json_records_in_pieces_are_the_whole_texts(records, indent, as_array):
    text = "\n".join(json.dumps(each, indent=indent) for each in ([records] if as_array else records))
    found = list(json_records(Path(), text.splitlines(keepends=True)))
    assert [record for _, record in found] == records and found == list(json_records(Path(), text))


@settings(max_examples=60)
@given(DOCUMENTS, SAVING, st.booleans())
def test_a_document_reads_back_with_its_lines(path, data, saving, fenced):
    writer, stream = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(data, stream)
    for read, text in ((read_yaml, stream.getvalue()), (read_json, json.dumps(data, indent=1))):
        text = f"```text\n{text}\n```\n" if fenced else text
        document = read(save(path, text, saving))
        assert document.data == data
        for key in data:
            line = int(document.place((key,)).rpartition(" ")[2])
            assert text.split("\n")[line - 1].strip().replace('"', "").startswith(f"{key}:")


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"a1:-[]{},?|\n ", ": ", "&a ", "*a ", "<<: ", "!!int ", "!!set ", "!x "])))
def test_any_yaml_gives_plain_data_or_an_input_error(parts):
    with suppress(InputError):
        data = parse_yaml("".join(parts), "s.yaml").data
        assert json.loads(json.dumps(data)) == data


def laughs(first, template):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.format(', '.join([f'*a{n}'] * 9))}\n" for n in range(12)
    )


REFUSED = {
    "size": (read_yaml, "a: 1\n" * 200_001, "over 1 MB"),
    "values": (read_yaml, "a: [" + "1," * 200_001 + "]", "200,000 values or lines"),
    "nesting": (read_yaml, "a: " + "[" * 50 + "]" * 50, "line 1: values are nested more than 50 deep"),
    "nesting past the stack": (read_yaml, "- " * 100_000, "nested more than 50"),
    "an alias of itself": (read_yaml, "a: &a [*a]", "nested more than 50"),
    "aliases": (read_yaml, laughs("[1]", "[{}]"), "200,000 values"),
    "merges": (read_yaml, laughs("{x: 1}", "{{<<: [{}]}}"), "200,000 values"),
    "aliases of text": (read_yaml, laughs("x" * 5000, "[{}]"), "10,000,000 characters"),
    "a list as a key": (read_yaml, "a: 1\nb: {[1]: 2}", "line 2: a key must be"),
    "keys that read alike": (read_yaml, "1: a\n'1': b", "line 2: found duplicate key"),
    "thousands in a list": (read_yaml, "a: 1\nb: [1,000, 2,000]", "line 2: ',000' starts a new item"),
    "json nesting": (read_json, '{"a":' * 51 + "1" + "}" * 51, "nested more than 50"),
    "json past the stack": (read_json, "[" * 100_000, "nested more than 50"),
    "json keys": (read_json, '{"a": 1, "b": 1, "a": 2}', 'duplicate key "a"'),
    "json digits": (read_json, '{"a": ' + "1" * 5000 + "}", "not valid JSON"),
    "json comma": (read_json, '{"a": 1,\n}', "a comma comes before"),
    "record nesting": (
        read_trace,
        '{"a": 1}\n{"a":' + "[" * 50 + "]" * 50 + "}",
        "line 2: values are nested",
    ),
    "record past the stack": (read_trace, '{"a":' * 100_000, "line 1: values are nested"),
    "a long record's fault": (read_trace, '[{\n"a": 1,\n"b": x}]', "line 3: not valid JSON"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_and_cause(path, case):
    read, text, message = REFUSED[case]
    with pytest.raises(InputError, match=message) as error:
        read(save(path, text))
    assert str(error.value).startswith(str(path))


def test_a_document_may_reach_the_limit_of_depth_and_merge_an_alias(path):
    deep = '{"a":' * 50 + "1" + "}" * 50
    assert read_yaml(save(path, deep)).data == read_json(path).data == json.loads(deep)
    merged = read_yaml(save(path, "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"))
    assert merged.data["b"] == {"x": 1, "y": 3}


def test_a_clock_in_seconds_refuses_unix_milliseconds(path):
    table = read_table(save(path, "s,ms\n1700000000.5,1700000000500\n"), [ANY_COLUMNS])
    assert table.seconds("s").tolist() == [1700000000.5]
    with pytest.raises(InputError, match="line 2: ms is 1700000000500, too large"):
        table.seconds("ms")


def test_too_many_lines_are_refused_before_any_is_parsed(path):
    path.write_bytes(gzip.compress(b"1\n" * 10**6) * 101)
    with pytest.raises(InputError, match="over 100,000,050 lines"):
        read_trace(path)


@pytest.mark.parametrize(
    "write", [pd.DataFrame.to_parquet, lambda f, path: f.to_json(path, orient="records")]
)
def test_rows_are_counted_where_there_are_no_lines(path, monkeypatch, write):
    monkeypatch.setattr(reader, "MOST_ROWS", 2)
    write(pd.DataFrame({"input_tokens": [1, 2, 3], "output_tokens": 1}), path)
    with pytest.raises(InputError, match="over 2 rows"):
        read_trace(path)


@pytest.mark.parametrize("read", [files.read_text, read_trace])
def test_a_gzip_bomb_is_refused(path, monkeypatch, read):
    monkeypatch.setattr(files, "MOST_UNPACKED_BYTES", 5_000_000)
    path.write_bytes(gzip.compress(b"1" * 10**6) * 20)
    with pytest.raises(InputError, match="unpacks to over 5 MB"):
        read(path)
