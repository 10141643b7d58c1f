"""Commands as people paste them."""

import io
import json
import sys
from pathlib import Path

import pandas as pd
import pytest

import hwbed
from hwbed import InputError
from hwbed.core.models.catalog import shipped_config
from hwbed.serving.commands import import_command

PLAIN = {"tensor_parallel_size": 2, "max_model_len": 8192}
SAME = {
    "plain": "vllm serve Qwen/Qwen3-8B --tensor-parallel-size 2 --max-model-len 8192",
    "spellings": "vllm serve --model=Qwen/Qwen3-8B -tp 2 --max_model_len=8K --port 80 --trust-remote-code",
    "model last": "vllm serve -tp 4 -tp=2 --max-model-len 8192 --trust-remote-code Qwen/Qwen3-8B",
    "continued": "$ vllm serve Qwen/Qwen3-8B \\  \r\n  -tp 2 \\ # two\r\n"
    "  # -pp 2 \\\r\n  --max-model-len 8192",
    "no backslashes": "me@box:~/x$ vllm serve Qwen/Qwen3-8B\n  -tp 2\n\n  --max-model-len 8192\n",
    "joined": "vllm serve Qwen/Qwen3-8B \\ -tp 2 \\ --max-model-len 8192",
    "typeset": "\ufeffvllm\u00a0serve “Qwen/Qwen3-8B” —tensor-parallel-size ‘2’ –max-model-len 8192",
    "background": "A=1 nohup /opt/bin/vllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 8192 >log 2>&1 &\nwait",
    "piped": "cd x && python -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-8B -tp 2 "
    "--max-model-len 8192 |& tee log",
    "variables": '#!/bin/bash\nexport M="Qwen/Qwen3-8B" N=4096\nA=(-tp "${TP:-2}")\n'
    'A+=(--max-model-len $((2 * N)))\nexec vllm serve "$M" "${A[@]}" "$@"',
    "markdown": "Here's what I ran:\n```bash\nvllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 8192\n"
    "```\nIt's \"up",
    "heredoc": "cat > c.yaml <<EOF\nmodel: Qwen/Qwen3-8B\ntensor-parallel-size: 4\nmax_model_len: 8192\nEOF\n"
    "vllm serve --config ./c.yaml -tp 2",
    "docker": "docker run --gpus all -v ~/.cache:/c -p 80:80 --ipc=host vllm/vllm-openai:latest "
    "--model Qwen/Qwen3-8B -tp 2 --max-model-len 8192",
    "inner shell": "docker run -e T=2 --entrypoint bash vllm/vllm-openai -c "
    "'vllm serve /models/Qwen3-8B -tp $T --max-model-len 8192'",
    "Dockerfile": 'FROM vllm/vllm-openai\nENV L 8192\nCMD ["--model", "Qwen/Qwen3-8B", \\\n "-tp", "2", '
    '"--max-model-len", "$L"]',
    "Kubernetes": "kind: Service\n---\nspec:\n  containers:\n  - image: vllm/vllm-openai\n"
    "    env: [{name: M, value: Qwen/Qwen3-8B}]\n    args: [--model, $(M), -tp, 2, --max-model-len=8192]",
    "Kubernetes' shell": "image: mine\ncommand: [/bin/sh, -c]\nargs:\n- |\n  vllm serve Qwen/Qwen3-8B \\\n"
    "    -tp 2 --max-model-len 8192\n",
    "Compose": "services:\n  llm:\n    image: vllm/vllm-openai\n    environment: [T=2]\n    command: >\n"
    "      --model Qwen/Qwen3-8B\n      -tp ${T}\n      --max-model-len 8192\n",
    "abbreviated": "vllm serve Qwen/Qwen3-8B --tensor-parallel 2 --max-model=8192 --trust-remote",
    "probes first": "initContainers: [{image: vllm/vllm-openai, args: [fetch, x]}]\ncontainers:\n"
    "- livenessProbe: {exec: {command: [curl, health]}}\n  image: vllm/vllm-openai\n"
    "  args: [Qwen/Qwen3-8B, -tp, 2, --max-model-len, 8192]",
    "JSON manifest": '{"image": "vllm/vllm-openai", "args":["Qwen/Qwen3-8B", "-tp=2", "--max-model-len=8K"]}',
    "JSON list": '["vllm", "serve", "Qwen/Qwen3-8B", "-tp", "2", "--max-model-len", "8192"]',
    "YAML list": "  - --model=Qwen/Qwen3-8B\n  - -tp\n  - '2'\n  - --max-model-len=8192",
    "SkyPilot": "envs: {M: Qwen/Qwen3-8B}\nrun: |\n  vllm serve $M -tp 2 --max-model-len 8192\n",
    "systemd": '[Service]\nEnvironment="T=2" "L=8192"\n'
    "ExecStart=/opt/vllm serve Qwen/Qwen3-8B -tp ${T} --max-model-len ${L}\nRestart=always",
    "tmux": "tmux new -d -s llm 'vllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 8192'",
    "two hosts": "vllm serve Qwen/Qwen3-8B -tp 8 --headless\n"
    "vllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 8192 --nnodes 2 --node-rank 0 --master-addr $HEAD",
    "SGLang": "python3 -m sglang.launch_server --model Qwen/Qwen3-8B --tp 2 --context-length 8192 --host ::",
    "TensorRT-LLM": "trtllm-serve serve Qwen/Qwen3-8B --tp_size 2 --max_seq_len 8192 --backend pytorch",
}


