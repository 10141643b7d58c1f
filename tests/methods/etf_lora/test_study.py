import gc
import json
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch

import hwbed
from hwbed.core.study import Context, Outcome
from hwbed.methods.etf_lora import gradient_capture, study
from hwbed.methods.etf_lora.frames import build_frame, shuffled
from hwbed.methods.etf_lora.study import claims, scoring, shortcuts
from hwbed.methods.etf_lora.study.examples import Example, read_corpus
from hwbed.methods.etf_lora.study.settings import ARMS, EtfLora
from hwbed.methods.etf_lora.study.summary import summarize
from hwbed.methods.etf_lora.study.survey import _best_capture, _captures
from hwbed.methods.etf_lora.study.training import Trainer
from hwbed.methods.shared.experiment.comparison import lead

TINY = {
    "rank": 2,
    "alpha": 4,
    "steps": 3,
    "batch": 3,
    "held_out": 3,
    "prompt_tokens": 6,
    "answer_tokens": 4,
    "coherence_steps": 2,
    "capture_layers": 2,
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
}
EXAMPLES = [
    Example((3, 4, 5, 6), (7,), None),
    Example((8,), (9, 10, 11), None),
    Example((5, 4), (3, 2), None),
]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("etf")
    for name, model in {"gpt2": tiny_models.gpt2(), "llama": tiny_models.llama()}.items():
        model.save_pretrained(folder / name)
        tiny_models.tokenizer().save_pretrained(folder / name)
    rows = [{"question": f"w{n} w{n + 1}" + " w3" * (n % 3), "answer": "w5 w6 w7"} for n in range(20)]
    return {name: str(folder / name) for name in ("gpt2", "llama")} | {
        "data": write(folder / "a.jsonl", rows)
    }


def tiny(files, **changes):
    return EtfLora(**TINY | {"model": files["gpt2"], "data": files["data"]} | changes)


def test_the_quick_scenario(files, run_on_cuda):
    overrides = TINY | {"model": files["llama"], "data": files["data"], "repeats": 3, "top_layers": 1}
    results = run_on_cuda("etf-lora", overrides=overrides | {"targets": ["v_proj"], "capture_draws": 4})
    assert results.ok, (results.failures, results.claims)
    arms = results.overview["arms"].set_index("arm")
    assert list(arms.index) == ["untrained", "default", "frame", "less-training"]
    losses = arms["held_out_loss"]
    assert (losses.iloc[1:] < losses["untrained"]).all()
    assert arms["norm"]["frame"] == pytest.approx(arms["norm"]["default"], rel=1e-5)
    judged = results.claims.set_index("role")["measured"]
    assert judged["headline"].startswith(f"{losses['default'] - losses['frame']:+.4f} (95%")
    assert judged["control"].startswith(f"{losses['less-training'] - losses['default']:+.4f} (95%")
    assert judged["headline"].startswith(results.overview["payoff"]["measured_gain"][0])
    assert results.overview["capture"]["kind"].tolist() == ["gaussian", "frame"]


def test_an_arm_that_raises_loses_no_other_arm(files, monkeypatch):
    monkeypatch.setattr("hwbed.methods.etf_lora.study.training.initialize", lambda *_, **__: 1 / 0)
    settings = tiny(files, top_layers=1, arms=["frame", "default"])
    (cell,) = study.cells_of(settings)
    result = cell.work.run(Context())
    assert not result.checks["Every arm finished"] and "frame at 0.0003 failed" in result.warnings[-1]
    summary = summarize([Outcome({}, settings, cell, 0, result)])
    assert summary.tables["arms"]["arm"].tolist() == ["untrained", "default"]
    assert "no control" in summary.warnings[0]
    assert [each.keys["arm"] for each in summary.plotted] == ["default"]  # Sweeps plot each arm of the cell.


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.llama, tiny_models.bloom])
def test_lower_layers_run_once_and_change_nothing(make):
    config = make().config
    config.num_hidden_layers = 3
    model = type(make())(config).eval().requires_grad_(False)
    lowest, *_, top = shortcuts.blocks_of(model)
    calls = []
    next(lowest.children()).register_forward_hook(lambda *_: calls.append(1))
    weight = list(top.requires_grad_().parameters())[2]
    found, reusing = [], scoring.Scorer(2, frozen=shortcuts.FrozenOutputs(1))
    for scorer in (reusing, reusing, scoring.Scorer(2)):
        model.zero_grad()
        found.append((scorer.backward(model, EXAMPLES), weight.grad, len(calls)))
    assert [count for *_, count in found] == [2, 2, 4]
    torch.testing.assert_close(found[1][:2], found[2][:2], rtol=0, atol=0)


