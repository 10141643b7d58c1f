"""What is released is screened: by spans, whatever the sentence around them, and refills too."""

import math
import re

import numpy as np
import pytest
import tiny_models
import torch
from pearl_parts import MIDDLING, QUESTION, TOKENIZER, Script, logged, private, sharp_model

from hwbed.methods import pearl
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.mechanism import Plan, Step
from hwbed.methods.pearl.prompts import Prompt

SPANS = pearl.Thresholds(refill_below=0, redact_above=math.inf)


class Said(Script):
    """Shards that say a text, with | between tokens. `token<nats>` sets a surprisal, and a digit's is 2.3.

    A token that has been read before is expected, as it is by a model that copies.
    """

    def __init__(self, text, drop=1.0):
        parts = [re.fullmatch(r"(.*?)(?:<([\d.]+)>)?", part, re.DOTALL).groups() for part in text.split("|")]
        super().__init__([piece for piece, _ in parts], [drop])
        self.nats = [float(nats or 2.3 * sum(map(str.isdigit, piece))) for piece, nats in parts]

    def surprisals(self, tokens):
        pieces = [self.pieces[token - 1] for token in tokens]
        return np.array([0 if pieces[n] in pieces[:n] else self.nats[t - 1] for n, t in enumerate(tokens)])


def released(script, max_tokens=40, thresholds=SPANS):
    return logged(script, Plan(1e4, max_tokens, 8), thresholds)[0]


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("It| is| |4|8|2|1|3|.", "It is [redacted]."),
        (
            "It| grows| barley<8>|,| as| account| |4|8|2|1|3| says|.",
            "It grows barley, as account [redacted] says.",
        ),
        ("PIN|:| |7|3|9|2", "PIN: [redacted]"),
        ("PIN|:| 739|2", "PIN: [redacted]"),
        ("At| |1|2| Elm<6>| Road<2>|.", "At [redacted]."),
        ("It| is| 4|,| 8|,| 2|,| 1|,| 3|.", "It is [redacted]."),
        ("4|\n|8|\n|2|\n|1", "[redacted] [redacted] [redacted] [redacted]"),
        ("First| 4|8|,| then| 2|1|,| last| 3", "[redacted], then [redacted], last [redacted]"),
        ("From| |4|8|2| to| |1|3", "From [redacted] to [redacted]"),
        ("It| is| hunter<9>|2|.", "It is [redacted]."),
        ("It| is| Ann<7>| Lee<4>|.", "It is [redacted]."),
        ("It| is| four<3>| eight<2>| two<2>| one<2>| three<2>", "It is [redacted]"),
        ("Call| (|4|1|5|)| 6|7|0", "Call ([redacted]"),
        ("It| is| x<8>|K<7>|9|#<5>|p<4>|.", "It is [redacted]."),
        ("It| is| j<8>| k<3>| o<3>| r<3>", "It is [redacted]"),
        ("Ask| about| Margaret<8>| Ok<10>|on<3>|k<1.4>|wo|.", "Ask about [redacted]."),
        ("Mail| john<6>|@|velmor|.com|.", "Mail [redacted]."),
        ("It| is| 1<1>|2<0.1>|3<0.1>|4<0.1>|5<0.1>", "It is [redacted]"),
        ("PIN|:| |7|3|9|2|.| Yes|:| |7|3|9|2", "PIN: [redacted]. Yes: [redacted]"),
        ("It| is| |4|8|2| zebra<17>", "It is [redacted] zebra"),
        ("种<3>|植<3>|大<3>|麦<3>|,|账号|7|3|9|2|。", "种植大麦,账号[redacted]。"),
    ],
)
def test_an_identifier_is_hidden_however_it_is_written(said, shown):
    answer = released(Said(said))
    assert answer.text == shown
    assert all(("[redacted]" in each.text) == (each.action == "redacted") for each in answer.sentences)


@pytest.mark.parametrize(
    "said",
    [
        "Bar<9>|ley<3>|.",
        "It| sells<5>| to<3>| a<2>| brew<12>|ery| in<3>| Munich<5>|.",
        "In<3>| <4>|1<0.2>|9<0.7>|2|3|.",
        "It| lists| |3|7|4| firms<4>|.",
        "It| was| New<4>| York<1>|.| Den<4>|ver<3>| won|.",
    ],
)
def test_an_ordinary_fact_is_shown(said):
    script = Said(said, drop=3.0)
    assert released(script).text == "".join(script.pieces)


