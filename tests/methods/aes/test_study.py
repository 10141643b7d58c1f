"""The `aes` study: its measures, both shipped scenarios at a tiny size, and a user's environment."""

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.io.documents import read_yaml
from hwbed.core.study import Context
from hwbed.methods.aes import study
from hwbed.methods.aes.study import arms, cells, claims, hardware, tasks
from hwbed.methods.aes.study.measures import after_changes, scored, tuned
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
    return TINY | {"task": task, "learner": learner("soft-q"), "drifts": ["abrupt"], "extra_arms": []}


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


def table_of(areas, column):
    rows = [(key, repeat, area) for key, each in areas.items() for repeat, area in enumerate(each)]
    return pd.DataFrame(rows, columns=[column, "repeat", "late_area"])


def test_the_held_out_area_exposes_a_value_that_won_by_luck():
    kept = tuned(table_of({1.0: [5, 5, 5], 2.0: [99, 0, 0]}, "value"))
    assert (kept["late_area"].tolist(), kept["held_out_area"].tolist()) == ([99, 0, 0], [5, 0, 5])
    assert tuned(table_of({np.nan: [1, 2]}, "value"))["held_out_area"].tolist() == [1, 2]


def test_two_values_that_tie_do_not_give_each_seed_its_worse_one():
    kept = tuned(table_of({1.0: [1, 1, -1, -1], 2.0: [-1, -1, 1, 1]}, "value"))
    assert kept["held_out_area"].mean() == 0


@pytest.mark.parametrize(
    ("ours", "told", "random", "verdicts", "measured"),
    [
        (-80, -90, -300, ["holds", "holds"], "+10.0%"),
        (-102, -90, -300, ["fails", "holds"], "-1.0%"),
        (-80, -100, -300, ["inconclusive", "inconclusive"], "+10.0%"),
        (-80, -90, -50, [], ""),
    ],
)
def test_the_headline_is_a_share_of_the_lead_over_random(ours, told, random, verdicts, measured):
    noise = np.array([-1, 0, 1])
    chosen = table_of({arms.FIXED: [-100] * 3, arms.TUNED: ours + noise, arms.FORGETS: told + noise}, "arm")
    chosen = chosen.assign(drift="abrupt", size=np.nan, held_out_area=chosen["late_area"])
    played = pd.DataFrame({"drift": "abrupt", "size": np.nan, "policy": "random", "late_return": [random]})
    judged = list(claims.of_main_drift(scored(chosen, played), "abrupt", arms.FORGETS))
    assert [each.verdict for each in judged] == verdicts
    assert all(each.measured.startswith(measured) for each in judged[:1])


def test_the_quick_scenario(run_on_cuda):
    overrides = TINY | {"task": {"steps": 20, "episode_steps": 1, "other_sizes": [0]}, "learner.copies": 2}
    overrides |= {
        "learner.options.learning_starts": 16,
        "learner.temperatures": [1, 3],
        "learner.kappas": [0.04],
        "extra_arms": ["automatic", "default", "paper", "windowed", "explores"],
    }
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    results = run_on_cuda("aes", overrides=overrides)
    assert results.ok, results.failures
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002
    assert [chart.name for chart in results.charts] == ["hardware_view", "drift_size", "training", "tuning"]
    table = results.overview["arms"].set_index("arm")
    assert list(table.index) == [*arms.ARMS, "near-optimal", "do-nothing", "random"]
    assert table["at_maximum"][[arms.PAPER, arms.DEFAULT, arms.TUNED]].tolist() == [1, 0, 0]
    assert results.overview["drift_size"]["size"].tolist() == [0, 0.5]
    assert any("more tuning" in each for each in results.warnings)


@pytest.mark.parametrize("broken", [arms.FIXED, arms.FORGETS])
def test_the_report_bears_an_arm_that_raises(broken, mine, monkeypatch):
    def run(self, context, usual=cells.Trained.run):
        return 1 / 0 if self.candidate.arm == broken else usual(self, context)

    monkeypatch.setattr(cells.Trained, "run", run)
    results = hwbed.run("aes", overrides=mine, device="cpu")
    assert len(results.failures) == 1 and "ZeroDivisionError" in results.failures[0]
    assert {arms.FIXED, arms.TUNED, arms.FORGETS} - set(results.overview["arms"]["arm"]) == {broken}