def scenario(text, gpu="h200-sxm"):
    imported = import_command(text, gpu)
    assert not imported.problem
    return imported.scenario


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_server(form):
    imported = import_command(SAME[form], "h100-sxm")
    assert (imported.scenario["model"], imported.scenario["engine"]) == ("qwen3-8b", PLAIN)
    assert len(imported.notes) == 3, "only on the release, the model and the workload"


@pytest.mark.parametrize(
    ("text", "stack"),
    [
        ("-tp 2 --model Qwen/Qwen3-8B --max-model-len 8192", "vllm"),
        ("docker run --gpus all --rm mine:1 -tp 2 --model=Qwen/Qwen3-8B --max-model-len 8192", "vllm"),
        ("--model-path Qwen/Qwen3-8B --tp 2 --context-length 8192", "sglang"),
    ],
)
def test_flags_alone_tell_the_engine(text, stack):
    imported = import_command(text, "h100-sxm")
    assert (imported.scenario["stack"], imported.scenario["engine"]) == (stack, PLAIN)
    assert "names no engine" in imported.text() and len(imported.notes) == 4


@pytest.mark.parametrize(
    "text",
    [
        """vllm serve qwen3-8b --max-model-len 128K --rope-scaling '{"rope_type": "yarn", "factor": 4}'""",
        "vllm serve qwen3-8b --max-model-len 128K --hf-overrides.rope_parameters.factor 4",
        """sglang serve --model qwen3-8b --context-length 131072 """
        """--json-model-override-args '{"rope_scaling": {"rope_type": "yarn", "factor": 4}}'""",
    ],
)
def test_stretched_positions_allow_a_longer_request(text):
    assert scenario(text)["engine"] == {"max_model_len": 131_072, "allow_long_max_model_len": True}


def test_a_model_that_is_not_at_hand_keeps_its_revision_and_is_not_checked():
    imported = import_command("vllm serve some/model --revision v2", "l4")
    assert imported.scenario["model"] == "some/model@v2" and "not fetched" in imported.text()


