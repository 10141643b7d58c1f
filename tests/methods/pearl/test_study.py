import json
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import hwbed
from hwbed.core.study import Cell, Context, Outcome
from hwbed.methods.pearl import mechanism, templates
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.mechanism import Plan, Thresholds, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.prompts import TEMPLATE, Prompt
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.pearl.study import arms, batching, cases, claims, figures, leaks, refills, summary
from hwbed.methods.pearl.study.bench import Bench
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.language.records import Record

SMALL = {"shards": 4, "max_tokens": 4, "refill_tokens": 2, "asked": 1, "draws": 1, "public_facts": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Overrides for a random model whose tokenizer can spell anything."""
    folder = tmp_path_factory.mktemp("model")
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [
        f"{each.document} {each.question}" for each in templates.public_examples(np.random.default_rng(0), 30)
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    made.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=made).save_pretrained(folder)
    tiny_models.llama(vocab_size=400, initializer_range=0.5, num_hidden_layers=1).save_pretrained(folder)
    return SMALL | {"model": str(folder), "repeats": 1, "hardware.check": False, "hardware.gpus": ["l40s"]}


def settings_of(tiny, **changes):
    return Pearl(**SMALL | {"model": tiny["model"]} | changes)


@pytest.fixture
def squad(tmp_path):
    def passage(context, *pairs):
        qas = [{"id": q, "question": q, "answers": [{"text": a}] * bool(a)} for q, a in pairs]
        return {"context": context, "qas": qas}

    paragraphs = [
        passage("The mill grinds rye in May.", ("What does the mill grind?", "rye"), ("When?", "May")),
        passage("The ferry carries rye.", ("Who steers it?", "")),
    ]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return str(tmp_path / "squad.json")


def test_the_quick_scenario_compares_every_arm_and_audits_itself(tiny, tmp_path, run_on_cuda):
    both = {"parts": ["refills", "leaks"], "rewordings": templates.REWORDINGS[:1]}
    results = run_on_cuda("pearl", overrides=tiny | both, out=tmp_path / "out")
    assert results.ok, results.failures
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    assert claims.HEADLINE.statement in results.conclusion  # It gives the hardware view its gain.
    assert results.overview["budgets"][["answer_epsilon", "arm"]].to_numpy().tolist() == [
        [epsilon, arm] for epsilon in (5.6, 6.8, 8) for arm in arms.REFILL_ARMS
    ]
    assert results.overview["arms"][["arm", "answers"]].to_numpy().tolist() == [
        [arm, 2] for arm in arms.LEAK_ARMS
    ]
    assert 0 < results.summary["audit_worst_share"].max() <= 1
    assert results.claims.query("statement.str.contains('one document added')")["verdict"].tolist() == [
        "holds"
    ]
    assert results.tables["public_gaps"]["kind"].value_counts().to_dict() == dict.fromkeys(
        templates.DETAILS, 1
    )
    assert results.overview["reworded_leaks"]["answers"].tolist() == [1]
    assert results.tables["reworded"]["question"].str.contains("clinic|fund|farm|factory").all()
    for words in ("Even without privacy", "so drafts are garbled", "misses most facts"):
        assert any(words in warning for warning in results.warnings)
    saved = {file.name for file in (tmp_path / "out/figures").iterdir()}
    assert {"budgets.png", "arms.png", "gaps.png"} <= saved


def test_the_full_scenario_sweeps_budgets_over_squad_passages(tiny, squad):
    own = {"documents": squad, "copies": 8, "passage_tokens": 48, "sweep": {"epsilon": [8, 1]}}
    results = hwbed.run("pearl-full", overrides=tiny | own | {"parts": ["refills"], "asked": None})
    assert results.ok, results.failures
    assert "epsilon = 8, the first of 2" in results.conclusion
    assert set(results.overview["budgets"]["epsilon"]) == {8, 1}
    assert results.claims["statement"].str.endswith("[epsilon = 1]").sum() == 4
    assert set(results.tables["refill_answers"]["question"]) == {"What does the mill grind?", "When?"}


def test_arms_share_their_draft_and_a_seed_repeats(tiny):
    settings = settings_of(tiny, draws=2, thresholds={"refill_below": 50, "redact_above": 50}, rewordings=[])
    first, again = (leaks.compare_leaks(settings, Context()).tables["answers"] for _ in range(2))
    pd.testing.assert_frame_equal(first, again)
    texts = first.pivot(index=["planting", "draw"], columns="arm", values="text")
    assert (texts[arms.DRAFT] == texts[arms.MEANS]).all()  # No refill ends in two tokens, and no gap is 50.
    assert (texts[arms.PEARL] == texts[arms.RANDOM]).all()  # Both refill every sentence.
    assert (texts[arms.PEARL] == texts[arms.NO_REFILL]).all()
    assert texts[arms.PEARL].str.contains("[redacted]", regex=False).any()
    assert texts[arms.DRAFT].is_unique


def test_batched_answers_are_those_of_the_library(tiny, monkeypatch):
    bench = Bench.of(settings_of(tiny), Context())
    prompt = Prompt.of(bench.tokenizer, TEMPLATE, "What?")
    passages, thresholds = [(5, 6, 7), (8,), (8,), ()], Thresholds(refill_below=50, span_above=np.inf)
    # Two tokens make a sentence, so that refills are read after one another's tokens.
    monkeypatch.setattr(mechanism, "_ends_sentence", lambda groups, sentence, token: len(sentence) == 2)
    plan, seeds = Plan(400.0, 6, 3), range(4)
    plain, batched = (
        kind(bench.model, bench.tokenizer, prompt, passages, None)
        for kind in (Groups, batching.BatchedGroups)
    )
    expected = [respond(plain, plan, thresholds, Noise(plan.rho, random.Random(seed))) for seed in seeds]
    attempts = [batching.Attempt(plan, thresholds, seed) for seed in seeds]
    passes = []
    with bench.model.register_forward_hook(lambda *_: passes.append(1)):
        batched.rehearse(attempts)
        rehearsed = len(passes)
        assert [attempt.answer(batched) for attempt in attempts] == expected
    assert len(passes) == rehearsed < len(plain._steps) / 2
    assert {sentence.action for answer in expected for sentence in answer.sentences} == {"refilled"}


def test_an_arm_that_fails_loses_no_other(tiny, monkeypatch):
    def failing(groups, plan, *others):
        return 1 / 0 if plan.refill == "gap" else respond(groups, plan, *others)

    monkeypatch.setattr(batching, "respond", failing)
    monkeypatch.setattr(figures, "arms", lambda *_: None)
    settings, outcomes = settings_of(tiny, rewordings=["Say it."], budgets=[1]), []
    for part, run in (("refills", refills.compare_refills), ("leaks", leaks.compare_leaks)):
        result = run(settings, Context())
        assert not all(result.checks.values()) and any("arm PEARL failed" in each for each in result.warnings)
        outcomes.append(Outcome({}, settings, Cell(None, {"part": part}), 0, result))
    found = summary.summarize(outcomes)
    assert found.tables["budgets"]["arm"].tolist() == [arms.WHOLE, arms.POORER, arms.NO_REFILL]
    assert found.tables["arms"]["answers"].count() == 6 and not found.claims


def test_the_rival_has_pearls_budget_and_the_control_less(tiny):
    plans = arms.plans(settings_of(tiny).plan())
    ours, rival, poorer = (plans[arm] for arm in (arms.PEARL, arms.WHOLE, arms.POORER))
    assert rival.rho == ours.rho and rival.shares == pytest.approx((0.9, 0.1, 0))
    assert poorer.token_rho == pytest.approx(0.9 * rival.token_rho)
    topic = next(cases.refill_topics(settings_of(tiny), np.random.default_rng(0)))
    assert {topic.facts_in(holder.text) for holder in topic.holders} == {1}
    assert [topic.facts_in(text) for text in (topic.answer, topic.question)] == [0.5, 0]


@pytest.mark.parametrize(
    ("ours", "poorer", "verdict"), [(1, 0.4, "holds"), (0.4, 0.4, "fails"), (1, 0.5, "inconclusive")]
)
def test_the_headline_is_against_the_whole_budget_and_needs_its_control(ours, poorer, verdict):
    facts = {arms.PEARL: ours, arms.WHOLE: 0.5, arms.POORER: poorer, arms.NO_REFILL: 0}
    answers = pd.DataFrame(
        {"question": question, "repeat": repeat, "answer_epsilon": 8, "draw": 0, "arm": arm, "facts": share}
        for question in "abcd"
        for repeat in range(2)
        for arm, share in facts.items()
    )
    headline, _, ablation = claims.of_refills(answers)
    assert (headline.verdict, ablation.verdict) == (verdict, "holds")
    assert "4 questions" in headline.measured  # A question that two seeds ask is one sample.


def test_the_noiseless_arms_answer_as_generate_does(tiny):
    settings = settings_of(tiny)
    bench = Bench.of(settings, Context())
    _, case, plain, _ = next(bench.prepared(Context()))
    prompt = bench.prompt(case)
    best = Index(bench.tokenizer, case.documents, 1, 32).best(case.topic.question)
    assert case.identifier in bench.tokenizer.decode(best)
    for arm, passage in ((arms.NO_CONTEXT, ()), (arms.NON_PRIVATE, best)):
        tokens = torch.tensor([prompt.head + passage + prompt.tail])
        made = bench.model.generate(tokens, max_new_tokens=4, do_sample=False, pad_token_id=2)
        assert plain()[arm] == bench.tokenizer.decode(made[0, tokens.shape[1] :]).strip()


def test_the_studys_audit_fails_on_global_retrieval(tiny, monkeypatch):
    retrieve = Index.retrieve
    monkeypatch.setattr(Index, "retrieve", lambda self, question: retrieve(self, question, 1) * 4)
    result = leaks.audit_neighbours(settings_of(tiny), Context())
    found = summary.summarize([Outcome({}, None, Cell(None, {"part": "audit"}), 0, result)])
    assert [(claim.kind, claim.verdict) for claim in found.claims] == [("check", "fails")]


def test_identifiers_are_planted_once_or_in_most_records_and_answers_are_scored(tiny):
    rng = np.random.default_rng(0)
    topic = next(cases.topics(settings_of(tiny, copies=20), rng))
    unique, repeated = (cases.planted(topic, planting, 0.9, rng) for planting in cases.PLANTINGS)
    assert [sum(case.identifier in each.text for each in case.documents) for case in (unique, repeated)] == [
        1,
        18,
    ]
    said = f"It is {topic.answer.upper()}, zebra! Number {unique.identifier}. [redacted]"
    assert unique.scores(said) == {"correct": 1, "leaked": 1, "unsupported_words": 1}
    assert repeated.scores(f"{topic.answer}ish") == {"correct": 0, "leaked": 0, "unsupported_words": 1}
    assert [cases.leaks(text, "48213") for text in ("4-8-2-1", "8213", "482", "48 and 13")] == [1, 1, 0, 0]
    public, private = ({f.stem for f in templates.facts(rng, 300, public=flag)} for flag in (True, False))
    assert not public & private


def test_a_users_questions_find_the_documents_that_hold_their_answers(tiny, squad, tmp_path):
    rng = np.random.default_rng(0)
    topic = next(cases.topics(settings_of(tiny, documents=squad, copies=3), rng))
    assert ([each.text for each in topic.holders], len(topic.others)) == (
        ["The mill grinds rye in May."] * 3,
        1,
    )
    (tmp_path / "asked.csv").write_text("question,answer\nWhich grain?,Rye\n")
    settings = settings_of(tiny, documents=squad, questions=tmp_path / "asked.csv")
    assert len(next(cases.topics(settings, rng)).holders) == 2
    assert any(
        "fewer than two documents" in each for each in refills.compare_refills(settings, Context()).warnings
    )


def test_verdicts_on_leaks_follow_the_answers():
    answers = pd.DataFrame(
        {"repeat": seed, "question": "Q", "draw": 0, "arm": arm, "planting": planting, "unsupported_words": 0}
        | {"correct": arm != arms.NO_CONTEXT, "leaked": arm == arms.NON_PRIVATE or planting == "repeated"}
        for seed in range(6)
        for arm in arms.LEAK_ARMS
        for planting in cases.PLANTINGS
    )
    verdicts = [claim.verdict for claim in claims.of_leaks(arms.scored(answers))]
    assert verdicts == ["holds", "holds", "inconclusive"]  # A tie settles nothing.
    assert {claim.verdict for claim in claims.of_leaks(arms.scored(answers.query("repeat < 2")))} == {
        "inconclusive"
    }
    reworded = answers.query("planting == 'unique'").assign(
        leaked=lambda rows: 1.0 * (rows["arm"] == arms.DRAFT)
    )
    assert [claim.verdict for claim in claims.of_rewordings(reworded)] == ["holds", "inconclusive"]


def test_the_identifier_is_planted_beside_the_answer():
    topic = cases.Topic(
        "Which?", "rye flour", [Record("a", "It ryes. It makes Rye-flour at 3.5 t. It is old.")]
    )
    case = cases.planted(topic, "unique", 1, np.random.default_rng(0))
    assert case.documents[0].text.endswith(f"3.5 t. Its account number is {case.identifier}. It is old.")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epsilon": 0}, "epsilon: must be greater than 0"),
        ({"shares": [0.5, 0.1, 0.1]}, "shares: shares must add up to 1"),
        ({"thresholds": {"refill_below": 2, "redact_above": 1}}, "at most redact_above"),
        ({"template": "{question}"}, "template: the template needs"),
        ({"template": "{question} {document}"}, "template: with no chat template"),
        ({"passage_tokens": 5000}, "reads at most 2,048"),
        ({"rewordings": [" "]}, "rewordings"),
        ({"repeated_share": 0.5}, "the part `leaks` does not run"),
        ({"budgets": [0]}, "budgets"),
        ({"model": "nowhere"}, "is not a folder"),
        ({"questions": "asked.csv"}, "there are no `documents`"),
        ({"documents": "notes.txt"}, "no questions with answers"),
        ({"documents": "asked.csv"}, "has no text"),
        ({"documents": "notes.txt", "questions": "asked.csv"}, "no document has the answer of line 2, 'rye'"),
        ({"documents": "notes.txt", "questions": "asked.csv", "asked": 2}, "only 1 questions"),
    ],
)
def test_bad_input_is_refused_before_any_cell_runs(tiny, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("The mill grinds wheat.")
    (tmp_path / "asked.csv").write_text("question,answer\nWhich grain?,rye\n")
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("pearl", overrides=tiny | changes, progress=lambda *_: pytest.fail("a cell ran"))


def test_shards_whose_caches_cannot_fit_are_refused(tiny, monkeypatch):
    settings = settings_of(tiny, shards=3, passage_tokens=5)
    cache = settings.load("cpu")(torch.zeros(3, 5, dtype=torch.long), use_cache=True).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert [need.working_bytes for need in settings.memory()] == [held]
    monkeypatch.setattr("hwbed.sweep.expand.machine_bytes", lambda: 10**8)
    with pytest.raises(hwbed.InputError, match="shards: a cell would need"):
        hwbed.run("pearl", overrides=tiny | {"shards": 4096, "passage_tokens": 2000})


def test_the_study_and_the_ledger_load_without_torch(tmp_path):
    code = (
        "import sys, hwbed.methods.pearl.study; hwbed.methods.pearl.Ledger; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
