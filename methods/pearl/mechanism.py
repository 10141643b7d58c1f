"""One private answer: draft it, measure each sentence's confidence gap, refill, then redact.

One document changes one of m shards. From that:

- Each vote lies in [−c, c], so each utility moves by at most 2c/m, up or down, and a difference of two by
  4c/m. Sampling from softmax(u/τ) then has range ε₀ = 4c/(mτ), and costs ρ = ε₀²/8.
- Each shard's gap is clipped to [0, G], so each of S sentences' means moves by at most G/m, and the vector by
  G√S/m. Gaussian noise of deviation σ costs ρ = (G√S/m)²/(2σ²).

S, where sentences end, which are refilled and what is redacted all follow from released values. The charge is
the plan's whole ρ, however little is used.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, Protocol

import numpy as np

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.retrieval import Tokens
from hwbed.methods.pearl.spans import SPAN_NATS, PublicModel, Screen, Written

CLIP = 2.0
MOST_GAP = 4.0
SHARES = (0.6, 0.1, 0.3)

Action = Literal["kept", "redacted", "refilled"]
Refill = Literal["gap", "random", "none"]


@dataclass(frozen=True)
class Step:
    """What the shards say of the next token, before any noise."""

    utility: Floats
    """[vocabulary]"""
    drops: Floats
    """[shards], in nats"""


class Readers(Protocol):
    shards: int
    ends: frozenset[int]

    @property
    def public(self) -> PublicModel: ...
    def after(self, prefix: Tokens) -> Step: ...
    def text(self, tokens: Tokens) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """When to refill and to redact, in nats. These must not be tuned on the private documents."""

    refill_below: float
    """A sentence with a lower confidence gap is written again."""
    redact_above: float = math.inf
    """The paper's rule: a sentence with a higher confidence gap is hidden whole. Infinity turns it off."""
    span_above: float = SPAN_NATS
    """A number, code or name that is harder to guess is hidden. Infinity turns redaction by spans off."""

    def __post_init__(self) -> None:
        if not self.refill_below <= self.redact_above:
            raise InputError(
                f"refill_below must be at most redact_above; got {self.refill_below} and {self.redact_above}."
            )
        if not self.span_above >= 0:
            raise InputError(f"span_above must be at least 0; got {self.span_above}.")

    def action(self, gap: float) -> Action:
        """Return what becomes of a sentence with this confidence gap."""
        return "redacted" if gap > self.redact_above else "refilled" if gap < self.refill_below else "kept"


@dataclass(frozen=True)
class Sentence:
    """One sentence of an answer, as it is released."""

    text: str
    action: Action
    """It is "redacted" if any of the sentence is hidden, whether drafted or refilled."""
    noisy_gap: float
    """The released confidence gap of the drafted sentence that stood here."""


@dataclass(frozen=True)
class Answer:
    """A private answer. The privacy guarantee covers all of its fields."""

    sentences: tuple[Sentence, ...]

    @property
    def text(self) -> str:
        """The sentences, joined by spaces."""
        return " ".join(sentence.text for sentence in self.sentences if sentence.text)


@dataclass(frozen=True)
class Plan:
    """How one answer spends its ρ. It is fixed before any document is read."""

    rho: float
    max_tokens: int
    refill_tokens: int
    shares: Sequence[float] = SHARES
    """For the draft, the gaps and the refills."""
    refill: Refill = "gap"
    most_refills: int | None = None

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens)
        require_count("refill_tokens", self.refill_tokens)
        if self.most_refills is not None:
            require_count("most_refills", self.most_refills)
        require_choice("refill", self.refill, ("gap", "random", "none"))
        if np.shape(self.shares) != (3,):
            raise InputError(
                f"shares must be three numbers, for draft, gaps and refills; got {self.shares!r}."
            )
        for part, share in zip(("draft's", "gaps'", "refills'"), self.shares, strict=True):
            if share != 0 or part != "refills'":
                require_number(f"the {part} share", share)
        if not math.isclose(sum(self.shares), 1, rel_tol=1e-10):
            raise InputError(f"shares must add up to 1; got {tuple(self.shares)}.")

    @property
    def token_rho(self) -> float:
        return self.rho * self.shares[0] / self.max_tokens

    @property
    def most_tokens(self) -> int:
        """No answer is longer, refills included, so the model's room can be checked beforehand."""
        return self.max_tokens + self.refill_tokens


def _ends_sentence(groups: Readers, sentence: Tokens, following: int) -> bool:
    text = groups.text(sentence)
    if text.strip() and text.endswith(("\n", "。", "！", "？")):
        return True
    spaced = groups.text((*sentence, following))[len(text) :][:1].isspace()  # unlike the point in 3.5
    return spaced and re.search(r"""[.!?]["')\]”’]*$""", text) is not None