def test_a_trimmed_head_gives_the_softmax_over_its_tokens_and_spares_a_tied_embedding():
    model, (example, *_), kept = tiny_models.gpt2(), EXAMPLES, [2, 7, 40]
    expected = -model(torch.tensor([example.prompt])).logits[0, -1, kept].log_softmax(0)[1].item()
    loss = scoring.Scorer(1, kept).loss(shortcuts.trimmed(model, kept), [example])
    assert loss == pytest.approx(expected, rel=1e-5)


def test_the_full_scenario(files):
    overrides = {"model": files["gpt2"], "data": files["data"], "repeats": 1, "learning_rates": [1e-5, 1e-2]}
    results = hwbed.run("etf-lora-full", overrides=TINY | overrides | {"steps": 2, "micro_batch": 2})
    assert results.ok, (results.failures, results.claims)
    arms = results.overview["arms"].set_index("arm").drop("untrained")
    assert list(arms.index) == list(ARMS)
    assert (arms["learning_rate"] == 1e-2).all()
    assert arms["first_capture"].idxmax() == "lora-ga"
    assert arms["accuracy"].between(0, 1).all()
    assert arms["norm"]["frame-unit"] == pytest.approx(arms["norm"]["gaussian-unit"], rel=1e-4)
    assert any("at an end of `learning_rates`" in warning for warning in results.warnings)
    assert set(results.claims[results.claims["statement"].str.contains("beats")]["verdict"]) == {
        "inconclusive"
    }


def test_the_summary_copes_with_divergence_sweeps_and_lost_cells(files):
    settings = tiny(files, arms=["default", "frame"], optimizer="sgd", learning_rates=[0.1, 1e30])
    outcomes = [
        Outcome({"rank": 2}, settings, cell, 0, cell.work.run(Context())) for cell in study.cells_of(settings)
    ]
    assert [each.result.metrics["diverged"] for each in outcomes[1:]] == [False, True] * 2
    summary = study.STUDY.summarize([*outcomes, *(replace(each, swept={"rank": 3}) for each in outcomes)])
    assert list(summary.tables["arms"]["learning_rate"].dropna()) == [0.1] * 4
    assert list(summary.tables["rates"]["held_out_loss"].isna()) == [False, True] * 4
    assert summary.conclusion.endswith("the first of 2 swept settings.")
    assert summarize(outcomes[1:2]).conclusion.startswith("Held-out loss: default")
    assert "left out: default" in summarize(outcomes[2:3]).warnings[0]
    assert summarize(outcomes[:1]).conclusion.startswith("No arm finished")


def test_rates_are_chosen_on_tuning_records_and_gains_are_paired():
    columns = ["arm", "learning_rate", "repeat", "tuning_loss", "held_out_loss"]
    rows = [("frame", 1, n, 2, 3 + n + n / 100) for n in range(3)] + [("frame", 2, n, 4, 0) for n in range(3)]
    rows += [("gaussian", 2, n, 1, 3.5 + n) for n in range(3)]
    best = claims.at_best_rates(pd.DataFrame(rows, columns=columns).assign(diverged=False))
    np.testing.assert_allclose(lead(best, "held_out_loss", "gaussian", "frame"), [0.5, 0.49, 0.48])


def runs_with(**losses):
    """Seeds differ far more than arms do, so only paired differences can tell."""
    rows = [
        (arm.replace("_", "-"), repeat, repeat + loss * (1 + repeat / 50))
        for arm, loss in losses.items()
        for repeat in range(4)
    ]
    return pd.DataFrame(rows, columns=["arm", "repeat", "held_out_loss"])


