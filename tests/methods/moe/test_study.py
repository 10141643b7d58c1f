"""The torch layer, and the `moe-top-k` study from end to end."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hwbed
from hwbed.methods.moe import fit_bound, read_logs
from hwbed.methods.moe.layer import SparseMoe
from hwbed.methods.moe.study.settings import Training
from hwbed.methods.moe.study.tasks import Clusters, Language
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


@pytest.mark.parametrize("k", [1, 8])
def test_torch_counts_the_flops_of_the_chosen_experts_alone(k):
    settings = Training()
    task = Clusters(settings, np.random.default_rng(0), "cpu")
    with FlopCounterMode(display=False) as counter:
        task.loss(task.model(k), torch.arange(32))
    assert counter.get_total_flops() == 32 * 4 * 16 * 16 * (settings.fixed_cost + k)


def test_the_language_model_cannot_see_ahead():
    settings = Training(task="language", hidden=32, layers=2, context=8)
    model = Language(settings, bytes(200), np.random.default_rng(0), "cpu").model(2)
    first, second = (model(torch.tensor([[1, 2, 3, 4, 5, 6, 7, last]]))[0] for last in (8, 9))
    torch.testing.assert_close(first[:, :-1], second[:, :-1])
    assert not torch.allclose(first[:, -1], second[:, -1])


def test_training_learns_repeats_itself_and_reports_divergence():
    task = Clusters(Training(), np.random.default_rng(0), "cpu")
    short, again, longer, wild = (
        train(task, Training(), 2, steps, rate, 0, "cpu")
        for steps, rate in ((2, 1), (2, 1), (60, 16), (9, 1e4))
    )
    assert short["loss"] == again["loss"] > 2 * longer["loss"]
    assert wild["loss"] == wild["gradient"] == np.inf


def test_the_full_scenario_runs_on_a_cpu_at_a_tiny_size(run_on_cuda):
    tiny = {"layers": 1, "hidden": 32, "expert_width": 16, "context": 8, "batch": 4, "steps": 4, "seeds": 1}
    tiny |= {"experts": 4, "ks": [1, 2, 4], "rates": [0.03]}
    overrides = SMALL | {f"training.{key}": value for key, value in tiny.items()}
    results = run_on_cuda("moe-top-k-full", overrides=overrides | {"ks": [4, 8]})
    assert results.ok, results.failures
    runs = results.tables["runs"]
    assert set(runs["budget"]) == {"steps", "flops", "time"}
    assert list(runs.query("budget == 'flops'")["steps"]) == [5, 5, 4]  # 4 × (c + 4)/(c + K), c = 12.375
    assert runs["loss"].max() < np.log(256)  # better than a uniform guess
    assert "fitted to a toy with 4 experts, which says little" in results.conclusion


def test_the_toy_reports_both_choices_of_rate_and_its_runs_can_be_read_back(tmp_path):
    training = {"ks": [1, 2, 4], "experts": 4, "steps": 5, "seeds": 2, "rates": [2, 1e4]}
    results = hwbed.run("moe-top-k", overrides=SMALL | {"ks": [8], "training": training}, device="cpu")
    assert results.ok, results.failures
    assert set(results.overview["training"]["Rates"]) == {"shared", "tuned"}
    assert any("diverged at η₀ = 10000" in warning for warning in results.warnings)
    assert results.basis_of("training") == "measured" and results.basis_of("best_k") == "simulated"
    (tmp_path / "runs.csv").write_bytes(results.files["fitted_runs.csv"])
    bound = fit_bound(read_logs(tmp_path / "runs.csv", 4), 4).bound
    used = results.overview["constants"].query("Used").iloc[0]
    assert (bound.a, bound.b) == pytest.approx((used["a"], used["b"]))


def test_given_constants_answer_by_flops_time_and_cost():
    clusters = [
        {"gpu": "h200-sxm", "hourly_price": 100},
        "rtx-pro-6000-server",
        {"gpu": "h100-sxm", "name": "ours"},
    ]
    results = hwbed.run("moe-top-k", overrides=SMALL | {"constants": {"a": 16, "b": 1}, "clusters": clusters})
    assert results.ok, results.failures
    fast, cheap, unpriced = results.overview["best_k"].to_dict("records")
    steps = results.tables["steps"].query("cluster == '8 × h200-sxm'").set_index("k")["step_s"]
    hours = ((16 + 128 / steps.index) / (16 + 128 / 8)) ** 2 * 1e11 / 2**20 * steps / 3600
    assert (fast["K* by time"], fast["Hours"]) == (hours.idxmin(), pytest.approx(hours.min()))
    assert unpriced["Cluster"] == "ours"
    assert fast["Dollars"] == pytest.approx(800 * hours.min()) and np.isnan(unpriced["Dollars"])
    assert (fast["Dollars a GPU-hour"], cheap["Dollars a GPU-hour"]) == ("100.00", "1.80 (example)")
    assert cheap["K* by time"] < cheap["K* by FLOPs"] == 16  # PCIe makes each expert dearer.
    assert results.conclusion.startswith(
        f"By the bound, train qwen3-30b-a3b with K = {hours.idxmin()} on 8 × h200"
    )
    assert f"By cost it is {cheap['K* by cost']} on 8 × rtx" in results.conclusion
    assert "assumed, not fitted" in results.conclusion


def test_logs_answer_without_torch(tmp_path):
    lines = [f"{k},{t},{2 + (16 + 128 / k) / t**0.5}" for k in (2, 4, 8) for t in (100, 200, 400)]
    (tmp_path / "log.csv").write_text("\n".join(["k,step,loss", *lines]))
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import hwbed, hwbed.methods.moe.study\n"
        "assert 'matplotlib' not in sys.modules\n"
        f"print(hwbed.run('moe-top-k', overrides={SMALL | {'logs': 'log.csv', 'ks': [8]}}).conclusion)"
    )
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert "(b/a = 0.0625) were fitted to your logs." in done.stdout, done.stderr


def test_training_without_torch_names_the_ways_out(monkeypatch):
    monkeypatch.setattr("hwbed.core.errors.find_spec", lambda name: None)
    with pytest.raises(hwbed.InputError, match=r"give `constants` or `logs`.*pip install torch"):
        hwbed.run("moe-top-k")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("ks=[4, 129]", "ks.1: K must be from 1 to the 128 experts"),
        ("training.ks=[1, 2, 9]", "training.ks.2: K must be from 1 to the 8 experts"),
        ("training.ks=[1, 2]", "so that one can be held out"),
        ("budget_tokens=-5", "budget_tokens: must be greater than 0"),
        ("constants={a: .nan, b: 1}", "constants.a: must be a finite number"),
        ("constants={a: 0, b: 0}", "constants: a and b cannot both be 0"),
        ("model=mixtral-8x7b", "clusters.1: mixtral-8x7b does not fit 8 × rtx-pro-6000-server at K = 1"),
        ("model=qwen3-8b", "has no routed experts"),
        ("step.sequences=100", "Use a multiple of 8"),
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
