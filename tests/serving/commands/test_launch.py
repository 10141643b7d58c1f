"""The scripts, as bash runs them against stand-ins for the engines, and as the importer reads them back."""

import json
import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from hwbed import InputError, load_model
from hwbed.core.io.documents import read_yaml
from hwbed.core.models.catalog import shipped_config, shipped_models
from hwbed.core.models.hub_ids import HUB_IDS
from hwbed.serving.commands import bench_script, has_stock_scheduler, import_command, launch_script
from hwbed.serving.commands.checkpoints import SAME_SHAPES
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import deploy

WORKLOAD = {"requests": 60, "input_tokens": 900, "output_tokens": 20, "rate": 2}
LARGE = {
    "tensor_parallel_size": 2,
    "data_parallel_size": 4,
    "enable_expert_parallel": True,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
    "kv_cache_dtype": "fp8",
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "acceptance_length": 2},
}
HOSTS = {"NODE_RANK": "1", "HEAD_ADDRESS": "head"}
PROGRAMS = ("vllm", "python3", "trtllm-serve", "mpirun", "ray", "vllm-router")


def serving(stack="vllm", model="deepseek-v3", engine=None, gpu="h200-sxm", **more):
    keys = {"gpu": gpu, "model": model, "stack": stack, "engine": engine, "workload": WORKLOAD}
    return Serving.model_validate(keys | more)


@pytest.fixture
def start(tmp_path):
    """Run a script in bash, where each engine only prints its words. Return each word's next."""
    for name in PROGRAMS:
        (tmp_path / name).write_text('#!/bin/sh\nprintf \'%s\\0\' "${0##*/}" "$@"\n')
        (tmp_path / name).chmod(0o755)

    def run(script, *arguments, **variables):
        text = script if isinstance(script, str) else launch_script(script, 920)
        own = {"PATH": f"{tmp_path}:{os.defpath}", "TMPDIR": str(tmp_path)} | variables
        done = subprocess.run(
            ["bash", "-c", text, "script", *arguments], env=own, cwd=tmp_path, capture_output=True, text=True
        )
        if done.returncode:
            return done.stderr
        words = done.stdout.split("\0")
        return dict(pairwise(words))

    return run


def options_of(flags):
    return json.loads(Path(flags["--extra_llm_api_options"]).read_text())


def test_the_script_gives_a_length_that_fits(start):
    length = int(start(serving(model="llama-3.1-8b", gpu="l4"))["--max-model-len"])
    longest = deploy("l4", "llama-3.1-8b").max_model_len
    assert 920 < length < longest < 131_072
    asked_too_much = launch_script(serving(model="llama-3.1-8b", gpu="l4"), 131_072)
    assert start(asked_too_much)["--max-model-len"] == str(longest)
    assert start(serving(model="llama-3.1-8b"))["--max-model-len"] == "131072"
    assert start(serving(model="llama-3.1-8b", engine={"max_model_len": "4K"}))["--max-model-len"] == "4096"


def test_vllm_gets_its_own_speculative_keys_only(start):
    flags = start(serving(engine=LARGE))
    assert json.loads(flags["--speculative-config"]) == {"method": "mtp", "num_speculative_tokens": 2}
    assert (flags["--tensor-parallel-size"], flags["--max-num-seqs"]) == ("2", "32")
    assert flags["serve"] == "deepseek-ai/DeepSeek-V3"


def test_a_shipped_draft_model_is_named_by_its_checkpoint(start):
    drafts = {"speculative_config": {"method": "draft_model", "model": "qwen3-0.6b"}}
    flags = start(serving(model="qwen3-8b", engine=drafts))
    assert json.loads(flags["--speculative-config"])["model"] == "Qwen/Qwen3-0.6B"


def test_sglang_counts_all_ranks_together(start):
    new, old = (start(serving(stack, engine=LARGE)) for stack in ("sglang", "sglang-0.5"))
    names = ("tp-size", "ep-size", "attn-dp-size", "max-running-requests", "chunked-prefill-size")
    assert [new[f"--{name}"] for name in names] == ["8", "8", "4", "128", "4096"]
    assert (new["--speculative-num-steps"], new["--speculative-num-draft-tokens"]) == ("2", "3")
    assert new["-m"] == "sglang.launch_server" and "--enable-dp-attention" not in new
    assert old["--dp-size"] == "4" and "--enable-dp-attention" in old


def test_trtllm_gets_a_file_for_what_has_no_flag(start):
    flags = start(serving("trtllm", engine=LARGE | {"tensor_parallel_size": 1, "data_parallel_size": 8}))
    options = options_of(flags)
    assert (flags["--tp_size"], flags["--max_batch_size"]) == ("8", "32")
    assert options["enable_attention_dp"] and options["kv_cache_config"]["dtype"] == "fp8"
    assert options["speculative_config"] == {"decoding_type": "MTP", "num_nextn_predict_layers": 2}


