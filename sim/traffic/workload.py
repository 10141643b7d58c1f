"""A scenario's description of traffic, and the requests drawn from it."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Positive, Settings, Sources
from hwbed.core.study import Context
from hwbed.sim.traffic.conversations import Conversation, drawn_conversations, first_turns, whole_prompts
from hwbed.sim.traffic.lengths import Lengths
from hwbed.sim.traffic.prefixes import Prefixes
from hwbed.sim.traffic.requests import LATEST_S, Traffic
from hwbed.sim.traffic.tokenizer import find_tokenizer
from hwbed.sim.traffic.traces import NAME_A_TOKENIZER, Recorded, Trace, is_text, recorded_trace

MOST_REQUESTS = 100_000_000
REQUEST_BYTES = 90
"""What simulating takes for each request, as measured on three million."""
TURN_BYTES = 400
"""Our estimate for a turn, which has its own place in the prefix cache's tree."""
_LENGTHS = ("input_tokens", "output_tokens")


class Phase(Settings):
    requests: Count | None = Field(default=None, le=MOST_REQUESTS)
    """How many requests. With a trace and no phases, all of it by default."""
    input_tokens: Lengths | None = None
    output_tokens: Lengths | None = None
    concurrency: Count | None = Field(default=None, le=MOST_REQUESTS)
    """Closed loop: this many clients, each sending its next request when its last one ends."""
    rate: Positive | None = None
    """Open loop: requests a second."""
    burstiness: Positive | None = Field(default=None, ge=0.001)
    """With `rate`, the gamma shape of the gaps: 1, the default, is Poisson, and less is burstier."""

    @model_validator(mode="after")
    def _one_loop(self) -> Self:
        if self.concurrency is not None and self.rate is not None:
            raise InputError("give `concurrency` or `rate`, not both; `null` unsets one.", key=("rate",))
        return self


class SharedPrefix(Settings):
    """A number of tokens, or `tokens` and `count`."""

    shorthand: ClassVar[str] = "tokens"

    tokens: Count
    """How much of each prompt is a system prompt. It is part of the input, but added to a conversation's."""
    count: Count = Field(default=1, le=1_000_000)
    """How many different ones there are. Each request, or each conversation, draws one."""


