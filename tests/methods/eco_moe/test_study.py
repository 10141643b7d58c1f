"""The `eco-moe` study: both shipped scenarios at a tiny size, and a user's decoder and demo."""

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods.eco_moe import Champion, Task, demo, pretrain, walker
from hwbed.methods.eco_moe.study import cells, claims
from hwbed.methods.eco_moe.study.fixed_bodies import OnFixedBodies
from hwbed.methods.eco_moe.study.settings import ARMS, BRIEFER, FIXED_ARMS, EcoMoe

TINY = {
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "repeats": 1,
    "task.steps": 2,
    "search": {"generations": 2, "population": 4, "elites": 1, "rounds": 1, "trials": 1},
    "training": {"width": 4, "updates": 1, "batch": 4},
    "fixed_bodies": {"sets": 1, "bodies": 2, "rounds": 2, "updates": 1},
}
DEMO = {"demo": {"rounds": 1, "episodes": 1}}
CODE = """
from hwbed.core.study import Context
from hwbed.methods.eco_moe import walker

def picky(z):
    return walker([*z, 0, 0, 0, 0, 0]) if z[0] > -0.2 else None

def broken(z):
    return z.legs
"""


@pytest.fixture(autouse=True)
def short(monkeypatch):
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
    assert {"distances", "bodies", "gait", "fixed_bodies", "steering"} < {
        chart.name for chart in results.charts
    }
    assert len(results.overview["distances"]) == 6 and (results.claims["kind"] == "check").sum() == 2
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    assert results.overview["fixed_bodies"]["episodes"].tolist() == [4, 4, 2]
    assert any("may not have learnt to walk" in warning for warning in results.warnings)
    assert results.overview["budgets"]["episodes"].min() == 9  # the mixture's 4 + 5


def test_the_full_scenario():
    overrides = TINY | {"flat": ["one-expert"], "rough": ["demo-expert"], "fixed_bodies": {"sets": 0}} | DEMO
    results = hwbed.run("eco-moe-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    assert results.overview["distances"]["arm"].tolist() == ["one-expert", "demo-expert"]


def test_your_decoder_latent_and_expert_with_an_arm_that_raises(mine, monkeypatch):
    def run(self, context, usual=OnFixedBodies.run):
        return 1 / 0 if self.arm == "single" else usual(self, context)

    monkeypatch.setattr(OnFixedBodies, "run", run)
    pretrain(walker, np.zeros(8), rounds=1, episodes=1, task=Task(steps=2)).save("expert.safetensors")
    own = {
        "decoder": "mine.py:picky",
        "dimension": 3,
        "demo": {"latent": "z.npy", "expert": "expert.safetensors"},
    }
    results = hwbed.run("eco-moe", overrides=TINY | own, device="cpu")
    assert len(results.failures) == 1 and "ZeroDivisionError" in results.failures[0]
    kept = results.overview["fixed_bodies"][["terrain", "arm", "episodes"]].to_numpy().tolist()
    assert kept == [["flat", "mixture", 4], ["flat", BRIEFER, 2]]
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
        ({"fixed_bodies": {"sets": 0, "rounds": 9}}, "no sets of bodies"),
        ({"demo.latent": "z.npy"}, "has 3 numbers, and the decoder takes 8"),
        ({"demo.latent": "many.npy"}, r"shape \(2, 8\)"),
        ({"demo.latent": "nan.npy"}, "finite"),
        ({"demo.latent": "mine.py"}, "not an array"),
        ({"demo.expert": "z.npy"}, "not a champion's"),
        ({"training.experts": 1, "flat": ["demo"]}, "two or more"),
        ({"search.elites": 20}, "cannot have 20"),
        ({"task.step_s": 0.05}, "does not divide"),
        ({"fixed_bodies.ground": "flat", "task.bump_height_m": 0.1}, "nothing runs on `rough`"),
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


def test_the_arms_of_a_set_share_bodies_and_episodes_but_not_their_first_weights():
    settings = EcoMoe(fixed_bodies={"bodies": 2, "ground": "flat"})
    mixture, single, briefer = (OnFixedBodies(settings, arm, 0).population(Context()) for arm in FIXED_ARMS)
    assert np.array_equal(mixture.latents, single.latents) and np.array_equal(single.latents, briefer.latents)
    assert mixture.streams.training_seeds(2) == single.streams.training_seeds(2)
    assert not single.learner.policy.experts.weights[0].equal(briefer.learner.policy.experts.weights[0])
    assert (mixture.plan.learning_rate, single.plan.learning_rate) == (0.016, 0.008)
    another = OnFixedBodies(settings, "mixture", 1).population(Context())
    assert not np.array_equal(another.latents, mixture.latents)


def test_a_robot_with_its_own_seed_walks_as_it_would_with_that_seed_shared():
    settings = EcoMoe(fixed_bodies={"bodies": 2}, task={"steps": 4})
    population = OnFixedBodies(settings, "mixture", 0).population(Context())
    own, shared = population.walk([[1], [2]]).progress_m[-1], population.walk([1, 2]).progress_m[-1]
    assert own[:, 0] == pytest.approx(shared.diagonal()) and shared[1, 0] != shared[1, 1]


@pytest.mark.parametrize(
    ("mixture", "briefer", "verdict"), [(2.3, 1.8, "holds"), (2.1, 1.8, "fails"), (2.3, 2, "inconclusive")]
)
def test_the_headline_is_judged_over_sets_of_bodies(mixture, briefer, verdict):
    means = {"mixture": mixture, "single": 2, BRIEFER: briefer}
    rows = [
        (repeat, index, arm, mean + (arm != "single") * (repeat - index) / 100)
        for repeat in range(2)
        for index in range(2)
        for arm, mean in means.items()
    ]
    runs = pd.DataFrame(rows, columns=["repeat", "set", "arm", "distance_m"]).assign(terrain="rough")
    headline, _ = claims.of_fixed_bodies(runs, 4)
    assert headline.verdict == verdict and "4 sets of bodies" in headline.measured
    assert headline.expected.endswith("+0.20")


def test_falling_forwards_is_not_walking():
    figures = {"first_m": 0.1, "last_m": 0.5, "champion_m": 0.6, "champion_second_half_m": [0, 0.01, 0]}
    runs = pd.DataFrame({"repeat": range(3), "arm": "mixture"} | figures)
    runs = runs.assign(first_retried_m=0.5, champion_refined_m=0.1)
    verdicts = [each.verdict for each in claims.of_evolution(runs, "")]
    assert verdicts == ["inconclusive", "fails", "fails"]


@pytest.mark.parametrize(("key", "value"), [("training.width", 50_000), ("search", {"episodes": 10**6})])
def test_a_run_that_cannot_fit_in_memory_is_refused(key, value, monkeypatch):
    monkeypatch.setattr("hwbed.sweep.expand.machine_bytes", lambda: 8 * 10**9)
    with pytest.raises(hwbed.InputError, match=f"{key}: a cell would need"):
        hwbed.run("eco-moe", overrides={key: value})
