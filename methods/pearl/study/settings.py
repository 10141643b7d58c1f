"""The settings of the `pearl` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from hwbed.core.errors import Key, about
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    OpenShare,
    Positive,
    Settings,
    Share,
    one_of,
)
from hwbed.methods.pearl.accounting import rho_of
from hwbed.methods.pearl.mechanism import SHARES, Plan, Thresholds
from hwbed.methods.pearl.prompts import TEMPLATE, checked_template
from hwbed.methods.pearl.templates import REWORDINGS
from hwbed.methods.shared.language.records import RecordsSetting
from hwbed.methods.shared.language.settings import LanguageWorkload

REFILLS, LEAKS = "refills", "leaks"


def _cached_values(config: Any) -> int:
    """Return the fewest keys and values that a model keeps for a token. An unknown layout counts as none."""
    if getattr(config, "kv_lora_rank", None):
        return 0
    sizes = ("num_hidden_layers", "num_key_value_heads", "head_dim")
    layers, heads, head_size = (getattr(config, name, None) or 0 for name in sizes)
    if kinds := getattr(config, "layer_types", None):
        layers = kinds.count("full_attention")
    elif getattr(config, "sliding_window", None):
        layers = 0
    if heads and not head_size:
        head_size = config.hidden_size // config.num_attention_heads
    return 2 * layers * heads * head_size


class GivenThresholds(Settings):
    """Confidence gaps in nats, found on public data."""

    refill_below: NonNegative
    """A sentence with a lower gap is written again."""
    redact_above: NonNegative
    """A sentence with a higher gap is removed whole, besides the spans that are redacted."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        self.built()
        return self

    def built(self) -> Thresholds:
        return Thresholds(refill_below=self.refill_below, redact_above=self.redact_above)


class Pearl(LanguageWorkload):
    """Do PEARL's refills get more facts out of a privacy budget, and do planted identifiers stay in?"""

    parts: Distinct[Annotated[str, one_of("part", REFILLS, LEAKS)]] = (REFILLS, LEAKS)
    """`refills` compares uses of one budget, and gives the headline. `leaks` plants identifiers."""
    documents: RecordsSetting | None = None
    """A SQuAD file, a table, a text file or a folder of them. By default, invented records."""
    questions: RecordsSetting | None = None
    """A table of questions and short answers about `documents`. By default, those that come with them."""
    copies: Count | None = Field(default=None, le=100_000)
    """Documents made from each that holds the answer. By default 1; invented facts get 4 for each shard."""
    repeated_share: Share = 0.9
    """The share of those documents that hold the repeated identifier. The unique one is in just one."""
    asked: Count | None = Field(default=None, le=10_000)
    """Questions for each seed. By default 6, or all of yours if they are fewer."""
    rewordings: tuple[Annotated[str, Field(pattern=r"\S")], ...] = REWORDINGS
    """Other requests for the repeated identifier, each asked once. {subject} names the record."""
    draws: Count = Field(default=2, le=1000)
    """Answers from each arm to each question, with fresh noise."""
    epsilon: Positive = 8.0
    """The privacy budget of one answer."""
    budgets: Distinct[Positive] = (0.7, 0.85, 1.0)
    """The multiples of `epsilon` at which `refills` answers. The headline is the mean over them."""
    delta: OpenShare = 1e-5
    """The δ of (ε, δ)-differential privacy."""
    shards: Count = Field(default=64, le=4096)
    """Groups of documents. Each gives the model one passage."""
    passage_tokens: Count | None = None
    """Longer documents are cut into overlapping passages. By default 256, or 32 for invented records."""
    max_tokens: Count = 24
    """The most tokens in a draft. Each gets an equal part of the draft's budget."""
    refill_tokens: Count = 12
    """The most tokens in a refilled sentence."""
    shares: tuple[NonNegative, ...] = SHARES
    """How the budget is divided among the draft, the gaps and the refills."""
    template: Annotated[str, AfterValidator(checked_template)] = TEMPLATE
    """The request, with {document} and {question}. It goes inside the model's chat template."""
    thresholds: GivenThresholds | None = None
    """By default they are calibrated on invented public records."""
    public_facts: Count = Field(default=4, le=1000)
    """Invented public facts on which the gap is measured. Each gives four sentences."""

    @model_validator(mode="after")
    def _planned(self) -> Self:
        with about("shares"):
            self.plan()
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.documents:
            yield ("questions",), Because("there are no `documents`", "set `documents`")
        for name, part in (("budgets", REFILLS), ("repeated_share", LEAKS), ("rewordings", LEAKS)):
            if part not in self.parts:
                yield (name,), Because(f"the part `{part}` does not run", f"add {part} to `parts`")

    def memory(self) -> Iterator[Need]:
        """A private token needs a KV cache for every shard's passage."""
        yield from super().memory()
        if not self.hardware.needs_weights:
            return
        with about("model"):
            values = _cached_values(self.model.config().get_text_config())
        value_bytes = 4 if self.dtype == "float32" else 2
        yield Need(("shards",), self.shards * self.width * values * value_bytes)

    def plan(self) -> Plan:
        return Plan(rho_of(self.epsilon, self.delta), self.max_tokens, self.refill_tokens, self.shares)

    @property
    def epsilons(self) -> list[float]:
        return sorted(float(f"{self.epsilon * each:.12g}") for each in self.budgets)

    @property
    def width(self) -> int:
        return self.passage_tokens or (256 if self.documents else 32)