def test_the_full_scenario():
    task = {"name": "Hopper-v5", "steps": 10, "episode_steps": 1}
    overrides = TINY | {"sweep": {"task": [task], "learner": [learner("ppo")]}, "drifts": ["mixed"]}
    results = hwbed.run("aes-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    assert arms.AUTOMATIC not in set(results.overview["arms"]["arm"])
    assert "raises its temperature" in results.claims.query("role == 'control'")["statement"].item()


def test_the_full_scenarios_comment_counts_its_runs():
    path = hwbed.catalog.find_scenario("aes-full")
    full = read_yaml(path).data
    each = sum(
        len(arms.candidates(Aes(learner=one, extra_arms=full["extra_arms"]), drift, 0.5))
        for one in full["sweep"]["learner"]
        for drift in full["drifts"]
    )
    assert f"{each * len(full['sweep']['task']) * full['repeats']:,} runs" in path.read_text()


@pytest.mark.parametrize(
    "plan", [learner("ppo", n_epochs=3), learner("sac"), learner("soft-q", train_freq=2, gradient_steps=-1)]
)
def test_the_window_is_a_share_of_the_updates_that_a_run_makes(plan, monkeypatch):
    made = []
    monkeypatch.setattr(
        cells, "_policy", lambda agent, _: made.append(agent) or (lambda *_: np.zeros((1, 2)))
    )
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
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    random = results.tables["yardsticks"].query("policy == 'random'")["return"]
    assert np.sign(random).tolist() == [1, -1, -1, 1, 1, -1, -1, 1, 1, 1]


@pytest.mark.parametrize(
    ("arm", "held", "temperatures"),
    [
        (arms.FORGETS, [1, 3, 1, 3, 1, 3, 1, 3, 1, 3], [0.1] * 10),
        (arms.EXPLORES, list(range(1, 20, 2)), [0.1, 0.4] * 4 + [0.1, 0.1]),
    ],
)
def test_a_told_arm_acts_at_each_jump(arm, held, temperatures, mine, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        cells, "_policy", lambda agent, _: sizes.append(agent.replay_buffer.size()) or (lambda *_: [0])
    )
    plan = learner("soft-q", learning_starts=18)
    settings = Aes(task=mine["task"] | {"steps": 20}, learner=plan, evaluation=mine["evaluation"])
    curve = cells.Trained(settings, "abrupt", arms.Candidate(arm, 0.1), 1).run(Context()).tables["curves"]
    assert (sizes, curve["temperature"].tolist()) == (held, temperatures)


def test_the_frozen_control_plays_the_early_policy_in_each_later_world(mine, monkeypatch):
    # This policy takes the prize only at first, so its frozen copy goes on taking it.
    monkeypatch.setattr(cells, "_policy", lambda agent, _: lambda *_: [int(agent.num_timesteps < 2)])
    settings = Aes(**{key: mine[key] for key in ("task", "learner", "evaluation")})
    result = cells.Trained(settings, "abrupt", arms.Candidate(arms.FIXED, 0.1), 1).run(Context())
    assert result.tables["curves"]["frozen_return"].tolist() == [1, -1, -1, 1, 1, -1, -1, 1, 1, 1]
    assert (result.metrics["late_area"], result.metrics["frozen_area"]) == (0, pytest.approx(1 / 9))


def test_only_the_scenarios_drift_defeats_a_policy_that_never_adapts():
    """At the paper's size the goal at (0, 5) hardly moves."""

    def returns(size, x):
        arena = tasks.Arena(Aes(task={"size": size}).task, "abrupt", 10, range(5))
        return [arena.mean_return(lambda _, seen: ([x, 5] - seen) / 6, clock) for clock in (0, 2)]

    assert returns(0.5, 0) == pytest.approx([-116, -116], abs=3)
    before, after = returns(2.5, 2.5)
    assert after < 5 * before < 0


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
        ({"task": {"name": "Hopper-v5", "episode_steps": 1, "other_sizes": [2]}}, "other_sizes: .*below 1"),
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
