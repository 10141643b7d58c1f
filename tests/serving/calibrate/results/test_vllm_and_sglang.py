"""The flat results of vLLM's and SGLang's benchmarks: their engine, speculation and load."""

import json

import numpy as np
import pytest

import hwbed
from hwbed import InputError
from hwbed.serving.calibrate import bench
from hwbed.serving.calibrate.results.files import read_results

TOTALS = {"completed": 100, "duration": 50, "total_input_tokens": 51_234, "total_output_tokens": 12_345}
VLLM = TOTALS | {"date": "20251014-101500", "mean_tpot_ms": 9.0, "request_rate": "inf", "max_concurrency": 8}
SGLANG = TOTALS | {
    "backend": "sglang",
    "request_rate": float("inf"),
    "max_concurrency": 8,
    "mean_e2e_latency_ms": 3900.0,
    "median_ttft_ms": 80.0,
    "mean_tpot_ms": 30.0,
    "median_tpot_ms": 29.0,
    "mean_itl_ms": 75.0,
}
SERVER = {"version": "0.5.3.post1", "model_path": "deepseek-ai/DeepSeek-V3", "tp_size": 8, "dp_size": 1}


@pytest.mark.parametrize(
    ("record", "stack", "presumed"),
    [
        (VLLM | {"backend": "openai"}, None, False),
        (VLLM | {"backend": "vllm"}, "vllm-2025-10", True),
        (VLLM | {"backend": "sglang"}, "sglang-2025-10", True),
        (VLLM | {"backend": "tensorrt-llm"}, "trtllm-2025-10", False),
        (VLLM | {"backend": "openai", "vllm_version": "v0.11.0"}, "vllm-0.11.0", False),
        (VLLM | {"backend": "vllm", "stack": "sglang-0.5"}, "sglang-0.5", False),
        (VLLM | {"backend": "openai", "spec_decode_acceptance_length": 2}, "vllm-2025-10", False),
        (SGLANG, "sglang", False),
        (SGLANG | {"backend": " SGLang"}, "sglang", False),
        (SGLANG | {"backend": "sglang-oai"}, "sglang", True),
        (SGLANG | {"backend": "vllm-chat", "server_info": None}, "vllm", True),
        (SGLANG | {"backend": "vllm", "server_info": SERVER}, "sglang-0.5.3", False),
        (SGLANG | {"backend": "trt"}, "trtllm", False),
    ],
)
def test_the_stack_is_the_servers_and_not_the_tools(read, record, stack, presumed):
    (result,) = read(record)
    assert (result.stack, result.stack_is_presumed) == (stack, presumed)


@pytest.mark.parametrize(
    ("record", "keys", "passed"),
    [
        (VLLM | {"backend": "vllm"}, {}, "vllm-2025-10"),
        (VLLM | {"backend": "vllm"}, {"stack": "vllm-0.19"}, None),
        (SGLANG, {"stack": "vllm-0.19"}, "sglang"),
    ],
)
def test_a_presumed_stack_gives_way_to_the_users(tmp_path, monkeypatch, record, keys, passed):
    def stop(*_, stack):
        raise InputError(f"the stack is {stack}.")

    monkeypatch.setattr(bench, "recorded_server", stop)
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=rf"the stack is {passed}\."):
        hwbed.run("accuracy", overrides={"runs": [tmp_path / "run.json"], "gpu": "h100-sxm"} | keys)


def test_another_engines_result_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(SGLANG | {"backend": "lmdeploy"}))
    with pytest.raises(InputError, match="measured on lmdeploy"):
        hwbed.run("accuracy", overrides={"runs": [tmp_path / "run.json"], "gpu": "h100-sxm"})


def test_vllms_metadata_and_counters_give_its_engine(read):
    metadata = {
        "max_num_seqs": "128",
        "enforce_eager": "False",
        "speculative_config": '{"method": "deepseek_mtp"}',
    }
    counters = {"spec_decode_acceptance_length": 2.3, "spec_decode_per_position_acceptance_rates": [0.8, 0.5]}
    drafts = {"num_speculative_tokens": 2, "acceptance_rates": [0.8, 0.5]}
    assert read(VLLM)[0].engine == {}
    assert read(VLLM | counters)[0].engine == {"speculative_config": drafts}
    assert read(VLLM | counters | metadata)[0].engine == {
        "max_num_seqs": 128,
        "enforce_eager": False,
        "speculative_config": drafts | {"method": "mtp"},
    }


def test_sglangs_latencies_take_vllms_names(read):
    (result,) = read(SGLANG)
    expected = {"request_throughput": 2, "mean_e2el_ms": 3900, "median_ttft_ms": 80, "mean_tpot_ms": 30}
    assert (result.measured, result.engine, set(result.traffic.concurrency)) == (expected, {}, {8})


