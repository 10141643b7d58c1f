"""Rules candidates out on short stretches of the traffic, where a whole run would only confirm the miss."""

import math
from collections.abc import Mapping

import numpy as np

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.plan.errors import worse_by
from hwbed.serving.plan.space import Candidate
from hwbed.serving.plan.trials import EVEN, Trials, sameness, serve, tightened
from hwbed.serving.simulate.targets import parts_of
from hwbed.sim import Run, Traffic

_WINDOWS, _MOST_TRIED = 16, 4
_FEWEST_REQUESTS = 400
_FIXED_RULES = ("default", "mb", "pd")
_MARGIN, _SPARE_REQUESTS = 1.25, 5
"""A stretch starts on an empty server, so it does better than in a whole run, but for the router's luck."""


def _windows(traffic: Traffic, learns: bool) -> list[Traffic]:
    """Return the busiest stretches. Where a cache must warm, or a scheduler learn, only the start will do."""
    assert traffic.arrival_s is not None
    size = max(len(traffic) // _WINDOWS, _FEWEST_REQUESTS)
    if len(traffic) < 3 * size:
        return []
    if learns or traffic.prefixes or traffic.conversation is not None:
        return [traffic[: max(size, len(traffic) // 6)]]
    tokens = np.cumsum(traffic.input_tokens + traffic.output_tokens, dtype=float)
    pace = (tokens[size:] - tokens[:-size]) / (traffic.arrival_s[size:] - traffic.arrival_s[:-size] + 1e-9)
    windows: list[Traffic] = []
    while len(windows) < min(_MOST_TRIED, len(traffic) // (2 * size)) and pace.max() > 0:
        start = int(pace.argmax())
        windows.append(traffic[start : start + size])
        pace[max(start - size, 0) : start + size] = 0
    return windows


def _allowance_used(run: Run, limits: Mapping[str, float], requests: int) -> list[float]:
    """Return the share that this run uses of what each target allows all the `requests` together."""
    latencies, shares = run._latencies_ms(), []
    for name, limit in limits.items():
        percent, latency = parts_of(name)
        if latency not in latencies:
            shares.append(0.0)
        elif percent is None:
            shares.append(np.nansum(latencies[latency]) / (_MARGIN * limit * requests))
        else:
            allowed = _MARGIN * requests * (1 - percent / 100) + _SPARE_REQUESTS
            shares.append((latencies[latency] > limit).sum() / allowed)
    return shares


def _but_for_slots(candidate: Candidate, level: float) -> object:
    (scheduler, budget, _), layout = candidate.shape.tuning, candidate.shape.layout
    return layout, scheduler, budget, candidate.replicas, level


class Screen:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._windows = {learns: _windows(trials.draws[0].possible, learns) for learns in (False, True)}
        self._answers: dict[object, bool] = {}
        self._free_slots: dict[object, int] = {}
        self._slower_missed_last = True
        self.stopped: set[object] = set()

    def _missing_batch(self, candidate: Candidate, stretch: float, limits: Mapping[str, float]) -> int | None:
        """If it misses, return the largest batch that it ran."""
        used, batch = np.zeros(len(limits)), 0
        learns = candidate.shape.tuning.scheduler.name not in _FIXED_RULES
        for done, window in enumerate(self._windows[learns], start=1):
            run = serve(candidate, window, stretch)
            self._trials.tick()
            used += _allowance_used(run, limits, len(self._trials.draws[0].traffic))
            batch = max(batch, run.peak_running)
            if not done / (2 * _MOST_TRIED) <= used.max() <= 1:  # It has missed, or is not on course to.
                break
        return batch if used.max() > 1 else None

    def has_missed(self, candidate: Candidate, level: float) -> bool:
        """Slots that never filled made no difference, so such a miss stands for other slot counts too."""
        return self._free_slots.get(_but_for_slots(candidate, level), math.inf) < candidate.shape.tuning.slots

    def rules_out(self, candidate: Candidate, level: float, least_bands: Bands) -> bool:
        if (key := (sameness(candidate), level)) not in self._answers:
            limits = self._trials.limits
            ways = {True: (worse_by(least_bands.throughput, level), limits)}
            ways |= {False: (1.0, tightened(limits, least_bands, level))} if level >= EVEN else {}
            self._answers[key] = False
            for is_slower in sorted(ways, key=lambda each: each != self._slower_missed_last):
                if (batch := self._missing_batch(candidate, *ways[is_slower])) is not None:
                    self._answers[key], self._slower_missed_last = True, is_slower
                    self.stopped.add(key[0])
                    if batch < candidate.shape.tuning.slots:
                        self._free_slots[_but_for_slots(candidate, level)] = batch
                    break
        return self._answers[key]
