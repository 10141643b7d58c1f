"""Traces as real systems write them: coarse clocks, odd units, stray text and other formats."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import stats

import hwbed
from hwbed import InputError
from hwbed.sim import read_trace

HEADER = "arrival_s,input_tokens,output_tokens"
MOONCAKE = "timestamp,input_length,output_length"
BURSTGPT = "Timestamp,Request tokens,Response tokens"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
ARRIVALS_S = np.cumsum(np.random.default_rng(0).exponential(0.2, 3000))
START = pd.Timestamp("2024-03-14 09:00")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "log"


def at(header, times):
    return saved(header + "".join(f"\n{time},{200 + row},20" for row, time in enumerate(times)))


def served(trace, **keys):
    return hwbed.run(
        {"study": "serving", "gpu": "h100-sxm", "model": "qwen3-8b", "workload": {"trace": trace}} | keys
    )


def dates(seconds, form):
    return (START + pd.to_timedelta(seconds, unit="s")).strftime(form)


COARSE = {
    "a spreadsheet's minutes": (AZURE, dates(ARRIVALS_S, "%m/%d/%Y %H:%M"), 60, {}),
    "seconds": (AZURE, dates(ARRIVALS_S, "%Y-%m-%dT%H:%M:%SZ"), 1, {}),
    "Unix seconds": (HEADER, 1_700_000_000 + ARRIVALS_S.astype(int), 1, {}),
    "a scrape every 15 s": (HEADER, ARRIVALS_S // 15 * 15, 15, {}),
    "a jittered 3 s": (MOONCAKE, (ARRIVALS_S // 3 * 2999.9).astype(int), 3, {}),
    "minutes as days": (BURSTGPT, (45_365.375 + ARRIVALS_S // 60 / 1440).round(5), 60, {"time_unit": "d"}),
}


@pytest.mark.parametrize("clock", COARSE)
def test_a_coarse_clock_makes_no_bursts(clock):
    header, times, tick_s, settings = COARSE[clock]
    traffic = read_trace(at(header, times), **settings)
    assert traffic.input_tokens.tolist() == list(range(200, 3200))
    assert np.abs(traffic.arrival_s - ARRIVALS_S).max() < 1.2 * tick_s
    assert stats.ks_2samp(np.diff(traffic.arrival_s), np.diff(ARRIVALS_S)).statistic < 0.04
    assert f"every {tick_s} s" in traffic.notes[0]
    assert np.array_equal(traffic.arrival_s, read_trace("log", **settings).arrival_s)
    assert not np.array_equal(traffic.arrival_s, read_trace("log", seed=1, **settings).arrival_s)
    kept = read_trace("log", keep_bursts=True, **settings)
    assert len(set(kept.arrival_s)) == len(set(times)) and not kept.notes


def test_a_log_inside_one_tick_is_spread_over_it():
    assert 50 < read_trace(at(AZURE, ["3/14/2024 9:05"] * 100)).arrival_s[-1] < 60


@pytest.mark.parametrize("times", [[0, 0, 0], [0, 1.2345, 1.2345, 7.6513], [0, 1, 2, 5]])
def test_a_fine_clocks_bursts_and_untied_times_stay(times):
    assert read_trace(at(HEADER, times)).arrival_s.tolist() == times


def test_minute_stamps_give_the_latency_of_the_exact_times_and_the_report_says_so():
    exact = served(at(HEADER, ARRIVALS_S[:600])).summary["p99_ttft_ms"][0]
    results = served(at(AZURE, COARSE["a spreadsheet's minutes"][1][:600]), repeats=2)
    assert results.summary["p99_ttft_ms"].tolist() == pytest.approx([exact] * 2, rel=0.5)
    assert results.summary["p99_ttft_ms"].nunique() == 2
    assert any("`keep_bursts`" in warning for warning in results.warnings)
    assert served({"file": "log", "keep_bursts": True}).summary["p99_ttft_ms"][0] > 20 * exact


@pytest.mark.parametrize(
    ("header", "times", "unit", "span_s"),
    [
        (MOONCAKE, [0.0, 0.37, 2.11, 48.5], "s", 48.5),
        (MOONCAKE, range(0, 4000, 3), "s", 3999),
        (MOONCAKE, [0, 7, 44, 131], "s", 131),
        (MOONCAKE.replace("timestamp", "timestamp_ms"), np.arange(40) * 1.25, "s", 48.75),
        (BURSTGPT, [0, 431, 1922, 8507], "ms", 8.507),
        (HEADER, np.arange(40) * 207, "ms", 8.073),
        (BURSTGPT, [45300.5, 45300.500174, 45300.75], "d", 21_600),
        (HEADER, [45300.5, 45300.500174, 45300.75], "d", 21_600),
    ],
)
def test_values_that_belie_the_columns_unit_are_asked_about(header, times, unit, span_s):
    with pytest.raises(InputError, match=f"Set `time_unit` to {unit}\\b"):
        read_trace(at(header, times))
    assert read_trace("log", time_unit=unit).arrival_s[-1] == pytest.approx(span_s)


@pytest.mark.parametrize(
    ("header", "times", "span_s"),
    [
        (MOONCAKE, [0, 100, 250], 0.25),
        (MOONCAKE, (ARRIVALS_S * 1000).astype(int) + np.arange(3000), np.ptp(ARRIVALS_S) + 3),
        (BURSTGPT, [45_300, 45_341, 45_420], 120),
        (HEADER, [45_300.5, 45_341.2, 45_420.5], 120),
        (MOONCAKE, [20240314095958, 20240314100003, 20240315100003], 86_405),
        (HEADER, [202403140959, 202403141001], 120),
        (AZURE, ["20240314T095958Z", "20240314T100003.5Z"], 5.5),
        (MOONCAKE, [20240314095958250, 20240314100003000], 4.75),
    ],
)
def test_times_that_speak_for_themselves(header, times, span_s):
    assert read_trace(at(header, times)).arrival_s[-1] == pytest.approx(span_s, abs=0.002)


def test_a_bailian_trace_counts_seconds_and_16_tokens_to_an_id():
    rows = [
        {"chat_id": n, "parent_chat_id": -1, "timestamp": 1.5 * n, "input_length": 64, "output_length": 4}
        | {"hash_ids": [0, 1, 10 + n, 20 + n]}
        for n in range(4)
    ]
    assert read_trace(saved("\n".join(map(json.dumps, rows)))).arrival_s.tolist() == [0, 1.5, 3, 4.5]
    engine = {"enable_prefix_caching": True, "block_size": 16}  # The 32 shared tokens fill no block of 64.
    assert served("log", engine=engine).summary["prefix_hit_rate"][0] == 3 / 8


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2024-10-26 23:30Z"),
        ("America/Chicago", "2023-11-05 05:30Z"),
        ("Australia/Sydney", "2025-04-05 14:30Z"),
    ],
)
def test_a_clock_that_goes_back_is_asked_about(zone, start, newest_first):
    seconds = np.arange(0, 3 * 3600, 431)
    local = (pd.Timestamp(start) + pd.to_timedelta(seconds, unit="s")).tz_convert(zone).tz_localize(None)
    at(AZURE, local[::-1] if newest_first else local)
    with pytest.raises(InputError, match=r"summer time ends\. Set `time_zone`"):
        read_trace("log")
    assert read_trace("log", time_zone=zone).arrival_s.tolist() == seconds.tolist()
    assert read_trace("log", time_zone="UTC").arrival_s[-1] == seconds[-1] - 3600


def test_rows_out_of_order_on_any_other_night_are_sorted():
    times = ["2024-10-20 02:50", "2024-10-20 02:10", "2024-10-20 02:55"]
    assert read_trace(at(AZURE, times)).arrival_s.tolist() == [0, 2400, 2700]


def test_a_zone_closes_the_gap_in_spring():
    at(AZURE, ["2024-03-31 01:59:58", "2024-03-31 03:00:01"])
    assert read_trace("log", time_zone="Europe/Berlin").arrival_s.tolist() == [0, 3]
    with pytest.raises(InputError, match=r"line 2.*Europe/London skips"):
        read_trace("log", time_zone="Europe/London")


PIECES = ['"', '""', ' "', "word", " ", "27", ", and", "'", "#", "\\", "é", "\0", "Total"]


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=2, max_size=6),
    st.sampled_from(",\t;"),
    st.booleans(),
)
def test_unescaped_text_in_an_unused_column_changes_no_request(prompts, delimiter, comes_first):
    rows = [["arrival_s", "input_tokens", "output_tokens", "prompt"]]
    rows += [
        [str(n), str(307 + 11 * n), "5", f"{prompt}x"[: -(n % 2) or None]] for n, prompt in enumerate(prompts)
    ]
    if comes_first:
        rows = [[f"{row[-1]}.", *row[:-1]] for row in rows]
    lines = [delimiter.join(row) + "\n" for row in rows]
    try:
        traffic = read_trace(saved("".join(lines)))
    except InputError as error:  # Only if it is also valid CSV of other rows.
        assert "a quote here runs on" in str(error)
        assert len(list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))) < len(
            rows
        )
    else:
        assert traffic.input_tokens.tolist() == [307 + 11 * n for n in range(len(prompts))]


def log_with(prompts, order=("arrival_s", "prompt", "input_tokens", "output_tokens")):
    rows = [
        {"arrival_s": n, "input_tokens": 9, "output_tokens": 9, "prompt": prompts.get(n, "hi")}
        for n in range(12)
    ]
    return pd.DataFrame(rows)[list(order)]


def unescaped(frame):
    return "\n".join([",".join(frame.columns), *(",".join(map(str, row)) for row in frame.to_numpy())])


@pytest.mark.parametrize("order", list(itertools.permutations([*HEADER.split(","), "prompt"])))
def test_stray_quotes_beside_stray_commas_swallow_no_rows(order):
    log = log_with({1: '"Hello, he said', 9: 'a screen of 27"'}, order)
    assert read_trace(saved(unescaped(log))).arrival_s.tolist() == list(range(12))


def test_a_proper_cell_of_lines_does_not_vouch_for_a_stray_quote():
    log = log_with({0: '"one\ntwo\nthree"', 2: '"Hello', 9: '27"'})
    with pytest.raises(InputError, match="line 6: a quote here runs on"):
        read_trace(saved(unescaped(log)))


@pytest.mark.parametrize("row", [3, 11])
def test_a_table_inside_a_quoted_prompt_never_becomes_requests(row):
    log = log_with({row: "Summarise:\n2021,340,12,north\n2022,410,15,south"}, [*HEADER.split(","), "prompt"])
    with pytest.raises(InputError, match=f"line {row + 2}: a quote here runs on"):
        read_trace(saved(log.to_csv(index=False)))


def test_remarks_and_empty_rows_far_into_a_log_keep_the_lines_of_those_after():
    rows = [HEADER, *(f"{n}.25,5,6" for n in range(200_000))]
    for at in (150, 90_000, 90_001, 170_000):
        rows[at : at + 1] = ["# rotated", "", rows[at]]
    assert len(read_trace(saved("\n".join([*rows, "# closed", ""])))) == 200_000
    with pytest.raises(InputError, match=f"line {len(rows) + 1}: input_tokens cannot be negative"):
        read_trace(saved("\n".join([*rows, "9,-5,6"])))


@pytest.mark.parametrize("delimiter", ",\t")
def test_quotes_far_apart_swallow_no_rows(delimiter):
    prompts = ['"Once upon', "a", "time", 'a 15"', "end"]
    rows = [f"{HEADER},prompt", *(f"{n},9,9,{prompt}" for n, prompt in enumerate(prompts))]
    assert len(read_trace(saved("\n".join(rows).replace(",", delimiter)))) == 5


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_prompt_may_span_lines_that_hold_numbers(delimiter):
    prompts = ["Add these:\n1,2,3,4", 'She said "hi",\n\nand left', "one line"]
    frame = pd.DataFrame({"arrival_s": [0, 1, 2], "input_tokens": 9, "output_tokens": 9, "prompt": prompts})
    assert len(read_trace(saved(frame.to_csv(index=False, sep=delimiter)))) == 3


def test_a_stray_comma_in_a_number_is_not_hidden_in_the_text():
    with pytest.raises(InputError, match="line 3: 5 values under 4"):
        read_trace(saved(f"{HEADER},prompt\n0,374,44,hi\n1,1,200,44,hi\n"))


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "euc_kr", "cp1251", "utf-8"])
def test_an_unused_column_may_have_any_encoding(encoding):
    text = f"{HEADER},user\n0,374,44,".encode() + "、Ѓ、丂".encode(encoding, "ignore") + b"\n1,9,9,\x81\n"
    assert read_trace(saved(text)).input_tokens.tolist() == [374, 9]


@pytest.mark.parametrize("tasks", [["qa", "sum"], ["sum", "total", "qa"], ["sum", "qa", "sum"]])
def test_a_task_called_sum_is_no_row_of_totals(tasks):
    rows = "".join(f"{task},{n},{300 + n},{40 + n}\n" for n, task in enumerate(tasks))
    assert len(read_trace(saved(f"task,{HEADER}\n{rows}"))) == len(tasks)


@pytest.mark.parametrize(
    "rows", ["a,5,1\nb,7,2\nSum,12,3\n", "sum,12,3\na,5,1\nb,7,2\n", "a,5,1\nTotal,9,9\n"]
)
def test_a_row_of_totals_is_still_refused(rows):
    with pytest.raises(InputError, match="row of totals"):
        read_trace(saved(f"task,input_tokens,output_tokens\n{rows}"))


@pytest.mark.parametrize("counts", [["1.000", "374"], ["2.000", "4.000"]])
def test_a_count_that_may_be_thousands_is_asked_about(counts):
    saved(HEADER + "".join(f"\n{n},{count},44" for n, count in enumerate(counts)))
    with pytest.raises(InputError, match="Set `decimal_mark`"):
        read_trace("log")
    assert read_trace("log", decimal_mark="comma").input_tokens[0] == 1000 * int(counts[0][0])
    assert read_trace(saved(f"{HEADER}\n0,374.000,44\n1,9.000,44")).input_tokens.tolist() == [374, 9]


@pytest.mark.parametrize(
    "spelling",
    ["[np.int64({}), np.int64({})]", "array([{}, {}], dtype=int32)", "tensor([{}, {}])", "[{} {}]"],
)
def test_the_wrappers_of_ids_are_no_ids(spelling):
    rows = [f'{n},1100,4,"{spelling.format(*ids)}"' for n, ids in enumerate([(1, 2), (3, 4), (1, 5)])]
    results = served(saved("\n".join([f"{HEADER},hash_ids", *rows])), engine={"enable_prefix_caching": True})
    assert results.summary["prefix_hit_rate"][0] == pytest.approx(512 / 3300)


FRAME = pd.DataFrame(
    {"created": [1_750_000_000, 1_750_000_004], "prompt_tokens": [374, 9], "completion_tokens": [44, 7]}
)
CHATS = [
    {"id": "a", "created": row.pop("created"), "choices": [{"message": {"content": "\ud83d"}}], "usage": row}
    for row in FRAME.to_dict("records")
]
RESPONSES = [
    {
        "created_at": chat["created"],
        "usage": dict(zip(("input_tokens", "output_tokens"), chat["usage"].values(), strict=True)),
    }
    for chat in CHATS
]


def lines_of(records):
    return saved("\n".join(map(json.dumps, records)))


def workbook(**sheets):
    with pd.ExcelWriter("log.xlsx") as writer:
        for name, sheet in sheets.items():
            sheet.to_excel(writer, sheet_name=name, index=False, startrow=2)
    return "log.xlsx"


def parquet_folder(*frames):
    for day, frame in enumerate(frames):
        Path(f"logs/day={day}").mkdir(parents=True, exist_ok=True)
        frame.to_parquet(f"logs/day={day}/part-0.parquet")
    Path("logs/_SUCCESS").touch()
    return "logs"


LOGS = {
    "flat": lambda: saved(FRAME.to_csv(index=False)),
    "in milliseconds": lambda: saved(FRAME.assign(created=1000 * FRAME["created"]).to_csv(index=False)),
    "chat completions": lambda: lines_of(CHATS),
    "responses": lambda: lines_of(RESPONSES),
    "a batch's output": lambda: lines_of({"response": {"body": chat}} for chat in CHATS),
    "normalized": lambda: saved(pd.json_normalize(CHATS).drop(columns="choices").to_csv(index=False)),
    "Parquet structs": lambda: saved(pd.DataFrame(CHATS).drop(columns="choices").to_parquet()),
    "a Parquet folder": lambda: parquet_folder(FRAME[1:], FRAME[:0], FRAME[:1]),
    "a workbook": lambda: workbook(
        notes=pd.DataFrame({"by": ["me"]}),
        log=FRAME.assign(created=pd.to_datetime(FRAME["created"], unit="s")),
    ),
}


@pytest.mark.parametrize("form", LOGS)
def test_a_usage_log(form):
    traffic = read_trace(LOGS[form]())
    assert (traffic.input_tokens.tolist(), traffic.output_tokens.tolist()) == ([374, 9], [44, 7])
    assert traffic.arrival_s.tolist() == [0, 4]


def test_any_two_columns_are_named_in_the_message_and_then_read():
    saved("when_ms,Tokens In,out,input_tokens\n0,374,44,1\n4000,9,7,1\n")
    with pytest.raises(InputError, match="input_column"):
        read_trace("log")
    keys = {"input_column": "tokens in", "output_column": "out", "time_column": "when_ms"}
    row = served({"file": "log", **keys}).summary.iloc[0]
    assert (row["total_input_tokens"], row["total_output_tokens"]) == (383, 51)
    with pytest.raises(InputError, match="lacks only outs"):
        read_trace("log", **keys | {"output_column": "outs"})
    with pytest.raises(InputError, match="together"):
        read_trace("log", input_column="out")


def test_a_fault_names_its_file_in_a_folder_and_its_row_in_a_sheet():
    bad = FRAME.assign(prompt_tokens=[5, -1])
    with pytest.raises(InputError, match=r"day=1.part-0\.parquet, row 2: prompt_tokens cannot be negative"):
        read_trace(parquet_folder(FRAME, bad))
    with pytest.raises(InputError, match="line 5: prompt_tokens cannot be negative"):
        read_trace(workbook(log=bad))
    with pytest.raises(InputError, match="sheets May and June"):
        read_trace(workbook(May=FRAME, June=FRAME))


def test_a_scenario_records_each_file_of_a_folder_and_sees_a_change():
    results = served(parquet_folder(FRAME, FRAME))
    assert sum(path.endswith(".parquet") for path in results.record["inputs"]) == 2
    assert served(parquet_folder(FRAME, FRAME[:1])).summary["completed"][0] == 3


@pytest.mark.parametrize(
    "late",
    ["{},7,9", '"{}","7","9"', '{}, "7", "9"', " {} , 7 ,9", "{},7.0,9", "\n# note\n{},7,9", '{},"7",9\n'],
)
def test_a_late_row_in_another_style_reads_as_an_early_one(late, tmp_path):
    """The first rows choose how Arrow parses, and must not bind the rest."""
    rows = "".join(f"{second}.25,5,6\n" for second in range(300))
    (path := tmp_path / "log.csv").write_text(
        f"arrival_s,input_tokens,output_tokens\n{rows}{late.format(300.5)}"
    )
    traffic = read_trace(path)
    assert len(traffic) == 301
    assert (traffic.arrival_s[-1], traffic.input_tokens[-1], traffic.output_tokens[-1]) == (300.25, 7, 9)


@pytest.mark.parametrize("prompt", ["plain", '"a, b"', '"two\nlines"'])
@pytest.mark.parametrize("fault", ["-7", "x", ""])
def test_a_late_fault_names_its_line(prompt, fault, tmp_path):
    text = "input_tokens,output_tokens,prompt\n" + f"5,6,{prompt}\n" * 300
    (path := tmp_path / "log.csv").write_text(f"{text}{fault},6,last\n")
    with pytest.raises(InputError, match=f"line {len(text.splitlines()) + 1}: input_tokens"):
        read_trace(path)