class Workload(Phase):
    """Generated or replayed requests. With no rate, concurrency or trace times, all are sent at once."""

    trace: Trace | None = None
    """A file of lengths or of text, and of arrival times unless `concurrency` or `rate` is given."""
    speedup: Positive | None = None
    """Replays the trace's own times this many times faster."""
    phases: tuple[Phase, ...] = ()
    """Stretches of traffic, one after another. Each takes the keys that it omits from the workload."""
    shared_prefix: SharedPrefix | None = None
    """Makes prompts begin alike, for prefix caching. It replaces a trace's `hash_ids`."""
    tokens_per_hash_id: Count | None = None
    """The tokens that each of a trace's `hash_ids` stands for: 512, or 16 in a Bailian trace."""
    conversation: Conversation | None = None
    """`input_tokens` is then what a turn adds, and `rate` and `concurrency` count conversations."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        phases = self._filled_phases()
        needed = [] if self.trace else list(_LENGTHS)
        if self.phases or not self.trace:
            needed.append("requests")
        loops = [(phase.rate is None, phase.concurrency is None) for phase in phases]
        for index, phase in enumerate(phases):
            key: Key = ("phases", index) if self.phases else ()
            for name in needed:
                if getattr(phase, name) is None:
                    other = "" if self.trace else " Give it, or a `trace`."
                    raise InputError(f"this is required, and missing.{other}", key=(*key, name))
            if loops[index] != loops[0]:
                raise InputError("every phase needs a `rate`, or every phase a `concurrency`.", key=key)
        if sum(phase.requests or 0 for phase in phases) > MOST_REQUESTS:
            raise InputError(f"more than {MOST_REQUESTS:,} requests in all.", key=("phases",))
        if (span_s := sum((p.requests or 0) / p.rate for p in phases if p.rate)) > LATEST_S:
            raise InputError(f"the requests would span {span_s:.3g} s; the limit is 1e9.", key=("rate",))
        if self.conversation and not self.trace and self.conversation.turns is None:
            raise InputError("this is required, and missing.", key=("conversation", "turns"))
        if self.conversation and self.trace and not (self.trace.conversation_column or is_text(self.trace)):
            remedy = "Name its column of ids, as in `trace: {file: FILE, conversation_column: session_id}`."
            raise InputError(f"the trace must say which requests are turns. {remedy}", key=("conversation",))
        return self

    def _filled_phases(self) -> list[Phase]:
        """Return the phases with their omitted keys filled in."""
        if not self.phases:
            return [self]
        shared = {name: getattr(self, name) for name in Phase.model_fields}
        phases = []
        for phase in self.phases:
            own = {name: value for name, value in phase if value is not None}
            if phase.rate or phase.concurrency:
                own = {"rate": None, "concurrency": None} | own
            phases.append(Phase.model_construct(**shared | own))
        return phases

    def unused(self) -> Iterator[tuple[Key, str]]:
        first = self._filled_phases()[0]
        for prefix in [(), *(("phases", index) for index in range(len(self.phases)))]:
            if self.trace:
                yield from (
                    ((*prefix, name), Because("the trace gives the lengths", "remove `trace`"))
                    for name in _LENGTHS
                    if name == "input_tokens" or not self._gives_answers
                )
            if first.rate is None:
                yield (
                    (*prefix, "burstiness"),
                    Because("it applies only with `rate`", "set `rate`, in place of any `concurrency`"),
                )
        if self.trace:
            yield ("conversation", "turns"), Because("the trace gives the turns", "remove `trace`")
        if self.trace and self.trace.tokenizer and not is_text(self.trace):
            yield ("trace", "tokenizer"), Because("the trace has counts of tokens", "give a trace of text")
        if not self.trace or self.shared_prefix or self.trace.conversation_column or is_text(self.trace):
            yield (
                ("tokens_per_hash_id",),
                Because(
                    "it applies only to a trace's `hash_ids`",
                    "give such a trace, with no `shared_prefix` or `conversation_column`",
                ),
            )
        if not self._replays_times:
            for key in (("speedup",), ("trace", "time_unit"), ("trace", "keep_bursts")):
                yield (
                    key,
                    Because(
                        "it applies only to a trace's own arrival times",
                        "give a `trace` with times, and neither `rate` nor `concurrency`",
                    ),
                )
        for name in Phase.model_fields if self.phases else ():
            rivals = ("rate", "concurrency") if name in ("rate", "concurrency") else (name,)
            if all(any(getattr(phase, rival) is not None for rival in rivals) for phase in self.phases):
                yield (
                    (name,),
                    Because("every phase sets its own", "take it out of the phases that should share it"),
                )

    def memory(self) -> Iterator[Need]:
        size = TURN_BYTES if self.has_conversations else REQUEST_BYTES
        yield Need(("phases" if self.phases else "requests",), size * self.request_count())

    def request_count(self) -> int:
        asked = sum(phase.requests or 0 for phase in self._filled_phases())
        return asked if asked or self.trace is None else len(self._recorded(self.trace).traffic)

    @property
    def is_closed_loop(self) -> bool:
        return self._filled_phases()[0].concurrency is not None

    @property
    def has_conversations(self) -> bool:
        if self.conversation or (self.trace and self.trace.conversation_column):
            return True
        return bool(
            self.trace and is_text(self.trace) and self._recorded(self.trace).conversations is not None
        )

    @property
    def _gives_answers(self) -> bool:
        """`output_tokens` is for the requests of a text that have no answer."""
        is_given = all(phase.output_tokens is not None for phase in self._filled_phases())
        return bool(
            is_given and self.trace and is_text(self.trace) and self._recorded(self.trace).caps is not None
        )

    @property
    def _replays_times(self) -> bool:
        first = self._filled_phases()[0]
        return bool(self.trace) and not (first.rate or first.concurrency)

    def _recorded(self, trace: Trace) -> Recorded:
        asked = sum(phase.requests or 0 for phase in self._filled_phases())
        return recorded_trace(
            trace, timed=self._replays_times, most=asked if asked and is_text(trace) else None
        )

    def has_prefixes(self) -> bool:
        """Say whether any prompts are known to begin alike."""
        return self.has_conversations or bool(
            self.shared_prefix or (self.trace and self._recorded(self.trace).traffic.prefixes)
        )

    def phase_sizes(self) -> list[int]:
        """Return the number of requests in each phase, after checking the trace against them."""
        sizes = [phase.requests or 0 for phase in self._filled_phases()]
        if self.trace is None:
            return sizes
        trace, path = self._recorded(self.trace).traffic, self.trace.file.path
        if sum(sizes) > len(trace):
            message = f"{sum(sizes):,} requests are asked for, and {path} has {len(trace):,}."
            raise InputError(message, key=("workload", "phases" if self.phases else "requests"))
        if self.speedup and trace.arrival_s is None and self._replays_times:
            raise InputError(f"{path} has no arrival times.", key=("workload", "speedup"))
        if self.speedup and trace.arrival_s is not None and trace.arrival_s[-1] > LATEST_S * self.speedup:
            raise InputError("this stretches the trace past 30 years.", key=("workload", "speedup"))
        return sizes if sum(sizes) else [len(trace)]

    def traffic(self, context: Context) -> Traffic:
        """Draw the requests. Lengths and arrivals have streams of their own, so either can vary alone."""
        sizes = self.phase_sizes()
        phases = list(zip(self._filled_phases(), sizes, strict=True))
        drawn = (
            self._generated(phases, context) if self.trace is None else self._replayed(self.trace, context)
        )
        conversation, count = drawn.conversation, len(drawn)
        arrival_s, think_s, prefixes, clients = drawn.arrival_s, drawn.think_s, drawn.prefixes, None
        if self.speedup:
            arrival_s, think_s = (
                None if each is None else each / self.speedup for each in (arrival_s, think_s)
            )
        if self.conversation and self.conversation.think_s:
            think_s = self.conversation.think_s.sample(count, context.rng("think_s"))
        notes = drawn.notes
        if think_s is None and conversation is not None and self.trace and is_text(self.trace):
            notes += (
                "Each turn is sent as soon as its last is answered. Set workload.conversation.think_s.",
            )
        if shared := self.shared_prefix:
            kinds = Prefixes(([kind] for kind in range(shared.count)), tokens_per_id=shared.tokens)
            chosen = context.rng("prefixes").integers(shared.count, size=count)
            prefixes = kinds[chosen if conversation is None else chosen[conversation]]
        elif prefixes := copy.copy(prefixes):
            prefixes.tokens_per_id = self.tokens_per_hash_id or prefixes.tokens_per_id
        if self.is_closed_loop:
            clients = np.repeat(np.array([phase.concurrency for phase, _ in phases], np.int32), sizes)
        elif phases[0][0].rate is not None:
            arrival_s = _arrivals(phases, conversation, context.rng("arrivals"))
        return Traffic(
            drawn.input_tokens,
            drawn.output_tokens,
            arrival_s=arrival_s,
            concurrency=clients,
            prefixes=prefixes,
            conversation=conversation,
            think_s=think_s,
            notes=notes,
        )

    def _replayed(self, trace: Trace, context: Context) -> Traffic:
        context.path(trace.file)
        sizes, outputs = self.phase_sizes(), None
        if self._gives_answers:
            phases = list(zip(self._filled_phases(), sizes, strict=True))
            outputs = _lengths(phases, "output_tokens", context.rng("output_tokens"))
        return self._recorded(trace).replayed(context.rng("ticks"), sum(sizes), outputs)

    def _generated(self, phases: list[tuple[Phase, int]], context: Context) -> Traffic:
        inputs, outputs = (_lengths(phases, name, context.rng(name)) for name in _LENGTHS)
        if self.conversation is None or self.conversation.turns is None:
            return Traffic(inputs, outputs)
        conversation = drawn_conversations(self.conversation.turns, self.phase_sizes(), context.rng("turns"))
        system_tokens = self.shared_prefix.tokens if self.shared_prefix else 0
        prompts = whole_prompts(inputs, outputs, conversation, system_tokens)
        return Traffic(prompts, outputs, conversation=conversation)


def _with_models_tokenizer(workload: Workload, info: ValidationInfo) -> Workload:
    trace, model = workload.trace, info.data.get("model")
    if trace is None or trace.tokenizer or model is None or not is_text(trace):
        return workload
    try:
        config = Path(model.source)  # Under any name, it is no vocabulary. One may lie beside it.
        found = find_tokenizer(str(config.parent) if config.is_absolute() else model.source, Sources.of(info))
    except InputError as error:
        problem = f"this trace is text, and {model.name} has no tokenizer at hand: {error.message}"
        raise InputError(f"{problem} {NAME_A_TOKENIZER}", key=("trace",)) from error
    return workload.model_copy(update={"trace": trace.model_copy(update={"tokenizer": found})})


ModelsWorkload = Annotated[Workload, AfterValidator(_with_models_tokenizer)]
"""For settings whose `model` comes before it. A trace that is text is counted with that model's tokenizer."""


