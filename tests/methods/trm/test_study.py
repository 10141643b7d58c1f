"""The `trm` study: its tasks, its arms, and both shipped scenarios at a tiny size."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch

import hwbed
from hwbed.core.study import Context
from hwbed.emu import quantize_model
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.trm import error_bounds
from hwbed.methods.trm.rollouts import Responses
from hwbed.methods.trm.study import cells, claims, enumeration, policy, summary
from hwbed.methods.trm.study.settings import Arm, Rollout, Training, Trm
from hwbed.methods.trm.study.tasks import problems_of
from hwbed.methods.trm.study.training import Learner, arm_loss

TINY = {
    "repeats": 1,
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "bounds.pairs": 20,
    "mismatch.responses": 3,
    "mismatch.new_tokens": 4,
    "training.size": 3,
    "training.steps": 2,
    "training.prompts": 2,
    "training.group": 2,
    "training.evaluations": 1,
    "training.evaluation_responses": 4,
    "training.warm_up.most_steps": 1,
}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Draw few problems, and round with the emulator's reference, which needs no compiling."""
    monkeypatch.setattr("hwbed.methods.trm.study.tasks._GENERATED", 20)
    monkeypatch.setattr("hwbed.methods.trm.rollouts.quantize_model", partial(quantize_model, backend="numpy"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("model"), tiny_models.tokenizer()
    tokenizer.add_tokens(list("0123456789"))
    tiny_models.llama(num_hidden_layers=1, vocab_size=80).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def warm():
    plan = {"size": 3, "prompts": 8, "steps": 3, "evaluations": 1, "evaluation_responses": 256}
    settings = Trm.model_validate({"training": plan | {"warm_up": {"learning_rate": 0.01, "noise": 0.25}}})
    task = policy.task_of(settings, Context())
    start = policy.new_policy(settings, task, Context())
    policy.warm_up(start, task, settings.training, Context())

    def learner(arm, rollout, **changes):
        training = settings.training.model_copy(update=changes)
        arm, rollout = Arm.model_validate(arm), Rollout.model_validate(rollout)
        return Learner(start, task, training, rollout, arm, "float32", Context())

    return learner, start, task, policy.success(start, task.held_out, task, settings.training, Context())


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_generated_answers_are_right_and_held_out_ones_are_unseen(warm):
    for record in problems_of(Training(task="sums", size=3), np.random.default_rng(0))[:20]:
        assert int(final_number(record.answer)) == sum(map(int, record.question[:-1].split("+")))
    task = warm[2]
    assert all(each.answer[:-1] == sorted(each.prompt[:-1]) for each in task.train)
    assert not {tuple(each.prompt) for each in task.train} & {tuple(each.prompt) for each in task.held_out}


@pytest.mark.parametrize(
    ("arm", "gradient"),
    [
        ("uncorrected", [[1, 1, 1], [-1, -1, -1]]),
        ("unmasked", [[0.5, 1.1, 2], [-0.5, -1.1, -2]]),
        ("ppo", [[0.5, 1.1, 0], [0, -1.1, -2]]),
        ("trm-ours", [[0.5, 1.1, 2], [-0.5, -1.1, -2]]),
        ("trm-max", [[0, 0, 0], [0, 0, 0]]),
    ],
)
def test_each_arms_gradient_by_hand(arm, gradient):
    old = torch.full((2, 3), -2.0)
    new = (old + torch.tensor([0.5, 1.1, 2]).log()).requires_grad_()
    batch = Responses([[1], [1]], old.long(), torch.ones(2, 3).bool(), old)
    arm_loss(Arm.model_validate(arm), new, batch, torch.tensor([1.0, -1]), None)[0].backward()
    torch.testing.assert_close(-2 * new.grad, torch.tensor(gradient).float())


def test_the_policy_learns_from_rewards(warm):
    learner, _, _, before = warm
    steps = pd.DataFrame(learner("trm-max", "none", steps=12, prompts=16, learning_rate=0.003).run())
    assert steps["success"].iloc[-1] > before + 0.1  # three standard errors
    assert (steps["acceptance"] == 1).all() and steps["log_perplexity_gap"].max() < 1e-5


def test_stale_rollouts_lag_until_they_are_synchronised(warm):
    arm = {"name": "tight", "loss": "trm", "max_kl": 1e-5}
    steps = pd.DataFrame(warm[0](arm, {"sync_every": 2}, learning_rate=0.01).run())
    assert steps["acceptance"].tolist() == [1, 0, 1]


def test_a_run_that_rejects_everything_leaves_the_policy_alone(warm):
    learner, start, _, before = warm
    frozen = learner({"name": "tight", "loss": "trm", "max_kl": 1e-7}, "nvfp4")
    steps = pd.DataFrame(frozen.run())
    assert not steps["acceptance"].any() and steps["success"].iloc[-1] == before
    assert torch.equal(weights(frozen.model), weights(start))


def test_an_arm_that_breaks_loses_no_other_arm(monkeypatch):
    def spoiled(arm, log_probs, *given):
        loss, kept = arm_loss(arm, log_probs, *given)
        return loss * (torch.inf if arm.name == "uncorrected" else 1), kept

    def blown_up(self, *given):
        if self.arm.name == "trm-max":
            raise MemoryError("no room")
        row = update(self, *given)
        if self.arm.name == "ppo":
            self.model.lm_head.weight.data.fill_(torch.inf)
        return row

    update = Learner.update
    monkeypatch.setattr("hwbed.methods.trm.study.tasks._GENERATED", 200)
    monkeypatch.setattr("hwbed.methods.trm.study.training.arm_loss", spoiled)
    monkeypatch.setattr(Learner, "update", blown_up)
    scenario = {"study": "trm", "parts": ["training"], "hardware": TINY["hardware"]}
    scenario["training"] = {
        "arms": ["uncorrected", "trm-max", "ppo", "unmasked"],
        "rollouts": ["none"],
        "size": 3,
        "steps": 3,
        "evaluations": 1,
        "evaluation_responses": 64,
        "warm_up": {"learning_rate": 0.01, "success": 0.2},
    }
    results = hwbed.run(scenario, device="cpu")
    assert not results.ok and not results.failures
    arms = results.overview["arms"].set_index("arm")
    assert "trm-max" not in arms.index
    assert arms.last_success["uncorrected"] == arms.first_success["uncorrected"] > 0
    assert arms.last_success["ppo"] == 0 < arms.last_success["unmasked"] == arms.last_success["on-policy"]
    for words in (
        "trm-max with fresh rollouts failed, and is left out. MemoryError",
        "uncorrected skipped 3 of its updates",
        "ppo diverged, and its success counts as 0: at step 2",
    ):
        assert any(words in warning for warning in results.warnings)


@pytest.mark.parametrize(
    ("totals", "verdict"),
    [
        ([0.9, 1, 1.1], "fails"),
        ([0.1, 0.1, 2.8], "inconclusive"),
        ([0.9, 1.1], "inconclusive"),
        ([0.9e-4, 1e-4, 1.1e-4], "inconclusive"),  # A sample cannot certify a bound.
    ],
)
def test_a_bound_is_called_vacuous_only_with_its_whole_interval(totals, verdict):
    bounds = error_bounds(64, max(totals) / 2, sequence_kl=np.mean(totals))
    longest = pd.DataFrame([{"format": "int8", "length": 64, "max_kl": max(totals) / 2} | vars(bounds)])
    responses = pd.DataFrame({"format": "int8", "tokens": 64, "mean_kl": np.divide(totals, 64)})
    assert next(claims.of_mismatch(longest, responses)).verdict == verdict


@pytest.mark.parametrize(
    ("part", "sizes", "message"),
    [
        ("training", {"width": 320_000}, r"training\.width: a cell would need at least 9,830\.4 GB"),
        ("mismatch", {"responses": 10**8, "new_tokens": 4096}, r"mismatch\.responses: .* 8,601\.6 GB"),
    ],
)
def test_sizes_that_cannot_fit_in_memory_are_refused(part, sizes, message, folder):
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run({"study": "trm", "model": folder, "parts": [part], part: sizes})


def test_micro_batches_give_the_whole_batchs_gradient(warm, monkeypatch):
    monkeypatch.setattr("hwbed.methods.trm.study.training.descend", lambda optimizer: optimizer.step())
    gradients = []
    for size in (64, 24):
        learner = warm[0]("trm-ours", "int8", micro_batch=size, steps=1)
        list(learner.run())
        gradients.append(torch.cat([each.grad.flatten() for each in learner.model.parameters()]))
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("on_policy", "masked", "verdicts"),
    [
        (0.6, 0.6, ["holds", "holds"]),
        (0.6, 0.52, ["fails", "holds"]),
        (0.45, 0.6, ["inconclusive", "fails"]),
    ],
)
def test_the_headline_is_judged_on_the_stalest_rollouts_second_half(on_policy, masked, verdicts):
    late = {
        ("on-policy", "on-policy"): on_policy,
        ("stale 8", "trm-max"): masked,
        ("stale 8", "ppo"): 0.5,
        ("stale 8", "uncorrected"): 0.1,
        ("int8", "trm-max"): 0.1,
        ("int8", "ppo"): 0.7,
    }
    rows = [
        (repeat, *run, step, success + repeat / 20, 1, 0)
        for repeat in range(3)
        for run, mean in late.items()
        for step, success in enumerate([0.3, 0.3, 0.3, mean + 0.01, mean * (1 + repeat / 100) - 0.01])
    ]
    columns = ["repeat", "rollouts", "arm", "step", "success", "acceptance", "log_perplexity_gap"]
    runs = summary.runs_table(pd.DataFrame(rows, columns=columns), 4)
    assert runs["late_success"][:6].tolist() == pytest.approx(list(late.values()))
    training = Training(rollouts=["int8", {"sync_every": 8}], arms=["uncorrected", "trm-max", "ppo"])
    judged = list(claims.of_training(runs, training))
    assert [each.role for each in judged[:2]] == ["headline", "control"]
    # TRM beats the uncorrected arm, which degrades. PPO clipping does not.
    assert [each.verdict for each in judged] == [*verdicts, "holds", "holds", "fails"]


def test_later_repeats_train_only_what_decides():
    training = Training(detail_repeats=2)
    assert len(cells.runs_of(training, 1)) == 9
    assert list(cells.runs_of(training, 2)) == [
        ("on-policy",) * 2,
        ("stale 8", "trm-max"),
        ("stale 8", "ppo"),
    ]


def test_an_arms_rate_factor_scales_its_step(warm):
    moves = []
    for factor in (1, 0.5):
        learner = warm[0]({"name": "ppo", "rate_factor": factor}, "none", steps=1)
        list(learner.run())
        moves.append((weights(learner.model) - weights(warm[1])).norm().item())
    assert moves[0] == pytest.approx(2 * moves[1], rel=1e-3) and moves[1] > 0


def test_the_quick_scenario(folder, tmp_path, run_on_cuda):
    prompts = lines(tmp_path / "mine.jsonl", [{"prompt": "w1 w2 w3"}, {"prompt": "w4"}])
    overrides = TINY | {"model": folder, "mismatch.prompts": prompts}
    results = run_on_cuda("trm", overrides=overrides)
    assert results.ok, results.failures
    kl = results.overview["mismatch"].set_index("format")["mean_kl"]
    assert 0 < 10 * kl["int8"] < kl["mixfp4"]
    arms = results.overview["arms"]
    assert len(arms) == 9 and arms["first_success"].nunique() == 1
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    assert "cannot tell" in results.claims["measured"][0]
    assert results.overview["payoff"]["measured_gain"][0] != "not measured"
    assert {"bounds", "mismatch", "training", "staleness"} <= {chart.name for chart in results.charts}
    assert any("warm-up ran out" in warning for warning in results.warnings)


def test_the_full_scenario_trains_a_hugging_face_model(folder):
    overrides = TINY | {"model": folder, "training.steps": 1, "training.new_tokens": 1}
    overrides |= {"mismatch.formats": ["none", "nvfp4"], "training.rollouts": ["none"]}
    results = hwbed.run("trm-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    kl = results.overview["mismatch"].set_index("format")["mean_kl"]
    assert 1e-7 < kl["none"] < kl["nvfp4"]  # bfloat16 alone is a mismatch.
    gap = results.overview["arms"].groupby("rollouts")["log_perplexity_gap"].mean()
    assert gap["on-policy"] < 1e-5 < gap["fresh"]
    assert len(results.overview["arms"]) == 7


def test_your_own_problems_in_a_sweep_with_a_failed_cell(tmp_path, monkeypatch):
    problems = lines(tmp_path / "mine.jsonl", [{"question": f"{n}+1", "answer": n + 1} for n in range(9)])
    training = {
        "problems": problems,
        "arms": ["uncorrected"],
        "rollouts": ["int8"],
        "steps": 1,
        "evaluation_responses": 4,
    }
    real = policy.warm_up
    monkeypatch.setattr(policy, "warm_up", lambda *given: 1 / 0 if given[3].repeat == 1 else real(*given))
    scenario = {"study": "trm", "repeats": 3, "parts": ["training"], "hardware": TINY["hardware"]}
    scenario |= {"training": training | {"warm_up": {"most_steps": 0}}, "sweep": {"training.group": [2, 3]}}
    results = hwbed.run(scenario, device="cpu")
    assert len(results.failures) == 1 and "ZeroDivisionError" in results.failures[0]
    assert "the first of 2" in results.conclusion and "late_low" in results.overview["arms"]
    assert results.claims["measured"].str.contains("too few seeds for an interval: 2").any()


def test_a_wrong_bound_fails_the_run(monkeypatch):
    real = enumeration.error_bounds

    def too_small(*given, **options):
        bounds = real(*given, **options)
        return replace(bounds, classical=bounds.classical / 4)

    monkeypatch.setattr(enumeration, "error_bounds", too_small)
    scenario = {"study": "trm", "parts": ["bounds"], "bounds": {"pairs": 50, "longest": 2}}
    results = hwbed.run(scenario | {"hardware": TINY["hardware"]}, device="cpu")
    assert not results.ok and not results.failures
    assert results.claims["verdict"].tolist()[:3] == ["fails", "holds", "holds"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.arms": ["trm-maxi"]}, "Did you mean 'trm-max'"),
        ({"training.arms": [{"name": "mine", "loss": "trm"}]}, "needs max_kl"),
        ({"training.arms": [{"name": "ppo", "max_kl": 1}]}, "only the trm loss"),
        ({"training.arms": [{"name": "trm-max", "max_kl": 1}]}, "another name"),
        ({"training.rollouts": ["fp5"]}, "unknown format"),
        ({"training.new_tokens": 2}, "no response could be right"),
        ({"mismatch.new_tokens": 5000}, "new_tokens.* reads at most 2,048"),
        ({"mismatch.prompts": [{"prompt": "w1 " * 2048}]}, "prompts.* reads at most 2,048"),
        ({"mismatch.prompts": []}, "empty"),
        ({"model": "no such model"}, "not a folder"),
        ({"parts": ["training"], "training.problems": [{"question": "a", "answer": "b"}]}, "has no number"),
        ({"parts": ["training"], "training.problems": [{"question": "a", "answer": 1}] * 9}, "5 or more"),
        ({"parts": ["training"], "training.problems": [{"question": "a"}]}, "has no answer"),
    ],
)
def test_bad_input_is_refused_before_any_work(overrides, message, folder, tmp_path):
    files = {
        key: lines(tmp_path / "mine.jsonl", rows)
        for key, rows in overrides.items()
        if key.endswith(("prompts", "problems"))
    }
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run(
            "trm", overrides={"model": folder} | overrides | files, progress=lambda *_: pytest.fail("ran")
        )


def test_without_torch_the_bounds_work_and_a_run_says_what_to_install(tmp_path):
    code = """
import sys; sys.modules["torch"] = None
import hwbed; from hwbed.methods import trm
print(trm.error_bounds(2, 0.5).classical)
try: hwbed.run("trm")
except hwbed.InputError as error: print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith("1.0\n") and "pip install torch transformers" in printed
