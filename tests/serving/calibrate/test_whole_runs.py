"""Scoring and fitting a user's own runs, and what the fitted profile may claim."""

import json

import numpy as np
import pytest

import hwbed
from hwbed import InputError, load_gpu, sim
from hwbed.methods.batching import scheduler
from hwbed.sim.cost.factors import Effect
from hwbed.sim.deployment import constants_of, repriced

SHAPES = [(200, 200, 2), (2000, 30, 32), (500, 300, 128), (1000, 100, 16)]
SLOW = {"base": "h100-sxm", "calibration": {"step_overhead_ms": 2, "sustained_clock": 0.65}}
"""A slower host would bound the lightest shape alone, which a fit to the others could then not predict."""


def bench_result(gpu, inputs, outputs, detailed=True, stack="vllm", **load):
    """Return what `vllm bench serve --save-result` would write for a simulated server."""
    rng = np.random.default_rng(inputs)
    count = min(300, 10 * load.get("max_concurrency", 30))  # A fit replays each run hundreds of times.
    lengths = [rng.integers(mean // 2, mean * 3 // 2, count) for mean in (inputs, outputs)]
    arrival_s = (
        np.cumsum(rng.exponential(1 / load["request_rate"], count)) if "request_rate" in load else None
    )
    traffic = sim.Traffic(*lengths, arrival_s=arrival_s, concurrency=load.get("max_concurrency"))
    run = sim.simulate(sim.deploy(gpu, "llama-3.1-8b", stack=stack), traffic, scheduler("default"))
    result = (
        {"model_id": "meta-llama/Llama-3.1-8B-Instruct", "request_rate": "inf", "max_concurrency": None}
        | load
        | run.metrics()
    )
    lists = {
        "input_lens": lengths[0].tolist(),
        "output_lens": lengths[1].tolist(),
        "start_times": (run.requests()["sent_s"] + 1e5).tolist(),
    }
    return json.dumps(result | (lists if detailed else {}))


def score(runs, gpu):
    return hwbed.run("accuracy", overrides={"runs": [runs], "gpu": gpu})


@pytest.mark.parametrize("load", [{"max_concurrency": 20}, {"request_rate": 8}, {}])
@pytest.mark.parametrize(("detailed", "tolerance"), [(True, 0.0), (False, 8)])
def test_a_result_file_is_replayed(tmp_path, load, detailed, tolerance):
    (tmp_path / "run.json").write_text(bench_result("h100-sxm", 600, 150, detailed, **load))
    results = score(tmp_path / "run.json", "h100-sxm")
    errors = results.overview["your_runs"].iloc[0][["throughput error %", "mean tpot error %"]]
    assert errors.abs().max() <= tolerance
    assert any("only totals" in warning for warning in results.warnings) != detailed


def test_fitting_result_files_predicts_others_and_marks_its_own(cli, tmp_path):
    for name in ("fit", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "fit/all.jsonl").write_text(
        "\n".join(bench_result(SLOW, i, o, max_concurrency=c) for i, o, c in SHAPES)
    )
    (tmp_path / "other/run.json").write_text(bench_result(SLOW, 700, 250, max_concurrency=48))
    assert cli("calibrate", "fit", "--gpu", "h100-sxm").status == 0
    profile = tmp_path / "results/calibration/profile.yaml"
    before, after = (
        score(tmp_path / "other", gpu).overview["your_runs"].iloc[0] for gpu in ("h100-sxm", profile)
    )
    assert abs(after["throughput error %"]) < 3 < 20 < before["throughput error %"]
    assert (before["basis"], after["basis"], after["fitted"]) == ("public runs", "calibrated", False)
    assert "fitted to 4 of them" in score(tmp_path / "fit", profile).conclusion


def fit(folder, results, gpu="h100-sxm", **keys):
    (folder / "runs.jsonl").write_text("\n".join(results))
    scenario = {"study": "calibration", "gpu": gpu, "measurements": [folder / "runs.jsonl"]} | keys
    return hwbed.run(scenario, out=folder / "fit"), folder / "fit/profile.yaml"


def trust(gpu, **keys):
    traffic = sim.Traffic([200] * 9, [200] * 9, concurrency=2)
    return sim.simulate(sim.deploy(gpu, "llama-3.1-8b", **keys), traffic, scheduler("mb")).trust()


def test_reruns_of_one_workload_neither_calibrate_nor_test_each_other(tmp_path):
    once = json.loads(bench_result(SLOW, 200, 200, max_concurrency=2))
    reruns = [json.dumps(once | {"duration": once["duration"] * k}) for k in (1, 1, 1.001, 1.002, 1.003)]
    results, profile = fit(tmp_path, reruns)
    rows = results.tables["residuals"]
    assert len(rows) == 4 * 3
    assert rows["held_out_s"].to_numpy() == pytest.approx(rows["start_s"], rel=0.02)
    assert any("They count once" in warning for warning in results.warnings)
    assert trust(profile).basis == "carried over"


def test_too_few_workloads_are_named(tmp_path):
    near = {"base": "h100-sxm", "calibration": {"sustained_clock": 0.9}}
    results, profile = fit(tmp_path, [bench_result(near, i, o, max_concurrency=c) for i, o, c in SHAPES[:3]])
    assert any("too few to count as calibrated" in warning for warning in results.warnings)
    assert trust(profile).basis == "carried over"


def test_a_run_that_the_fit_misses_widens_the_bands_for_good(tmp_path):
    runs = [bench_result(SLOW, i, o, max_concurrency=c) for i, o, c in SHAPES]
    odd = json.loads(bench_result(SLOW, 100, 50, max_concurrency=8))
    results, profile = fit(tmp_path, [*runs, json.dumps(odd | {"duration": 2 * odd["duration"]})])
    assert any("adds nothing to the calibrated range" in warning for warning in results.warnings)
    assert trust(profile).bands.throughput > 0.8
    assert trust({"base": profile, "memory_bandwidth_gb_s": 3351}).bands.throughput > 0.8


def test_refitting_a_profile_in_place_keeps_it_and_says_what_it_had_seen(tmp_path):
    runs = [bench_result(SLOW, i, o, max_concurrency=c) for i, o, c in SHAPES]
    profile = fit(tmp_path, runs)[1]
    first = profile.read_bytes()
    results = fit(tmp_path, runs, profile)[0]
    assert [path.read_bytes() for path in profile.parent.glob("profile.kept-*")] == [first]
    assert load_gpu(profile).name == "h100-sxm-calibrated"
    assert any("already fitted to 4 of these" in warning for warning in results.warnings)


@pytest.mark.parametrize(("stack", "backend"), [("vllm-0.19", "vllm"), ("sglang-0.5", "sglang")])
def test_fitting_another_stack_leaves_the_first_as_it_was(tmp_path, stack, backend):
    slow = {"base": "h200-sxm", "calibration": {"sustained_clock": 0.6, "kv_bandwidth_efficiency": 0.7}}
    runs = [json.loads(bench_result(slow, i, o, stack=stack, max_concurrency=c)) for i, o, c in SHAPES]
    if backend == "sglang":  # A run that no fit explains must not widen vLLM's bands either.
        odd = json.loads(bench_result(slow, 100, 50, stack=stack, max_concurrency=8))
        runs = [run | {"mean_e2e_latency_ms": 1} for run in (*runs, odd | {"duration": 2 * odd["duration"]})]
    lines = [json.dumps(run | {"backend": backend}) for run in runs]
    profile = fit(tmp_path, lines, "h200-sxm", stack=stack, model="llama-3.1-8b")[1]
    before, after = (sim.deploy(gpu, "llama-3.1-8b", stack="vllm-2025-12") for gpu in ("h200-sxm", profile))
    assert after.cost == before.cost
    assert after.gpu.coverage[0] == before.gpu.coverage[0]
    assert trust(profile, stack=stack).basis == trust(profile, stack="vllm-2025-12").basis == "calibrated"
    if backend == "sglang":
        assert trust(profile, stack=stack).bands.throughput > 0.8
        assert all(
            trust(profile, stack=name) == trust("h200-sxm", stack=name) for name in ("vllm", before.stack)
        )


def test_new_public_factors_cannot_change_what_was_calibrated(tmp_path):
    profile = fit(tmp_path, [bench_result(SLOW, 1000, 100, max_concurrency=4)])[1]
    measured, unmeasured = (sim.deploy(profile, "llama-3.1-8b", quantization=name) for name in (None, "fp8"))
    for server, is_same in ((measured, True), (unmeasured, False)):
        refitted = repriced(server, constants_of(server, effects=(Effect("*", factor=1.5),)))
        assert (refitted.cost == server.cost) == is_same
    gpu = measured.gpu
    assert gpu.format_version == 2
    assert gpu.calibration.matmul_efficiency == load_gpu("h100-sxm").calibration.matmul_efficiency


def rescored(folder, result, **keys):
    (folder / "run.json").write_text(json.dumps(result))
    return hwbed.run("accuracy", overrides={"runs": [folder / "run.json"], "gpu": "h100-sxm"} | keys)


def test_a_cap_that_was_never_reached_does_not_make_a_closed_loop(tmp_path):
    """The tail of a short run pulls its throughput well under its rate."""
    result = json.loads(bench_result("h100-sxm", 20, 200, request_rate=250))
    assert result["request_throughput"] < 0.8 * 250
    errors = rescored(tmp_path, result | {"max_concurrency": 1000}).overview["your_runs"]
    assert errors["mean ttft error %"].item() == 0


def test_a_cap_that_held_the_rate_back_does(tmp_path):
    result = json.loads(bench_result("h100-sxm", 600, 150, max_concurrency=8))
    results = rescored(tmp_path, result | {"request_rate": 100})
    assert results.overview["your_runs"]["throughput error %"].item() == 0
    assert any("closed loop" in warning for warning in results.warnings)


@pytest.mark.parametrize(
    ("changes", "keys", "warning"),
    [
        ({"duration": 0.5}, {}, "faster than h100-sxm's datasheet allows"),
        (
            {},
            {"model": "qwen3-4b"},
            "records meta-llama/Llama-3.1-8B-Instruct, but is replayed with qwen3-4b",
        ),
    ],
)
def test_a_doubtful_run_gets_a_warning(tmp_path, changes, keys, warning):
    result = json.loads(bench_result("h100-sxm", 600, 150, max_concurrency=8))
    assert any(warning in each for each in rescored(tmp_path, result | changes, **keys).warnings)
    assert not any(warning in each for each in rescored(tmp_path, result).warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ramp_up_strategy": "linear"}, "only from its start_times"),
        ({"model_id": "/models/Llama-3.1-8B-Instruct-bnb-4bit"}, "Or give --model"),
    ],
)
def test_a_run_that_cannot_be_replayed_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        rescored(tmp_path, json.loads(bench_result("h100-sxm", 60, 15, False, request_rate=8)) | changes)


def test_a_failed_run_in_a_folder_is_passed_over(tmp_path):
    result = bench_result("h100-sxm", 60, 15)
    (tmp_path / "good.json").write_text(result)
    (tmp_path / "failed.json").write_text(json.dumps(json.loads(result) | {"completed": 0}))
    assert "failed.json is left out: no request completed." in score(tmp_path, "h100-sxm").warnings


def test_a_request_log_is_replayed_on_the_server_that_its_metadata_names(tmp_path):
    rng, engine = np.random.default_rng(0), {"max_num_seqs": 4, "max_num_batched_tokens": 512}
    inputs, outputs = rng.integers(1, 900, (2, 100))
    traffic = sim.Traffic(inputs, outputs, arrival_s=np.cumsum(rng.exponential(0.5, 100)))
    server = sim.deploy("h100-sxm", "qwen3-8b", stack="vllm-0.19", **engine)
    log = sim.simulate(server, traffic, scheduler("mb")).requests()
    log = log.assign(input_toks=inputs, output_toks=outputs, queued_ts=log["sent_s"] + 1e4)
    log["first_token_ts"], log["last_token_ts"] = (log[key] + 1e4 for key in ("first_token_s", "finished_s"))
    log[::-1].to_json(tmp_path / "requests.jsonl", orient="records", lines=True)
    recorded = engine | {"seed": 1, "enable_prefix_caching": True}
    metadata = {"model": "Qwen/Qwen3-8B", "vllm_version": "0.19.0", "engine_kwargs": recorded}
    (tmp_path / "meta.json").write_text(json.dumps(metadata))
    errors = score(tmp_path, "h100-sxm").overview["your_runs"].filter(like="error")
    assert errors.to_numpy().tolist() == [[0] * 6]
