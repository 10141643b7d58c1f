import csv
from importlib import resources

import pytest
from pydantic import TypeAdapter
from ruamel.yaml import YAML

from hwbed import InputError, load_gpu
from hwbed.core.hardware.architecture import ARCHITECTURES
from hwbed.core.io.documents import Document
from hwbed.core.settings import Settings, validate
from hwbed.sim.stacks.stack import ENGINES, Stack, StackName, load_stack, releases


class Scenario(Settings):
    stack: StackName


@pytest.mark.parametrize(
    ("given", "name", "version"),
    [
        ("vllm", "vllm-0.36", "0.36"),
        ("SGLang", "sglang-1.0", "1.0"),
        ("TensorRT-LLM", "trtllm-1.4", "1.4"),
        ("vllm-0.9", "vllm-0.9", "0.9"),
        ("vllm-0.11.2", "vllm-0.11.2", "0.11.1"),
        ("vLLM v0.19.0", "vllm-0.19", "0.19"),
        ("vllm==0.10.1.1", "vllm-0.10.1", "0.10.1"),
        ("sglang-0.5", "sglang-0.5", "0.5"),
        ("sglang-0.5.10.post1", "sglang-0.5.10", "0.5.10"),
        ("tensorrt_llm-1.2.0rc5", "trtllm-1.2", "1.2"),
        ("vllm-2025-12", "vllm-2025-12", "0.13"),
        ("trtllm-2025-10", "trtllm-2025-10", "1.0"),
    ],
)
def test_names(given, name, version):
    stack = load_stack(given)
    assert (stack.name, stack.version, stack.notes) == (name, version, ())
    assert validate(Scenario, Document({"stack": given})).stack == name
    assert load_stack(name) == stack


@pytest.mark.parametrize("name", ["vllm-0.99", "vllm-2.0", "vllm-2030-01"])
def test_a_later_release_takes_the_newest_rules_and_says_so(name):
    stack = load_stack(name)
    assert (stack.name, stack.version) == (name, load_stack("vllm").version)
    assert "newer than hwbed knows" in stack.notes[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vllm-0.7.3", "vLLM 0.7.3 is older than hwbed simulates. The oldest is vllm-0.8"),
        ("trtllm-2024-07", "TensorRT-LLM of 2024-07 is older"),
        ("sglang-0.7", "SGLang has no release 0.7"),
        ("vlm", "Did you mean 'vllm'"),
        ("tgi-3.0", "Choose from: vllm, sglang, trtllm"),
        ("vllm-2025-13", "as in vllm-0.11"),
        (0.11, "unknown stack '0.11'"),
        (["vllm"], "unknown stack"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        validate(Scenario, Document({"stack": name}))


def test_every_published_run_has_its_stack(data):
    with (data / "serving_runs" / "runs.csv").open(encoding="utf-8") as file:
        names = {row["stack"] for row in csv.DictReader(file)} - {""}
    assert {load_stack(name).name for name in names if not load_stack(name).notes} == names != set()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_files_are_yaml_in_order_with_only_changes(engine):
    text = resources.files("hwbed.sim.stacks").joinpath(f"{engine}.yaml").read_text()
    entries = YAML(typ="safe").load(text)
    assert [list(entry) for entry in entries] == [list(entry) for entry in releases(engine)]
    stacks = [load_stack(f"{engine}-{entry['version']}") for entry in entries]
    assert [stack.version for stack in stacks] == [entry["version"] for entry in entries]
    assert [stack.month for stack in stacks] == sorted(stack.month for stack in stacks)
    for before, entry in zip(stacks, releases(engine)[1:], strict=False):
        assert [rule for rule, value in entry.items() if getattr(before, rule) == value] in ([], ["month"])
    for stack in stacks:
        TypeAdapter(Stack).validate_python(vars(stack))
        named = stack.flash_2_architectures + stack.flash_3_architectures + stack.all_to_all_architectures
        assert set(named) <= ARCHITECTURES.keys()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-2025-12", (False, 16, 0.9, False, "estimated")),
        ("vllm-0.19", (True, 16, 0.9, True, "estimated")),
        ("vllm-0.20", (True, 16, 0.92, True, "estimated-with-graphs")),
        ("vllm", (True, 64, 1.0, True, "measured")),
    ],
)
def test_vllms_defaults_are_those_of_its_time(name, expected):
    stack = load_stack(name)
    rules = (
        "async_scheduling",
        "block_size",
        "gpu_memory_utilization",
        "scheduler_reserve_full_isl",
        "sizing",
    )
    assert tuple(getattr(stack, rule) for rule in rules) == expected


