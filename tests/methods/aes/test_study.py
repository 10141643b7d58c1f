"""The `aes` study: its measures, both shipped scenarios at a tiny size, and a user's environment."""

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.io.documents import read_yaml
from hwbed.core.study import Context
from hwbed.methods.aes import study
from hwbed.methods.aes.study import arms, cells, claims, hardware, summary, tasks
from hwbed.methods.aes.study.measures import after_changes, at_best_value
from hwbed.methods.aes.study.settings import Aes

TINY = {
    "repeats": 1,
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "evaluation": {"checkpoints": 2, "episodes": 1},
}
NETWORK = {"policy_kwargs": {"net_arch": [4]}, "batch_size": 4}
CODE = """
import gymnasium as gym
import numpy as np

class Dial(gym.Env):
    observation_space = gym.spaces.Dict(at=gym.spaces.Box(0, 1, (1,)))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fails_at=-1):
        self.prize, self.spare, self.taken, self.fails_at = 1.0, 1.0, 0, fails_at

    def reset(self, *, seed=None, options=None):
        return {"at": np.zeros(1, np.float32)}, {}

    def step(self, action):
        self.taken += 1
        reward = np.nan if self.taken == self.fails_at else self.prize * action
        return self.reset()[0], reward, True, False, {}

class Wide(Dial):
    observation_space = gym.spaces.Box(0, 1, (3,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

def turn(env, level):
    env.prize = level

def broken(env, level):
    env.prise += level
"""


def learner(name, **options):
    usual = {"n_steps": 8, "n_epochs": 1} if name == "ppo" else {"learning_starts": 7}
    return {"name": name, "temperatures": [0.1], "kappas": [0.1], "options": NETWORK | usual | options}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    task = {"name": "mine.py:Dial", "hook": "mine.py:turn", "steps": 10}
    return TINY | {"task": task, "learner": learner("soft-q"), "drifts": ["abrupt"]}


def curve(*phases):
    """Take each phase's eight returns. The first of each later one is at the moment of its change."""
    return np.array([*np.concatenate(phases)[1:], phases[-1][-1]], dtype=float)


@pytest.mark.parametrize("level", [-100, 100])
def test_drop_and_recovery_for_either_sign(level):
    calm, dip, stuck = np.zeros(8), np.array([-30, -50, -20, -9, 0, 0, 0, 0]), np.full(8, -40)
    found = after_changes(level + curve(calm, dip, calm, stuck, stuck), np.full(40, -1000), 0.1)
    # The last change costs nothing more, but the run is still short of its earlier level.
    assert found == pytest.approx({"drop": 90 / 4, "recovery": (3 + 0 + 8 + 8) / 4 / 40, "unrecovered": 0.5})


def test_a_run_that_learned_nothing_does_not_recover():
    flat = np.full(40, -900.0)
    assert after_changes(flat, flat, 0.1) == {"drop": 0, "recovery": 0.2, "unrecovered": 1}
    assert after_changes(flat, flat - 1, 0.1) == {"drop": 0, "recovery": 0, "unrecovered": 0}


def test_the_held_out_area_exposes_a_value_that_won_by_luck():
    areas = {1.0: [5, 5, 5], 2.0: [99, 0, 0]}
    rows = [(value, repeat, area) for value, each in areas.items() for repeat, area in enumerate(each)]
    kept = at_best_value(pd.DataFrame(rows, columns=["value", "repeat", "area"]))
    assert (kept["area"].tolist(), kept["held_out_area"].tolist()) == ([99, 0, 0], [5, 0, 0])
    untuned = at_best_value(pd.DataFrame({"value": np.nan, "repeat": [0, 1], "area": [1, 2]}))
    assert untuned["held_out_area"].tolist() == [1, 2]


def test_claims_have_the_right_sign_and_the_control_discounts_a_steady_gain():
    rows = [(arms.TUNED, r, -90 + r / 9, 30 + r / 9, 0.1) for r in range(3)]
    rows += [(arms.FIXED, r, -100, 20, 0.2) for r in range(3)]
    chosen = pd.DataFrame(rows, columns=["arm", "repeat", "area", "drop", "recovery"])
    assert [each.verdict for each in claims.of_arms(chosen, "abrupt")] == ["holds", "fails", "holds"]
    (control,) = claims.of_control(chosen, chosen.assign(area=2 * chosen["area"]), "abrupt")
    assert control.verdict == "fails"
    played = pd.DataFrame({"policy": "random", "repeat": range(3), "return": -95})
    assert claims.over_yardstick(chosen, played, "abrupt", "random").verdict == "fails"


@pytest.mark.parametrize(("seeds", "words"), [(2, "cannot be told from"), (3, "beats")])
def test_the_conclusion_says_what_the_judge_does(seeds, words):
    rows = [(arms.TUNED, r, 10 + r / 100) for r in range(seeds)] + [(arms.FIXED, r, 0) for r in range(seeds)]
    chosen = pd.DataFrame(rows, columns=["arm", "repeat", "area"]).assign(drift="abrupt", at_maximum=0)
    assert f"Tuned AES {words}" in summary._conclusion(Aes(), "abrupt", chosen, chosen.query("repeat == 0"))


def test_the_quick_scenario(run_on_cuda):
    overrides = TINY | {"task": {"steps": 20, "episode_steps": 1}, "learner.copies": 2}
    overrides |= {
        "learner.options.learning_starts": 16,
        "learner.temperatures": [1, 3],
        "learner.kappas": [0.4],
    }
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    results = run_on_cuda("aes", overrides=overrides)
    assert results.ok, results.failures
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002
    assert [chart.name for chart in results.charts] == ["hardware_view", "training", "tuning"]
    table = results.overview["arms"].query("drift == 'abrupt'").set_index("arm")
    assert list(table.index) == [*arms.ARMS, "near-optimal", "do-nothing", "random"]
    assert table["at_maximum"][[arms.PAPER, arms.DEFAULT, arms.TUNED]].tolist() == [1, 0, 0]
    assert any("more tuning" in each for each in results.warnings)