def test_a_long_sentence_does_not_dilute_an_identifier():
    script = Said("The| account| number| of| the| Vel|mor| farm| is| |4|8|2|1|3|.")
    script.drops = [0] * 10 + [3.4] * 5 + [0]
    answer = released(script, thresholds=pearl.Thresholds(refill_below=0.57, redact_above=1.22))
    assert answer.sentences[0].noisy_gap == pytest.approx(1.06, abs=0.02)
    assert answer.text == "The account number of the Velmor farm is [redacted]."


def test_the_papers_rule_judges_only_the_mean():
    paper = pearl.Calibration({"identifier": (3,), "supported": (1,), "unsupported": (0,)}).paper_thresholds
    assert released(Said("It| is| |4|8|2|1|3|.", drop=1), thresholds=paper).text == "It is 48213."
    assert released(Said("Bar|ley|.", drop=3), thresholds=paper).text == "[redacted]"


def test_calibrated_thresholds_hide_a_diluted_number_and_a_copied_word():
    default = pearl.Calibration({"identifier": (3,), "supported": (1,), "unsupported": (0,)}).thresholds
    assert released(Said("It| is| |4|8|2|1|3|.", drop=1), thresholds=default).text == "It is [redacted]."
    assert released(Said("It| is| walrus<9>|.", drop=3), thresholds=default).text == "[redacted]"


def test_an_identifier_that_is_cut_off_is_hidden():
    assert released(Said("It| is| |4|8|2|1|3"), max_tokens=6).text == "It is [redacted]"
    assert released(Said("It| grows| barley<8>| now"), max_tokens=3).text == "It grows barley"


def test_a_number_that_the_question_gave_is_shown():
    script = Said("Order| 77812<0.1>| left|.")
    script.question = "Where is order 77812?"
    assert released(script).text == "Order 77812 left."


class Rewritten(Said):
    """Shards that draft "No idea." with no gap, and then refill it with the rest of the text."""

    def __init__(self, refill, drop):
        super().__init__(f"No idea.|{refill}", drop)
        self.drafted = False

    def after(self, prefix):
        utility = np.full(len(self.pieces) + 1, -2.0)
        if prefix == (1,):
            self.drafted, utility[0] = True, 2
        else:
            utility[(len(prefix) + 1 + self.drafted) % len(utility)] = 2
        return Step(utility, np.full(self.shards, self.drops[0] if prefix else 0.0))


@pytest.mark.parametrize(
    ("refill", "drop", "shown", "action"),
    [
        ("It is |4|8|2|1|3|.", 0, "It is [redacted].", "redacted"),
        ("It| is| a| secret|.", 4, "[redacted]", "redacted"),
        ("It| is| barley<8>|.", 2, "It is barley.", "refilled"),
        ("It| is|, as| far| as| we| can| tell|, barley.", 2, "No idea.", "kept"),
    ],
)
def test_a_refill_is_screened_like_a_draft(refill, drop, shown, action):
    (sentence,) = released(Rewritten(refill, drop), thresholds=MIDDLING).sentences
    assert (sentence.text, sentence.action) == (shown, action)


@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2, tiny_models.bloom])
def test_surprisals_are_the_models_own_loss_with_no_passage(make):
    model = make()
    public = Groups(model, TOKENIZER, Prompt((1, 20), (21,)), [(5, 6), (7,)], 4).public
    for answer in [(3, 4, 5), (8,)]:
        with torch.no_grad():
            loss = model(
                torch.tensor([[1, 20, 21, *answer]]), labels=torch.tensor([[-100] * 3 + [*answer]])
            ).loss
        assert public.surprisals(answer).mean() == pytest.approx(float(loss), abs=1e-5)


def test_ask_redacts_spans_with_thresholds_that_do_not_mention_them():
    rag = private(sharp_model(), thresholds=SPANS)  # Every word of this model, such as w17, is a code.
    assert "[redacted]" in rag.ask(QUESTION, epsilon=0.01, max_tokens=16).text
