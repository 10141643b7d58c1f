import gzip
import json

import numpy as np
import pandas as pd
import pytest

from hwbed import InputError
from hwbed.sim import read_trace

OURS = "input_tokens,output_tokens,arrival_s\n374,44,0\n1200,109,4.25\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n{},374,44\n{},1200,109\n"
MOONCAKE = [
    {"timestamp": 1000, "input_length": 374, "output_length": 44, "hash_ids": [0]},
    {"timestamp": 5250, "input_length": 1200, "output_length": 109, "hash_ids": [0, 1, 2]},
]
SAME_TRACE = {
    "ours": OURS,
    "azure 2023": AZURE.format("2023-11-16 18:15:46.6805900", "2023-11-16 18:15:50.9305900").strip(),
    "azure 2024": AZURE.format("2024-05-10 00:00:00+00:00", "2024-05-10 02:00:04.250000+02:00"),
    "day first": AZURE.format("30/11/2023 23:59:58", "01/12/2023 00:00:02.25"),
    "month first": AZURE.format("11/30/2023 11:59:58 PM", "12/1/2023 12:00:02.25 AM"),
    "one day": AZURE.format("01/02/2024 10:00:00", "01/02/2024 10:00:04.25"),
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n4.25,1200,109\n",
    "burstgpt": (
        "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,,ChatGPT,374,44,418,Conversation log\n9.25,a,GPT-4,1200,109,1309,API log\n"
    ),
    "mooncake": "\n".join(map(json.dumps, MOONCAKE)),
    "json array": json.dumps(MOONCAKE, indent=2),
    "crlf and bom": b"\xef\xbb\xbf" + OURS.replace("\n", "\r\n").encode(),
    "utf-16 with tabs": OURS.replace(",", "\t").encode("utf-16"),
    "windows-1252 title": ("Requêtes\n\n" + OURS).encode("cp1252"),
    "gzip": gzip.compress(OURS.encode(), mtime=0),
    "decimal commas": OURS.replace(",", ";").replace(".", ","),
    "thousands": OURS.replace("1200", '"1,200"'),
    "spaced thousands": OURS.replace("1200", "1\u00a0200"),
    "typed header": OURS.replace("input_tokens,output_tokens", " Input Tokens , OUTPUT-TOKENS"),
    "floats and empty rows": OURS.replace("374", "374.0").replace("\n1", "\n,,\n\n1"),
    "remarks": f"```csv\n{OURS}# exported today\n```\n",
    "another format's time": "arrival_s,num_prefill_tokens,num_decode_tokens\n0,374,44\n4.25,1200,109\n",
    "a unit in the name": OURS.replace("arrival_s", "Arrival time (ms)").replace("4.25", "4250"),
    "dates by another name": AZURE.format("2024-01-01 10:00:00", "2024-01-01 10:00:04.25").replace(
        "TIMESTAMP", "time"
    ),
    "unix seconds": OURS.replace(",0", ",1700000000").replace("4.25", "1700000004.25"),
    "thousands that the times explain": OURS.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "a long prompt": OURS.replace("_s\n", "_s,prompt\n").replace(",0", ",0," + "x" * 200_000),
    "two files joined": OURS.replace("\n1200", "\n\ufeffinput_tokens,output_tokens,arrival_s\n1200"),
    "fenced json": f"```json\n// exported today\n{json.dumps(MOONCAKE)}\n```\n",
    "unsorted": "arrival_s,output_tokens,input_tokens\n104.25,109,1200\n100,44,374\n",
}


def read(tmp_path, content, **settings):
    path = tmp_path / "trace.dat"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path, **settings)


@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_form_gives_the_same_traffic(tmp_path, form):
    traffic = read(tmp_path, SAME_TRACE[form])
    assert (traffic.input_tokens.tolist(), traffic.output_tokens.tolist()) == ([374, 1200], [44, 109])
    assert traffic.arrival_s == pytest.approx([0, 4.25], abs=1e-9)


def timed(column, first, second):
    return f"input_tokens;output_tokens;{column}\n374;44;{first}\n1200;109;{second}\n"


