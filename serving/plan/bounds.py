"""The fewest replicas that a configuration could need, from its step cost alone.

Every estimate here errs towards too few, so that the search can pass over smaller fleets unsimulated.
"""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.plan.draws import Draw
from hwbed.serving.plan.errors import worse_by
from hwbed.serving.plan.space import Layout, Shape
from hwbed.serving.plan.trials import tightened
from hwbed.serving.simulate.targets import parts_of
from hwbed.sim import Deployment, Run, Traffic
from hwbed.sim.cost.attention import Shape as StepShape
from hwbed.sim.cost.kernels import Real
from hwbed.sim.cost.probe import kv_tokens, typical_load
from hwbed.sim.cost.step import step_parts, step_seconds
from hwbed.sim.results.load import offered_rate, start_times
from hwbed.sim.results.trust import judge
from hwbed.sim.simulation import unshared_tokens

_STEADY_SLACK, _ALONE_SLACK = 0.88, 0.95
"""Real steps are taken to be this much quicker than a typical one, and than one request's alone."""
_BAND_SLACK = 0.97
_ROOM_SLACK = 1.3
"""So many more requests may run than the KV memory holds at their mean length."""
_TAIL_PERCENT = 95
"""A target on TPOT from this percentile on must be met by the mean step too."""
_PEAK_FACTORS = tuple(1.03**power for power in range(200))
_LONGEST_COUNTED, _LATE_SLACK = 98, 2
_REQUESTS_A_STEP = 2.0 ** np.arange(-20, 14, 0.125)


class Lengths(NamedTuple):
    prompts: NDArray[np.int32]
    """Each request's tokens that must be computed."""
    decodes: float
    """The mean tokens that follow a request's first."""
    context: float
    """Of the mean decode."""
    is_shared: bool


def _lengths(traffic: Traffic, caches: bool) -> Lengths:
    prompts = unshared_tokens(traffic) if caches else traffic.input_tokens
    decodes = traffic.output_tokens - 1.0
    context = np.average(traffic.input_tokens + decodes / 2, weights=decodes) if decodes.any() else 1.0
    return Lengths(prompts, decodes.mean(), float(context), bool((prompts < traffic.input_tokens).any()))


def _step_s(server: Deployment, lengths: Lengths, decodes: Real, tokens: Real, start: Real = 0.0) -> Real:
    """Time a step whose every launch is in a CUDA graph. Every rank has the same load."""
    cost, has_prefill = server.cost, bool(np.any(tokens))
    host = cost.host._replace(decode_graph_tokens=10**9, prefill_graph_tokens=10**9, pads_graphs=False)
    cost = cost if server.execution.eager else cost._replace(host=host)
    length = np.maximum(np.minimum(tokens, lengths.prompts.mean()), 1.0)
    shape = StepShape(
        decodes, decodes * (1 + server.limits.speculation.drafts), tokens / length, tokens, length
    )
    load = typical_load(cost, shape, lengths.context, 0.0, start, length, has_prefill)
    ranks = server.limits.ranks
    load = load._replace(all_tokens=load.tokens * ranks, all_requests=load.requests * ranks)
    return step_seconds(cost, step_parts(cost, load, has_prefill))


def _peak_factor(traffic: Traffic, prompts: NDArray[np.int32], wait_s: float, percent: float) -> float:
    """Return how far above the mean rate prompts must be computed, for few enough to wait this long.

    All replicas share one queue here, as in Lindley's recursion. A very long prompt holds up only one of
    them in truth, so it counts as a shorter one.
    """
    arrival_s = np.asarray(traffic.arrival_s)
    work = np.minimum(prompts, np.percentile(prompts, _LONGEST_COUNTED)) / prompts.mean()
    before, rate = np.cumsum(work) - work, offered_rate(traffic)
    allowed = _LATE_SLACK * (len(work) * (1 - percent / 100) + 2)

    def is_enough(factor: float) -> bool:
        excess_s = before / (factor * rate) - arrival_s
        return bool((excess_s - np.minimum.accumulate(excess_s) > wait_s).sum() <= allowed)

    return float(_PEAK_FACTORS[max(bisect.bisect_left(_PEAK_FACTORS, True, key=is_enough) - 1, 0)])


class Steady(NamedTuple):
    """A replica in a steady state, at each of `_REQUESTS_A_STEP`."""

    rate: NDArray[np.float64]
    """Requests a second, at the next point, so that no rate between two points is lost."""
    tpot_ms: NDArray[np.float64]
    running: NDArray[np.float64]
    """Requests that decode, on one rank."""
    tokens: NDArray[np.float64]
    """Of one step."""


