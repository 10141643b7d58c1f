"""Scenario files and the command line, as users write them."""

import hashlib
import json
from pathlib import Path

import pandas as pd
import pytest

import hwbed
from hwbed import catalog
from hwbed.core import scenario
from hwbed.core.io.documents import parse_yaml
from hwbed.core.settings import Sources

GOOD = """\
study: serving
gpu: h200-sxm
model: qwen3-8b
workload:
  requests: 50
  input_tokens: 100
  output_tokens: 10
  rate: 5
"""


def points(text, **overrides):
    document = scenario.overridden(parse_yaml(text, "s.yaml"), overrides)
    common = scenario.read_common(document)
    return scenario.expand(document, common, catalog.load_study(common.study).settings, Sources())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "schedular: eb", "line 9: schedular: unknown key. Did you mean 'scheduler'?"),
        (GOOD + "repeat: 2", "line 9: repeat: unknown key. Did you mean 'repeats'?"),
        (GOOD.replace("study", "studdy"), "line 1: studdy: unknown key. Did you mean 'study'?"),
        (GOOD.replace("rate", "rates"), "line 8: workload.rates: unknown key. Did you mean 'rate'?"),
        (GOOD.replace("serving", "servin"), "line 1: study: unknown study 'servin'. Did you mean 'serving'?"),
        (
            GOOD.replace("h200-sxm", "h200"),
            "line 2: gpu: 'h200' is neither a shipped GPU nor a file. Did you mean",
        ),
        (GOOD.replace("qwen3-8b", "qwen-8b"), "line 3: model: 'qwen-8b' is not a shipped model"),
        (
            GOOD.replace("qwen3-8b", "qwen3-235b-a22b"),
            "line 3: model: qwen3-235b-a22b does not fit on 1 × h200-sxm",
        ),
        (
            GOOD.replace("100", "-100"),
            "line 6: workload.input_tokens.fixed: must be greater than or equal to 0",
        ),
        (
            GOOD.replace("100", "{uniform: [9, 3]}"),
            "line 6: workload.input_tokens.uniform: expected [least, most]",
        ),
        (GOOD.replace("  output_tokens: 10\n", ""), "line 4: workload.output_tokens: this is required"),
        (GOOD.replace("50", "true"), "line 5: workload.requests: expected a number"),
        (GOOD.replace("rate: 5", "rate: .nan"), "line 8: workload.rate: must be a finite number"),
        (GOOD + "  concurrency: 4", "line 8: workload.rate: give `concurrency` or `rate`, not both"),
        (GOOD + "  trace: absent.csv", "line 9: workload.trace: cannot read absent.csv"),
        (GOOD + "  speedup: 2", "line 9: workload.speedup: no cell uses this setting"),
        (GOOD + "  phases: [{rate: 2}, {concurrency: 3}]", "line 9: workload.phases.1: every phase needs"),
        (GOOD + "scheduler: {name: mb, theta: 0.5}", "line 9: scheduler.theta: no cell uses this setting"),
        (
            GOOD + "engine: {max_num_seqs: 64, max_num_batched_tokens: 32}",
            "line 9: engine.max_num_batched_tokens",
        ),
        (GOOD + "engine: {kv_cache_tokens: 1e7}", "line 9: engine.kv_cache_tokens: must be from 128"),
        (GOOD + "engine: {tensor_parallel_size: 3}", "line 9: engine.tensor_parallel_size: qwen3-8b's 32"),
        (GOOD + "engine.max_num_seqs: 3", "line 9: engine.max_num_seqs: unknown key. Nest it"),
        (GOOD.replace("100", "[1, 5]"), "line 6: workload.input_tokens: expected a number or a distribution"),
        (GOOD + "engine: fast", "line 9: engine: expected a mapping"),
        (GOOD + "gpu: l40s", 'line 9: not valid YAML: found duplicate key "gpu"'),
        (GOOD + "\tseed: 1", "line 9: not valid YAML: found a tab"),
        (GOOD + "format_version: 2", "line 9: format_version: this hwbed reads format version 1"),
        (GOOD + "sweep:\n  workload.rate:\n  - 1\n  - -2", "line 12: workload.rate: must be greater than 0"),
        (GOOD + "sweep:\n  workload.rat: [1, 2]", "line 10: workload.rat: unknown key. Did you mean 'rate'?"),
        (GOOD + "sweep:\n  workload: {rate: [1, 2]}", "line 10: sweep.workload: expected a list"),
        (GOOD + "sweep:\n  seed: [1, 2]", "line 10: sweep.seed: this key cannot be swept"),
        (GOOD + "sweep:\n  gpu.tflops.fp8: [1, 2]", "line 10: gpu.tflops.fp8: no cell uses this setting"),
        (GOOD + "sweep:\n  gpu.memory_gb: [80, 8]", "line 3: model: qwen3-8b does not fit"),
    ],
)
def test_bad_scenarios_exit_with_2_and_name_the_line(cli, text, message):
    Path("s.yaml").write_text(text)
    done = cli("run", "s.yaml")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert done.err.startswith(f"error: s.yaml, {message}")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "crosover"], "Did you mean 'crossover'?"),
        (["show", "servng"], "Did you mean 'serving'?"),
        (["run", "serving", "--set", "workload.rate"], "expected KEY=VALUE"),
        (
            ["run", "serving", "--set", "workload.rate=-1"],
            "--set workload.rate: workload.rate: must be greater",
        ),
        (["run", "serving", "--jobs", "0"], "at least 1"),
        (["run", "serving", "--device", "cuda"], "runs no torch model"),
        (["run", "crossover", "--set", "gpus.2.memory_gb=9"], "no item '2'"),
        (["run", "crossover", "--set", "gpus=[l40s, l40s]"], "listed twice"),
        (["run", "crossover", "--set", "workload.output_tokens=0"], "no request can be served"),
    ],
)
def test_bad_arguments_exit_with_2(cli, arguments, message):
    done = cli(*arguments)
    assert done.status == 2
    assert message in done.err


