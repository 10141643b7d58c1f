"""The `ace` study: both shipped scenarios at a tiny size, and a user's environment."""

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.methods import ace
from hwbed.methods.ace.study import cells, sharpness
from hwbed.methods.ace.study.claims import of_headline, of_rivals

VIEW = {"hardware": {"check": False, "gpus": ["h200-sxm"]}, "repeats": 1}
TINY = {"evaluations": 16, "batch": 8, "hidden": [8]}
CODE = """
import numpy as np
from hwbed.methods import ace

class Plain:
    start = np.zeros(2, int)
    def __getattr__(self, name):
        if name == "modes":
            raise AttributeError(name)
        return getattr(ace.Hypergrid(4), name)

plain = Plain()
broken = ace.Hypergrid(4)
broken.backward_step = broken.step
late, calls = ace.Hypergrid(4), iter(range(99))  # Only batches count: the check also asks for single objects.
late.log_reward = lambda rows: np.full(len(rows), np.nan if len(rows) > 1 and next(calls) > 2 else 0)
"""


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(cells, "DRAWS", 20)
    monkeypatch.setattr("hwbed.methods.ace.study.instances._GREEDY_STARTS", 20)


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    plan = TINY | {"baselines": []}
    return lambda name, **changes: (
        VIEW | {"own": plan | {"environment": f"{tmp_path}/mine.py:{name}"} | changes}
    )


SMALL = {"knapsack": TINY | {"items": 6, "capacity": 20, "exact_states": 0}}


def test_the_quick_scenario(run_on_cuda):
    results = run_on_cuda("ace", overrides=VIEW | SMALL | {"sharpness": {"values": [20, 80], "seeds": 1}})
    assert results.ok and "sharpness" in {each.name for each in results.charts}
    budgets = results.overview["knapsack"].set_index("method")["evaluations"]
    assert budgets.to_dict() == {"ace": 16, "tempered": 16, "control": 19}
    assert results.overview["sharpness"]["method"].tolist() == ["ace", "tempered", "epsilon", "tb"] * 2
    assert results.claims.query("kind == 'claim'")["role"].tolist() == [
        "headline",
        "control",
        "detail",
        "detail",
    ]
    assert results.headline.startswith("This run cannot tell")
    assert results.overview["payoff"]["measured_gain"][0] != "not measured"


def test_the_full_scenario_bears_a_failing_arm(monkeypatch):
    def train(environment, method, **options):
        return 1 / 0 if method == "teacher" else ace.train(environment, method=method, **options)

    monkeypatch.setattr(cells, "train", train)
    plan = TINY | {"baselines": [], "exact_states": 0}
    overrides = {f"{part}.{key}": plan[key] for part in ("grid", "bits", "knapsack") for key in plan}
    smaller = {"grid.side": 3, "grid.exact_states": 81, "bits.length": 24, "knapsack.items": 9}
    smaller |= {"parts": ["grid", "bits", "knapsack"], "grid.baselines": ["teacher"]}
    results = hwbed.run("ace-full", overrides=VIEW | overrides | smaller, device="cpu")
    assert len(results.failures) == 1 and results.overview["grid"]["method"].tolist() == ["ace", "tempered"]
    assert "3×3×3×3 grid" in results.conclusion and results.conclusion.count("; the tempered explorer") == 3
    assert results.claims.query("role == 'headline'")["statement"].item().startswith("On the knapsack")


@pytest.mark.parametrize(
    ("ours", "control", "verdict"),
    [(1200, 1100, "holds"), (1020, 1100, "fails"), (1200, 980, "inconclusive")],
)
def test_the_headline_needs_its_control_and_a_gain_that_matters(ours, control, verdict):
    rng, counts = np.random.default_rng(0), {"ace": ours, "tempered": 1000, "control": control}
    rows = [(name, seed, count + rng.normal(0, 20)) for name, count in counts.items() for seed in range(8)]
    headline, _ = of_headline(pd.DataFrame(rows, columns=["method", "repeat", "modes"]), "it", 0.25)
    assert headline.verdict == verdict


