"""The `ace` study: both shipped scenarios at a tiny size, and a user's environment."""

import pandas as pd
import pytest

import hwbed
from hwbed.methods import ace
from hwbed.methods.ace.study import cells
from hwbed.methods.ace.study.claims import of_comparison, of_target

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


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    plan = TINY | {"baselines": []}
    return lambda name, **changes: (
        VIEW | {"own": plan | {"environment": f"{tmp_path}/mine.py:{name}"} | changes}
    )


def test_the_quick_scenario(run_on_cuda):
    sizes = {"grid": TINY, "bits": TINY | {"length": 16}, "knapsack": TINY | {"items": 9, "exact_states": 0}}
    results = run_on_cuda("ace", overrides=VIEW | sizes | {"bits.exact_states": 99})
    assert results.ok, results.failures
    assert {"grid_distributions", "bits_training", "knapsack_training"} < {
        each.name for each in results.charts
    }
    assert len(results.overview["bits"]) == 7 and set(results.overview["bits"]["evaluations"]) == {16}
    verdicts = results.claims.set_index("statement")["verdict"]
    statement = "On the 24×24 grid, ACE's exact total variation is low after 16 evaluations"
    assert verdicts[statement] == "inconclusive"


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.01] * 5, "inconclusive"),
        ([0.9], "inconclusive"),
        ([0.01] * 5 + [0.9], "inconclusive"),
        ([0.01] * 5 + [0.14], "holds"),
        ([0.16] * 5 + [0.9], "fails"),
    ],
)
def test_the_target_is_judged_by_the_medians_interval(errors, verdict):
    runs = pd.DataFrame({"method": "ace", "evaluations": 16, "total_variation": errors})
    assert of_target(runs, "it").verdict == verdict


def test_the_full_scenario():
    plan = TINY | {"baselines": [], "exact_states": 0}
    overrides = {f"{part}.{key}": plan[key] for part in ("grid", "bits", "knapsack") for key in plan}
    smaller = {"grid.side": 3, "grid.exact_states": 81, "bits.length": 24, "knapsack.items": 9}
    results = hwbed.run("ace-full", overrides=VIEW | overrides | smaller, device="cpu")
    assert results.ok, results.failures
    assert "3×3×3×3 grid" in results.conclusion and results.conclusion.count("(the tempered explorer") == 3


def test_your_environment_runs_alone_and_its_sampler_loads(own, tmp_path):
    results = hwbed.run("ace", overrides=own("plain"), device="cpu")
    assert results.ok and results.overview["own"]["method"].tolist() == ["ace", "tempered"]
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
    claims = of_comparison(pd.DataFrame(rows, columns=["method", "repeat", measure]), "it")
    assert [each.verdict for each in claims] == verdicts


@pytest.mark.parametrize(("key", "value"), [("hidden", [50_000, 50_000]), ("evaluations", 10**9)])
def test_a_run_that_cannot_fit_in_memory_is_refused(key, value, monkeypatch):
    monkeypatch.setattr("hwbed.sweep.expand.machine_bytes", lambda: 8 * 10**9)
    with pytest.raises(hwbed.InputError, match=f"grid.{key}: a cell would need"):
        hwbed.run("ace", overrides={f"grid.{key}": value})