@pytest.mark.parametrize(
    "spelled",
    [
        """--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""",
        '--speculative_config={"method":"mtp", "num_speculative_tokens":2}',
        '--speculative-config "{"method":"mtp","num_speculative_tokens":2}"',
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens=2",
    ],
)
def test_json_and_dotted_values(spelled):
    engine = scenario(f"vllm serve deepseek-v3 -tp 8 {spelled}")["engine"]
    assert engine["speculative_config"] == {"method": "mtp", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("text", "stack"),
    [
        ("docker run vllm/vllm-openai:v0.11.0 --model qwen3-8b", "vllm-0.11"),
        ("docker run vllm/vllm-openai:v0.6.3.post1 qwen3-8b", "vllm-0.8"),
        ("docker run nvcr.io/nvidia/vllm:25.09-py3 vllm serve qwen3-8b", "vllm-2025-09"),
        ("docker run lmsysorg/sglang:v0.5.3-cu129 sglang serve --model-path qwen3-8b", "sglang-0.5.3"),
        ("docker run nvcr.io/nvidia/tensorrt-llm/release:1.2.0rc2 trtllm-serve qwen3-8b", "trtllm-1.2"),
        ("uvx vllm@0.11.0 serve qwen3-8b", "vllm-0.11"),
        ("pip install vllm==0.19.1\nvllm serve qwen3-8b", "vllm-0.19.1"),
    ],
)
def test_the_release_comes_from_the_text(text, stack):
    assert scenario(text)["stack"] == stack


def test_sglangs_sizes_are_divided_among_its_ranks():
    flags = (
        "--tp 8 --dp 4 --enable-dp-attention --ep 8 --chunked-prefill-size 8192 --speculative-algorithm EAGLE"
    )
    assert scenario(f"sglang serve --model-path deepseek-ai/DeepSeek-R1 {flags}")["engine"] == {
        "tensor_parallel_size": 2,
        "data_parallel_size": 4,
        "enable_expert_parallel": True,
        "max_num_seqs": 12,
        "max_num_batched_tokens": 2048,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
    }


@pytest.mark.parametrize(
    "text",
    ["vllm serve qwen3-8b -dp 4", "vllm serve my/dense-7b -dp 4", "sglang serve --model qwen3-8b --dp 4"],
)
def test_ranks_without_experts_are_replicas(text):
    assert scenario(text)["replicas"] == 4 and "engine" not in scenario(text)


def test_what_is_not_simulated_is_named():
    notes = import_command(
        "VLLM_USE_DEEP_GEMM=0 VLLM_LOGGING_LEVEL=INFO vllm serve qwen3-8b --enable-lora --seed 1 $MORE "
        "-cc.level 3 --max-nun-seqs 8 --kv-cache-dtype nvfp4 --config absent.yaml -ep",
        "h100-sxm",
    ).text()
    assert "--enable-lora, --compilation-config and VLLM_USE_DEEP_GEMM." in notes
    for words in ("mean --max-num-seqs?", "real KV type", "--config was not read", "in MORE", "no experts"):
        assert words in notes
    assert "seed" not in notes and "LOGGING" not in notes and "engine:" not in notes


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=hunter2 VLLM_API_KEY=hunter2 vllm serve qwen3-8b",
        "vllm serve qwen3-8b --api-key hunter2 hunter2 --hf-token=hunter2",
        "vllm serve --api-key -hunter2 --model qwen3-8b --unheard-of hunter2",
        "vllm serve --api-key x hunter2",
        'vllm serve s3://me:hunter2@bucket/qwen3-8b?sig=hunter2 --model-loader-extra-config {"k":"hunter2"}',
        "export HF_TOKEN=hunter2; vllm serve $HF_TOKEN",
        "vllm serve qwen3-8b -tp ${API_KEY:-hunter2}",
        "vllm serve qwen3-8b --api-key 'hunter2",
    ],
)
def test_no_secret_is_repeated(text):
    try:
        said = import_command(text, "h100-sxm").text()
    except InputError as error:
        said = str(error)
    assert "hunter2" not in said


