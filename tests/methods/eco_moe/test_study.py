"""The `eco-moe` study: both shipped scenarios at a tiny size, and a user's decoder and demo."""

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.errors import InputError
from hwbed.methods.eco_moe import Champion, Task, demo, pretrain, walker
from hwbed.methods.eco_moe.study import bandit, cells, claims
from hwbed.methods.eco_moe.study.settings import ARMS, EcoMoe

TINY = {
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "repeats": 1,
    "task.steps": 2,
    "search": {"generations": 2, "population": 4, "elites": 1, "rounds": 1, "trials": 1},
    "training": {"width": 4, "updates": 1, "batch": 4},
}
DEMO = {"demo": {"rounds": 1, "episodes": 1}}
CODE = """
from hwbed.methods.eco_moe import walker

def picky(z):
    return walker([*z, 0, 0, 0, 0, 0]) if z[0] > -0.2 else None

def broken(z):
    return z.legs
"""


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(bandit, "_ROUNDS", 2)
    monkeypatch.setattr(demo, "_GATE_STEPS", 2)
    monkeypatch.setattr(cells, "_SKETCHED", 1)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    np.save("z.npy", [[1.0, 0.5, 0.0]])
    np.save("many.npy", np.zeros((2, 8)))
    np.save("nan.npy", np.full(8, np.nan))
    return tmp_path


def test_the_quick_scenario(run_on_cuda):
    arms = {"flat": ["mixture", "single", "per-robot", "no-evolution", "demo-start"], "rough": ["no-routing"]}
    results = run_on_cuda("eco-moe", overrides=TINY | arms)
    assert results.ok, results.failures
    assert {"distances", "bodies", "gait", "experts", "steering"} < {chart.name for chart in results.charts}
    assert len(results.overview["distances"]) == 6 and (results.claims["kind"] == "check").sum() == 3
    assert any("may not have learnt to walk" in warning for warning in results.warnings)
    assert results.overview["budgets"]["episodes"].min() == 9  # the mixture's 4 + 5


def test_the_full_scenario():
    overrides = TINY | {"flat": ["one-expert"], "rough": ["demo-expert"]} | DEMO
    results = hwbed.run("eco-moe-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    assert results.overview["distances"]["arm"].tolist() == ["one-expert", "demo-expert"]


def test_your_decoder_latent_and_expert(mine):
    pretrain(walker, np.zeros(8), rounds=1, episodes=1, task=Task(steps=2)).save("expert.safetensors")
    own = {
        "decoder": "mine.py:picky",
        "dimension": 3,
        "demo": {"latent": "z.npy", "expert": "expert.safetensors"},
    }
    results = hwbed.run("eco-moe", overrides=TINY | own, device="cpu")
    assert results.ok, results.failures
    budgets = results.overview["budgets"].set_index("arm")
    assert list(budgets.index) == ["mixture", "demo"] and budgets["invalid"]["mixture"] > 0
    assert any("returned NoneType" in warning for warning in results.warnings)
    (mine / "best.safetensors").write_bytes(results.files["champion.safetensors"])
    assert Champion.load("best.safetensors").mjcf == results.files["champion.xml"].decode()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"decoder": "mine.py:picky"}, "give `dimension`"),
        ({"decoder": "mine.py:broken", "dimension": 3}, "decoder: .*raised AttributeError"),
        ({"decoder": "mine.py:picky", "dimension": 3, "flat": ["demo"]}, "need demo.latent"),
        ({"decoder": "mine.py:picky", "dimension": 3, "demo.latent": [-1, 0, 0]}, "demo: .*no valid body"),
        ({"demo.latent": "z.npy"}, "has 3 numbers, and the decoder takes 8"),
        ({"demo.latent": "many.npy"}, r"shape \(2, 8\)"),
        ({"demo.latent": "nan.npy"}, "finite"),
        ({"demo.latent": "mine.py"}, "not an array"),
        ({"demo.expert": "z.npy"}, "not a champion's"),
        ({"training.experts": 1}, "two or more"),
        ({"search.elites": 20}, "cannot have 20"),
        ({"task.step_s": 0.05}, "does not divide"),
        ({"flat": ["mixture"], "task.bump_height_m": 0.1}, "nothing runs on `rough`"),
    ],
)
def test_bad_input_is_refused_before_any_cell_runs(mine, overrides, cause):
    with pytest.raises(InputError, match=cause):
        hwbed.run("eco-moe", overrides=overrides, out="out", device="cpu")
    assert not (mine / "out").exists()


def test_no_arm_has_fewer_episodes_than_the_mixture():
    def episodes(arm):
        plan = EcoMoe().search_of(arm)
        elites = (plan.generations - 1) * plan.elites * (arm != "no-evolution")
        return (plan.generations * plan.population + elites) * plan.rounds

    assert all(1 <= episodes(arm) / episodes("mixture") < 1.1 for arm in ARMS)


@pytest.mark.parametrize(
    ("distances", "verdict"),
    [
        ([1, 2, 1, 2, 1], "holds"),
        ([8, 9, 8, 9, 8], "fails"),
        ([1, 1, 1, 1, 9], "inconclusive"),
        ([1, 1, 1, 9, 9], "inconclusive"),
        ([1, 1], "inconclusive"),
    ],
)
def test_steering_is_judged_by_its_interval(distances, verdict):
    rows = [(seed, "demo", d) for seed, d in enumerate(distances)] + [(s, "mixture", 5) for s in range(5)]
    (judged,) = claims.of_demo(pd.DataFrame(rows, columns=["repeat", "arm", "from_demo"]), "")
    assert judged.verdict == verdict


@pytest.mark.parametrize(
    ("returns", "verdict"),
    [
        ([0.99], "inconclusive"),
        ([0.1], "inconclusive"),
        ([0.91, 1, 0.92], "inconclusive"),
        ([0.98, 0.99, 1], "holds"),
    ],
)
def test_the_bandit_is_judged_by_its_interval(returns, verdict):
    assert claims.of_bandit(pd.Series(returns)).verdict == verdict


def test_falling_forwards_is_not_walking():
    figures = {"first_m": 0.1, "last_m": 0.5, "champion_m": 0.6, "champion_second_half_m": [0, 0.01, 0]}
    runs = pd.DataFrame({"repeat": range(3), "arm": "mixture"} | figures)
    runs = runs.assign(first_retried_m=0.5, champion_refined_m=0.1)
    verdicts = [each.verdict for each in claims.of_evolution(runs, "")]
    assert verdicts == ["holds", "inconclusive", "fails", "fails"]


@pytest.mark.parametrize(("key", "value"), [("training.width", 50_000), ("search", {"episodes": 10**6})])
def test_a_run_that_cannot_fit_in_memory_is_refused(key, value, monkeypatch):
    monkeypatch.setattr("hwbed.sweep.expand.machine_bytes", lambda: 8 * 10**9)
    with pytest.raises(hwbed.InputError, match=f"{key}: a cell would need"):
        hwbed.run("eco-moe", overrides={key: value})
