import dataclasses
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from pearl_parts import (
    CORPUS,
    QUESTION,
    REFILL_ALL,
    TOKENIZER,
    Script,
    logged,
    private,
    sharp_model,
)
from scipy import special, stats

from hwbed import InputError
from hwbed.core.bootstrap import auroc_between
from hwbed.methods import pearl
from hwbed.methods.pearl import mechanism
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.mechanism import Plan
from hwbed.methods.pearl.prompts import TEMPLATE, Prompt
from hwbed.methods.pearl.retrieval import Index

model = pytest.fixture(sharp_model, scope="module", name="model")


def sliding():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(**sizes, vocab_size=70, num_hidden_layers=1, sliding_window=6)
    return transformers.MistralForCausalLM(config).eval()


@pytest.mark.parametrize("width", [5, None])
@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2, tiny_models.bloom, sliding])
def test_groups_match_the_model_run_on_each_prompt_alone(make, width):
    model, passages = make(), [(5, 6, 7), (), (9,), (9,)]
    groups = Groups(model, TOKENIZER, Prompt((1, 20), (21, 22)), passages, width)
    for prefix in [(), (3, 4, 5), (3, 8), (3,), (10,)]:
        with torch.no_grad():
            rows = [model(torch.tensor([[1, 20, *each, 21, 22, *prefix]])).logits for each in passages]
        logits = np.array([row[0, -1, :64].numpy() for row in rows], dtype=float)
        entropies = stats.entropy(special.softmax(logits, axis=1), axis=1)
        votes = np.clip(logits - logits.max(1, keepdims=True) + 2, -2, 2)
        assert groups.after(prefix).utility == pytest.approx(votes.mean(0), abs=1e-5)
        assert sorted(groups.after(prefix).drops) == pytest.approx(sorted(entropies[1] - entropies), abs=1e-5)


def test_a_long_document_gives_its_best_passage_and_a_score_can_be_given():
    text = " ".join(f"w{n}" for n in range(10, 41))
    assert TOKENIZER.decode(Index(TOKENIZER, [text], 1, 4).best("w39 w40")) == "w37 w38 w39 w40"
    assert Index(TOKENIZER, [text], 1, 4).retrieve("w1") == [()]
    scores = {"w3": math.nan, "w4": 0.5, "w5": 0.1}
    assert TOKENIZER.decode(Index(TOKENIZER, list(scores), 1, 4, lambda _, p: scores[p]).best("w5")) == "w4"


def test_the_prompt_surrounds_the_passage_with_the_chat_template():
    tokenizer = tiny_models.tokenizer(bos=True)
    assert Prompt.of(tokenizer, "w0 {document} {question}", "w2") == Prompt((1, 2), (4,))
    tokenizer.chat_template = "w7 {{ messages[0].content }} w8"
    assert Prompt.of(tokenizer, "{question} {document}", "w2 \ue000") == Prompt((9, 4), (10,))


STORY = Script(
    ["Pi is 3.", "14", ".", " Code", " 7.", " Maybe", "!", " Fine", "."], [2] * 3 + [9] * 2 + [0, 0, 2, 2]
)


def test_sentences_are_kept_redacted_and_refilled_by_their_gaps():
    answer, noise = logged(STORY, Plan(1e4, 12, 4))
    assert answer.text == "Pi is 3.14. [redacted] Maybe! Fine."
    assert [each.action for each in answer.sentences] == ["kept", "redacted", "refilled", "kept"]
    assert [each.noisy_gap for each in answer.sentences] == pytest.approx([2, 4, 0, 2], abs=0.02)
    assert [rho for _, rho in noise.tokens] == pytest.approx([6000 / 12] * 10 + [2700 / 4] * 3)
    assert "Code" not in repr(answer)


def test_refills_share_their_budget_and_one_that_is_cut_off_is_dropped():
    answer, noise = logged(STORY, Plan(1e4, 12, 3), REFILL_ALL)
    assert answer.text == "Pi is 3.14. Code 7. Maybe! Fine."
    assert [each.action for each in answer.sentences] == ["kept", "refilled", "refilled", "refilled"]
    assert [rho for _, rho in noise.tokens[10:]] == pytest.approx([3000 / 4 / 3] * 12)