def test_the_full_scenario():
    task = {"name": "Hopper-v5", "steps": 10, "episode_steps": 1}
    overrides = TINY | {"sweep": {"task": [task], "learner": [learner("ppo")]}, "drifts": ["mixed"]}
    results = hwbed.run("aes-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    assert arms.AUTOMATIC not in set(results.overview["arms"]["arm"])


def test_the_full_scenarios_comment_counts_its_runs():
    path = hwbed.catalog.find_scenario("aes-full")
    full = read_yaml(path).data
    each = sum(len(arms.candidates(Aes(learner=one).learner)) for one in full["sweep"]["learner"])
    assert (
        f"{each * len(full['sweep']['task']) * len(full['drifts']) * full['repeats']:,} runs"
        in path.read_text()
    )


@pytest.mark.parametrize(
    "plan", [learner("ppo", n_epochs=3), learner("sac"), learner("soft-q", train_freq=2, gradient_steps=-1)]
)
def test_the_window_is_a_share_of_the_updates_that_a_run_makes(plan, monkeypatch):
    made = []
    monkeypatch.setattr(cells, "_greedy", lambda agent: made.append(agent) or (lambda *_: np.zeros((1, 2))))
    task = {"steps": 12, "episode_steps": 1}
    settings = Aes(task=task, learner=plan | {"window": 1}, evaluation=TINY["evaluation"])
    study.cells_of(settings)[-1].work.run(Context())
    state = made[-1].scheduler.state_dict()
    assert state["window"] == state["updates"] > 1
    ours, theirs, _ = hardware.jobs(settings, Context()).steps
    assert ours.method == theirs.baseline > 0
    ours.build(4).run()
    theirs.build(4).run()


def test_your_environment_drifts_by_your_hook(mine):
    results = hwbed.run("aes", overrides=mine, device="cpu")
    assert results.ok and "mine.py:Dial" in results.conclusion
    random = results.tables["yardsticks"].query("policy == 'random'")["return"]
    assert np.sign(random).tolist() == [1, -1, -1, 1, 1, -1, -1, 1, 1, 1]


def test_the_frozen_control_plays_the_early_policy_in_each_later_world(mine, monkeypatch):
    # This policy takes the prize only at first, so its frozen copy goes on taking it.
    monkeypatch.setattr(cells, "_greedy", lambda agent: lambda *_: [int(agent.num_timesteps < 2)])
    settings = Aes(**{key: mine[key] for key in ("task", "learner", "evaluation")})
    result = cells.Trained(settings, "abrupt", arms.Candidate(arms.FIXED, 0.1), 1).run(Context())
    assert result.tables["curves"]["frozen_return"].tolist() == [1, -1, -1, 1, 1, -1, -1, 1, 1, 1]
    assert (result.metrics["late_area"], result.metrics["frozen_area"]) == (0, pytest.approx(1 / 9))


def test_a_policy_that_never_adapts_scores_well_on_the_papers_task():
    """The figure in the docs: the goal at (0, 5) hardly moves."""
    arena = tasks.Arena(Aes().task, "abrupt", 10, range(20))
    returns = [arena.mean_return(lambda _, seen: ([0, 5] - seen) / 6, clock) for clock in (0, 2)]
    assert returns == pytest.approx([-116, -116], abs=0.5)


@pytest.mark.parametrize(("parameter", "warned"), [("prize", False), ("spare", True)])
def test_a_parameter_that_does_nothing_is_noticed(parameter, warned, mine):
    settings = Aes(task={"name": "mine.py:Dial", "parameter": parameter})
    assert bool(cells.Yardsticks(settings, "abrupt").run(Context()).warnings) == warned


def test_a_late_nan_fails_the_run_and_keeps_its_curve(mine):
    overrides = mine | {"task.arguments": {"fails_at": 45}, "task.steps": 50}
    results = hwbed.run("aes", overrides=overrides | {"learner.options.learning_starts": 47}, device="cpu")
    assert not results.ok and any("the reward nan" in each for each in results.warnings)
    assert results.tables["curves"]["step"].max() == 40


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.name": "Hoper-v5"}, "Did you mean.*Hopper"),
        ({"task.name": "mine.py:Dail"}, "Did you mean 'Dial'"),
        ({"task.name": "mine.py:np"}, "must make a gymnasium.Env"),
        ({"task.name": "mine.py:Wide"}, r"shape \(2,\)"),
        ({"task.hook": None}, "give a `parameter` or a `hook`"),
        ({"task.hook": "mine.py:broken"}, "prise.*mine.py, line"),
        ({"task.hook": None, "task.parameter": "price"}, "Did you mean 'prize'"),
        ({"task.size": 0.1}, "the `hook` says"),
        ({"task.arguments": {"fails_at": 1}}, "the reward nan"),
        ({"task.steps": 9}, "at least 10 steps"),
        ({"learner.name": "sac"}, "SAC cannot be set up.*Discrete"),
        ({"learner.options.rate": 1}, "rate"),
        ({"learner.options.seed": 1}, "the study sets this"),
        ({"learner.options.learning_starts": 10}, "before the first update"),
    ],
)
def test_bad_input_is_refused_before_any_work(overrides, message, mine):
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("aes", overrides=mine | overrides, progress=lambda *_: pytest.fail("ran"))
