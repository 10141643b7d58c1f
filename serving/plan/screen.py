"""Rules candidates out on short stretches of the traffic, where a whole run would only confirm the miss."""

from collections.abc import Mapping

import numpy as np

from hwbed.core.hardware.calibration import Bands
from hwbed.serving.plan.errors import worse_by
from hwbed.serving.plan.space import Candidate
from hwbed.serving.plan.trials import Trials, sameness, serve, tightened
from hwbed.serving.simulate.targets import parts_of
from hwbed.sim import Run, Traffic

_WINDOWS, _MOST_TRIED = 16, 4
_FEWEST_REQUESTS = 400
_MARGIN, _SPARE_REQUESTS = 1.25, 5
"""A stretch starts on an empty server, so it does better than in a whole run, but for the router's luck."""


def _windows(traffic: Traffic) -> list[Traffic]:
    """Return the busiest stretches. A cache is cold at first, so with one only the start will do."""
    assert traffic.arrival_s is not None
    size = max(len(traffic) // _WINDOWS, _FEWEST_REQUESTS)
    if len(traffic) < 3 * size:
        return []
    if traffic.prefixes or traffic.conversation is not None:
        return [traffic[: max(size, len(traffic) // 6)]]
    tokens = np.cumsum(traffic.input_tokens + traffic.output_tokens, dtype=float)
    pace = (tokens[size:] - tokens[:-size]) / (traffic.arrival_s[size:] - traffic.arrival_s[:-size] + 1e-9)
    windows = []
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


class Screen:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._windows = trials, _windows(trials.draws[0].possible)
        self._answers: dict[object, bool] = {}
        self._tries_slower_first = True
        self.stopped: set[object] = set()

    def _misses(self, candidate: Candidate, stretch: float, limits: Mapping[str, float]) -> bool:
        used, requests = np.zeros(len(limits)), len(self._trials.draws[0].traffic)
        for done, window in enumerate(self._windows, start=1):
            used += _allowance_used(serve(candidate, window, stretch), limits, requests)
            self._trials.tick()
            if not done / (2 * _MOST_TRIED) <= used.max() <= 1:  # It has missed, or is not on course to.
                break
        return bool(used.max() > 1)

    def rules_out(self, candidate: Candidate, level: float, least_bands: Bands) -> bool:
        if (key := (sameness(candidate), level)) not in self._answers:
            limits = self._trials.limits
            ways = {
                True: (worse_by(least_bands.throughput, level), limits),
                False: (1.0, tightened(limits, least_bands, level)),
            }
            order = [self._tries_slower_first, not self._tries_slower_first][
                : 1 + (ways[True] != ways[False])
            ]
            missed = next((way for way in order if self._misses(candidate, *ways[way])), None)
            self._answers[key] = missed is not None
            if missed is not None:
                self._tries_slower_first = missed
                self.stopped.add(key[0])
        return self._answers[key]