def test_the_ablations_redact_alike_and_refill_at_random_or_never():
    def actions(seed=0, **plan):
        return tuple(each.action for each in logged(STORY, Plan(1e4, 12, 4, **plan), seed=seed)[0].sentences)

    assert actions(refill="none") == actions(shares=(0.9, 0.1, 0)) == ("kept", "redacted", "kept", "kept")
    drawn = {actions(seed, refill="random") for seed in range(20)}
    assert {each.index("refilled") for each in drawn} == {0, 2, 3}
    assert {(each[1], each.count("refilled")) for each in drawn} == {("redacted", 1)}


def test_a_limit_on_refills_gives_their_whole_share_to_the_lowest_gap():
    answer, noise = logged(STORY, Plan(1e4, 12, 4, most_refills=1), REFILL_ALL)
    assert [each.action for each in answer.sentences] == ["kept", "kept", "refilled", "kept"]
    assert noise.tokens[-1][1] == pytest.approx(3000 / 4)


def test_a_draft_that_ends_at_once_is_an_empty_answer():
    assert logged(Script([], [0]), Plan(1, 4, 2))[0].text == ""


def test_the_ledger_adds_budgets_refuses_past_its_cap_and_resumes(model):
    ledger = pearl.Ledger(epsilon=5)  # ρ = 0.4497, and ε = 3 costs 0.1735
    for _ in range(2):
        private(model, ledger=ledger).ask(QUESTION, epsilon=3, max_tokens=1)
    with pytest.raises(pearl.BudgetError, match=r"cap of ε = 5\. What is left pays for ε = 2\.27"):
        private(model, ledger=ledger, score=lambda *_: 1 / 0).ask(QUESTION, epsilon=3)
    assert ledger.spent_rho == pytest.approx(2 * 0.173483, abs=1e-5)
    resumed = pearl.Ledger(epsilon=5, spent_rho=ledger.spent_rho)
    resumed.charge(ledger.remaining_epsilon)
    assert resumed.remaining_epsilon == 0


def test_threads_share_a_ledger():
    ledger = pearl.Ledger(epsilon=8)
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(ledger.charge, 1) for _ in range(80)]
    assert sum(each.exception() is None for each in tries) == int(1.049136 / 0.020820)


def test_noise_comes_from_the_operating_system(model, monkeypatch):
    def answer():
        random.seed(0), torch.manual_seed(0)
        return private(model).ask(QUESTION, epsilon=0.1, max_tokens=10, refill_tokens=10)

    assert answer() != answer()  # Ten nearly uniform tokens of 64.
    repeated = []
    for _ in range(2):
        monkeypatch.setattr(random, "_urandom", random.Random(0).randbytes)
        repeated.append(answer())
    assert repeated[0] == repeated[1]
    assert set(dataclasses.asdict(repeated[0])["sentences"][0]) == {"text", "action", "noisy_gap"}


def test_the_token_ceiling_is_free(model):
    ledger = pearl.Ledger(epsilon=1)
    ceiling = private(model, ledger=ledger).token_ceiling(epsilon=8, max_tokens=16)
    assert (ceiling, ledger.spent_rho) == (pytest.approx(1 / (1 + 63 * math.exp(-4 * 0.561018)), rel=1e-5), 0)


def test_by_default_a_small_budget_gets_more_shards_and_a_hopeless_one_is_not_spent(model):
    ledger, rows = pearl.Ledger(epsilon=8), []
    rag = pearl.PrivateRag(model, TOKENIZER, CORPUS, ledger=ledger, thresholds=REFILL_ALL, passage_tokens=4)
    assert 0.95 <= rag.token_ceiling(epsilon=1) < 0.952
    with pytest.raises(InputError, match="garbled even with 512 shards"):
        rag.ask(QUESTION, epsilon=0.1)
    assert ledger.spent_rho == 0
    with model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits))):
        for epsilon in (7, 0.25):
            rag.ask(QUESTION, epsilon=epsilon, max_tokens=1)
    assert set(rows) == {1, 65, 178}  # 2 ln(19 × 63) / ε₀ = 176.5, and the row with no passage


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"question": " "}, "question must be text"),
        ({"epsilon": math.nan}, "epsilon must be a finite number"),
        ({"epsilon": math.inf}, "epsilon must be a finite number"),
        ({"epsilon": -1}, "above 0"),
        ({"max_tokens": 2.5}, "max_tokens must be a whole number"),
        ({"refill_tokens": 0}, "refill_tokens must be"),
        ({"most_refills": -1}, "most_refills must be"),
        ({"max_tokens": 5000}, "reads at most 2,048"),
        ({"shares": (0.6, 0.3, 0.3)}, "add up to 1"),
        ({"shares": (1.2, 0.1, -0.3)}, "refills' share"),
        ({"shares": (1, 0, 0)}, "gaps' share"),
        ({"shares": (0.5, 0.5)}, "three numbers"),
        ({"refill": "randm"}, "Did you mean 'random'"),
    ],
)
def test_a_bad_question_is_refused_and_costs_nothing(model, options, message):
    ledger = pearl.Ledger(epsilon=8)
    with pytest.raises(InputError, match=message):
        private(model, ledger=ledger).ask(**{"question": QUESTION, "epsilon": 1} | options)
    assert ledger.spent_rho == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": []}, "no documents"),
        ({"documents": "w1 w2"}, "list of texts"),
        ({"documents": pd.DataFrame({"text": CORPUS})}, "column of texts"),
        ({"documents": ["w1", math.nan]}, "document 1 is a float"),
        ({"documents": {"a": " "}}, "document 'a' is empty"),
        ({"shards": 0}, "shards must be"),
        ({"template": "{question}"}, "needs {document} once"),
        ({"ledger": 8}, "must be a Ledger"),
        ({"thresholds": (1, 2)}, "must be Thresholds"),
    ],
)
def test_a_bad_corpus_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        private(model, **options)