def test_only_the_first_of_vllms_hosts_serves(start):
    engine = LARGE | {"data_parallel_size": 8, "api_server_count": 2}
    first, second = (start(serving(engine=engine), **HOSTS | {"NODE_RANK": rank}) for rank in "01")
    names = ("--nnodes", "--node-rank", "--master-addr", "--data-parallel-address")
    assert [second[name] for name in names] == ["2", "1", "head", "head"]
    assert "--headless" in second and "--api-server-count" not in second
    assert "--headless" not in first and first["--api-server-count"] == "16"
    assert "NODE_RANK" in start(serving(engine=engine))


def test_hosts_are_joined_in_each_engines_way(start):
    split = {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}
    flags = start(serving("sglang", engine=split), **HOSTS)
    assert (flags["--nnodes"], flags["--node-rank"], flags["--dist-init-addr"]) == ("2", "1", "head:20000")
    assert start(serving("trtllm", engine=split), HOSTS="a:8,b:8")["-n"] == "16"
    follower = start(serving("vllm-0.11", engine=split), **HOSTS)
    assert follower["--address"] == "head:6379" and "serve" not in follower
    head = start(serving("vllm-0.11", engine=split), NODE_RANK="0")
    assert head["--distributed-executor-backend"] == "ray" and "--nnodes" not in head
    assert start(serving(engine={"tensor_parallel_size": 8}, gpu="gb200"), **HOSTS)["--nnodes"] == "2"


def test_each_pool_has_its_own_command(start):
    scheduler = {"name": "pd", "prefill": {"gpu": "b200-sxm", "engine": {"tensor_parallel_size": 2}}}
    fleets = {
        stack: serving(stack, "qwen3-32b", {"tensor_parallel_size": 4}, scheduler=scheduler, replicas=2)
        for stack in ("vllm", "sglang", "trtllm")
    }
    prefill, decode = (start(fleets["vllm"], role, HOST_ADDRESS="own") for role in ("prefill", "decode"))
    assert (prefill["--tensor-parallel-size"], decode["--tensor-parallel-size"]) == ("2", "4")
    roles = [json.loads(each["--kv-transfer-config"])["kv_role"] for each in (prefill, decode)]
    assert roles == ["kv_producer", "kv_consumer"] and prefill["--port"] != decode["--port"]
    assert start(fleets["sglang"], "decode")["--disaggregation-mode"] == "decode"
    assert "--disaggregation-mode" not in start(fleets["sglang"], "alone")
    assert "Give one of" in start(fleets["sglang"])
    urls = {"PREFILL_URLS": "a:1 b:2", "DECODE_URLS": "c:3"}
    assert start(fleets["vllm"], "router", **urls)["--decode"] == "c:3"
    pools = read_yaml(Path(start(fleets["trtllm"], "router", **urls)["-c"])).data
    assert pools["context_servers"]["urls"] == ["a:1", "b:2"]
    assert pools["generation_servers"]["num_instances"] == 1


@pytest.mark.parametrize("stack", ["vllm", "sglang", "trtllm"])
def test_a_users_text_stays_text(start, tmp_path, stack):
    folder = tmp_path / 'it\'s $(touch made) `touch made`\ntouch made "x"'
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(shipped_config("qwen3-0.6b")))
    drafts = {"speculative_config": {"method": "draft_model", "model": str(folder)}}
    own = serving(stack, str(folder), drafts, {"base": "h200-sxm", "name": "a\ntouch made"})
    assert str(folder) in start(own).values()
    start(bench_script(own, input_tokens=8, output_tokens=8, concurrencies=[1]))
    assert not (tmp_path / "made").exists()


def test_what_we_cannot_name_must_be_set(start):
    own = serving(
        model="qwen3-8b", engine={"quantization": "awq", "speculative_config": {"method": "eagle3"}}
    )
    assert "MODEL" in start(own)
    flags = start(own, MODEL="mine/awq", DRAFTER="my head")
    assert flags["serve"] == "mine/awq" and "--quantization" not in flags
    assert json.loads(flags["--speculative-config"])["model"] == "my head"
    assert "qwen3-8b in MXFP4" in launch_script(
        serving("vllm", "qwen3-8b", {"quantization": "fp4"}, "mi355x"), 9
    )


def test_only_a_16_bit_checkpoint_is_told_to_quantize(start):
    assert start(serving(model="qwen3-8b", engine={"quantization": "fp8"}))["--quantization"] == "fp8"
    assert "--quantization" not in start(serving(model="gpt-oss-20b", engine={"quantization": "mxfp4"}))


def test_a_release_is_given_no_flag_that_it_lacks(start):
    own = serving("vllm-0.10", "qwen3-8b", {"stream_interval": 4})
    assert "--stream-interval" not in start(own) and "leaves out stream_interval" in launch_script(own, 9)
    logged = serving(model="qwen3-8b", engine={"kv_cache_tokens": 64_000})
    given = int(start(logged)["--kv-cache-memory-bytes"])
    assert deploy("h200-sxm", "qwen3-8b", kv_cache_memory_bytes=given).kv_cache_tokens == 64_000


