"""The `fatigue-index` study: its statistics, its sampler, and both scenarios at a tiny size."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from scipy import stats

import hwbed
from hwbed import emu
from hwbed.core import bootstrap
from hwbed.core.study import Cell, Context, Outcome, Result
from hwbed.methods.fatigue import Preset, study
from hwbed.methods.fatigue.quality import answer_f1
from hwbed.methods.fatigue.study import figures, prompts
from hwbed.methods.fatigue.study.replies import Nucleus
from hwbed.methods.fatigue.study.settings import Decoding, Fatigue
from hwbed.methods.fatigue.study.summary import summarize
from hwbed.methods.shared.experiment.points import over_points
from hwbed.methods.shared.language.records import Record


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("fatigue"), np.random.default_rng(0)
    tiny_models.llama(num_hidden_layers=1, max_position_embeddings=128).save_pretrained(folder / "model")
    tiny_models.tokenizer().save_pretrained(folder / "model")

    def words(count):
        return " ".join(rng.choice(tiny_models.WORDS, count))

    (folder / "text.txt").write_text(words(600))
    rows = [{"question": words(2 + n % 4), "context": words(6), "answer": words(1)} for n in range(24)]
    pd.DataFrame(rows).to_csv(folder / "questions.csv", index=False)
    pd.DataFrame(rows)[["question"]].to_csv(folder / "bare.csv", index=False)
    return {
        "model": folder / "model",
        "questions": folder / "questions.csv",
        "text": folder / "text.txt",
        "repeats": 1,
        "prompts": 6,
        "new_tokens": 9,
        "calibration_windows": 6,
        "context": {"filler_tokens": [4, 12], "prompts": 3, "new_tokens": 5},
        "overhead": {"batch_sizes": [2], "rounds": 2, "prompt_tokens": 4, "decode_steps": 3},
        "hardware": {"check": False, "gpus": ["h200-sxm"]},
    }


@pytest.fixture(autouse=True)
def nothing_to_compile(monkeypatch):
    monkeypatch.setattr(emu, "quantize_model", partial(emu.quantize_model, backend="numpy"))


def test_statistics_equal_scipys_on_each_resample():
    rng = np.random.default_rng(0)
    score, other = rng.integers(6, size=(2, 40))  # with many ties
    bad, questions = rng.random(40) < 0.4, np.arange(40) % 20
    weights = bootstrap.resamples(questions)[:4]
    assert (
        (weights[0] == 1).all()
        and (weights[:, :20] == weights[:, 20:]).all()
        and (weights.sum(1) == 40).all()
    )
    found = bootstrap.auroc(score, bad, weights), bootstrap.spearman(score, other, weights)
    for times, area, rho in zip(weights.astype(int), *found, strict=True):
        x, y, label = (np.repeat(each, times) for each in (score, other, bad))
        assert area == pytest.approx(
            stats.mannwhitneyu(x[label], x[~label]).statistic / label.sum() / (~label).sum()
        )
        assert rho == pytest.approx(stats.spearmanr(x, y).statistic)
    values = rng.normal(size=400)
    interval = bootstrap.Estimate.of(bootstrap.mean(values, bootstrap.resamples(np.arange(400))))
    assert interval[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=0.015)


def test_an_estimate_is_judged_as_any_other_evidence():
    def verdict(estimate, count):
        return bootstrap.Estimate(*estimate).above("", 0, "+.1f", count).verdict

    assert [verdict(each, 10) for each in ((2, 1, 3), (0, -1, 1), (-2, -3, -1))] == [
        "holds",
        "inconclusive",
        "fails",
    ]
    assert verdict((2, 1, 3), 9) == verdict((0, 0, 0), 60) == "inconclusive"  # The arms never differed.


def test_the_sampler_draws_from_transformers_nucleus():
    scores, draws = torch.tensor([[1.0, 0.2, -torch.inf, 2.0, 0.6, -0.5]]), 2000
    expected = transformers.TopPLogitsWarper(0.8)(None, scores / 1.3).softmax(-1)[0].double().numpy()
    chosen = Nucleus(Decoding(temperature=1.3, top_p=0.8), range(draws))(None, scores.expand(draws, -1))
    counts = chosen.isfinite().sum(0).numpy()
    assert counts.sum() == draws and ((counts > 0) == (expected > 0)).all() and (expected == 0).sum() == 3
    assert stats.chisquare(counts[counts > 0], draws * expected[counts > 0] / expected.sum()).pvalue > 0.01


def test_prompts_and_answers():
    record = Record("", "It rained. Ada came in 1843. Then it froze.", "When?", "1843")
    tokenizer = tiny_models.tokenizer()
    passages = [
        prompts.buried(record, [2, 3, 4, 5], place, tokenizer) for place in ("front", "middle", "end")
    ]
    fact = "Ada came in 1843."
    assert passages == [f"{fact}\nw0 w1 w2 w3", f"w0 w1\n{fact}\nw2 w3", f"w0 w1 w2 w3\n{fact}"]
    assert answer_f1("\nIn the year 1843.\nQuestion: 1843", "1843") == pytest.approx(0.5)
    assert sorted(n for repeat in range(3) for n in prompts.drawn(12, 4, Context(repeat=repeat))) == list(
        range(12)
    )
    invented = prompts.invented_questions()
    assert len({each.question for each in invented}) == len(invented) >= 3 * 3045
    assert all(each.answer in each.text for each in invented)


def planted(part, decoding, drift, bad, late_entropy=4.0, **labels):
    """Forty replies whose early entropy says nothing, and whose drift is as given."""
    rows = np.arange(40)
    signals = pd.DataFrame(
        {"row": rows, "step": 2, "attention_mean": 0.01, "attention_sum": 0.5, "drift": drift}
    )
    replies = pd.DataFrame(
        {"row": rows, "question": rows, "repetition": bad * 0.9, "token_repetition": bad * 0.9}
    )
    late = signals.assign(step=118, entropy=late_entropy)
    tables = {
        "signals": pd.concat([signals.assign(entropy=4.0), late]).assign(looping=0.0),
        "replies": replies.assign(answer_f1=np.nan),
    }
    cell = Cell(None, dict.fromkeys(study._LABELS) | {"part": part, "decoding": decoding} | labels)
    return Outcome({}, Fatigue(), cell, 0, Result({}, tables))


def test_verdicts_follow_planted_effects_and_absent_cells(monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *given: [])
    name, bad = Decoding().name, np.arange(40) % 2
    outcomes = [
        planted("detection", name, 4 + 8 * bad, bad),
        planted("precision", name, 6 + 8 * bad, bad, format="nvfp4"),
        planted("precision", name, 2 + 8 * bad, bad, format="mixfp4"),
        planted("context", name, 9, bad, filler_tokens=1024, position="middle"),
        planted("context", name, 5, bad, filler_tokens=1024, position="end"),
    ]
    summary = summarize(outcomes)
    claims = {each.statement: (each.verdict, each.measured.split()[0]) for each in summary.claims}
    higher = "The published index is higher with"
    assert claims[f"{higher} nvfp4 weights (emulated) against float32"] == ("holds", "+0.025")
    assert claims[f"{higher} mixfp4 weights (emulated) against float32"] == ("fails", "-0.025")
    assert claims[f"{higher} evidence in the middle against the end"] == ("holds", "+0.050")
    assert summary.tables["detection"].query("score == 'drift alone'").value.tolist() == [1, 1, 1]
    assert "nothing to detect" in summarize(outcomes[1:2]).conclusion
    swept = over_points(summarize, [replace(outcomes[0], swept={"severe": value}) for value in (0.4, 0.5)])
    assert "the first of 2" in swept.conclusion and set(swept.tables["alerts"].severe) == {0.4, 0.5}


@pytest.mark.parametrize(
    ("drift", "seen", "late", "verdict", "words"),
    [
        (8, 20, 3.9, "holds", "spots repetitive replies better"),
        (0, 40, 2.0, "inconclusive", "cannot tell"),  # The two scores never differ.
        (0, 40, 3.9, "fails", "does not spot"),  # The penalty is 0 inside its band.
        (8, 0, 3.9, "inconclusive", "cannot tell"),  # The control is not detected.
    ],
)
def test_the_headline_is_against_entropy_alone(monkeypatch, drift, seen, late, verdict, words):
    monkeypatch.setattr(figures, "charts", lambda *given: [])
    bad = np.arange(40) % 2
    entropy = np.where(bad & (np.arange(40) < seen), late, 4.0)
    summary = summarize([planted("detection", "greedy", 4 + drift * bad, bad, entropy)])
    headline, control = summary.claims[:2]
    assert (headline.role, headline.verdict, control.role) == ("headline", verdict, "control")
    assert words in summary.headline


def test_the_quick_scenario(tiny, tmp_path, run_on_cuda):
    decodings = [{}, {"temperature": 0}]
    changes = {"repeats": 2, "new_tokens": 15, "severe": 0.05, "decodings": decodings, "formats": ["nvfp4"]}
    results = run_on_cuda("fatigue-index", overrides=tiny | changes, out=tmp_path)
    assert results.ok, results.failures
    checks = results.claims.query("kind == 'check'").statement
    assert checks.str.contains("changes no token").any() and checks.str.contains("full pass").any()
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    assert results.claims["statement"][0] in results.conclusion  # It gives the hardware view its gain.
    assert {"detection", "index_over_time", "stress"} <= {chart.name for chart in results.charts}
    assert Preset.load(tmp_path / "preset.json").attention == "sum"

    human = results.overview["alerts"].query("source == 'human text'").set_index("preset").probes_on_alert
    assert human["default"] == 0 and "default alert is on for 0% of probes" in results.conclusion
    assert "too few rounds for an interval" in results.conclusion

    replies = results.tables["replies"]
    plain, rounded = (
        replies.query(f"part == '{part}' and repeat == 0")[:6] for part in ("detection", "precision")
    )
    assert (
        plain.question.tolist() == rounded.question.tolist() and plain.text.tolist() != rounded.text.tolist()
    )
    lengths = replies.query("part == 'context'").groupby(["filler_tokens", "position"]).prompt_tokens.mean()
    assert (lengths[12] - lengths[4, "middle"]).tolist() == pytest.approx([8, 8, 8])
    assert len(results.overview["stress"]) == 4 and results.overview["overhead"].rounds.tolist() == [2, 2]


def test_the_full_scenario_keeps_its_other_arms_when_one_fails(tiny, monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *given: [])
    monkeypatch.setattr(Nucleus, "__call__", lambda *given: 1 / 0)
    context = {"filler_tokens": [4], "prompts": 2, "new_tokens": 5}
    changes = {
        "batch_size": 4,
        "formats": ["mixfp4"],
        "decodings": [{"temperature": 0}, {}],
        "context": context,
    }
    results = hwbed.run("fatigue-index-full", overrides=tiny | changes)
    assert len(results.failures) == 1 and "ZeroDivisionError" in str(results.failures[0])
    assert results.claims["role"][0] == "headline" and len(results.overview["stress"]) == 3
    signals = results.tables["signals"].query("part == 'detection'")
    assert signals.groupby("row").step.agg(tuple).tolist() == [(2, 4, 6, 8)] * 6


def test_the_hardware_steps_can_be_repeated(tiny):
    steps = study.jobs_of(Fatigue(model=tiny["model"], prompts=3, new_tokens=8), Context()).steps
    probed, watched = (step.build(3).run for step in steps[:2])
    entropies, tokens = watched()
    assert watched() == (entropies, tokens)
    assert probed()[0][:, 2] == pytest.approx(entropies, rel=1e-5)
    assert sum(step.method for step in steps[:3]) == sum(step.baseline for step in steps[:3]) == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": 25}, "prompts: there are only 24 questions"),
        ({"new_tokens": 125}, "new_tokens: this needs"),
        ({"context": {"filler_tokens": [100], "prompts": 3}}, "context.filler_tokens: this needs"),
        ({"calibration_windows": 2}, "calibration_windows: calibration needs 5 windows"),
        ({"decodings": [{"temperature": 0}, {"temperature": 0}]}, "greedy is listed twice"),
        ({"formats": ["nf4"]}, "nf4"),
        ({"questions": "bare.csv"}, "has no evidence"),
        ({"text": "bare.csv"}, "has no text"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tiny, changes, message, monkeypatch):
    monkeypatch.chdir(tiny["model"].parent)
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("fatigue-index", overrides=tiny | changes)
