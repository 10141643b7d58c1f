import json
import math
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import tiny_models
import torch
from checkout import ROOT

import hwbed
from hwbed import InputError, catalog, load_gpu, sim
from hwbed.core.claims import Claim
from hwbed.core.study import Cell, Result, Summary
from hwbed.methods.shared.experiment.settings import HardwareView, Workload
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view import costs, figure
from hwbed.methods.shared.hardware_view.jobs import Call, Costing, Jobs, Step, Terms
from hwbed.methods.shared.hardware_view.payoff import Payoff, crossings, crossover_sentences, priced
from hwbed.methods.shared.language.model import LanguageModel
from hwbed.methods.shared.language.steps import Generation
from hwbed.sim.torch_step.estimate import room_bytes

TERMS = Terms(method="Twice", baseline="once", job="100 products", batch_key="rows", batch=64, gain="beats")
CPU = {"base": "h100-sxm", "compute_capability": 0}
SMALL = {"base": "l40s", "name": "small", "memory_gb": 1}


class Square(Workload):
    side: int = 64
    rows: int = 64
    verdict: str = "holds"


def products(settings, context):
    """The method multiplies twice in each step, and its baseline once."""
    weight = torch.ones(settings.side, settings.side, device=context.device)

    def build(times, rows):
        x = torch.ones(rows, settings.side, device=context.device)
        return Call(lambda: [x @ weight for _ in range(times)])

    steps = [Step("twice", partial(build, 2), method=100), Step("once", partial(build, 1), baseline=100)]
    return Jobs(Terms(**vars(TERMS) | {"batch": settings.rows}), steps)


@pytest.fixture
def study(monkeypatch):
    def summarize(outcomes):
        claim = Claim("claim", "It beats once", "above 0", "+3% (3 seeds)", outcomes[0].settings.verdict)
        return Summary(f"{len(outcomes)} cells ran.", headline="It was tried.", claims=[claim])

    def register(jobs=products, **hardware):
        made = workload_study(
            settings=Square,
            cells=lambda settings: [Cell(settings)],
            run=lambda settings, context: Result({"area": settings.side**2}),
            summarize=summarize,
            costing=jobs and Costing(jobs, weightless=True),
        )
        monkeypatch.setattr(catalog, "load_study", lambda name: made)
        return {"study": "square", "repeats": 2, "hardware": {"gpus": ["l40s"]} | hardware}

    return register


