import pytest

from hwbed import InputError, load_gpu, sim
from hwbed.core.hardware.gpu import shipped_gpus

BANDWIDTHS = {
    "a100-sxm": 2039,
    "b200-sxm": 7700,
    "h100-sxm": 3350,
    "h200-sxm": 4800,
    "l40s": 864,
    "rtx-pro-6000-server": 1597,
    "rtx-pro-6000-workstation": 1792,
}
PROFILE = """\
name: my-gpu
memory_gb: 48
memory_bandwidth_gb_s: 864
tflops: {bf16: 362}
compute_capability: 8.9
"""


def test_the_shipped_gpus():
    assert {name: load_gpu(name).memory_bandwidth_gb_s for name in shipped_gpus()} == BANDWIDTHS


@pytest.mark.parametrize("name", BANDWIDTHS)
def test_peak_rates_are_dense_and_double_as_the_bits_halve(name):
    """Datasheets mix dense rates with sparse ones, which are twice as high."""
    tflops = load_gpu(name).tflops
    assert tflops.fp8 is None or tflops.fp8 == pytest.approx(2 * tflops.bf16, rel=0.05)
    assert tflops.fp4 is None or tflops.fp4 == pytest.approx(4 * tflops.bf16, rel=0.05)


@pytest.mark.parametrize("name", BANDWIDTHS)
def test_every_figure_has_a_source(name):
    gpu = load_gpu(name)
    figures = {"memory_gb", "memory_bandwidth_gb_s", "tflops", "compute_capability", "link"}
    assert gpu.name == name
    assert figures | {"calibration"} <= set(gpu.sources)


def test_a_datasheet_is_a_whole_profile(tmp_path):
    (tmp_path / "mine.yaml").write_text(PROFILE)
    limits = sim.deploy(tmp_path / "mine.yaml", "qwen3-8b").limits
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == (2048, 256)
    with pytest.raises(InputError, match="my-gpu has no link"):
        sim.deploy(tmp_path / "mine.yaml", "qwen3-8b", tensor_parallel_size=2)


def test_a_change_keeps_the_other_fields_and_shows_in_the_name():
    gpu = load_gpu("h200-sxm", tflops={"bf16": 500})
    assert (gpu.tflops.bf16, gpu.tflops.fp8, gpu.memory_gb, gpu.name) == (
        500,
        1978,
        141,
        "h200-sxm (modified)",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROFILE.replace("864", "-1"), r"mine.yaml, line 3: memory_bandwidth_gb_s: must be greater"),
        (PROFILE + "format_version: 2\n", "line 6.*Upgrade"),
        ("base: mine.yaml\n", "must be a shipped GPU"),
    ],
)
def test_bad_profiles(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_gpu(tmp_path / "mine.yaml")


@pytest.mark.parametrize(("gpu", "defaults"), [("h100-sxm", (8192, 1024)), ("a100-sxm", (2048, 256))])
def test_engine_defaults_are_vllms(gpu, defaults):
    limits = sim.deploy(gpu, "qwen3-8b").limits
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == defaults


def test_kv_capacity_reproduces_the_vllm_log_that_it_was_fitted_to():
    deployment = sim.deploy(
        "rtx-pro-6000-server", "qwen3-8b", max_num_seqs=2048, max_num_batched_tokens=18432
    )
    assert deployment.kv_cache_tokens == pytest.approx(429_184, rel=0.005)


def test_more_memory_all_goes_to_the_kv_cache():
    less, more = (sim.deploy("h100-sxm", "qwen3-8b", gpu_memory_utilization=share) for share in (0.5, 0.9))
    token_bytes = 36 * 2 * 8 * 128 * 2  # layers, K and V, KV heads, head size, BF16
    added_bytes = (more.kv_cache_tokens - less.kv_cache_tokens) * token_bytes
    assert added_bytes == pytest.approx(0.4 * 80 * 2**30, rel=0.02)


def test_kv_heads_are_replicated_once_gpus_outnumber_them():
    model = sim.deploy("h200-sxm", "qwen3-30b-a3b").model
    assert [model.key_bytes(gpus) for gpus in (1, 2, 4, 8)] == [2048, 1024, 512, 512]
