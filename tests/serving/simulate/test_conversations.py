"""Conversations in the `serving` study: what is sent, what is reused, and when that is too much."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed import InputError, sim
from hwbed.core.study import Context
from hwbed.serving.simulate import breakdown_figures, figures
from hwbed.sim.traffic.workload import Workload

CHAT = {"input_tokens": 100, "output_tokens": 28, "conversation": {"turns": 3, "think_s": 2}}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    for module in (figures, breakdown_figures):
        monkeypatch.setattr(module, "charts", lambda *_: [])


def drawn(**workload):
    return Workload.model_validate(workload).traffic(Context())


def serve(workload, **keys):
    scenario = {"study": "serving", "gpu": "h100-sxm", "model": "qwen3-8b", "workload": workload}
    results = hwbed.run(scenario | keys)
    assert results.ok, results.failures
    return results


def rows(results):
    return pd.read_csv(io.BytesIO(results.files["files/0/requests.csv"]))


def test_a_prompt_is_the_system_prompt_the_history_and_what_the_turn_adds():
    traffic = drawn(**CHAT, requests=7, rate=0.5, shared_prefix=1000)
    assert traffic.input_tokens.tolist() == [1100, 1228, 1356] * 2 + [1100]
    assert traffic.conversation.tolist() == [0, 0, 0, 1, 1, 1, 2]
    assert traffic.arrival_s[-1] == pytest.approx(3 / 0.5)


def test_each_phase_has_its_own_conversations_and_rate():
    traffic = drawn(**CHAT, phases=[{"requests": 4, "rate": 1}, {"requests": 6, "rate": 0.1}])
    assert traffic.conversation.tolist() == [0, 0, 0, 1, 2, 2, 2, 3, 3, 3]
    assert traffic.arrival_s[[3, 9]] == pytest.approx([2, 22])


def test_exponential_pauses_have_their_mean():
    pauses = drawn(
        **CHAT | {"conversation": {"turns": 3, "think_s": {"exponential": 5}}}, requests=10_000
    ).think_s
    assert [pauses.mean(), pauses.std()] == pytest.approx([5, 5], rel=0.05)  # over three standard errors


def test_a_turn_waits_for_its_answer_and_reuses_it():
    results = serve(CHAT | {"requests": 60, "concurrency": 4}, engine={"block_size": 16}, save=["requests"])
    table = rows(results)
    waited = table["sent_s"] - table.groupby("conversation")["finished_s"].shift()
    assert waited.dropna().tolist() == pytest.approx([2] * 40, abs=1e-4)
    # The last token of an answer has no KV, so the block that it would fill is computed again.
    assert table["cached_tokens"].tolist() == [0, 112, 240] * 20
    assert (table["sent_s"] == 0).sum() == 4
    assert not any("clients" in line or "begin alike" in line for line in results.warnings)


def test_capacity_is_where_the_queue_starts_to_grow():
    workload = CHAT | {"input_tokens": 1500, "conversation": {"turns": 4, "think_s": 1}, "requests": 400}
    capacity = serve(workload | {"rate": 0.5}).summary["saturated_request_throughput"][0]
    sweep = {"workload.rate": [0.7 * capacity / 4, 1.3 * capacity / 4], "workload.requests": [2000, 8000]}
    results = serve(workload, sweep=sweep)
    light, _, heavy, _ = (results.summary["p99_ttft_ms"].shift(-1) / results.summary["p99_ttft_ms"]).tolist()
    assert light < 1.5 < 2 < heavy
    assert results.summary["overloaded"].tolist() == [False, False, True, True]
    assert any("turns a second" in line for line in results.warnings)


def test_a_run_too_short_for_its_conversations_says_so():
    workload = CHAT | {"conversation": {"turns": 3, "think_s": 5}, "rate": 2}
    brief, long = (serve(workload | {"requests": count}).warnings for count in (60, 600))
    assert any("Raise workload.requests" in line for line in brief)
    assert not any("Raise workload.requests" in line for line in long)


TRACE = """arrival_s,Session ID,input_tokens,output_tokens
0.001,a,100,20
1.002,b,200,10
2.003,,50,5
3.504,a,150,20
4.005,n/a,500,5
5.006,b,90,10
6.007,b,100,10
"""


def test_a_traces_ids_make_turns_where_prompts_grow(tmp_path):
    (path := tmp_path / "trace.csv").write_text(TRACE)
    traffic = sim.read_trace(path, conversation_column="session_id")
    assert traffic.input_tokens.tolist() == [100, 150, 200, 50, 500, 90, 100]
    assert traffic.conversation.tolist() == [0, 0, 1, 2, 3, 4, 4]
    assert traffic.think_s == pytest.approx([0, 3.503, 0, 0, 0, 0, 1.001])
    assert "1 of the trace's 3 later turns" in traffic.notes[0]
    assert sim.read_trace(path).conversation is None
    assert "No two" in sim.read_trace(path, conversation_column="arrival_s").notes[0]
    trace = {"file": path, "conversation_column": "session_id"}
    assert drawn(trace=trace, speedup=2).think_s[1] == pytest.approx(3.503 / 2)
    paced = drawn(trace=trace, rate=1, requests=4, conversation={"think_s": 9})
    assert paced.think_s[1] == 9 and paced.arrival_s[-1] == pytest.approx(3)
    assert serve({"trace": trace}).summary["prefix_hit_rate"][0] > 0


def test_aiperfs_records_are_a_trace(tmp_path):
    records = [
        {
            "metadata": {"conversation_id": "x", "request_start_ns": 1_760_000_000 * 10**9 + ms * 10**6},
            "metrics": {"input_sequence_length": {"value": ms + 5}, "output_sequence_length": {"value": 9}},
        }
        for ms in (1501, 0)
    ]
    (path := tmp_path / "profile_export.jsonl").write_text("\n".join(map(json.dumps, records)))
    traffic = sim.read_trace(path)
    assert traffic.input_tokens.tolist() == [5, 1506] and traffic.arrival_s == pytest.approx([0, 1.501])
    assert np.array_equal(sim.read_trace(path, conversation_column="conversation_id").conversation, [0, 0])


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (CHAT | {"conversation": {"think_s": 1}}, "conversation.turns: this is required"),
        (CHAT | {"conversation": {"turns": 0}}, "at least one turn"),
        (CHAT | {"conversation": {"turns": 2, "think_s": -1}}, "greater than or equal to 0"),
        (CHAT | {"conversation": {"turns": 2, "think_s": {"fixed": 1, "exponential": 1}}}, "seconds, or"),
        (CHAT | {"input_tokens": 10**9}, "a conversation grows past"),
        ({"trace": "t.csv", "conversation": {"think_s": 1}}, "must say which requests are turns"),
        ({"trace": {"file": "t.csv", "conversation_column": "sesion_id"}}, "there is none.*Session ID"),
    ],
)
def test_bad_input(workload, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(TRACE)
    with pytest.raises(InputError, match=message):
        serve(workload | {"requests": 5})