def _steady(server: Deployment, lengths: Lengths, budgets: list[int]) -> dict[tuple[str, int], Steady]:
    """Return the states of a replica that does both phases, and of one that does either, at each budget."""
    limits, budget = server.limits, np.array(budgets, float)[:, None]
    gained = 1 + sum(limits.speculation.rates)
    decodes, prompts = _REQUESTS_A_STEP * lengths.decodes / gained, _REQUESTS_A_STEP * lengths.prompts.mean()
    decode_tokens, share = decodes * (1 + limits.speculation.drafts), np.minimum(prompts / budget, 1)
    decode_s = _step_s(server, lengths, decodes, 0.0) * bool(lengths.decodes)
    prefill_s = _step_s(server, lengths, 0.0, budget)
    # Prompts may come evenly, or a whole budget at a time, beside the decodes or apart from them.
    mixed_s = (1 - share) * decode_s + share * _step_s(server, lengths, decodes, budget)
    both_s = np.minimum(
        np.minimum(mixed_s, decode_s + prompts / budget * prefill_s),
        _step_s(server, lengths, decodes, prompts),
    )
    apart_s = np.minimum(prompts / budget * prefill_s, _step_s(server, lengths, 0.0, prompts))

    def state(step_s: Real, running: Real, tokens: Real) -> Steady:
        step_s = np.maximum(_STEADY_SLACK * step_s, 1e-12)
        rate = _REQUESTS_A_STEP / step_s * limits.ranks * limits.stages
        return Steady(np.append(rate[1:], rate[-1]), 1e3 * step_s / gained, running * limits.stages, tokens)

    states = {}
    for row, size in enumerate(budgets):
        states["both", size] = state(both_s[row], decodes, decode_tokens + prompts)
        states["prefill", size] = state(apart_s[row], 0 * decodes, prompts)
        states["decode", size] = state(decode_s, decodes, decode_tokens)
    return states


def _alone_ms(server: Deployment, lengths: Lengths, budgets: list[int], target: str) -> dict[int, float]:
    """Return, by budget, what a target's metric is at least, on an idle server."""
    (percent, latency), limits = parts_of(target), server.limits
    lone = replace(server, limits=limits._replace(ranks=1))
    if latency in ("tpot", "itl"):
        step_s = _step_s(lone, lengths._replace(context=1.0), 1.0, 0.0) * bool(lengths.decodes)
        return dict.fromkeys(budgets, float(1e3 * _ALONE_SLACK * step_s / (1 + limits.speculation.drafts)))
    prompt = np.percentile(lengths.prompts, percent, method="lower") if percent else lengths.prompts.mean()
    chunks = np.ceil(prompt / np.array(budgets)) if limits.chunked_prefill else np.ones(len(budgets))
    chunk = prompt / chunks
    prefill_s = chunks * _step_s(
        lone, lengths._replace(prompts=np.array([prompt])), 0.0, chunk, (prompt - chunk) / 2
    )
    if limits.stages > 1:  # The chunks of one prompt are on several stages at once.
        prefill_s = prefill_s / (limits.stages if limits.stage_tokens else np.minimum(chunks, limits.stages))
    return dict(zip(budgets, 1e3 * (_ALONE_SLACK if percent else _STEADY_SLACK) * prefill_s, strict=True))


@dataclass(eq=False)
class Bounds:
    draw: Draw
    limits: Mapping[str, float]
    sample: Run
    """Any run of this traffic. An error band depends on the traffic's lengths."""

    def __post_init__(self) -> None:
        self._outlooks: dict[Layout, Outlook] = {}
        self._peaks: dict[bool, float] = {}
        self.lengths = {caches: _lengths(self.draw.possible, caches) for caches in (False, True)}
        self.span_s = float(np.ptp(start_times(self.draw.possible)))
        self.extent = replace(self.sample.extent(), decodes=1)

    def peak_factor(self, caches: bool) -> float:
        """Return the most that a target on TTFT asks of the prefill rate, over the mean."""
        if caches not in self._peaks:
            traffic, factors = self.draw.possible, [1.0]
            for name, limit in self.limits.items() if traffic.conversation is None else ():
                percent, latency = parts_of(name)
                if percent and latency in ("ttft", "e2el"):
                    factors.append(_peak_factor(traffic, self.lengths[caches].prompts, limit / 1e3, percent))
            self._peaks[caches] = max(factors)
        return self._peaks[caches]

    def of(self, layout: Layout) -> "Outlook":
        if layout not in self._outlooks:
            self._outlooks[layout] = Outlook(self, layout)
        return self._outlooks[layout]

    def replicas(self, shape: Shape, level: float) -> float:
        """Return the least that could hold at `level`. It is a fraction, and infinite if none could."""
        return self.of(shape.layout).replicas(shape, level)


