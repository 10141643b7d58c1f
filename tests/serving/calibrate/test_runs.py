"""The server of a result: what its file records, unless the user says otherwise."""

import json
from dataclasses import replace

import pytest

import hwbed
from hwbed import InputError, load_gpu, load_model
from hwbed.core.io.documents import Document
from hwbed.core.settings import Sources, validate
from hwbed.serving.calibrate.readers import read_measurements, read_runs
from hwbed.serving.calibrate.runs import as_samples
from hwbed.sim.calibration.settings import MeasuredServer, Measurement

TOTALS = {"completed": 20, "duration": 9, "total_input_tokens": 2000, "total_output_tokens": 2000}
SGLANG = TOTALS | {"backend": "sglang", "mean_e2e_latency_ms": 900}
SPECULATIVE = TOTALS | {
    "spec_decode_acceptance_length": 2.2,
    "spec_decode_per_position_acceptance_rates": [0.8, 0.4],
}
STAGE = {
    "load_summary": {"count": 50, "requested_rate": 5},
    "successes": {
        "count": 50,
        "latency": {"time_to_first_token": {"mean": 0.027}},
        "prompt_len": {"mean": 785},
        "output_len": {"mean": 25},
    },
}


@pytest.fixture
def read(tmp_path):
    def run(record, model="qwen3-30b-a3b", **user):
        (tmp_path / "run.json").write_text(json.dumps(record))
        entry, notes = validate(Measurement, Document({"file": tmp_path / "run.json"})), []
        defaults = validate(MeasuredServer, Document({"model": model} | user))
        (found,) = read_runs(entry, defaults, load_gpu("h200-sxm"), notes)
        return found, " ".join(notes)

    return run


def test_the_files_keys_apply_unless_the_user_sets_them(read):
    record = SGLANG | {"server_info": {"version": "0.5.3", "tp_size": 2, "max_running_requests": 48}}
    own = read(record)[0].server
    assert (own.stack, own.engine.tensor_parallel_size, own.engine.max_num_seqs) == ("sglang-0.5.3", 2, 48)
    set_ = read(record, stack="sglang-1.0", engine={"tensor_parallel_size": 1})[0].server
    assert (set_.stack, set_.engine.tensor_parallel_size, set_.engine.max_num_seqs) == ("sglang-1.0", 1, 48)


def test_a_stack_of_another_engine_is_refused(read):
    with pytest.raises(InputError, match=r"measured on SGLang, and the stack is set to vllm-0\.19"):
        read(SGLANG, stack="vllm-0.19")


def test_sglangs_limits_are_for_each_rank(read):
    ranks = {"version": "0.5.3", "tp_size": 4, "dp_size": 4, "enable_dp_attention": True}
    given, default = (
        read(SGLANG | {"server_info": ranks | keys})[0].server.deployment().limits
        for keys in ({"max_running_requests": 64, "chunked_prefill_size": 512}, {})
    )
    # The server reports its chunk already divided. On this GPU the undivided default is 8,192.
    assert (given.max_num_seqs, given.max_num_batched_tokens) == (16, 512)
    assert default.max_num_batched_tokens == 8192 // 4


def test_speculation_takes_the_users_method_and_the_files_acceptance(read):
    run, _ = read(SPECULATIVE, engine={"speculative_config": {"method": "eagle3"}})
    config = run.server.engine.speculative_config
    assert (config.method, config.num_speculative_tokens, config.rates()) == ("eagle3", 2, (0.8, 0.4))


def test_speculation_with_no_method_needs_mtp_layers(read):
    model = load_model("qwen3-8b")
    run, notes = read(SPECULATIVE, replace(model, mtp=model.groups[:1]))
    assert run.server.engine.speculative_config.method == "mtp"
    assert "MTP layers" in notes
    with pytest.raises(InputError, match="does not record the method"):
        read(SPECULATIVE, model)


def test_a_stage_with_a_rate_and_latencies_only_is_replayed_at_that_rate(read):
    run, _ = read(STAGE)
    assert run.traffic.arrival_s[-1] == pytest.approx(50 / 5)
    assert as_samples(run, run.replay()).labels == ("mean_ttft",)


def test_a_run_with_no_load_is_compared_at_the_lightest_but_never_fitted(read, tmp_path):
    run, notes = read(STAGE | {"load_summary": {"count": 50}})
    assert (len(run.traffic), run.replay().peak_running) == (50, 1)
    assert "the least that any load gives" in notes
    server, files = {"gpu": "h200-sxm", "model": "qwen3-8b"}, [str(tmp_path / "run.json")]
    scored = hwbed.run({"study": "accuracy", "runs": files} | server, jobs=1)
    assert "TTFT is inside its band in" in scored.conclusion
    with pytest.raises(InputError, match="has 50 requests, but not how fast"):
        read_measurements(
            [validate(Measurement, Document({"file": files[0]}))],
            validate(MeasuredServer, Document({"model": "qwen3-8b"})),
            load_gpu("h200-sxm"),
        )


@pytest.mark.parametrize(
    "names",
    [
        ("summary_lifecycle_metrics.json", "stage_0_lifecycle_metrics.json", "config.yaml"),
        ("profile_export_aiperf.json", "profile_export.jsonl"),
    ],
)
def test_the_files_read_beside_a_result_count_as_inputs(tmp_path, names):
    for name in (*names, "unrelated.json"):
        (tmp_path / name).write_text("{}")
    sources = Sources()
    validate(Measurement, Document({"file": tmp_path / names[0]}), sources)
    assert {path.name for path in sources.files} == set(names)