@pytest.mark.parametrize(
    ("content", "cause", "setting", "gap_s"),
    [
        (timed("timestamp", 0, 4250), "line 2: timestamp.*unit is unknown", {"time_unit": "ms"}, 4.25),
        (AZURE.format(1700000000, 1700000004), "as a Unix time, it counts s", {"time_unit": "s"}, 4),
        (timed("arrival_s", 17 * 10**11, 17 * 10**11 + 250), "Unix time in ms", {"time_unit": "ms"}, 0.25),
        ("input_length,output_length,timestamp\n1,1,1.7e9\n1,1,1.8e9", "time in s", {"time_unit": "s"}, 1e8),
        (timed("sent_s", 1, 3), "line 1: does sent_s hold", {"time_column": "sent_s"}, 2),
        (timed("Zeit", "2024-01-01 10:00", "2024-01-01 10:01"), "does Zeit", {"time_column": "Zeit"}, 60),
        (timed("created", 5, 6), "does created hold", {"time_column": "none"}, None),
        (AZURE.format("1/2/2024 0:00", "2/2/2024 0:00"), "day or the", {"date_order": "day-first"}, 86_400),
        (AZURE.format("1/2/2024 0:00", "1/3/2024 0:00"), "day or the", {"date_order": "month-first"}, 86_400),
        (AZURE.format("23-11-16 0:00", "23-11-17 0:00"), "the year", {"date_order": "year-first"}, 86_400),
        (timed("arrival_s", "1,250", "2,500"), "thousands mark", {"decimal_mark": "comma"}, 1.25),
        (timed("arrival_s", "1,250", "2,500"), "thousands mark", {"decimal_mark": "point"}, 1250),
        (OURS.replace("4.25", '"4,250"'), "line 3: arrival_s is '4,250'", {"decimal_mark": "comma"}, 4.25),
    ],
)
def test_a_doubt_names_the_setting_that_settles_it(tmp_path, content, cause, setting, gap_s):
    ((name, value),) = setting.items()
    with pytest.raises(InputError, match=rf"{cause}.*Set `{name}` to [^`]*\b{value}\b"):
        read(tmp_path, content)
    arrival_s = read(tmp_path, content, **setting).arrival_s
    assert arrival_s is None if gap_s is None else arrival_s.tolist() == pytest.approx([0, gap_s])