def test_bad_budgets_thresholds_and_models_are_refused():
    for options in ({"delta": 1}, {"delta": 0}, {"spent_rho": -1}, {"spent_rho": math.nan}):
        with pytest.raises(InputError, match=next(iter(options))):
            pearl.Ledger(epsilon=1, **options)
    for low in (3, math.nan):
        with pytest.raises(InputError, match="at most redact_above"):
            pearl.Thresholds(refill_below=low, redact_above=2)
    with pytest.raises(InputError, match="span_above must be"):
        pearl.Thresholds(refill_below=1, span_above=math.nan)
    with pytest.raises(InputError, match=r"model\.eval"):
        private(tiny_models.gpt2().train()).ask(QUESTION, epsilon=1)


EXAMPLES = [
    pearl.Example("w5 w6 w7", "w1", [("w8 w9", "supported"), ("w10", "identifier")]),
    pearl.Example("w11", "w2 w3", [("w12 w13 w14 w15", "unsupported")]),
    pearl.Example("w20 w21", "w4", [("w22", "unsupported"), ("w23 w24", "supported")]),
]


def test_calibration_measures_the_gap_that_answers_use(model):
    expected = {"identifier": [], "supported": [], "unsupported": []}
    for example in EXAMPLES:
        prompt = Prompt.of(TOKENIZER, "w0 " + TEMPLATE, example.question)
        groups = Groups(model, TOKENIZER, prompt, [tuple(TOKENIZER.encode(example.document))], 6)
        gaps = mechanism.raw_gaps(groups, [tuple(TOKENIZER.encode(text)) for text, _ in example.sentences])
        for (_, kind), gap in zip(example.sentences, gaps, strict=True):
            expected[kind].append(gap)
    found = pearl.calibrate(model, TOKENIZER, examples=EXAMPLES, template="w0 " + TEMPLATE)
    assert max(map(max, expected.values())) > 0.1
    assert found.gaps == {kind: pytest.approx(gaps, abs=1e-4) for kind, gaps in expected.items()}


def test_thresholds_lie_between_the_kinds_and_never_cross():
    found = pearl.Calibration({"identifier": (3.03,), "supported": (1.78,), "unsupported": (0.82,)})
    assert dataclasses.astuple(found.thresholds) == pytest.approx((1.3, 2.405, 7.5))
    assert dataclasses.astuple(found.paper_thresholds) == pytest.approx((1.3, 2.405, math.inf))
    assert (found.identifier_auroc, found.unsupported_auroc) == (1, 1)
    backwards = pearl.Calibration({"identifier": (0,), "supported": (1,), "unsupported": (2,)})
    assert dataclasses.astuple(backwards.thresholds) == (0.5, 0.5, 7.5)
    higher, lower = [0, 1, 1, 3, 4], [0, 1, 2]
    assert auroc_between(higher, lower) == pytest.approx(stats.mannwhitneyu(higher, lower).statistic / 15)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (EXAMPLES[1:], "no identifier sentence"),
        ([pearl.Example("w1", "w2", [("w3", "suported")])], "Did you mean 'supported'"),
        ([pearl.Example("", "w2", [("w3", "supported")])], "example 0 needs a document"),
    ],
)
def test_bad_examples_are_refused(model, examples, message):
    with pytest.raises(InputError, match=message):
        pearl.calibrate(model, TOKENIZER, examples=examples)