@pytest.fixture
def undrawn(monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(figure, "figure_of", lambda *_: Figure(figsize=(1, 1)))


def test_a_job_is_its_steps_at_each_gpus_own_price(study):
    side, rows = 20_000, 1000
    scenario = study(only=True, gpus=[SMALL, "l40s", "h200-sxm"], prices={"l40s": 9, "h200-sxm": 2})
    results = hwbed.run(scenario | {"side": side, "rows": rows})
    assert list(results.summary["part"]) == ["hardware view"]
    table = results.overview["payoff"].merge(results.overview["job_costs"]).set_index("gpu")
    x, weight = torch.empty(rows, side, device="meta"), torch.empty(side, side, device="meta")
    once = sim.estimate_step(sim.record_operations(lambda: x @ weight), "h200-sxm").job(100, 2)
    row = table.loc["h200-sxm"]
    assert (row["baseline_hours"], row["baseline_dollars"]) == pytest.approx((once.hours, once.dollars))
    for name, value in {
        "dollars": once.dollars,
        "low_hours": once.low_hours,
        "high_hours": once.high_hours,
    }.items():
        assert row[name] == pytest.approx(2 * value, rel=0.01)
    assert row["break_even_gain_percent"] == pytest.approx(100, abs=1)
    assert row["peak_gb"] == pytest.approx(4 * side * (side + 3 * rows) / 1e9, rel=0.02)
    most = (room_bytes(load_gpu("h200-sxm")) - 4 * side**2) / (3 * 4 * side)
    assert 0.99 * most < row["largest_batch"] <= most
    assert table.loc["small", ["verdict", "fits", "largest_batch"]].tolist() == ["does not fit", False, 0]
    assert math.isnan(table.loc["small", "dollars"])
    assert "costs an estimated 2 times as much as once on h200-sxm, the cheapest GPU that" in results.headline
    assert results.warnings == ["There is no price for small. Give it in hardware.prices."]
    assert results.overview["crossover"].query("gpu == 'h200-sxm'")["batch"].max() <= most


def payoff_of(verdict, overheads=(0.02, 0.5), gpus=(1, 1), **hardware):
    seconds = pd.Series([100 * (1 + each) for each in overheads])
    jobs = pd.DataFrame(
        {"gpu": ["l40s", "h100-sxm"], "gpus": gpus, "baseline_gpus": gpus, "seconds": seconds}
    )
    jobs = jobs.assign(
        low_s=seconds / 2, high_s=2 * seconds, baseline_s=100, peak_bytes=9e10, largest_batch=1
    )
    settings = HardwareView(gpus=list(jobs["gpu"]), **hardware)
    return Payoff(TERMS, settings, priced(jobs, settings), verdict and Claim("claim", "", "", "+1", verdict))


@pytest.mark.parametrize(
    ("payoff", "verdicts", "headline"),
    [
        (
            ("holds",),
            ["pays off", "pays off if worth +50%"],
            "pays off: a clear gain, for an estimated 2% more",
        ),
        (
            ("holds", (3, 0.5)),
            ["pays off if worth +300%", "pays off if worth +50%"],
            "paying an estimated 4 times as much",
        ),
        (("fails",), ["does not pay off"] * 2, "does not pay off: it fails its test"),
        (("inconclusive",), ["cannot tell"] * 2, "cannot tell whether"),
        (
            (None, (-0.1, 0.5)),
            ["pays off if it gains", "pays off if worth +50%"],
            "costs an estimated 10% less than once on l40s",
        ),
        (
            ("holds", (0, 0.5), (2, 1)),
            ["does not fit: needs 2", "pays off if worth +50%"],
            "h100-sxm, the only GPU",
        ),
        (
            ("holds", (0, 0), (6, 2)),
            ["does not fit: needs 6", "does not fit: needs 2"],
            "which 2 × h100-sxm would",
        ),
        (
            ("holds", (0, 0), (math.nan,) * 2),
            ["does not fit"] * 2,
            "none of these 2 GPUs: it needs an estimated 90 GB.",
        ),
    ],
)
def test_the_verdict_follows_the_fit_the_gain_and_the_overhead(payoff, verdicts, headline):
    found = payoff_of(*payoff)
    assert found.table()["verdict"].tolist() == verdicts
    assert headline in found.headline()


def test_the_users_prices_and_worth_move_the_verdict():
    assert "on h100-sxm" in payoff_of("holds", prices={"l40s": 5}).headline()
    assert payoff_of("holds", worth=0.6).table()["verdict"].tolist() == ["pays off"] * 2
    assert payoff_of("holds", (0, 0), (3, 1)).table()["dollars"][0] == pytest.approx(3 * 100 / 3600)
    curve = pd.DataFrame({"batch": [1, 100, 10_000], "overhead": [0.5, 0.09, 0.01]})
    assert crossings(curve, 0.05) == pytest.approx([1000])
    payoff = payoff_of("holds")
    unfitting = curve.assign(overhead=[0.5, 0.09, None], gpu=payoff.best["gpu"], price=None)
    assert "is over 5% at every" in crossover_sentences(payoff, unfitting)[0]


def test_a_stored_experiment_gives_the_gain_and_is_not_run_again(study, undrawn, tmp_path):
    first = hwbed.run(study() | {"sweep": {"verdict": ["holds", "fails"]}}, out=tmp_path, device="cpu")
    assert first.overview["payoff"]["verdict"].str[:12].tolist() == ["pays off if ", "does not pay"]
    for price in (3, 6):  # The second reads the folder that the first replaced.
        scenario = study(experiment=tmp_path, prices={"l40s": price}) | {
            "sweep": {"verdict": ["holds", "fails"]}
        }
        again = hwbed.run(scenario, out=tmp_path)
        assert set(again.summary["part"]) == {"hardware view"}
        pd.testing.assert_frame_equal(again.claims, first.claims)
        before, after = first.overview["payoff"], again.overview["payoff"]
        assert after["verdict"].equals(before["verdict"]) and set(after["measured_gain"]) == {"+3%"}
        assert after["dollars"].tolist() == pytest.approx((price * before["dollars"]).tolist())
        assert again.card["The experiment's finding"] == first.card["The experiment's finding"]
    assert "experiment" not in json.loads((tmp_path / "experiment.json").read_text())["scenario"]["hardware"]
    assert any("area" in path.read_text() for path in tmp_path.glob("earlier/*/summary.csv"))


HEADER = "kind,statement,expected,measured,verdict\n"  # as the release wrote it


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no claims.csv"),
        ({"claims.csv": HEADER + "check,a,b,c,holds\n"}, "judged no claim"),
        ({"claims.csv": HEADER + "claim,a,b,c,true\n"}, "line 2.*verdict is 'true'"),
        ({"run.json": '{"scenario": {"study": "ifci"}}'}, "a run of another study, ifci"),
        ({"run.json": '{"scenario": {}, "failures": ["x"]}'}, "had failures"),
    ],
)
def test_a_folder_without_a_sound_experiment_is_refused(study, tmp_path, files, message):
    for name, text in ({"claims.csv": HEADER + "claim,a,b,c,holds\n"} | files if files else {}).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        hwbed.run(study(experiment=tmp_path))