@pytest.mark.parametrize(
    ("name", "gpu", "expected"),
    [
        ("vllm", "l40s", (256, 2048)),
        ("vllm", "a100-sxm", (256, 2048)),
        ("vllm", "h100-sxm", (1024, 8192)),
        ("vllm", "mi300x", (1024, 16384)),
        ("vllm-0.27", "b200-sxm", (1024, 8192)),
        ("vllm-0.8", "mi300x", (1024, 2048)),
        ("sglang", "l4", (None, 4096)),
        ("sglang-0.5.23", "l4", (None, 2048)),
        ("sglang", "a100-sxm", (None, 8192)),
        ("trtllm", "l4", (2048, 8192)),
    ],
)
def test_batch_defaults(name, gpu, expected):
    assert load_stack(name).batch_defaults(load_gpu(gpu)) == expected


def test_sglang_derives_its_slots_from_the_kv_size():
    slots = [load_stack("sglang").derived_seqs(tokens, 32_768) for tokens in (1000, 50_000, 200_000, 10**6)]
    assert slots == [500, 2048, 3125, 4096]


@pytest.mark.parametrize(
    ("name", "gpu", "chunk", "sizes", "reserved_mib"),
    [
        ("sglang-0.5", "h100-sxm", 8192, (8, 1, 1), 13.5 * 1024),
        ("sglang-0.5", "b200-sxm", 16384, (1, 1, 8), 36 * 1024),
        ("sglang-0.5.9", "h100-sxm", 8192, (1, 1, 1), 512 + 12_288 + 128 + 512),
        ("sglang-0.5.9", "h100-sxm", 2048, (1, 1, 1), 10 * 1024),
        ("sglang-0.5.9", "h200-sxm", 8192, (1, 1, 8), 512 + 12_288 + 1024 + 1024 + 18_432),
        ("sglang", "l40s", 4096, (1, 2, 1), 512 + 6144 + 256 + 256 + 8 * 50),
    ],
)
def test_sglangs_static_fraction(name, gpu, chunk, sizes, reserved_mib):
    gpu = load_gpu(gpu)
    expected = 1 - reserved_mib / gpu.driver_memory_mib
    assert load_stack(name).static_fraction(gpu, chunk, *sizes) == pytest.approx(expected, abs=5e-4)


def test_sglang_leaves_room_for_amds_kernels_at_long_contexts():
    cases = [("mi300x", 8192), ("mi300x", 8193), ("h100-sxm", 8193)]
    assert [load_stack("sglang").fraction_scale(load_gpu(gpu), length) for gpu, length in cases] == [
        1,
        0.85,
        1,
    ]


@pytest.mark.parametrize(
    ("name", "gpu", "slots", "options", "expected"),
    [
        ("vllm", "h100-sxm", 1024, {}, (512, 512)),
        ("vllm", "h100-sxm", 16, {}, (32, 32)),
        ("vllm-0.9", "h100-sxm", 16, {}, (512, 512)),
        ("vllm-0.28", "b200-sxm", 2048, {}, (1024, 1024)),
        ("vllm", "b200-sxm", 2048, {}, (2048, 8192)),
        ("sglang-0.5.9", "h100-sxm", 4096, {}, (256, 0)),
        ("sglang-0.5.10", "h100-sxm", 4096, {"tensor": 4, "latent": True}, (512, 2048)),
        ("sglang", "h100-sxm", 700, {"seqs_given": True}, (700, 8192)),
        ("sglang", "mi300x", 4096, {}, (512, 0)),
        ("trtllm", "h100-sxm", 2048, {}, (128, 0)),
    ],
)
def test_graph_sizes(name, gpu, slots, options, expected):
    assert load_stack(name).graph_sizes(load_gpu(gpu), slots, **options) == expected


@pytest.mark.parametrize(
    ("name", "gpu", "options", "expected"),
    [
        ("vllm", "h100-sxm", {"fp8_kv": True, "sinks": True}, "flash-attention-3"),
        ("vllm", "rtx-pro-6000-server", {}, "flash-attention-2"),
        ("vllm", "l40s", {"fp8_kv": True}, "separate"),
        ("vllm", "a100-sxm", {"sinks": True}, "separate"),
        ("vllm", "b200-sxm", {}, "separate"),
        ("vllm", "mi300x", {}, "separate"),
        ("sglang", "a100-sxm", {}, "separate"),
    ],
)
def test_attention_kernels(name, gpu, options, expected):
    assert load_stack(name).attention_kernel(load_gpu(gpu), **options) == expected


def test_only_recent_vllm_on_blackwell_sends_tokens_to_their_experts():
    cases = [("vllm", "gb200"), ("vllm", "h200-sxm"), ("vllm-0.34", "gb200"), ("sglang", "gb200")]
    assert [load_stack(name).all_to_all(load_gpu(gpu)) for name, gpu in cases] == [True, False, False, False]
