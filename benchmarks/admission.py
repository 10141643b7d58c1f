"""Sends ten million requests through one gate, as a gateway would, and times its decisions.

Requests overlap, are settled late, and draw on a budget that renews. It exits with 1 if memory or the time
of a decision grows, or if a solve holds up a request. A number on the command line replaces the ten million.
"""

import resource
import sys
import time
from collections import deque

import numpy as np

from hwbed.methods.admission import Gate

REQUESTS, PARTS, WINDOWS, IN_FLIGHT, TIMED = 10_000_000, 10, 24, 256, 50_000
MOST_GROWTH, MOST_SLOWING, MOST_OF_A_SOLVE = 1.02, 1.25, 0.25
USES = {"a": [1.0, 0.0], "b": [0.0, 1.0]}
BUDGET, ORACLE = (0.1, 0.3), 0.64
"""For a period, in the orthogonal environment."""


class Gateway:
    def __init__(self, requests: int) -> None:
        window = requests // WINDOWS
        self.sent, self.earned, self.open = 0, 0.0, deque[int]()
        self.gate = Gate(
            list(USES),
            [window * each for each in BUDGET],
            window,
            most_reward=2,
            most_consumption=1,
            renew_s=window,
            clock=lambda: self.sent,
        )

    def serve(self, reward: float) -> None:
        name = self.gate.choose()
        self.sent += 1
        if ticket := self.gate.admit(reward, USES[name], at_most=[2.0, 2.0], configuration=name):
            self.earned += reward
            self.open.append(ticket)
            if len(self.open) > IN_FLIGHT:
                self.gate.settle(self.open.popleft())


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
    each_us = []
    for reward in rng.uniform(0, 2, TIMED).tolist():
        started = time.thread_time()
        gateway.serve(reward)
        each_us.append(1e6 * (time.thread_time() - started))
    started = time.thread_time()
    gateway.gate.solve()
    solve_us = 1e6 * (time.thread_time() - started)
    median, slow, slowest = np.percentile(each_us, [50, 99.99, 100])
    print(f"A request: median {median:.0f}, 99.99th percentile {slow:.0f}, most {slowest:.0f} CPU µs.")
    print(f"A whole solve: {solve_us:.0f} CPU µs.")
    ratios = {
        "Peak memory, last tenth over first": (peaks[-1] / peaks[0], MOST_GROWTH),
        "Time a request, last half over first": (np.median(micros[5:]) / np.median(micros[:5]), MOST_SLOWING),
        "99.99th percentile of a request, over a whole solve": (slow / solve_us, MOST_OF_A_SOLVE),
    }
    for name, (ratio, most) in ratios.items():
        print(f"{name}: {ratio:.3f} (at most {most}: {'met' if ratio <= most else 'MISSED'})")
    return int(any(ratio > most for ratio, most in ratios.values()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else REQUESTS))
