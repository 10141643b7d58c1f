"""Traces that are text, and AIPerf's logs."""

import json

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import hwbed
from hwbed import InputError
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import shipped_config
from hwbed.core.settings import validate
from hwbed.core.study import Context
from hwbed.methods.batching import scheduler
from hwbed.serving.plan.settings import Plan
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import deploy, read_trace, simulate

TEMPLATE = """{{ bos_token }}{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
{% if message.content == "forbidden" %}{{ raise_exception(message.content) }}{% endif %}
<|start|>{{ message.role }}
{% generation %}{{ message.content }}{% endgeneration %}
{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
SAID = ["How do the tides work, précisément?", "The moon pulls on the sea.", "And the sun?", "Less so."]
MESSAGES = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, SAID, strict=True)
]
SHAREGPT = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, SAID, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model's folder, with a byte-level tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet, marks = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(special_tokens=marks, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(SAID, trainer)
    made.enable_truncation(4)
    made.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps(shipped_config("qwen3-0.6b")))
    return folder


@pytest.fixture
def write(tmp_path):
    def lines(*records):
        path = tmp_path / f"trace-{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return lines


def lengths(traffic):
    return list(zip(traffic.input_tokens.tolist(), traffic.output_tokens.tolist(), strict=True))


def drawn(model, trace, **workload):
    keys = {"gpu": "l4", "model": model, "workload": {"trace": trace} | workload}
    return validate(Serving, Document(keys)).workload.traffic(Context())


def test_the_counts_are_those_of_transformers(model, write):
    from transformers import AutoTokenizer

    theirs, tools = AutoTokenizer.from_pretrained(model), [{"type": "function", "function": {"name": "tide"}}]

    def history(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
        answered = {"role": "tool", "content": "high <|end|>"}
        return [
            *MESSAGES[:3],
            {"role": "assistant", "content": "", "tool_calls": [call]},
            answered,
            MESSAGES[3],
        ]

    traffic = read_trace(write({"messages": history('{"at":"Brést"}'), "tools": tools}), tokenizer=model)
    keys = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
    prompts = [theirs.apply_chat_template(history({"at": "Brést"})[:end], **keys) for end in (1, 3, 5)]
    assert traffic.input_tokens.tolist() == list(map(len, prompts))
    assert traffic.output_tokens[0] == len(theirs.encode(SAID[1])) + 1


def test_a_records_turns_are_a_conversation(model, write):
    cut_short = {"conversations": [SHAREGPT[3], *SHAREGPT[:3]]}
    traffic = drawn(model, write({"conversations": SHAREGPT}, cut_short, {"conversations": []}), rate=2)
    assert traffic.conversation.tolist() == [0, 0, 1]
    assert traffic.arrival_s[0] == traffic.arrival_s[1] < traffic.arrival_s[2] == pytest.approx(1)
    assert "1 of the trace's records are left out" in traffic.notes[0] and "think_s" in traffic.notes[1]
    paused = drawn(model, write(*[{"messages": MESSAGES}] * 9), requests=3, conversation={"think_s": 5})
    assert paused.think_s.tolist() == [5, 5, 5] and not paused.notes


def test_every_form_gives_the_same_requests(model, write, tmp_path):
    expected = lengths(read_trace(write({"messages": MESSAGES}), tokenizer=model))
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]
    (tmp_path / "array.json").write_text(
        json.dumps({"data": [{"conversations": SHAREGPT}]}, indent=1), "utf-16"
    )
    pd.DataFrame({"conversation": [MESSAGES]}).to_parquet(tmp_path / "table.parquet")
    files = [write({"messages": parts}), write({"messages": json.dumps(MESSAGES)})]
    for path in (*files, tmp_path / "array.json", tmp_path / "table.parquet"):
        assert lengths(read_trace(path, tokenizer=model)) == expected
    asked, output = {"messages": MESSAGES[:3]}, [{"type": "message", "role": "assistant", **parts[3]}]
    logs = [
        {"request": asked, "response": {"choices": [{"index": 0, "message": MESSAGES[3]}]}},
        {"body": asked, "response": {"status_code": 200, "body": {"choices": [{"message": MESSAGES[3]}]}}},
        {"request": json.dumps(asked), "response": SAID[3]},
        {"request": {"input": parts[:3]}, "response": {"output": output}},
    ]
    assert lengths(read_trace(write(*logs), tokenizer=model)) == [expected[1]] * 4


def test_a_batch_has_no_answers(model, write):
    capped = write(*({"body": {"messages": MESSAGES[:3], "max_tokens": cap}} for cap in (5, 500)))
    assert drawn(model, capped).output_tokens.tolist() == [5, 500]
    assert "max_tokens" in drawn(model, capped).notes[0]
    assert drawn(model, capped, output_tokens=50).output_tokens.tolist() == [5, 50]
    with pytest.raises(InputError, match=r"workload\.output_tokens: 1 of the trace's requests have neither"):
        drawn(model, write({"messages": MESSAGES[:3]}))


def test_a_log_keeps_its_times_and_its_own_counts(model, write):
    def logged(second, text):
        asked = {"messages": [{"role": "user", "content": text}]}
        return {"request": asked, "response": {"created": 1_790_000_000 + second, "content": "Yes"}}

    traffic = read_trace(write(logged(7, "sea " * 9), logged(0, "sea")), tokenizer=model)
    assert traffic.arrival_s.tolist() == [0, 7] and traffic.input_tokens[0] < traffic.input_tokens[1]
    usage = {"usage": {"prompt_tokens": 70, "completion_tokens": 9}}
    assert lengths(read_trace(write(logged(0, "sea") | usage))) == [(70, 9)]


def test_a_shared_system_prompt_is_found_in_the_cache(model, write):
    def hits(*systems):
        records = (
            {"messages": [{"role": "system", "content": each * 300}, *MESSAGES[:2]]} for each in systems
        )
        server = deploy("l4", model, block_size=16)
        traffic = drawn(model, write(*records), concurrency=1)
        policy = scheduler("default")
        return simulate(server, traffic, policy, backend="simpy").metrics()["prefix_hit_rate"]

    assert hits(" sea", " sea") == pytest.approx(0.5, abs=0.03) and hits(" sea", " sun") == 0


def test_what_cannot_be_counted_is_said(model, write):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x" * 9000}}]}
    records = [
        {"messages": [first, MESSAGES[1]]} for first in (picture, {"role": "user", "content": "forbidden"})
    ]
    traffic = read_trace(write(*records, {"prompt": "\ud83d", "completion": ""}), tokenizer=model)
    assert traffic.input_tokens.max() < 50 and traffic.output_tokens[2] == 1
    assert (
        "1 images" in traffic.notes[0] and "1 of the trace's prompts are counted as plain" in traffic.notes[1]
    )


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"messages": ["private"]}, "line 2, record 2: each message must be an object"),
        ({"messages": [{"role": "private", "content": "private"}]}, "role is missing, or is none of"),
        ({"messages": [{"role": "user", "words": "private"}]}, "needs `content`"),
        ({"messages": "private"}, "must be a list"),
        ({"notes": "private"}, "has no `messages`"),
        ({"messages": MESSAGES[:1], "max_tokens": "private"}, "must be a whole number"),
    ],
)
def test_a_bad_record_is_named_and_not_quoted(model, write, second, message):
    with pytest.raises(InputError, match=message) as raised:
        read_trace(write({"messages": MESSAGES}, second), tokenizer=model)
    assert "private" not in raised.value.message


def test_a_model_without_a_tokenizer_needs_one_named(model, write, tmp_path):
    path = write({"messages": MESSAGES})
    (tmp_path / "config.json").write_text((model / "config.json").read_text())
    with pytest.raises(InputError, match=r"workload\.trace: .* has no tokenizer at hand.*tokenizer: NAME"):
        drawn(tmp_path, path)
    with pytest.raises(InputError, match="needs a tokenizer"):
        read_trace(path)
    assert lengths(drawn("qwen3-0.6b", {"file": path, "tokenizer": model})) == lengths(drawn(model, path))


def test_a_run_keeps_none_of_the_text(model, write, tmp_path):
    workload = {"trace": write(*[{"conversations": SHAREGPT}] * 3), "rate": 1}
    scenario = {"study": "serving", "gpu": "l4", "model": model, "workload": workload}
    assert hwbed.run(scenario, out=tmp_path / "out", jobs=1).summary["completed"][0] == 6
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert written and not any(b"moon pulls" in each for each in written)


def test_a_plan_counts_with_its_models_tokenizer(model, write):
    path = write({"messages": MESSAGES})
    keys = {"model": model, "targets": {"p99_ttft_ms": 500}, "gpus": [{"gpu": "l4", "price_per_hour": 1}]}
    plan = validate(Plan, Document(keys | {"workload": {"trace": path, "rate": 1}}))
    assert lengths(plan.workload.traffic(Context())) == lengths(drawn(model, path))


def test_aiperfs_warm_up_and_failures_are_left_out(write):
    def request(second, phase="profiling", **metrics):
        metadata = {"request_start_ns": (1_790_000_000 + second) * 10**9, "benchmark_phase": phase}
        metrics = {name: {"value": value, "unit": "tokens"} for name, value in metrics.items()}
        return {"metadata": metadata | {"x_correlation_id": "a"}, "metrics": metrics}

    def done(second, inputs, phase="profiling"):
        return request(second, phase, input_sequence_length=inputs, output_sequence_length=9)

    failed = request(4, error_isl=5) | {"error": {"code": 500}}
    path = write(done(0, 7, "warmup"), failed, done(5, 90), done(3, 50))
    traffic = read_trace(path)
    assert lengths(traffic) == [(50, 9), (90, 9)] and np.allclose(traffic.arrival_s, [0, 2])
    assert traffic.notes[0].startswith("2 of AIPerf's requests")
    assert read_trace(path, conversation_column="x_correlation_id").conversation.tolist() == [0, 0]


def test_aiperfs_raw_log_is_text(model, write):
    def request(second, phase):
        metadata = {"request_start_ns": (1_790_000_000 + second) * 10**9, "benchmark_phase": phase}
        payload = {"messages": MESSAGES[:1], "max_completion_tokens": 20}
        return {"metadata": metadata, "start_perf_ns": 5, "payload": payload, "responses": []}

    path = write(request(0, "warmup"), request(3, "profiling"), request(5, "profiling"))
    traffic = read_trace(path, tokenizer=model)
    assert traffic.output_tokens.tolist() == [20, 20] and np.allclose(traffic.arrival_s, [0, 2])
    with pytest.raises(InputError, match="no record has a request"):
        read_trace(write(request(0, "warmup")), tokenizer=model)
