"""The torch layer, and the `moe-top-k` study from end to end."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hwbed
from hwbed.core.study import Cell, Outcome, Result
from hwbed.methods.moe import fit_bound, read_logs
from hwbed.methods.moe.layer import SparseMoe
from hwbed.methods.moe.study.claims import tuned_losses
from hwbed.methods.moe.study.constants import Runs, constants_for
from hwbed.methods.moe.study.language import Language
from hwbed.methods.moe.study.settings import MoeTopK, Training
from hwbed.methods.moe.study.toy import Clusters
from hwbed.methods.moe.study.training import train

SMALL = {"ks": [1, 2, 4, 8, 16], "crossover": {"link_gb_s": [16], "passes": [1]}}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.delenv("HWBED_DATA", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("hwbed.methods.moe.study.figures.charts", lambda choice: ())


@pytest.mark.parametrize("k", [1, 3, 8])
def test_the_layer_equals_every_expert_computed_and_masked(k):
    layer, x = SparseMoe(6, 10, 8, k).double(), torch.randn(2, 3, 6).double()
    probabilities = (x @ layer.router).softmax(-1)
    mask = probabilities >= probabilities.topk(k).values[..., -1:]
    answers = torch.einsum("btew,ewh->bteh", torch.einsum("bth,ehw->btew", x, layer.up).relu(), layer.down)
    dense, routed = ((mask * probabilities)[..., None] * answers).sum(-2), layer(x)
    torch.testing.assert_close(routed.output, dense)
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in (routed.output, dense)
    )
    torch.testing.assert_close(ours, theirs)
    assert ours[0].abs().max() > 1e-3  # The router learns from the task, even at K = 1.
    shares = mask.sum((0, 1)).double() / (6 * k)
    torch.testing.assert_close(routed.balance_loss, 8 * shares @ probabilities.mean((0, 1)))


def test_the_renormalised_gate_is_a_softmax_over_the_chosen_and_is_constant_at_k_1():
    layer, x = SparseMoe(6, 10, 8, 3, renormalise=True).double(), torch.randn(5, 6).double()
    logits = x @ layer.router
    gates = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf).softmax(-1)
    answers = torch.einsum("tew,ewh->teh", torch.einsum("th,ehw->tew", x, layer.up).relu(), layer.down)
    torch.testing.assert_close(layer(x).output, (gates[..., None] * answers).sum(-2))
    layer.k = 1
    assert torch.autograd.grad(layer(x).output.square().sum(), layer.router)[0].abs().max() < 1e-12


@pytest.mark.parametrize(
    ("k", "gate", "optimiser"),
    [(1, "plain", "sgd"), (1, "renormalised", "sgd"), (3, "plain", "adam"), (8, "renormalised", "sgd")],
)
def test_the_toy_takes_the_steps_that_torch_does(k, gate, optimiser):
    settings = Training(experts=8, hidden=6, expert_width=10, balance=0.3, optimiser=optimiser)
    task, rate = Clusters(settings, np.random.default_rng(0)), 0.01 if optimiser == "adam" else 1
    toy, layer = task.learner(k, gate, rate, 0), SparseMoe(6, 10, 8, k, renormalise=gate != "plain")
    for theirs, ours in zip(layer.parameters(), toy.weights, strict=True):
        theirs.data = torch.tensor(ours).view_as(theirs)
    kind = torch.optim.Adam if optimiser == "adam" else torch.optim.SGD
    descent, batches = kind(layer.parameters(), lr=rate), np.arange(96).reshape(3, 32)
    inputs, targets = map(torch.tensor, task.points)
    for rows in batches:
        descent.zero_grad()
        with FlopCounterMode(display=False) as counter:
            routed = layer(inputs[rows])
        ((routed.output - targets[rows]).square().mean() + 0.3 * routed.balance_loss).backward()
        descent.step()
    toy.descend(batches)
    for theirs, ours in zip(layer.parameters(), toy.weights, strict=True):
        torch.testing.assert_close(torch.tensor(ours).view_as(theirs), theirs.data, rtol=1e-4, atol=1e-5)
    assert counter.get_total_flops() == pytest.approx(32 * 4 * 6 * 10 * (settings.fixed_cost + k))


def test_the_language_model_cannot_see_ahead():
    settings = Training(task="language", hidden=32, layers=2, context=8)
    model = Language(settings, bytes(200), np.random.default_rng(0), "cpu").learner(2, "plain", 1, 0).model
    first, second = (model(torch.tensor([[1, 2, 3, 4, 5, 6, 7, last]]))[0] for last in (8, 9))
    torch.testing.assert_close(first[:, :-1], second[:, :-1])
    assert not torch.allclose(first[:, -1], second[:, -1])


def test_training_learns_repeats_itself_and_reports_divergence():
    task = Clusters(Training(), np.random.default_rng(0))
    short, again, longer, wild = (
        train(task, 2, "renormalised", steps, rate, 0) for steps, rate in ((2, 1), (2, 1), (60, 16), (9, 1e4))
    )
    assert short["loss"] == again["loss"] > 2 * longer["loss"]
    assert wild["loss"] == wild["gradient"] == np.inf


def test_no_seed_chooses_its_own_rate_and_a_diverged_rate_is_never_chosen():
    losses = {1: (1, 4, 4), 2: (3, 3, 3), 3: (0.1, 0.1, np.inf)}
    runs = pd.DataFrame(
        {"arm": "main", "k": 1, "rate": rate, "seed": seed, "loss": loss}
        for rate, row in losses.items()
        for seed, loss in enumerate(row)
    )
    assert list(np.exp(tuned_losses(runs))) == pytest.approx([3, 4, 4])


@pytest.mark.parametrize(
    ("task", "b", "source"),
    [("language", 1, "language model"), ("language", 0, "paper"), ("clusters", 1, "paper")],
)
def test_only_a_language_model_that_passes_gives_the_constants(task, b, source):
    runs = pd.DataFrame([(k, steps) for k in (1, 2, 4, 8) for steps in (100, 400)], columns=["k", "steps"])
    gradient = (20 + b * 16 / runs["k"]) / runs["steps"] ** 0.5
    result = Result({}, {"runs": runs.assign(arm="main", gradient=gradient, loss=2 + gradient)})
    cell = Cell(SimpleNamespace(seed=0, rate=1))
    constants = constants_for(Runs([Outcome({}, MoeTopK(training={"task": task}), cell, 0, result)]))
    assert constants.source == source
    assert constants.bound.b / constants.bound.a == pytest.approx(0.125 if source == "paper" else 0.05)


def test_the_full_scenario_runs_at_a_tiny_size(no_charts, run_on_cuda):
    tiny = {"layers": 1, "hidden": 32, "expert_width": 16, "context": 8, "batch": 4, "steps": 4, "seeds": 1}
    tiny |= {"experts": 4, "ks": [1, 2, 4], "rates": [0.03]}
    overrides = SMALL | {f"training.{key}": value for key, value in tiny.items()}
    results = run_on_cuda("moe-top-k-full", overrides=overrides | {"ks": [4, 8]})
    assert results.ok, results.failures
    runs = results.tables["runs"]
    assert set(runs["budget"]) == {"steps", "flops", "time"}
    assert list(runs.query("budget == 'flops' and arm == 'main'")["steps"]) == [
        5,
        5,
        4,
    ]  # 4 × (c + 4)/(c + K), c = 12.375
    assert runs["loss"].max() < np.log(256)  # better than a uniform guess
    assert results.claims.query("role == 'headline'")["verdict"].item() == "inconclusive"  # on one seed


def test_the_toy_decides_the_headline_and_the_paper_gives_the_constants(tmp_path):
    training = {"experts": 4, "steps": 60, "seeds": 3, "rates": [16, 1e4]}
    overrides = SMALL | {"ks": [8, 27], "training": training, "clusters": ["h200-sxm"]}
    results = hwbed.run("moe-top-k", overrides=overrides, device="cpu", jobs=1)
    assert results.ok, results.failures
    assert "(b/a = 0.125) are from the paper's K* = 2 at M = 16" in results.conclusion
    runs = results.tables["runs"].query("budget == 'flops' and rate == 16")
    losses = np.log(runs.pivot(index="seed", columns=["arm", "k"], values="loss"))
    rival = losses[[("main", 1), ("main", 4), ("plain gate", 1)]].mean().idxmin()
    headline, control = results.claims.query("role != 'detail'").to_dict("records")
    assert headline["measured"].startswith(f"{(losses[rival] - losses['main', 2]).mean():+.1%}")
    assert control["measured"].startswith(f"{(losses['main', 2] - losses['longer', 2]).mean():+.1%}")
    assert set(results.overview["training"]["Rates"]) == {"shared", "tuned"}
    assert any("diverged at η₀ = 10000" in warning for warning in results.warnings)
    assert results.basis_of("training") == "measured" and results.basis_of("best_k") == "simulated"
    (tmp_path / "runs.csv").write_bytes(results.files["fitted_runs.csv"])
    bound = fit_bound(read_logs(tmp_path / "runs.csv", 4), 4, "loss").bound
    fitted = results.overview["constants"].set_index(["Rates", "Fitted to"]).loc["shared", "loss"]
    assert (bound.a, bound.b) == pytest.approx((fitted["a"], fitted["b"])) and not fitted["Used"]


def test_given_constants_answer_by_flops_time_and_cost(no_charts):
    clusters = [
        {"gpu": "h200-sxm", "hourly_price": 100},
        "rtx-pro-6000-server",
        {"gpu": "gh200", "name": "ours"},
    ]
    results = hwbed.run(
        "moe-top-k", overrides=SMALL | {"constants": {"a": 16, "b": 1}, "clusters": clusters}, jobs=1
    )
    assert results.ok, results.failures
    fast, cheap, unpriced = results.overview["best_k"].to_dict("records")
    steps = results.tables["steps"].query("cluster == '8 × h200-sxm'").set_index("k")["step_s"]
    hours = ((16 + 128 / steps.index) / (16 + 128 / 8)) ** 2 * 1e11 / 2**20 * steps / 3600
    assert (fast["K* by time"], fast["Hours"]) == (hours.idxmin(), pytest.approx(hours.min()))
    assert unpriced["Cluster"] == "ours"
    assert fast["Dollars"] == pytest.approx(800 * hours.min()) and np.isnan(unpriced["Dollars"])
    assert (fast["Dollars a GPU-hour"], cheap["Dollars a GPU-hour"]) == ("100.00", "1.80 (example)")
    assert f"For the least cost, K = {cheap['K* by time']} on 8 × rtx" in results.conclusion
    assert "assumed, not fitted" in results.conclusion


def test_deepseek_gets_a_k_a_layout_and_the_cost_of_being_wrong_and_a_small_cluster_a_row(no_charts):
    overrides = SMALL | {"ks": [8, 16, 48], "crossover": {"link_gb_s": [450], "passes": [16]}}
    overrides["clusters"] = [{"gpu": "h100-sxm", "gpus": gpus} for gpus in (64, 256)]
    results = hwbed.run("moe-top-k-deepseek", overrides=overrides, jobs=1)
    assert results.ok, results.failures
    small, large = results.overview["best_k"].to_dict("records")
    assert small["Layout"] == "does not fit" and np.isnan(small["Hours"])
    steps = results.tables["steps"].set_index("k")
    assert (large["K* by time"], large["K* range"], large["Layout"]) == (48, "8 to 48", steps["layout"][48])
    assert large["Dollars"] == pytest.approx(large["Hours"] * 256 * 2.8)
    times = (1 + 2 / steps.index) ** 2 * steps["step_s"]  # if bM/a stays at the paper's 2
    wrong = results.overview["being_wrong"].set_index("Case").loc["K* does not grow with M"]
    assert wrong["Its extra hours (%)"] == pytest.approx(100 * (times[48] / times.min() - 1))
    assert f"K = 48 then takes {times[48] / times.min() - 1:.0%} longer" in results.conclusion


def test_with_one_k_the_answer_is_its_step(no_charts):
    overrides = SMALL | {"constants": "paper", "ks": [8], "clusters": ["h200-sxm"]}
    results = hwbed.run("moe-top-k", overrides=overrides, jobs=1)
    step_s = results.tables["steps"]["step_s"].item()
    assert results.headline == f"At K = 8, a step takes about {step_s:.3g} s on 8 × h200-sxm."
    assert "K* is" not in results.conclusion and not results.warnings


def test_a_model_that_fits_nowhere_is_an_answer():
    results = hwbed.run("moe-top-k", overrides={"constants": "paper", "model": "deepseek-v3"}, jobs=1)
    assert results.ok and results.headline.startswith("deepseek-v3 fits on none of these clusters")
    assert list(results.overview["best_k"]["Layout"]) == ["does not fit"] * 2


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda k, t: 2 + 24 / t**0.5, "no better than ignoring K"),
        (lambda k, t: 1.7 + (4 + 32 / k) / t**0.3, "they fall as T^-0.3"),
    ],
)
def test_logs_that_fail_their_checks_give_no_k(tmp_path, no_charts, loss, cause):
    lines = [f"{k},{t},{loss(k, t)}" for k in (2, 4, 8) for t in (100, 200, 400, 800)]
    (tmp_path / "log.csv").write_text("\n".join(["k,step,loss", *lines]))
    results = hwbed.run("moe-top-k", overrides=SMALL | {"logs": tmp_path / "log.csv", "ks": [4]}, jobs=1)
    assert results.ok and results.conclusion.startswith("No K* follows") and cause in results.conclusion
    table = results.overview["best_k"]
    assert not any("K*" in column for column in table) and "being_wrong" not in results.overview
    assert list(table["Hours"]) == list(table["Hours at K = 8"]) and table["Hours"].min() > 0


def test_logs_answer_without_torch(tmp_path):
    lines = [f"{k},{t},{2 + (16 + 128 / k) / t**0.5}" for k in (2, 4, 8) for t in (100, 200, 400)]
    (tmp_path / "log.csv").write_text("\n".join(["k,step,loss", *lines]))
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import hwbed, hwbed.methods.moe.study\n"
        "assert 'matplotlib' not in sys.modules\n"
        f"overrides = {SMALL | {'logs': 'log.csv', 'ks': [8]}}\n"
        "print(hwbed.run('moe-top-k', overrides=overrides, jobs=1).conclusion)"
    )
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert "(b/a = 0.0625) were fitted to your logs." in done.stdout, done.stderr


def test_a_language_model_without_torch_names_the_ways_out(monkeypatch):
    monkeypatch.setattr("hwbed.core.errors.find_spec", lambda name: None)
    with pytest.raises(hwbed.InputError, match=r"give `constants` or `logs`.*pip install torch"):
        hwbed.run("moe-top-k-full")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("ks=[4, 129]", "ks.1: K must be from 1 to the 128 experts"),
        ("training.ks=[1, 2, 17]", "training.ks.2: K must be from 1 to the 16 experts"),
        ("training.ks=[1, 2]", "so that one can be held out"),
        ("budget_tokens=-5", "budget_tokens: must be greater than 0"),
        ("constants={a: .nan, b: 1}", "constants.a: must be a finite number"),
        ("constants={a: 0, b: 0}", "constants: a and b cannot both be 0"),
        ("constants={a: 1}", "give both a and b"),
        ("model=qwen3-8b", "has no routed experts"),
        ("step.layout=EP3", "step.layout: EP3 does not divide"),
        ("step.sequence_tokens=50000", "reads at most 40,960 tokens"),
        ("training.layers=2", "the task is not language"),
        ("training.task=language", "must be a multiple of 32"),
        ("clusters.0.hourly_price=-1", "hourly_price: must be greater than 0"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, tmp_path, setting, cause):
    done = cli("run", "moe-top-k", "--set", setting)
    assert done.status == 2 and cause in " ".join(done.err.split())
    assert not (tmp_path / "results").exists()
