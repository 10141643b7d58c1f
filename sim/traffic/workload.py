"""A scenario's description of traffic, and the requests drawn from it."""

import copy
from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.memory import Need
from hwbed.core.settings import Count, Positive, Settings
from hwbed.core.study import Context
from hwbed.sim.traffic.lengths import Lengths
from hwbed.sim.traffic.prefixes import Prefixes
from hwbed.sim.traffic.requests import LATEST_S, Traffic
from hwbed.sim.traffic.traces import Recorded, Trace, recorded_trace

MOST_REQUESTS = 100_000_000
REQUEST_BYTES = 90
"""What simulating takes for each request, as measured on three million."""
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
    """How much of each prompt is a system prompt. It is part of the input, not added to it."""
    count: Count = Field(default=1, le=1_000_000)
    """How many different ones there are. Each request draws one."""


class Workload(Phase):
    """Generated or replayed requests. With no rate, concurrency or trace times, all are sent at once."""

    trace: Trace | None = None
    """A file of lengths, and of arrival times unless `concurrency` or `rate` is given."""
    speedup: Positive | None = None
    """Replays the trace's own times this many times faster."""
    phases: tuple[Phase, ...] = ()
    """Stretches of traffic, one after another. Each takes the keys that it omits from the workload."""
    shared_prefix: SharedPrefix | None = None
    """Makes prompts begin alike, for prefix caching. It replaces a trace's `hash_ids`."""
    tokens_per_hash_id: Count | None = None
    """The tokens that each of a trace's `hash_ids` stands for: 512, or 16 in a Bailian trace."""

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
                yield from (((*prefix, name), "the trace gives the lengths") for name in _LENGTHS)
            if first.rate is None:
                yield (*prefix, "burstiness"), "it applies only with `rate`"
        if not self.trace or self.shared_prefix:
            yield ("tokens_per_hash_id",), "it applies only to a trace's `hash_ids`"
        if not self._replays_times:
            for key in (("speedup",), ("trace", "time_unit"), ("trace", "keep_bursts")):
                yield key, "it applies only to a trace's own arrival times"
        for name in Phase.model_fields if self.phases else ():
            rivals = ("rate", "concurrency") if name in ("rate", "concurrency") else (name,)
            if all(any(getattr(phase, rival) is not None for rival in rivals) for phase in self.phases):
                yield (name,), "every phase sets its own"

    def memory(self) -> Iterator[Need]:
        yield Need(("phases" if self.phases else "requests",), REQUEST_BYTES * self.request_count())

    def request_count(self) -> int:
        asked = sum(phase.requests or 0 for phase in self._filled_phases())
        return asked if asked or self.trace is None else len(self._recorded(self.trace).traffic)

    @property
    def is_closed_loop(self) -> bool:
        return self._filled_phases()[0].concurrency is not None

    @property
    def _replays_times(self) -> bool:
        first = self._filled_phases()[0]
        return bool(self.trace) and not (first.rate or first.concurrency)

    def _recorded(self, trace: Trace) -> Recorded:
        return recorded_trace(trace, timed=self._replays_times)

    def has_prefixes(self) -> bool:
        return bool(self.shared_prefix or (self.trace and self._recorded(self.trace).traffic.prefixes))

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
        arrival_s = prefixes = None
        notes: tuple[str, ...] = ()
        if self.trace is not None:
            context.path(self.trace.file)
            trace = self._recorded(self.trace).replayed(context.rng("ticks"), sum(sizes))
            inputs, outputs, notes = trace.input_tokens, trace.output_tokens, trace.notes
            arrival_s = None if trace.arrival_s is None else trace.arrival_s / (self.speedup or 1)
            if prefixes := copy.copy(trace.prefixes):
                prefixes.tokens_per_id = self.tokens_per_hash_id or prefixes.tokens_per_id
        else:
            inputs, outputs = (_lengths(phases, name, context.rng(name)) for name in _LENGTHS)
        if shared := self.shared_prefix:
            kinds = Prefixes(([kind] for kind in range(shared.count)), tokens_per_id=shared.tokens)
            prefixes = kinds[context.rng("prefixes").integers(shared.count, size=len(inputs))]
        if phases[0][0].concurrency is not None:
            clients = np.repeat(np.array([phase.concurrency for phase, _ in phases], np.int32), sizes)
            return Traffic(inputs, outputs, concurrency=clients, prefixes=prefixes)
        if phases[0][0].rate is not None:
            arrival_s = _arrivals(phases, context.rng("arrivals"))
        return Traffic(inputs, outputs, arrival_s=arrival_s, prefixes=prefixes, notes=notes)


def _lengths(phases: list[tuple[Phase, int]], name: str, rng: np.random.Generator) -> NDArray[np.int32]:
    parts: list[NDArray[np.int32]] = [getattr(phase, name).sample(size, rng) for phase, size in phases]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _arrivals(phases: list[tuple[Phase, int]], rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw gamma gaps, rescaled so that each phase lasts requests / rate, as `vllm bench serve` does."""
    gaps_s, start = np.empty(sum(size for _, size in phases)), 0
    for phase, size in phases:
        assert phase.rate is not None
        drawn = rng.standard_gamma(phase.burstiness or 1.0, out=gaps_s[start : start + size])
        drawn += 1e-100  # never all zero
        drawn *= size / phase.rate / drawn.sum()
        start += size
    return np.cumsum(gaps_s, out=gaps_s)
