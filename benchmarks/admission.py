"""Times SP-UCB–OLP at three horizons. It exits with 1 if ten times as many take over 15 times as long."""

import itertools
import statistics
import sys
import time

from hwbed.core.study import Context
from hwbed.methods.admission.study.environments import Orthogonal
from hwbed.methods.admission.study.episode import LEARNER, make_policy, play

HORIZONS, ROUNDS, MOST = (1000, 10_000, 100_000), 7, 15


def seconds(horizon: int, seed: int) -> float:
    market = Orthogonal(horizon=horizon).market(context := Context(seed))
    gate = make_policy(LEARNER, market, market.oracle(), context.rng("policy"), alpha=0.1)
    started = time.process_time()
    play(gate, market)
    return time.process_time() - started


def main() -> int:
    rounds = [{horizon: seconds(horizon, seed) for horizon in HORIZONS} for seed in range(ROUNDS)]
    for horizon in HORIZONS:
        print(f"T = {horizon:>7,}: {statistics.median(each[horizon] for each in rounds):.3f} CPU s, measured")
    met = True
    for short, long in itertools.pairwise(HORIZONS):
        ratio = statistics.median(each[long] / each[short] for each in rounds)
        verdict = "met" if ratio <= MOST else "MISSED"
        print(f"T = {long:,} over {short:,}: {ratio:.1f} (at most {MOST}: {verdict})")
        met &= ratio <= MOST
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