def _lengths(phases: list[tuple[Phase, int]], name: str, rng: np.random.Generator) -> NDArray[np.int32]:
    parts: list[NDArray[np.int32]] = [getattr(phase, name).sample(size, rng) for phase, size in phases]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _arrivals(
    phases: list[tuple[Phase, int]], conversation: NDArray[np.int32] | None, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return each request's time. Every turn has the time at which its conversation starts."""
    if conversation is None:
        return _starts(phases, rng)
    opens = np.split(first_turns(conversation), np.cumsum([size for _, size in phases])[:-1])
    opened = [(phase, int(own.sum())) for (phase, _), own in zip(phases, opens, strict=True) if own.any()]
    return _starts(opened, rng)[conversation]


def _starts(phases: list[tuple[Phase, int]], rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw gamma gaps, rescaled so that each phase lasts requests / rate, as `vllm bench serve` does."""
    gaps_s, start = np.empty(sum(size for _, size in phases)), 0
    for phase, size in phases:
        assert phase.rate is not None
        drawn = rng.standard_gamma(phase.burstiness or 1.0, out=gaps_s[start : start + size])
        drawn += 1e-100  # never all zero
        drawn *= size / phase.rate / drawn.sum()
        start += size
    return np.cumsum(gaps_s, out=gaps_s)
