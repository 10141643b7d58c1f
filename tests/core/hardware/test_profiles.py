import csv

import pytest

from hwbed import InputError, load_gpu, sim
from hwbed.core.hardware.gpu import measured_gpus, profile_text, shipped_gpus
from hwbed.core.io.documents import read_yaml

PROFILE = """\
name: my-gpu
memory_gb: 48
memory_bandwidth_gb_s: 864
tflops: {bf16: 362}
compute_capability: 8.9
"""


def test_the_gpus_of_the_published_runs_ship_with_their_figures(data):
    with (data / "serving_runs" / "gpus.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) >= 18
    for row in rows:
        gpu = load_gpu(row["gpu"])
        figures = {f"{name}_tflops": rate for name, rate in gpu.tflops}
        figures |= {
            "memory_bandwidth_gb_s": gpu.memory_bandwidth_gb_s,
            "compute_capability": gpu.compute_capability,
        }
        assert figures == {name: float(row[name]) if row[name] else None for name in figures}
        assert gpu.memory_gb == pytest.approx(float(row["memory_gb"]), rel=0.01)
        assert not row["link_gb_s"] or gpu.link.bandwidth_gb_s == float(row["link_gb_s"])


@pytest.mark.parametrize("name", shipped_gpus())
def test_peak_rates_are_dense_and_double_as_the_bits_halve(name):
    """Datasheets mix dense rates with sparse ones, which are twice as high."""
    tflops = load_gpu(name).tflops
    # Blackwell Ultra has half as much FP4 again. GeForce halves the wider formats with FP32 accumulation.
    fp4_over_bf16 = {"b300-sxm": 6, "gb300": 6, "rtx-5090": 8}.get(name, 4)
    assert tflops.fp8 is None or tflops.fp8 == pytest.approx(2 * tflops.bf16, rel=0.05)
    assert tflops.fp4 is None or tflops.fp4 == pytest.approx(fp4_over_bf16 * tflops.bf16, rel=0.05)


@pytest.mark.parametrize("name", shipped_gpus())
def test_every_figure_has_a_source_in_its_own_file(name):
    profile = read_yaml(shipped_gpus()[name]).data
    figures = {"memory_gb", "driver_memory_mib", "memory_bandwidth_gb_s", "tflops", "link"}
    figures |= profile.keys() & {"architecture", "compute_capability", "l2_cache_mb", "calibration"}
    assert profile["name"] == name
    assert figures <= profile.keys() & profile["sources"].keys()


def test_the_measured_gpus_are_found_without_parsing_the_rest():
    everyone = [load_gpu(name) for name in shipped_gpus()]
    assert list(measured_gpus()) == [gpu for gpu in everyone if gpu.measured_on == gpu.name] != []


def test_an_edition_borrows_constants_only_from_its_own_architecture():
    editions = [gpu for gpu in map(load_gpu, shipped_gpus()) if gpu.measured_on not in (None, gpu.name)]
    assert [gpu.arch for gpu in editions] == [load_gpu(gpu.measured_on).arch for gpu in editions] != []


@pytest.mark.parametrize(
    ("base", "changes", "expected"),
    [
        ("mi300x", {}, ("cdna3", "amd", None)),
        ("b300-sxm", {}, ("blackwell", "nvidia", 10.3)),
        ("h100-sxm", {"compute_capability": 9.4}, ("cdna3", "amd", 9.4)),
        ("h100-sxm", {"compute_capability": 9.5}, ("cdna4", "amd", 9.5)),
        ("h100-sxm", {"architecture": "CDNA3"}, ("cdna3", "amd", None)),
        ("h100-sxm", {"architecture": "hopper"}, ("hopper", "nvidia", 9.0)),
        ("mi300x", {"compute_capability": 9.0}, ("hopper", "nvidia", 9.0)),
        ("l40s", {"compute_capability": 0}, ("cpu", "cpu", 0)),
        (
            "b200-sxm",
            {"compute_capability": 10.7, "architecture": "blackwell"},
            ("blackwell", "nvidia", 10.7),
        ),
    ],
)
def test_either_key_decides_the_architecture(tmp_path, base, changes, expected):
    gpu = load_gpu(base, **changes)
    (tmp_path / "saved.yaml").write_text(profile_text(gpu))
    for each in (gpu, load_gpu(tmp_path / "saved.yaml")):
        assert (each.arch.name, each.arch.vendor, each.compute_capability) == expected


def test_memory_is_the_drivers_until_the_size_is_changed():
    l40s = load_gpu("l40s")
    assert 0.98 * 46_068 < l40s.memory_bytes / 2**20 < 46_068  # nvidia-smi's total
    assert load_gpu("l40s", memory_gb=48).memory_bytes == l40s.memory_bytes
    assert load_gpu("l40s", memory_gb=50).memory_bytes == 50 * 0.99 * 2**30
    assert l40s.changed(memory_gb=50).memory_bytes == 50 * 0.99 * 2**30
    assert load_gpu("l40s", memory_gb=50, driver_memory_mib=50_000).memory_bytes == 50_000 * 2**20


def test_a_link_reaches_as_far_as_its_node():
    links = [load_gpu(name).link for name in ("h100-sxm", "gb200", "rtx-4090")]
    assert [(link.gpus_per_node, link.between_nodes_gb_s) for link in links] == [
        (8, 50),
        (72, 100),
        (8, None),
    ]
    assert load_gpu("gb200", link={"gpus_per_node": 36}).link.bandwidth_gb_s == 900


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
        (PROFILE + "format_version: 3\n", "line 6.*Upgrade"),
        (PROFILE.replace("8.9", "9.1"), "line 5: compute_capability: no GPU that hwbed knows has 9.1"),
        (PROFILE.replace("compute_capability: 8.9", ""), "give `compute_capability`, or `architecture`"),
        (PROFILE + "architecture: cdna3\n", "line 6: architecture: cdna3 contradicts"),
        (PROFILE + "architecture: hoper\n", "Did you mean 'hopper'"),
        (PROFILE + "driver_memory_mib: 81090\n", "line 6: driver_memory_mib: 81,090 MiB does not go with"),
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
        "rtx-pro-6000-server",
        "qwen3-8b",
        stack="vllm-2025-12",
        max_num_seqs=2048,
        max_num_batched_tokens=18432,
    )
    assert deployment.kv_cache_tokens == pytest.approx(429_184, rel=0.005)


def test_more_memory_all_goes_to_the_kv_cache():
    less, more = (sim.deploy("h100-sxm", "qwen3-8b", gpu_memory_utilization=share) for share in (0.5, 0.9))
    token_bytes = 36 * 2 * 8 * 128 * 2  # layers, K and V, KV heads, head size, BF16
    added_bytes = (more.kv_cache_tokens - less.kv_cache_tokens) * token_bytes
    assert added_bytes == pytest.approx(0.4 * 80 * 2**30, rel=0.02)


def test_kv_heads_are_replicated_once_gpus_outnumber_them():
    ((_, attention),) = sim.deploy("h200-sxm", "qwen3-30b-a3b").model.attentions()
    assert [attention.key_bytes(gpus) for gpus in (1, 2, 4, 8)] == [2048, 1024, 512, 512]