def test_the_sweep_names_where_ace_is_clearly_ahead_or_behind():
    rivals = {10: [150, 151, 152], 20: [90, 100, 110], 40: [50, 51, 52]}
    rows = [(value, "tb", seed, count) for value in rivals for seed, count in enumerate(rivals[value])]
    rows += [(value, "ace", seed, 100) for value in rivals for seed in range(3)]
    runs = pd.DataFrame(rows, columns=["sharpness", "method", "repeat", "modes"]).assign(log_z_bound=0.0)
    assert "against TB, clearly more at 40, and fewer at 10;" in sharpness.summary(runs, 40).conclusion


def test_the_bound_on_log_z_is_less_by_the_kl_divergence(monkeypatch):
    monkeypatch.setattr(cells, "_BOUND_DRAWS", 5000)
    line = ace.Hypergrid(4, 1, floor=0.1)  # Each object has one trajectory.
    sampler, exact = ace.train(line, evaluations=32, seed=0, device="cpu").sampler, ace.Exact(line)
    learned = exact.probabilities(sampler)
    divergence = learned @ np.log(learned / exact.target)
    found = cells.log_z_bound(sampler, np.random.default_rng(0))
    assert divergence > 0.15 and found == pytest.approx(exact.log_z - divergence, abs=0.04)


def test_your_environment_runs_alone_and_its_sampler_loads(own, tmp_path):
    results = hwbed.run("ace", overrides=own("plain"), device="cpu")
    assert results.ok and results.overview["own"]["method"].tolist() == ["ace", "tempered", "control"]
    assert results.claims.query("kind == 'claim'")["role"].tolist() == ["headline", "control"]
    (tmp_path / "saved").write_bytes(results.files["sampler.safetensors"])
    sampler = ace.Sampler.load(tmp_path / "saved", ace.Hypergrid(4))
    reported = results.overview["own"]["total_variation"][0]
    assert ace.Exact(ace.Hypergrid(4)).total_variation(sampler) == pytest.approx(reported)


def test_a_reward_that_turns_nan_fails_the_run_and_keeps_its_objects(own):
    results = hwbed.run("ace", overrides=own("late", evaluations=80), device="cpu")
    assert not results.ok and any("after 24 evaluations" in warning for warning in results.warnings)
    assert len(results.tables["best_objects"]) and "sampler.safetensors" in results.files


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("broken", {}, "own.environment.*`backward_step` returns to"),
        ("Plain", {}, "is a class"),
        ("plain", {"evaluations": 4}, "at least the batch"),
        ("plain", {"novelty_weight": 1}, "has no novelty"),
    ],
)
def test_a_bad_environment_is_refused_before_any_work(name, changes, message, own):
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("ace", overrides=own(name, **changes), progress=lambda *_: pytest.fail("ran"))


@pytest.mark.parametrize(
    ("measure", "scale", "verdicts"),
    [
        ("total_variation", 0.01, ["holds", "fails"]),
        ("modes", 10, ["fails", "holds"]),
        ("modes", 1, ["inconclusive"] * 2),  # Three seeds of small counts can agree by chance.
    ],
)
def test_a_lead_is_judged_in_the_measures_direction(measure, scale, verdicts):
    values = {"ace": 5, "tempered": 9, "teacher": 2}
    rows = [(name, repeat, scale * (value + repeat)) for name, value in values.items() for repeat in range(3)]
    claims = of_rivals(
        pd.DataFrame(rows, columns=["method", "repeat", measure]), "it", ["tempered", "teacher"]
    )
    assert [each.verdict for each in claims] == verdicts


@pytest.mark.parametrize(("key", "value"), [("hidden", [50_000, 50_000]), ("evaluations", 10**9)])
def test_a_run_that_cannot_fit_in_memory_is_refused(key, value, monkeypatch):
    monkeypatch.setattr("hwbed.sweep.expand.machine_bytes", lambda: 8 * 10**9)
    with pytest.raises(hwbed.InputError, match=f"grid.{key}: a cell would need"):
        hwbed.run("ace", overrides={f"grid.{key}": value})