def test_a_sweep_runs_the_product_and_applies_inner_keys_last():
    found = points(GOOD + "sweep:\n  gpu.memory_bandwidth_gb_s: [1e3, 2400]\n  gpu: [l40s, h100-sxm]")
    figures = [(point.settings.gpu.memory_bandwidth_gb_s, point.settings.gpu.memory_gb) for point in found]
    assert figures == [(1000, 48), (1000, 80), (2400, 48), (2400, 80)]
    assert found[1].swept == {"gpu.memory_bandwidth_gb_s": 1000, "gpu": "h100-sxm"}


def test_a_swept_mapping_replaces_the_whole_key():
    (point,) = points(GOOD + "scheduler: {name: eb, theta: 0.8}\nsweep:\n  scheduler: [{name: eb+}]")
    assert (point.settings.scheduler.theta, point.swept) == (None, {"scheduler": "{name: eb+}"})


def test_a_setting_may_serve_only_some_cells():
    assert len(points(GOOD + "sweep:\n  scheduler: [mb, eb]\n  scheduler.theta: [0.2, 0.8]")) == 4


def test_an_override_ends_the_sweep_of_its_key_and_null_unsets():
    changes = {"scheduler": "eb+", "workload.rate": None, "workload.concurrency": 4}
    (point,) = points(GOOD + "sweep:\n  scheduler: [mb, eb]", **changes)
    assert (point.settings.scheduler.name, point.settings.workload.rate) == ("eb+", None)


def test_an_override_inside_a_swept_key_applies_at_every_point():
    found = points(GOOD + "sweep:\n  gpu: [l40s, h100-sxm]", **{"gpu.memory_bandwidth_gb_s": 100})
    assert [(p.settings.gpu.memory_gb, p.settings.gpu.memory_bandwidth_gb_s) for p in found] == [
        (48, 100),
        (80, 100),
    ]


@pytest.mark.parametrize(("extra", "rates"), [({}, [1, 2]), ({"rate": 77}, [77])])
def test_an_override_around_a_swept_key_wins_where_it_speaks(extra, rates):
    workload = {"requests": 5, "input_tokens": 1, "output_tokens": 1} | extra
    found = points(GOOD + "sweep:\n  workload.rate: [1, 2]", workload=workload)
    assert [point.settings.workload.rate for point in found] == rates


def test_a_mapping_that_the_sweep_replaces_is_pointed_out(cli):
    Path("s.yaml").write_text(GOOD + "scheduler: {name: eb, theta: 0.8}\nsweep:\n  scheduler: [eb]")
    assert "s.yaml, line 9: the sweep replaces `scheduler` whole" in cli("run", "s.yaml").out


def test_what_show_prints_of_a_model_is_a_config(cli):
    Path("config.json").write_text(cli("show", "mixtral-8x7b").out)
    assert hwbed.load_model(".").parameters == hwbed.load_model("mixtral-8x7b").parameters


def test_paths_start_at_the_scenario_or_for_overrides_at_the_working_folder(cli):
    Path("inner").mkdir()
    Path("inner/s.yaml").write_text(GOOD.split("workload")[0] + "workload: {trace: t.csv, concurrency: 1}")
    Path("inner/t.csv").write_text("input_tokens,output_tokens\n11,2\n")
    Path("t.csv").write_text("input_tokens,output_tokens\n22,2\n")
    assert hwbed.run("inner/s.yaml").summary["total_input_tokens"][0] == 11
    assert (
        cli("run", "inner/s.yaml", "--set", "workload.trace=t.csv", "--set", "gpu.memory_gb=99").status == 0
    )
    summary, record = pd.read_csv("results/s/summary.csv"), json.loads(Path("results/s/run.json").read_text())
    assert summary["total_input_tokens"][0] == 22
    assert (
        record["inputs"][str(Path("t.csv").resolve())]
        == hashlib.sha256(Path("t.csv").read_bytes()).hexdigest()
    )
    pd.testing.assert_frame_equal(hwbed.run(record["scenario"]).summary, summary)


@pytest.mark.parametrize("name", catalog.shipped_scenarios())
def test_what_show_prints_is_a_valid_scenario(cli, name):
    assert points(cli("show", name).out)


def test_show_documents_settings_and_list_names_everything(cli):
    assert "tensor_parallel_size: 1" in cli("show", "serving").out
    assert max(map(len, cli("show", "mixfp4").out.splitlines())) < 250  # no default is a whole profile
    listed = cli("list").out
    assert all(name in listed for name in ("batching-rate", "crossover", "l40s", "mixtral-8x7b"))