def test_nothing_is_run_and_no_file_is_read_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("tensor-parallel-size: 2")
    Path("mine").mkdir()
    Path("mine/config.json").write_text("not JSON")
    text = "touch made; vllm serve mine --config c.yaml --port $(touch made) `touch made` > made"
    assert "engine" not in scenario(text) and not Path("made").exists()
    Path("mine/config.json").write_text(json.dumps(shipped_config("qwen3-8b")))
    asked = import_command(text, "h100-sxm", folder=tmp_path).scenario
    assert (asked["engine"], asked["model"]) == (
        {"tensor_parallel_size": 2},
        str(tmp_path.resolve() / "mine"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no command"),
        ("ollama run llama3", "found no command"),
        ("vllm serve $MODEL", "Add a line MODEL="),
        ("vllm serve <your model> -tp 2", "Write its name"),
        ("vllm serve qwen3-8b -tp $(nproc)", "Write the value"),
        ("vllm serve qwen3-8b -tp two", "--tp: expected a whole number"),
        ("vllm serve qwen3-8b --max-model-len", "needs a value"),
        ("vllm serve qwen3-8b -tp 0", "tensor_parallel_size"),
        ("vllm serve -tp 2", "names no model"),
        ("\nvllm serve 'qwen3-8b", "on line 2 is never closed"),
        ("sglang serve --model qwen3-8b --tp 4 --attn-dp-size 3", "does not divide"),
        ("image: x\nargs: [a", "not valid YAML"),
        ("image: {{ .Values.image }}", "Helm template"),
        ("docker run mine vllm bench serve --model qwen3-8b", "found no command"),
        ("A=xx\n" + "A=$A$A\n" * 40 + "vllm serve $A", "too much"),
        ("x" * 200_001, "over 200,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        import_command(text, "h100-sxm")


def test_with_no_gpu_the_first_that_starts_is_taken():
    assert scenario("vllm serve deepseek-v3 -tp 8", None)["gpu"] == "h200-sxm"
    assert "does not fit" in import_command("vllm serve deepseek-v3 -tp 8", "h100-sxm").problem


def test_a_benchmark_beside_it_gives_the_workload():
    bench = (
        "vllm bench serve --random-input-len 64 --random-output-len 8 --num-prompts 20 --max-concurrency 4"
    )
    found = scenario(f"vllm serve qwen3-8b &\n{bench}")["workload"]
    assert found == {"requests": 20, "input_tokens": 64, "output_tokens": 8, "concurrency": 4}


def test_the_command_line_prints_a_scenario_that_runs(cli, monkeypatch):
    text = "vllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 512 --model Qwen/Qwen3-8B"
    Path("serve.sh").write_text(text, encoding="utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    printed = {
        cli("import", *given, "--gpu", "l40s").out for given in ([text], text.split(), ["serve.sh"], [])
    }
    Path("mine.yaml").write_text(printed.pop())
    assert not printed
    summary = hwbed.run("mine.yaml", overrides={"workload.requests": 4, "backend": "simpy"}).summary
    assert (summary["completed"][0], summary["failed"][0]) == (4, 0)
    refused = cli("import", "vllm serve deepseek-v3", "--gpu", "l40s")
    assert refused.status == 2 and "does not fit" in refused.err


def test_published_commands_give_the_published_layout(data):
    runs = pd.read_csv(data / "serving_runs/runs.csv", low_memory=False).dropna(subset=["other_flags", "tp"])
    starts = {"vllm": "vllm serve", "sglang": "sglang serve --model-path", "trtllm": "trtllm-serve"}
    runs = runs[runs.other_flags.str.match(r"--?[a-z]")].drop_duplicates(["engine", "other_flags"])
    assert len(runs) > 100
    for run in runs[::3].itertuples():
        imported = import_command(f"{starts[run.engine]} some/moe {run.other_flags}", "h200-sxm")
        engine = imported.scenario.get("engine", {})
        gpus = engine.get("tensor_parallel_size", 1) * engine.get("data_parallel_size", 1)
        assert (gpus, engine.get("pipeline_parallel_size", 1)) == (run.tp * run.dp, run.pp), run.other_flags
        assert "no flag that hwbed knows" not in imported.text(), run.other_flags