def test_sglang_cannot_mix_the_phases_beside_every_drafter():
    stock = [
        has_stock_scheduler(serving(stack, engine={"speculative_config": {"method": method}}, scheduler="mb"))
        for stack, method in [
            ("sglang", "mtp"),
            ("sglang", "ngram"),
            ("sglang-0.5.9", "mtp"),
            ("vllm", "ngram"),
        ]
    ]
    assert stock == [True, False, False, True]


def test_the_hub_ids_have_the_shipped_shapes(data):
    assert set(HUB_IDS) == set(shipped_models())
    folders = {hub_id: data / "model-folders" / hub_id.replace("/", "--") for hub_id in SAME_SHAPES}
    published = {hub_id: load_model(folder) for hub_id, folder in folders.items() if folder.exists()}
    assert len(published) >= 15
    for hub_id, model in published.items():
        shipped = load_model(SAME_SHAPES[hub_id])
        assert (model.groups, model.max_length) == (shipped.groups, shipped.max_length), hub_id


def random_serving(rng, stack):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def engine():
        method = pick(None, None, "mtp", "eagle3", "ngram", "draft_model")
        drafts = {"method": method, "num_speculative_tokens": pick(1, 3)}
        return {
            "tensor_parallel_size": pick(1, 2, 8, 16),
            "pipeline_parallel_size": pick(1, 1, 2),
            "data_parallel_size": pick(1, 1, 4, 16),
            "enable_expert_parallel": model != "qwen3-32b" and pick(False, True),
            "max_num_seqs": pick(16, 64) if method and stack.startswith("sglang") else pick(None, 16, 64),
            "max_num_batched_tokens": pick(None, 1024, 4096, 32_768),
            "max_model_len": pick(4096, 32_000),
            "gpu_memory_utilization": pick(None, 0.85),
            "kv_cache_dtype": pick("auto", "fp8"),
            "block_size": pick(None, 32),
            "enforce_eager": pick(False, False, True),
            "enable_prefix_caching": pick(None, True, False),
            "enable_chunked_prefill": pick(None, None, True, False),
            "async_scheduling": pick(None, False),
            "speculative_config": method and drafts | {"model": "qwen3-0.6b"},
        }

    while True:
        model = pick("qwen3-32b", "qwen3-30b-a3b", "deepseek-v3", "qwen3.5-35b-a3b", "gpt-oss-120b")
        prefill = {"gpu": "h200-sxm", "engine": {"max_num_batched_tokens": 8192, "data_parallel_size": 1}}
        scheduler = pick("default", "default", "pd", {"name": "pd", "prefill": prefill})
        fleet = {"scheduler": scheduler, "replicas": pick(2, 5) if scheduler != "default" else pick(1, 3)}
        with suppress(InputError):
            own = serving(stack, model, engine(), pick("h100-sxm", "b200-sxm", "gb200", "mi300x"), **fleet)
            own.checked_deployment()
            return own


@pytest.mark.parametrize("stack", ["vllm", "vllm-0.11", "sglang", "sglang-0.5.9", "trtllm"])
def test_importing_a_script_gives_back_its_deployment(stack):
    rng, hosts = np.random.default_rng(0), set()
    for _ in range(14):
        own = random_serving(rng, stack)
        script = launch_script(own, 920)
        imported = import_command(script, None)
        again = Serving.model_validate({k: v for k, v in imported.scenario.items() if k != "study"})
        assert not imported.problem and "Not simulated" not in imported.text(), script
        assert replace(again.deployment(), notes=()) == replace(own.deployment(), notes=()), script
        assert again.fleet() == own.fleet(), script
        assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
        hosts.add(own.deployment().hosts > 1)
    assert hosts == {False, True}


@pytest.mark.parametrize("stack", ["vllm", "sglang", "trtllm"])
def test_a_benchmark_saves_each_load_and_says_how_to_calibrate(start, stack):
    own = serving(stack, "qwen3-8b", {"max_num_seqs": 64})
    script = bench_script(own, input_tokens=900, output_tokens=20, concurrencies=[1, 16, 16])
    flags = start(script)
    assert "for clients in 1 16; do" in script and flags["--num-prompts"] == "128"
    assert "900-20-16.json" in flags["--output-file" if stack == "sglang" else "--result-filename"]
    assert (flags["--model"], flags["--max-concurrency"]) == ("Qwen/Qwen3-8B", "16")
    assert ("--output-details" if stack == "sglang" else "--save-detailed") in flags
    words = shlex.split(shlex.split(script.splitlines()[-1])[1])
    assert words[1:4] == ["hwbed", "calibrate", "bench"] and words[-1] == "engine.max_num_seqs=64"
    with pytest.raises(InputError, match="at least one"):
        bench_script(own, input_tokens=1, output_tokens=1, concurrencies=[])
