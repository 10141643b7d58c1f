"""Private answers to questions about a corpus."""

from collections.abc import Sequence
from typing import Any

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.pearl.accounting import Ledger, best_token_probability, legible_shards, rho_of
from hwbed.methods.pearl.groups import Groups, require_ready
from hwbed.methods.pearl.identity import Documents
from hwbed.methods.pearl.mechanism import SHARES, Answer, Plan, Refill, Thresholds, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.prompts import TEMPLATE, Prompt, checked_template
from hwbed.methods.pearl.retrieval import Index, Score, Tokens, shared_words

FEWEST_SHARDS, MOST_SHARDS = 64, 512
"""The range of the default. A shard is a row of the batch, and needs about three documents with the fact."""


class PrivateRag:
    """Answers that are differentially private for adding or removing one document.

    `documents` are texts or records: in a list or any iterable, a mapping, or a pandas Series. Records that
    share an id, and rows that share a label, are protected as one. Such an id must not change when another
    document comes or goes. By default, each answer has as many `shards` as its budget needs to be legible.
    `score(question, passage)` may replace word overlap. It must read nothing else of the corpus and never
    raise; a passage is retrieved only if it scores above 0.

    The constructor's errors describe the documents, and are for their owner. Those of `ask` do not. Noise
    comes from the operating system, and there is no seed. The model must treat a batch's rows independently.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        documents: Documents,
        *,
        ledger: Ledger,
        thresholds: Thresholds,
        shards: int | None = None,
        passage_tokens: int = 128,
        template: str = TEMPLATE,
        score: Score = shared_words,
    ) -> None:
        if not isinstance(ledger, Ledger):
            raise InputError("ledger must be a Ledger, such as Ledger(epsilon=20).")
        if not isinstance(thresholds, Thresholds):
            raise InputError("thresholds must be Thresholds, such as calibrate(model, tokenizer).thresholds.")
        self._model, self._tokenizer, self._ledger, self._thresholds = model, tokenizer, ledger, thresholds
        self._template, self._shards = checked_template(template), shards
        fewest = FEWEST_SHARDS if shards is None else shards
        self._index = Index(tokenizer, documents, fewest, passage_tokens, score)

    def ask(
        self,
        question: str,
        *,
        epsilon: float,
        max_tokens: int = 24,
        refill_tokens: int | None = None,
        shares: Sequence[float] = SHARES,
        refill: Refill = "gap",
        most_refills: int | None = 1,
    ) -> Answer:
        """Charge the ledger `epsilon` in full, then answer. Past its cap, raise `BudgetError`.

        `shares` divide the budget among the draft of `max_tokens`, its gaps, and refills of `refill_tokens`
        each (by default half of `max_tokens`). Refills split their share, so many at once are garbled:
        only the `most_refills` lowest gaps are refilled, or all low ones with None. `refill` may be "random"
        or "none", the paper's ablations. A refill that runs out of tokens is dropped.
        """
        require_count("max_tokens", max_tokens)
        each = (max_tokens + 1) // 2 if refill_tokens is None else refill_tokens
        plan = Plan(rho_of(epsilon, self._ledger.delta), max_tokens, each, shares, refill, most_refills)
        prompt = Prompt.of(self._tokenizer, self._template, question)
        require_ready(self._model, len(prompt) + self._index.passage_tokens + plan.most_tokens)
        shards = self._shards_for(plan)
        if self._shards is None and legible_shards(len(self._tokenizer), plan.token_rho) > shards:
            raise InputError(
                f"at ε = {epsilon:g}, {max_tokens} tokens would be garbled even with {shards} shards. Raise "
                "epsilon, lower max_tokens, or give PrivateRag its `shards`. Nothing was spent."
            )
        self._ledger.charge(epsilon)
        return self._respond(prompt, self._index.retrieve(question, shards), plan)

    def _respond(self, prompt: Prompt, passages: Sequence[Tokens], plan: Plan) -> Answer:
        groups = Groups(self._model, self._tokenizer, prompt, passages, self._index.passage_tokens)
        return respond(groups, plan, self._thresholds, Noise(plan.rho))

    def _shards_for(self, plan: Plan) -> int:
        """It reads no document, so it is the same for neighbouring corpora."""
        needed = legible_shards(len(self._tokenizer), plan.token_rho)
        return self._shards or min(max(needed, FEWEST_SHARDS), MOST_SHARDS)

    def token_ceiling(
        self, *, epsilon: float, max_tokens: int = 24, shares: Sequence[float] = SHARES
    ) -> float:
        """Return the chance that a drafted token is the one that every shard is sure of. Asking this is free.

        Below about 0.95, answers are garbled: raise `shards` or `epsilon`, or lower `max_tokens`.
        """
        plan = Plan(rho_of(epsilon, self._ledger.delta), max_tokens, max_tokens, shares)
        return best_token_probability(len(self._tokenizer), self._shards_for(plan), plan.token_rho)
