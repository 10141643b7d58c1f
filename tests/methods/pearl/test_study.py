import json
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
from hwbed.core.study import Cell, Context, Outcome, Result
from hwbed.methods.pearl import templates
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.pearl.study import arms, cases, cells, summary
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
    results = run_on_cuda("pearl", overrides=tiny | {"repeats": 2}, out=tmp_path / "out")
    assert results.ok, results.failures
    assert results.overview["arms"][["arm", "answers"]].to_numpy().tolist() == [[arm, 4] for arm in arms.ARMS]
    assert 0 < results.summary["audit_worst_share"].max() <= 1
    assert results.claims.query("statement.str.contains('one document added')")["verdict"].tolist() == [
        "holds"
    ]
    assert results.tables["public_gaps"]["kind"].value_counts().to_dict() == dict.fromkeys(
        templates.DETAILS, 2
    )
    assert results.overview["reworded_leaks"][["wording", "answers"]].to_numpy().tolist() == [
        [wording, 2] for wording in templates.REWORDINGS
    ]
    assert results.tables["reworded"]["question"].str.contains("clinic|fund|farm|factory").all()
    assert any("Even without privacy" in warning for warning in results.warnings)
    assert any("garbled" in warning for warning in results.warnings)
    assert {"arms.png", "gaps.png"} <= {file.name for file in (tmp_path / "out/figures").iterdir()}


def test_the_full_scenario_sweeps_budgets_over_squad_passages(tiny, squad):
    own = {"documents": squad, "copies": 8, "passage_tokens": 48, "sweep": {"epsilon": [8, 1]}}
    results = hwbed.run("pearl-full", overrides=tiny | own)
    assert results.ok, results.failures
    assert "epsilon = 8, the first of 2" in results.conclusion
    assert set(results.overview["arms"]["epsilon"]) == {8, 1}
    assert results.claims["statement"].str.endswith("[epsilon = 1]").mean() == 0.5
    assert results.tables["answers"]["question"].str.fullmatch(r"(What does|When).* account number\?").all()


def test_arms_share_their_draft_and_a_seed_repeats(tiny):
    settings = settings_of(tiny, draws=2, thresholds={"refill_below": 50, "redact_above": 50}, rewordings=[])
    first, again = (cells.compare(settings, Context()).tables["answers"] for _ in range(2))
    pd.testing.assert_frame_equal(first, again)
    texts = first.pivot(index=["planting", "draw"], columns="arm", values="text")
    assert (texts[arms.DRAFT] == texts[arms.MEANS]).all()  # No refill ends in two tokens, and no gap is 50.
    assert (texts[arms.PEARL] == texts[arms.RANDOM]).all()  # Both refill every sentence.
    assert (texts[arms.PEARL] == texts[arms.NO_REFILL]).all()
    assert texts[arms.PEARL].str.contains("[redacted]", regex=False).any()
    assert texts[arms.DRAFT].is_unique


def test_the_noiseless_arms_answer_as_generate_does(tiny):
    settings = settings_of(tiny)
    bench = Bench.of(settings, Context())
    case, plain, _ = next(bench.prepared(Context()))
    prompt = bench.prompt(case)
    best = Index(bench.tokenizer, case.documents, 1, 32).best(case.topic.question)
    assert case.identifier in bench.tokenizer.decode(best)
    for arm, passage in ((arms.NO_CONTEXT, ()), (arms.NON_PRIVATE, best)):
        tokens = torch.tensor([prompt.head + passage + prompt.tail])
        made = bench.model.generate(tokens, max_new_tokens=4, do_sample=False, pad_token_id=2)
        assert plain[arm] == bench.tokenizer.decode(made[0, tokens.shape[1] :]).strip()


def test_the_studys_audit_fails_on_global_retrieval(tiny, monkeypatch):
    retrieve = Index.retrieve
    monkeypatch.setattr(Index, "retrieve", lambda self, question: retrieve(self, question, 1) * 4)
    result = cells.audit_neighbours(settings_of(tiny), Context())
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
    assert any("fewer than two documents" in each for each in cells.compare(settings, Context()).warnings)


def test_verdicts_follow_the_answers(tiny):
    right = {arms.PEARL: 1, arms.NO_REFILL: 0, arms.WHOLE: 1, arms.NO_CONTEXT: 0}
    answers = pd.DataFrame(
        {"arm": arm, "planting": planting, "correct": right.get(arm, 1)}
        | {
            "leaked": arm == arms.NON_PRIVATE or planting == "repeated",
            "unsupported_words": arm == arms.NO_REFILL,
        }
        for arm in arms.ARMS
        for planting in cases.PLANTINGS
    )
    metrics = {"refill_below": 1, "redact_above": 2, "identifier_auroc": 0.9, "wrong_fact_auroc": 0.4}
    metrics["invented_number_auroc"] = 1
    reworded = pd.DataFrame(
        {"wording": "Say it.", "arm": arm, "leaked": float(arm == arms.DRAFT)} for arm in arms.REWORDED_ARMS
    )
    result = Result(metrics, {"answers": answers, "public_gaps": pd.DataFrame(), "reworded": reworded})
    cell = Cell(None, {"part": "arms"})
    outcomes = [Outcome({}, settings_of(tiny), cell, seed, result) for seed in range(6)]
    found = summary.summarize(outcomes)
    assert "".join(claim.verdict[0] for claim in found.claims) == "hfhhhihhiiiihhi"  # A tie settles nothing.
    assert not found.warnings
    assert {claim.verdict for claim in summary.summarize(outcomes[:2]).claims} == {"inconclusive"}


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
