import gzip
import json

import numpy as np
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
    "unsorted": "arrival_s,output_tokens,input_tokens\n104.25,109,1200\n100,44,374\n",
}


def read(tmp_path, content):
    path = tmp_path / "trace.dat"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_form_gives_the_same_traffic(tmp_path, form):
    traffic = read(tmp_path, SAME_TRACE[form])
    assert (traffic.input_tokens.tolist(), traffic.output_tokens.tolist()) == ([374, 1200], [44, 109])
    assert traffic.arrival_s == pytest.approx([0, 4.25], abs=1e-9)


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
    traffic = read_trace(data / "traces" / name)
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