class Outlook:
    """What one layout can do at best."""

    def __init__(self, bounds: Bounds, layout: Layout) -> None:
        self._bounds, self._server = bounds, layout.server
        self._lengths = bounds.lengths[layout.server.prefix_caching]
        self._budgets = sorted({each.budget for each in layout.tunings})
        self._bands: dict[bool, Bands] = {}
        self._pools: dict[object, list[float]] = {}

    @cached_property
    def _states(self) -> dict[tuple[str, int], Steady]:
        return _steady(self._server, self._lengths, self._budgets)

    @cached_property
    def _alone_ms(self) -> dict[str, dict[int, float]]:
        return {
            name: _alone_ms(self._server, self._lengths, self._budgets, name) for name in self._bounds.limits
        }

    def least_bands(self, has_pools: bool) -> Bands:
        """Return the bands of an idle server. Load only widens them."""
        if has_pools not in self._bands:
            server, bounds = self._server, self._bounds
            traits = bounds.sample.traits(server)._replace(waiting=0.0, pools=float(has_pools))
            bands = judge(server, bounds.extent.of_server(server), traits).bands
            self._bands[has_pools] = Bands.model_construct(
                **{name: _BAND_SLACK * band for name, band in bands}
            )
        return self._bands[has_pools]

    def strain_alone(self, budget: int, limits: Mapping[str, float]) -> float:
        """Return the largest of an idle server's metrics, each over its limit."""
        return max(self._alone_ms[name][budget] / limit for name, limit in limits.items())

    def _pool(self, work: str, shape: Shape, stretch: float, limits: Mapping[str, float]) -> float:
        """Return the replicas that keep up with this work, with a mean step within TPOT's limit."""
        (_, budget, slots), lengths, rate = shape.tuning, self._lengths, self._bounds.draw.rate * stretch
        state = self._states[work, budget]
        room = (
            math.inf
            if lengths.is_shared
            else _ROOM_SLACK * kv_tokens(self._server.limits.memory, lengths.context)
        )
        fits = (state.running <= min(slots, room / lengths.context)) & (state.tokens <= budget)
        needed = rate / state.rate[fits].max(initial=1e-30)
        for name, limit in limits.items() if lengths.decodes else ():
            percent, latency = parts_of(name)
            if latency == "tpot" and (percent or 0) >= _TAIL_PERCENT:
                # Short traffic never reaches its steady state: its work is spread over the drain too.
                share = self._bounds.span_s / (self._bounds.span_s + lengths.decodes * limit / 1e3)
                is_quick = (state.tpot_ms * stretch <= limit) | (state.running <= self._server.limits.stages)
                needed = max(needed, rate * share / state.rate[fits & is_quick].max(initial=1e-30))
        return float(needed)

    def load(self, shape: Shape) -> float:
        """Return the replicas that only keep up."""
        works = ("prefill", "decode") if shape.has_pools else ("both",)
        return sum(self._pool(work, shape, 1.0, {}) for work in works)

    def _least(self, shape: Shape, level: float) -> list[float]:
        """Return the replicas of each pool."""
        bands, limits, budget = self.least_bands(shape.has_pools), self._bounds.limits, shape.tuning.budget
        stretch, tight = worse_by(bands.throughput, level), tightened(limits, bands, level)
        if max(self.strain_alone(budget, tight), stretch * self.strain_alone(budget, limits)) > 1:
            return [math.inf] * (1 + shape.has_pools)
        peak = self._bounds.peak_factor(self._server.prefix_caching)
        prefills, work = (
            self._pool("prefill", shape, stretch * peak, {}),
            "decode" if shape.has_pools else "both",
        )
        answering = max(self._pool(work, shape, stretch, limits), self._pool(work, shape, 1.0, tight))
        return [prefills, answering] if shape.has_pools else [max(prefills, answering)]

    def replicas(self, shape: Shape, level: float) -> float:
        scheduler, budget, slots = shape.tuning
        if (key := (shape.has_pools, budget, slots, level)) not in self._pools:
            self._pools[key] = self._least(shape, level)
        if not shape.has_pools:
            return self._pools[key][0]
        prefills, decoders = self._pools[key]
        for replicas in range(2, shape.most + 1) if prefills + decoders <= shape.most else ():
            first = scheduler.prefill_replicas(replicas)
            if first >= prefills and replicas - first >= decoders:
                return replicas
        return math.inf