@pytest.mark.parametrize(
    ("losses", "verdicts"),
    [
        ({"frame": -0.05, "less_training": 0.05}, ["holds", "holds"]),
        ({"frame": -0.01, "less_training": 0.05}, ["fails", "holds"]),
        ({"frame": -0.05, "less_training": -0.05}, ["inconclusive", "fails"]),
        ({"frame": -0.05}, ["inconclusive", "inconclusive"]),
    ],
)
def test_the_headline_needs_its_control_and_a_gain_that_matters(losses, verdicts):
    judged = list(claims.training_claims(runs_with(default=0, **losses), tuned=False, matters=0.03))
    assert [(each.role, each.verdict) for each in judged] == [
        *zip(("headline", "control"), verdicts, strict=True)
    ]


def test_one_learning_rate_sets_a_frame_only_against_its_own_norm():
    runs = runs_with(default=0, gaussian_unit=-1, frame_unit=-1.1)
    for tuned, count in ((False, 0), (True, 1)):
        headline, _, *details = claims.training_claims(runs, tuned=tuned, matters=0.03)
        assert "unit columns beats a Gaussian" in headline.statement
        assert ["unit columns beats peft's default" in each.statement for each in details] == [True] * count


def test_ordinary_records_are_not_cut_by_default(files, tmp_path):
    rows = [{"question": f"w{n}" + " w1" * 99, "answer": "w2 " * 150} for n in range(20)]
    settings = EtfLora(model=files["gpt2"], data=write(tmp_path / "long.jsonl", rows), steps=2)
    corpus = read_corpus(settings, tiny_models.tokenizer())
    assert {(len(each.prompt), len(each.answer)) for each in corpus.held_out} == {(100, 150)}
    cut = study.cells_of(settings.model_copy(update={"answer_tokens": 9}))[0].work.run(Context())
    assert "the end of 16 held-out records" in cut.warnings[0]


def test_only_records_that_are_too_long_for_the_model_are_refused(files, tmp_path):
    assert study.cells_of(tiny(files, answer_tokens=2000))
    rows = [{"question": f"w{n}", "answer": "w2 " * 1100} for n in range(20)]
    with pytest.raises(hwbed.InputError, match=r"needs 1,101 tokens at once.*at most 1,024"):
        study.cells_of(tiny(files, answer_tokens=2000, data=write(tmp_path / "long.jsonl", rows)))


def test_a_rank_that_cannot_fit_in_memory_is_refused(files):
    with pytest.raises(hwbed.InputError, match=r"rank: a cell would need at least 16,000\.0 GB"):
        hwbed.run("etf-lora", overrides={"model": files["gpt2"], "rank": 10**6})


def test_a_changed_start_fails_its_check():
    runs = pd.DataFrame({"arm": ["untrained", "frame"], "repeat": 0, "first_loss": [4, 4.01]})
    assert next(claims.same_start(runs, "float32")).verdict == "fails"


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.llama])
def test_the_loss_is_transformers_own_whatever_the_micro_batch(make):
    model, total = make(), 0
    for each in EXAMPLES:
        labels = torch.tensor([[-100] * len(each.prompt) + list(each.answer)])
        total += model(torch.tensor([each.prompt + each.answer]), labels=labels).loss * len(each.answer) / 6
    total.backward()
    weight = model.get_input_embeddings().weight
    expected = weight.grad
    for at_once in (2, 3):
        model.zero_grad()
        assert scoring.Scorer(at_once).backward(model, EXAMPLES).item() == pytest.approx(
            total.item(), rel=1e-5
        )
        torch.testing.assert_close(weight.grad, expected, atol=1e-5, rtol=1e-4)


def test_accuracy_agrees_with_generate():
    model, tokenizer, examples = tiny_models.llama(eos_token_id=None), tiny_models.tokenizer(), []
    for wrong, each in zip((0, 1, 0), EXAMPLES, strict=True):
        last = model.generate(torch.tensor([each.prompt]), max_new_tokens=3, pad_token_id=0)[0, -1].item()
        examples.append(replace(each, number=last - 2 + wrong))  # Token n + 2 is the word wn.
    assert scoring.accuracy(model, tokenizer, examples, 3, 2) == pytest.approx(2 / 3)