def test_the_check_times_real_steps_on_this_machine(study, undrawn):
    results = hwbed.run(study(profile=CPU), device="cpu")
    check = results.overview["hardware_view_check"]
    assert check["gflop"].tolist() == pytest.approx([4 * 64**3 / 1e9, 2 * 64**3 / 1e9])
    errors = 100 * (check["estimated_ms"] / check["measured_ms"] - 1)
    assert check["error_percent"].tolist() == pytest.approx(errors.tolist())


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        (
            {"only": True, "check": True, "profile": "l40s"},
            "profile: l40s is a GPU, and this run is on the cpu",
        ),
        ({"prices": {"l40": 1}}, "'l40' is not among hardware.gpus. Did you mean 'l40s'"),
        ({"prices": {"l40s": 0}}, "prices.l40s: must be greater than 0"),
    ],
)
def test_bad_settings(study, hardware, message):
    with pytest.raises(InputError, match=message):
        hwbed.run(study(**hardware), device="cpu")


def test_a_failed_view_loses_no_experiment(study):
    results = hwbed.run(study(lambda *_: 1 / 0))
    assert (results.conclusion, results.ok) == ("2 cells ran.", False)


def test_a_method_with_no_tensor_work_says_so(study):
    with pytest.raises(InputError, match="hardware: unknown key"):
        hwbed.run("ifci", overrides={"hardware": {"gpus": ["l40s"]}})
    assert hwbed.run(study(None)).headline.startswith("No GPU pays off")


# Llama-3.1-70B's widths, with one layer of its 80.
WIDE = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
WIDE |= {"num_hidden_layers": 1, "num_attention_heads": 64, "num_key_value_heads": 8}
LAYER = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
HEAD = 8192 * 128256


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "config.json"
    path.write_text(json.dumps(WIDE))
    return path