@pytest.mark.parametrize("ranks", [{"dp_size": 4, "enable_dp_attention": True}, {"attn_dp_size": 4}])
def test_sglangs_server_takes_vllms_names(read, ranks):
    arguments = {
        "pp_size": 1,
        "ep_size": 8,
        "max_running_requests": 256,
        "chunked_prefill_size": 2048,
        "max_total_num_tokens": 400_000,
        "context_length": None,
        "page_size": 64,
        "quantization": "modelopt_fp4",
        "kv_cache_dtype": "fp8_e4m3",
        "disable_cuda_graph": False,
        "disable_radix_cache": True,
        "disable_overlap_schedule": False,
        "stream_interval": 10,
    }
    (result,) = read(SGLANG | {"server_info": SERVER | arguments | ranks})
    assert result.model_id == "deepseek-ai/DeepSeek-V3"
    assert result.engine == {
        "tensor_parallel_size": 2,
        "data_parallel_size": 4,
        "pipeline_parallel_size": 1,
        "enable_expert_parallel": True,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "kv_cache_tokens": 400_000,
        "block_size": 64,
        "quantization": "fp4",
        "kv_cache_dtype": "fp8",
        "enforce_eager": False,
        "enable_prefix_caching": False,
        "async_scheduling": True,
        "stream_interval": 10,
    }


@pytest.mark.parametrize(
    ("algorithm", "draft", "expected"),
    [
        ("EAGLE", SERVER["model_path"], {"method": "mtp"}),
        ("EAGLE", "lmsys/DeepSeek-V3-NextN", {"method": "mtp"}),
        ("EAGLE", "lab/head", {"method": "eagle"}),
        ("EAGLE3", "lab/head", {"method": "eagle3"}),
        ("STANDALONE", "Qwen/Qwen3-0.6B", {"method": "draft_model", "model": "Qwen/Qwen3-0.6B"}),
        ("DFLASH", "lab/head", {}),
    ],
)
def test_sglangs_speculation(read, algorithm, draft, expected):
    server = SERVER | {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft}
    server |= {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
    (result,) = read(SGLANG | {"server_info": server, "accept_length": 2.5})
    assert result.engine["speculative_config"] == expected | {
        "num_speculative_tokens": 3,
        "acceptance_length": 2.5,
    }


def test_an_older_sglang_shows_only_that_it_speculated(read):
    assert read(SGLANG | {"accept_length": 2.5})[0].engine == {
        "speculative_config": {"acceptance_length": 2.5}
    }


def test_sglangs_random_lengths_span_their_range(read):
    shape = {
        "dataset_name": "random",
        "random_input_len": 1024,
        "random_output_len": 256,
        "random_range_ratio": 0,
    }
    inputs = read(SGLANG | shape)[0].traffic.input_tokens
    assert (inputs.sum(), inputs.min(), inputs.max()) == (51_234, 1, 1024)
    assert inputs.std() == pytest.approx(1024 / np.sqrt(12), rel=0.03)


def test_sglangs_failed_requests_are_not_replayed(read):
    (result,) = read(SGLANG | {"completed": 2, "input_lens": [5, 6, 7], "output_lens": [3, 0, 4]})
    assert result.traffic.input_tokens.tolist() == [5, 7]
    assert "only 2 of 3 requests completed" in result.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"server_info": SERVER | {"dp_size": 2}}, "ran 2 replicas"),
        ({"server_info": {"prefill": [SERVER], "decode": [SERVER]}}, "split prefill from decode"),
        ({"request_rate": "trace"}, "--request-rate"),
        ({"duration": None}, "needs duration, which is missing.*--output-file"),
        ({"completed": 0}, "no request completed"),
    ],
)
def test_a_run_that_cannot_be_replayed_is_refused_alone_and_left_out_among_others(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(SGLANG | changes)
    notes = []
    assert [result.label for result in read(SGLANG | changes, SGLANG, notes=notes)] == ["result.json, line 2"]
    assert notes[0].startswith("result.json, line 1 is left out")


def test_a_simulated_result_is_refused_even_among_real_ones(read):
    with pytest.raises(InputError, match="hwbed simulated"):
        read(SGLANG, VLLM | {"simulated": True})


def test_results_in_one_array_have_labels_of_their_own(read):
    assert [each.label for each in read([VLLM, VLLM])] == ["result.json, result 1", "result.json, result 2"]


def test_other_json_is_no_result(tmp_path):
    (tmp_path / "other.json").write_text('{"benchmarks": [{"name": "sort"}]}')
    assert read_results(tmp_path / "other.json", []) is None
