"""Picks the candidates worth a closer look, and finds how much each can take."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwbed.serving.plan.search import Bracket
from hwbed.serving.plan.trials import Trial, Trials, described
from hwbed.serving.simulate import targets
from hwbed.sim import Run, Traffic

_NEAR_MISSES = 2
_HALVINGS = 8
_SLOWEST = 1 / 64


def _firsts(trials: Iterable[Trial], kind: Callable[[Trial], Hashable]) -> list[Trial]:
    firsts: dict[Hashable, Trial] = {}
    for trial in trials:
        firsts.setdefault(kind(trial), trial)
    return list(firsts.values())


def _family(trial: Trial) -> Hashable:
    """Candidates that differ only in token budget, slots or replicas count as one choice."""
    serving = trial.shape.serving
    return serving.gpu.name, trial.shape.gpus, serving.engine.quantization, serving.scheduler.name


def choose(made: list[Trial], count: int) -> list[Trial]:
    """Return the cheapest that meet the targets and each GPU's best, then the nearest cheaper misses."""
    # EB+ that never leaves MB, or slots that never fill, only repeat a candidate.
    ranked = sorted(made, key=lambda trial: trial.rank)
    made = _firsts(ranked, lambda trial: (trial.shape.offer.name, trial.cost, trial.strain, trial.duration_s))
    meeting = [trial for trial in made if trial.meets]
    chosen = {*_firsts(meeting, _family)[:count], *_firsts(meeting, lambda trial: trial.shape.offer.name)}
    cheapest = meeting[0].cost if meeting else math.inf
    missing = sorted((trial for trial in made if trial.cost < cheapest), key=lambda t: (t.strain, t.cost))
    misses = _firsts(missing, _family)[: _NEAR_MISSES if meeting else count]
    return [trial for trial in meeting if trial in chosen] + misses


def _sustainable_rate(trial: Trial, run: Run, trials: Trials) -> float:
    """Return the highest mean rate at which the same traffic, replayed faster or slower, meets the targets.

    A short trace can meet them while its queue grows, so the rate is at most the saturated one.
    """
    serving, arrival_s, offered = trial.shape.at(trial.replicas), run.traffic.arrival_s, trials.offered_rate

    def meets(speed: float) -> bool:
        lengths = run.traffic.input_tokens, run.traffic.output_tokens
        same = {name: getattr(run.traffic, name) for name in ("prefixes", "conversation", "think_s")}
        faster = Traffic(*lengths, arrival_s=np.asarray(arrival_s) / speed, **same)
        return trials.judged(trial.shape, trial.replicas, serving.serve(faster)).meets

    high = trials.capacity(trial.shape, run) / offered
    if meets(high):
        return high * offered
    low, high = (1.0, high) if trial.meets and high > 1 else (min(high, 1) * _SLOWEST, min(high, 1))
    if not meets(low):
        return 0.0
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low * offered


@dataclass(frozen=True)
class Finalist:
    trial: Trial
    run: Run
    slow: Trial
    fast: Trial
    safe: Trial | None
    """The same shape, with the fewest replicas that are safe."""
    sustainable_rate: float

    @property
    def verdict(self) -> str:
        meeting = [each.meets for each in (self.slow, self.trial, self.fast)]
        return "safe" if all(meeting) else "marginal" if any(meeting) else "failing"

    def row(self) -> dict[str, Any]:
        trial, metrics = self.trial, self.run.metrics()
        spent, outputs = trial.cost * trial.duration_s / 3600, metrics["total_output_tokens"]
        tokens = metrics["total_input_tokens"] + outputs
        return {
            "verdict": self.verdict,
            **trial.row(),
            "strain_if_slow": self.slow.strain,
            "strain_if_fast": self.fast.strain,
            "safe_deployment": described(self.safe.row()) if self.safe else None,
            "safe_cost_per_hour": self.safe.cost if self.safe else math.nan,
            "cost_per_million_tokens": 1e6 * spent / tokens if tokens else math.nan,
            "cost_per_million_output_tokens": 1e6 * spent / outputs if tokens else math.nan,
            "sustainable_rate": self.sustainable_rate,
            "request_goodput": targets.goodput(self.run, trial.shape.serving.targets),
            "in_stock_vllm": trial.is_stock,
            **self.run.trust().columns(),
        }


def examine(trial: Trial, trials: Trials) -> Finalist:
    """Rerun with step times at both ends of the throughput's band, since one is the other's inverse."""
    shape, run = trial.shape, trial.shape.at(trial.replicas).serve(trials.traffic)
    stretch = 1 + run.trust().bands.throughput
    slow, fast = (trials.stretched(shape, trial.replicas, each) for each in (stretch, 1 / stretch))
    if trial.is_hopeless:
        return Finalist(trial, run, slow, fast, None, 0.0)
    safe = Bracket(trial.replicas - 1, shape.most)
    safe.tell(trial.replicas, trial.meets and slow.meets)
    while replicas := safe.next():
        meets = trials.of(shape, replicas).meets and trials.stretched(shape, replicas, stretch).meets
        safe.tell(replicas, meets)
    grown = trials.of(shape, safe.enough) if safe.enough else None
    return Finalist(trial, run, slow, fast, grown, _sustainable_rate(trial, run, trials))