@pytest.mark.parametrize(
    ("content", "setting", "message"),
    [
        (OURS, {"time_unit": "sec"}, "time_unit: unknown unit 'sec'"),
        (OURS, {"time_column": "arival_s"}, "line 1.*Did you mean 'arrival_s'"),
        (OURS, {"decimal_mark": "comma"}, "line 3: arrival_s must be a number"),
        (timed("id", 1, 2), {"time_unit": "ms"}, "there is no time column"),
        (SAME_TRACE["day first"], {"date_order": "month-first"}, "line 2.*must be a month-first date"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(tmp_path, content, setting, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **setting)


@pytest.mark.parametrize("column", ["id", "latency_s", "response_time", "ttft_ms", "finished_at"])
def test_durations_and_ids_are_no_arrivals(tmp_path, column):
    assert read(tmp_path, timed(column, 9, 3)).arrival_s is None


@pytest.mark.parametrize(
    "times",
    [
        pd.to_timedelta([0, 4250], unit="ms"),
        pd.to_datetime([0, 4250], unit="ms"),
        pd.to_datetime([0, 4250], unit="ms", utc=True).tz_convert("+01:00"),
        ["2024-01-01 10:00:00", "2024-01-01 10:00:04.25"],
    ],
)
def test_parquet_times_need_no_unit(tmp_path, times):
    frame = pd.DataFrame({"input_tokens": [374, 1200], "output_tokens": 1, "timestamp": times})
    assert read(tmp_path, frame.to_parquet()).arrival_s.tolist() == [0, 4.25]


def test_tied_times_keep_their_order(tmp_path):
    rows = "".join(f"{index},1,{index % 2}\n" for index in range(100))
    traffic = read(tmp_path, "input_tokens,output_tokens,arrival_s\n" + rows)
    assert traffic.input_tokens.tolist() == [*range(0, 100, 2), *range(1, 100, 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OURS.replace("109", "-109"), "line 3: output_tokens cannot be negative; got -109"),
        ("title\n\n" + OURS.replace("\n1200", "\n\n"), "line 6: input_tokens is missing"),
        (OURS.replace(",109,4.25", ""), "line 3: output_tokens is missing"),
        (OURS.replace("44", "many"), "line 2: output_tokens must be a number; got 'many'"),
        (OURS.replace("44", "NaN"), "line 2: output_tokens must be a number"),
        (OURS.replace("44", "4.5"), "line 2: output_tokens must be a whole number"),
        (OURS.replace("1200", "1,200"), "line 3: 4 values under 3"),
        (OURS.replace("374", '"374'), "line 2: not valid CSV"),
        (OURS.replace("4.25", "1e12"), "line 3: arrival_s is over 30 years"),
        (OURS.replace(",", ";").replace("1200", "1.000"), "line 3: input_tokens is '1.000', which may"),
        (AZURE.format("01/02/2024 10:00", "02/02/2024 10:00"), "line 2.*day or the month"),
        (AZURE.format("1700000000", "1700000001"), "line 2.*unit is unknown"),
        (AZURE.format("15:46.7", "15:51.0"), "line 2.*has no date"),
        (AZURE.format("2024-01-01 10:00", "2024-13-45 10:00"), "line 3: TIMESTAMP must be a date"),
        (SAME_TRACE["mooncake"].replace('"output_length": 109, ', ""), "line 2: output_length is missing"),
        (SAME_TRACE["mooncake"][:-9], "line 2: not valid JSON"),
        ("prompt,reply\n1,2\n", "line 1: no known columns.*input_tokens, output_tokens"),
        ("input_tokens,output_tokens,Input tokens\n1,2,3\n", "two columns named input_tokens"),
        ("input_tokens,output_tokens\n", "no rows"),
        ("input_tokens,reply\n1,2\n", "It lacks only output_tokens"),
        (AZURE.format("2024-01-01 10:00Z", "2024-01-01 10:01"), "line 3.*time zones"),
        (AZURE.format("2024-03-31 01:59 CET", "2024-03-31 03:00 CEST"), "line 3.*time zones"),
        (AZURE.format("13/01/2024 10:00", "01/13/2024 10:00"), "line 3: TIMESTAMP must be a date"),
        (AZURE.format("2024-01-01 10:00", "2024-13-01 10:00"), "line 3: TIMESTAMP must be a date"),
        (timed("timestamp_ms", "1,70016E+12", "1,70016E+12"), "line 2.*a spreadsheet has rounded it"),
        ("", "empty"),
        (OURS.replace("374", "#DIV/0!"), "line 2: input_tokens must be a number"),
        ("id,input_tokens,output_tokens\n1,5,5\nTotal,5,5\n", "line 3: this is a row of totals"),
        (b"PK\x03\x04", "spreadsheet"),
        (gzip.compress(OURS.encode(), mtime=0)[:-9], "cannot read"),
    ],
)
def test_faults_name_the_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path, content)
    assert "trace.dat" in str(error.value)


@pytest.mark.parametrize(
    ("name", "rows", "inputs", "outputs", "span_s"),
    [
        ("AzureLLMInferenceTrace_conv.csv", 19_366, 22_361_870, 4_088_665, 3501.721937),
        ("vidur_arxiv_summarization.csv", 28_257, 73_131_321, 8_234_948, None),
        ("mooncake_conversation_trace.jsonl", 12_031, 144_793_823, 4_122_048, 3536.999),
    ],
)
def test_real_traces(data, name, rows, inputs, outputs, span_s):
    traffic = read_trace(data / "traces" / name, keep_bursts=True)
    assert (len(traffic), traffic.input_tokens.sum(), traffic.output_tokens.sum()) == (rows, inputs, outputs)
    assert (
        traffic.arrival_s is None
        if span_s is None
        else traffic.arrival_s[-1] == pytest.approx(span_s, abs=1e-6)
    )


def test_vidurs_copy_of_the_azure_trace_reads_the_same(data):
    azure = read_trace(data / "traces/AzureLLMInferenceTrace_conv.csv")
    vidur = read_trace(data / "traces/vidur_splitwise_conv.csv")
    assert np.array_equal(azure.input_tokens, vidur.input_tokens)
    assert azure.arrival_s == pytest.approx(vidur.arrival_s, abs=1e-6)
