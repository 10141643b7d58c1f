"""Sends ten million requests through one gate, as a gateway would, and times its decisions.

Requests overlap, are settled late, and draw on a budget that renews. It exits with 1 if memory or the time
of a decision grows, or if a solve holds up a request. A number on the command line replaces the ten million.
"""

import copy
import resource
import sys
import time
from collections import deque

import numpy as np

from hwbed.methods.admission import Gate

REQUESTS, PARTS, WINDOWS, LATE_BY, TIMED = 10_000_000, 10, 24, 256, 12_000
MOST_GROWTH, MOST_SLOWING, MOST_OF_A_SOLVE = 1.02, 1.25, 0.25
USES = {"a": [1.0, 0.0], "b": [0.0, 1.0]}
BUDGET, ORACLE = (0.1, 0.3), 0.64
"""For a period, in the orthogonal environment."""


class Gateway:
    def __init__(self, requests: int) -> None:
        window = requests // WINDOWS
        self.sent, self.earned, self.open = 0, 0.0, deque[int | None]([None] * LATE_BY)
        self.gate = Gate(
            list(USES),
            [window * each for each in BUDGET],
            window,
            most_reward=2,
            most_consumption=1,
            renew_s=window,
            clock=self.clock,
        )

    def clock(self) -> float:
        return self.sent

    def serve(self, reward: float) -> None:
        name = self.gate.choose()
        self.sent += 1
        self.open.append(ticket := self.gate.admit(reward, USES[name], configuration=name))
        self.earned += reward if ticket else 0
        if answered := self.open.popleft():
            self.gate.settle(answered)


def request_micros(gateway: Gateway, rewards: list[float]) -> list[float]:
    """Time each request on a copy. A gate repeats itself exactly, so several runs can shed the noise."""
    own, micros = copy.deepcopy(gateway), []
    for reward in rewards:
        started = time.thread_time()
        own.serve(reward)
        micros.append(1e6 * (time.thread_time() - started))
    return micros


def solve_micros(gateway: Gateway) -> float:
    gate, started = copy.deepcopy(gateway).gate, time.thread_time()
    gate.solve()
    return 1e6 * (time.thread_time() - started)


def main(requests: int) -> int:
    gateway, rng, micros, peaks = Gateway(requests), np.random.default_rng(0), [], []
    for _ in range(PARTS):
        started = time.process_time()
        for _ in range(requests // PARTS // 1000):
            for reward in rng.uniform(0, 2, 1000).tolist():
                gateway.serve(reward)
        micros.append(1e6 * (time.process_time() - started) / (requests / PARTS))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        print(
            f"{gateway.sent:>10,} requests: {micros[-1]:.1f} CPU µs each, peak {peaks[-1]:.1f} MB, measured"
        )
    print(f"They earned {gateway.earned / gateway.sent / ORACLE:.1%} of the oracle's reward.")
    rewards = rng.uniform(0, 2, TIMED).tolist()
    each_us = np.min([request_micros(gateway, rewards) for _ in range(3)], axis=0)
    solve_us, slowest = min(solve_micros(gateway) for _ in range(3)), each_us.max()
    print(f"A request: median {np.median(each_us):.0f} CPU µs, most {slowest:.0f}. A solve: {solve_us:.0f}.")
    ratios = {
        "Peak memory, last tenth over first": (peaks[-1] / peaks[0], MOST_GROWTH),
        "Time a request, last half over first": (np.median(micros[5:]) / np.median(micros[:5]), MOST_SLOWING),
        "The slowest request, over a whole solve": (slowest / solve_us, MOST_OF_A_SOLVE),
    }
    for name, (ratio, most) in ratios.items():
        print(f"{name}: {ratio:.3f} (at most {most}: {'met' if ratio <= most else 'MISSED'})")
    return int(any(ratio > most for ratio, most in ratios.values()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else REQUESTS))
