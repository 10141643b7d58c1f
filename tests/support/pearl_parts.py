"""A tiny corpus, scripted shards and logged noise, for PEARL's tests."""

import math
import random

import numpy as np
import tiny_models

from hwbed.methods import pearl
from hwbed.methods.pearl.mechanism import Step, respond
from hwbed.methods.pearl.noise import Noise

TOKENIZER = tiny_models.tokenizer()
QUESTION = "w1 w2"
CORPUS = [f"w1 w{3 + n} w{30 + n % 7} w{40 + n % 5}" for n in range(20)]
ADDED = "w1 w2 w60"  # It matches the question best.
MIDDLING = pearl.Thresholds(refill_below=1.3, redact_above=2.4)
REFILL_ALL = pearl.Thresholds(refill_below=math.inf, redact_above=math.inf)
MEASURE_REFILLS = pearl.Thresholds(refill_below=1e3, redact_above=1e3)


def sharp_model():
    return tiny_models.llama(initializer_range=0.5, num_hidden_layers=1)  # Its logits reach the clip.


def private(model, documents=CORPUS, **options):
    defaults = {
        "ledger": pearl.Ledger(epsilon=1e6),
        "thresholds": REFILL_ALL,
        "shards": 8,
        "passage_tokens": 6,
    }
    return pearl.PrivateRag(model, TOKENIZER, documents, **defaults | options)


class Script:
    """Shards that are sure of the next piece of a text, with a set entropy drop for each piece."""

    ends = frozenset([0])
    question = ""

    def __init__(self, pieces, drops, shards=64):
        self.pieces, self.drops, self.shards = pieces, drops, shards
        self.public = self

    def surprisals(self, tokens):
        return np.zeros(len(tokens))

    def after(self, prefix):
        utility = np.full(len(self.pieces) + 1, -2.0)
        utility[(len(prefix) + 1) % len(utility)] = 2
        return Step(utility, np.resize(self.drops[len(prefix) % len(self.drops)], self.shards).astype(float))

    def text(self, tokens):
        return "".join(self.pieces[token - 1] for token in tokens)


class Logged(Noise):
    def __init__(self, cap, seed=0):
        super().__init__(cap, random.Random(seed))
        self.tokens, self.sigmas = [], []

    def _sample(self, logits, rho):
        self.tokens.append((logits, rho))
        return super()._sample(logits, rho)

    def _perturb(self, values, sigma, rho):
        self.sigmas.append(sigma)
        return super()._perturb(values, sigma, rho)


def logged(script, plan, thresholds=MIDDLING, seed=0):
    noise = Logged(plan.rho, seed)
    return respond(script, plan, thresholds, noise), noise