def test_the_surveys_shortcuts_match_the_plain_measures():
    gradient, frame = (
        torch.randn(7, 20, generator=torch.Generator().manual_seed(0)),
        build_frame(3, 20, steps=0),
    )
    rng = np.random.default_rng(1)
    plain = [gradient_capture(gradient, shuffled(frame.matrix, rng)) for _ in range(53)]
    np.testing.assert_allclose(_captures(gradient, frame, 3, 53, np.random.default_rng(1)), plain, rtol=1e-4)
    top = np.linalg.svd(gradient.numpy())[2][:3]
    assert _best_capture(gradient, 3) == pytest.approx(gradient_capture(gradient, top), rel=1e-4)


def test_a_frozen_a_stays_and_the_steps_repeat(files):
    settings = tiny(files, train_a=False, schedule="cosine")
    trainer = Trainer(settings, ARMS["frame"], 0.1, EXAMPLES, Context())
    start, losses = trainer.norms(), []
    for _ in range(3):
        losses.append(trainer.backward(EXAMPLES))
        trainer.update()
    assert torch.equal(trainer.norms(), start)
    assert losses[2] < losses[0]


def test_lora_ga_starts_the_same_whatever_the_micro_batch(files):
    whole, split = (
        Trainer(tiny(files, micro_batch=size), ARMS["lora-ga"], 1, EXAMPLES, Context()) for size in (8, 1)
    )
    for one, other in zip(whole.b.values(), split.b.values(), strict=True):
        assert one.norm().item() == pytest.approx(other.norm().item(), rel=1e-3)


def test_a_finished_model_is_freed_without_the_garbage_collector(files):
    trainer = Trainer(tiny(files), ARMS["default"], 1, EXAMPLES, Context())
    gc.disable()
    try:
        held = weakref.ref(trainer)
        del trainer
        assert held() is None
    finally:
        gc.enable()


def test_held_out_records_are_never_trained_on(files, tmp_path):
    settings = tiny(files, held_out_data=files["data"], learning_rates=[1, 2])
    corpus = read_corpus(settings, tiny_models.tokenizer())
    assert [each.prompt[0] for each in corpus.held_out] == [2, 3, 4]
    assert (len(corpus.training), len({*corpus.training, *corpus.tuning, *corpus.held_out})) == (14, 20)
    first_pass = [each for batch in corpus.batches(8, 2, np.random.default_rng(0))[:7] for each in batch]
    assert set(first_pass) == set(corpus.training)
    (tmp_path / "prose.txt").write_text("\n\n".join(f"w{n} w1 w2 w3 w4 w5" for n in range(5)))
    prose = read_corpus(tiny(files, data=str(tmp_path / "prose.txt")), tiny_models.tokenizer())
    assert [each.answer for each in prose.training] == [(3, 4, 5, 6)] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arms": ["frames"]}, "Did you mean 'frame'"),
        ({"targets": ["q_proj"]}, "no linear layer 'q_proj'"),
        ({"top_layers": 0}, "top_layers"),
        ({"held_out": 20}, "too few distinct records"),
        ({"answer_tokens": 2000, "accuracy": True}, "reads at most 1,024"),
        ({"arms": ["lora-ga"], "rank": 17}, "rank of at most 16"),
        ({"learning_rates": [float("nan")]}, "learning_rates"),
        ({"data": [{"question": "w1"}]}, "has no answer"),
        ({"data": [{"text": f"w{n}"} for n in range(9)]}, "too few tokens"),
        ({"data": [{"text": f"w{n} w1"} for n in range(9)], "accuracy": True}, "no number as its answer"),
        ({"accuracy": True, "answer_tokens": 1}, "cuts the final number off"),
    ],
)
def test_bad_input_stops_the_run_before_any_cell(files, tmp_path, changes, message):
    if "data" in changes:
        changes = changes | {"data": write(tmp_path / "bad.jsonl", changes["data"])}
    overrides = TINY | {"model": files["gpt2"], "data": files["data"]} | changes
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("etf-lora", overrides=overrides, progress=lambda *_: pytest.fail("a cell started"))


def test_the_study_imports_without_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; import hwbed.methods.etf_lora.study"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