def _sentences(groups: Readers, prefix: Tokens, most: int, rho: float, noise: Noise) -> Iterator[Written]:
    """Sample at most `most` tokens, at `rho` each, and yield each sentence as it ends."""
    sentence: Tokens = ()
    cut = True
    for _ in range(most):
        token = noise.choose(groups.after(prefix).utility, 4 * CLIP / groups.shards, rho)
        if token in groups.ends:
            cut = False
            break
        if sentence and _ends_sentence(groups, sentence, token):
            yield Written(sentence)
            sentence = ()
        prefix, sentence = (*prefix, token), (*sentence, token)
    if sentence:
        yield Written(sentence, cut)


def draft(groups: Readers, plan: Plan, noise: Noise) -> list[Written]:
    return list(_sentences(groups, (), plan.max_tokens, plan.token_rho, noise))


def raw_gaps(groups: Readers, sentences: Sequence[Tokens], prefix: Tokens = ()) -> Floats:
    """Return each sentence's confidence gap: a mean over its tokens, clipped, then a mean over shards."""
    tokens = tuple(chain(prefix, *sentences))
    places = range(len(prefix), len(tokens))
    drops = np.array([groups.after(tokens[:place]).drops for place in places])  # [tokens, shards]
    parts = np.split(drops, np.cumsum([len(sentence) for sentence in sentences])[:-1])
    return np.array([part.mean(0).clip(0, MOST_GAP).mean() for part in parts])


def noisy_gaps(
    groups: Readers, sentences: Sequence[Tokens], rho: float, noise: Noise, prefix: Tokens = ()
) -> Floats:
    sensitivity = MOST_GAP * math.sqrt(len(sentences)) / groups.shards
    return noise.measure(raw_gaps(groups, sentences, prefix), sensitivity, rho)


def _actions(gaps: Floats, thresholds: Thresholds, plan: Plan, noise: Noise) -> list[Action]:
    actions = [thresholds.action(gap) for gap in gaps]
    order = noise.order(len(actions))  # Every plan draws it, so that seeded arms stay paired.
    wanted = actions.count("refilled") if plan.refill != "none" and plan.shares[2] else 0
    if plan.refill == "gap":
        order.sort(key=lambda place: (gaps[place], place))
    chosen = [place for place in order if actions[place] != "redacted"][:wanted][: plan.most_refills]
    return [
        "refilled" if place in chosen else "redacted" if action == "redacted" else "kept"
        for place, action in enumerate(actions)
    ]


def _refill(
    groups: Readers,
    sentences: Sequence[Written],
    place: int,
    rho: float,
    plan: Plan,
    thresholds: Thresholds,
    noise: Noise,
) -> tuple[Written, Action] | None:
    """Write a sentence again for `rho`, which also pays for its gap if a threshold needs that.

    Return None if it runs out of tokens, since the drafted sentence says more than half of a new one.
    """
    gap_rho = rho * plan.shares[1] if thresholds.redact_above < math.inf else 0.0
    # Redacted sentences stay in the prefix, or a refill would say them again.
    prefix = tuple(chain(*(each.tokens for each in sentences[:place])))
    later = sum(len(each.tokens) for each in sentences[place + 1 :])
    room = min(plan.refill_tokens, plan.most_tokens - len(prefix) - later)
    sampled = _sentences(groups, prefix, room, (rho - gap_rho) / plan.refill_tokens, noise)
    written = next(sampled, Written(()))
    if written.cut:
        return None
    if gap_rho and written.tokens:
        (gap,) = noisy_gaps(groups, [written.tokens], gap_rho, noise, prefix)
        if gap > thresholds.redact_above:
            return written, "redacted"
    return written, "refilled"


def respond(groups: Readers, plan: Plan, thresholds: Thresholds, noise: Noise) -> Answer:
    if not (sentences := draft(groups, plan, noise)):
        return Answer(())
    gaps = noisy_gaps(groups, [each.tokens for each in sentences], plan.rho * plan.shares[1], noise)
    actions = _actions(gaps, thresholds, plan, noise)
    chosen = [place for place, action in enumerate(actions) if action == "refilled"]
    for place in chosen:
        rho = plan.rho * plan.shares[2] / len(chosen)
        refill = _refill(groups, sentences, place, rho, plan, thresholds, noise)
        sentences[place], actions[place] = refill or (sentences[place], "kept")
    screen = Screen(groups.public, sentences)
    for place, action in enumerate(actions):
        if action == "redacted":
            screen.hide_sentence(place)
    if thresholds.span_above < math.inf:
        screen.hide_spans(thresholds.span_above)
    released = []
    for place, (action, gap) in enumerate(zip(actions, gaps, strict=True)):
        text, hidden = screen.shown(place)
        released.append(Sentence(text, "redacted" if hidden else action, float(gap)))
    return Answer(tuple(released))
