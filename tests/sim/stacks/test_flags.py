import pytest

from hwbed import InputError
from hwbed.sim.stacks.flags import affects_speed, human_count, real_flag


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("enable_eplb", "real flag of vLLM and SGLang, which hwbed does not simulate"),
        ("--cpu-offload-gb", "does not simulate"),
        ("--no-enable-lora", "real flag of vLLM, SGLang and TensorRT-LLM"),
        ("compilation_config.level", "real flag of vLLM,"),
        ("schedule-conservativeness", "real flag of SGLang,"),
        ("cuda_graph_config", "TensorRT-LLM, which hwbed does not"),
        ("port", "no bearing on speed"),
        ("tp_size", "SGLang and TensorRT-LLM for `tensor_parallel_size`"),
        ("-tp", "for `tensor_parallel_size`"),
        ("--mem-fraction-static", "SGLang for `gpu_memory_utilization`"),
        ("max_num_tokens", "TensorRT-LLM for `max_num_batched_tokens`"),
        ("kv_cache_config.free_gpu_memory_fraction", "for `gpu_memory_utilization`"),
        ("disable_radix_cache", "the opposite of `enable_prefix_caching`"),
        ("ep_size", "nearest that hwbed has is `enable_expert_parallel`"),
        ("--max-num-seqs", "write it as `max_num_seqs`"),
        ("no-enable-prefix-caching", "`enable_prefix_caching: false`"),
        ("disable_chunked_prefill", "`enable_chunked_prefill: false`"),
        ("model-path", "as `model`"),
    ],
)
def test_a_real_flag_is_named_as_such(key, words):
    assert words in real_flag(key)


@pytest.mark.parametrize("key", ["max_num_seq", "tensor_paralel_size", "no_such", "enable_", "", "--"])
def test_a_typo_is_no_flag(key):
    assert real_flag(key) is None


def test_only_flags_known_to_be_harmless_may_be_dropped():
    harmless = ["port", "--api-key", "served_model_name", "--no-trust-remote-code", "tool_call_parser"]
    others = ["enable_lora", "attention_backend", "tp_size", "max_num_seqs", "config", "hf_overrides", "typo"]
    assert [key for key in harmless + others if affects_speed(key)] == others


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("32k", 32_000),
        ("32K", 32_768),
        ("25.6k", 25_600),
        ("1M", 2**20),
        (" 2g", 2 * 10**9),
        ("-1", -1),
        (8.0, 8),
    ],
)
def test_counts_are_read_as_vllm_reads_them(value, count):
    assert human_count(value) == count


@pytest.mark.parametrize(
    ("value", "message"),
    [("1.5K", "Did you mean 1.5k"), *((bad, "whole number") for bad in ("32kb", "k", 1.5, True, None, [1]))],
)
def test_bad_counts(value, message):
    with pytest.raises(InputError, match=message):
        human_count(value)