@pytest.mark.parametrize(
    ("name", "step", "flops", "bytes_a_weight", "changes"),
    [
        # Frozen weights: a forward pass, and one for the inputs' gradients. The head sees only the answers.
        (
            "etf-lora",
            "LoRA training step",
            2 * 4 * (63 * LAYER + 32 * HEAD),
            2,
            {"prompt_tokens": 32, "answer_tokens": 32, "batch": 2},
        ),
        # The trainer's three passes, and the rollout model's one. It has Adam's moments, and their copy.
        ("trm", "update, exact KL", 128 * 8 * (5 * LAYER + 3 * HEAD), 22, {"training.prompts": 16}),
        ("pearl", "private token", 65 * 2 * (LAYER + HEAD), 2, {}),
        ("fatigue-index", "decode step with a probe", 20 * 2 * (LAYER + HEAD), 2, {}),
    ],
)
def test_a_language_method_is_priced_from_a_config_alone(
    config, undrawn, name, step, flops, bytes_a_weight, changes
):
    hardware = {"experiment": ROOT / "results/reference" / name, "gpus": ["b200-sxm", SMALL]}
    results = hwbed.run(
        name, overrides={"model": config, "dtype": "bfloat16", "hardware": hardware} | changes
    )
    assert results.ok, results.failures
    counted = results.tables["hardware_operations"].groupby("step")["flops"].sum()
    assert counted[step] == pytest.approx(flops, rel=0.03)
    table = results.overview["payoff"].merge(results.overview["job_costs"])
    assert table["peak_gb"][0] == pytest.approx(bytes_a_weight * (LAYER + 2 * HEAD) / 1e9, rel=0.15)
    assert table["fits"].tolist() == [True, False] and table["gpus"][1] > 10
    assert results.card["Measured gain"].startswith(f"{table['measured_gain'][0]} (")


def test_experts_are_priced_in_float32_too(tmp_path):
    tiny_models.mixtral().config.save_pretrained(tmp_path)
    model = LanguageModel(str(tmp_path)).load("meta", "float32")
    operations = sim.record_operations(Generation(model, 8, 1).reading(1).run)
    experts, attention, head = 2 * 3 * 32 * 48, 4 * 32 * 32, 32 * 64
    assert operations["flops"].sum() == pytest.approx(2 * (8 * (experts + attention) + head), rel=0.05)


def test_an_experiment_needs_more_than_a_config():
    with pytest.raises(InputError, match=r"model: llama-3.1-70b has no weights.*hardware.only"):
        hwbed.run("fatigue-index", overrides={"model": "Llama-3.1-70B"})


def test_a_step_extended_to_another_batch_is_the_one_recorded_there():
    generation = Generation(sim.weightless_model(WIDE).eval(), 300, 201)
    terms = Terms(**vars(TERMS) | {"batch": 8})
    for build in (generation.decoding, generation.reading):
        growth = costs.record(Step("step", build, 1), terms, "meta").growth
        direct = costs.record(
            Step("step", build, 1, grows="not"), replace(terms, batch=512), "meta"
        ).operations
        ours, true = (sim.estimate_step(each, "h100-sxm") for each in (growth.at(512), direct))
        assert ours.seconds == pytest.approx(true.seconds, rel=0.05)
        assert ours.peak_bytes == pytest.approx(true.peak_bytes, rel=0.01)
    assert generation.decoding(3).resident[0].nbytes == 3 * 100 * 2 * 1024 * 2  # The replies' second half


def test_a_loop_that_runs_more_often_grows_by_its_total():
    def build(rows):
        x = torch.empty(rows, 4096, device="meta")
        return Call(lambda: [part.exp() for part in x.split(8)])

    growth = costs.record(Step("step", build, 1), TERMS, "meta").growth
    assert growth.at(1024)["bytes"].sum() == 2 * 4 * 1024 * 4096


def test_each_stored_view_has_its_experiments_gain():
    folders = [path.parent for path in ROOT.glob("results/reference/*/payoff.csv")]
    gains = {
        folder.name: pd.read_csv(folder / "payoff.csv", dtype=str)["measured_gain"][0]
        for folder in folders
        if not folder.name.endswith("-full")
    }
    assert len(gains) == 14
    for name, gain in gains.items():
        assert f"{gain} (" in (ROOT / "results/reference" / name / "claims.csv").read_text(), name
