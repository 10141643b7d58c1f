"""What the closed forms and the step cost say about the crossover, with no simulation."""

import numpy as np
import pandas as pd

from hwbed.methods.batching import eb_throughput, linear_cost, mb_throughput
from hwbed.methods.batching.controller import best_threshold, largest_safe_batch, usable_slots
from hwbed.methods.batching.hazard import rising_hazard
from hwbed.methods.batching.kv_room import kv_room
from hwbed.methods.batching.probe import batch_seconds
from hwbed.methods.batching.study.crossover.settings import Crossover, at_decode_share
from hwbed.sim.deployment import Deployment
from hwbed.sim.traffic.requests import Traffic

_SMALL_STEP, _LARGE_STEP = 500, 1000
_HAZARD_SAMPLE = 1000


def _moments(lengths: Traffic) -> tuple[float, float, float]:
    """Return the mean input, the mean output, and the mean context over all decoded tokens."""
    inputs, outputs = lengths.input_tokens, lengths.output_tokens
    context = np.average(inputs + outputs / 2, weights=outputs)
    return float(inputs.mean()), float(outputs.mean()), float(context)


def _refined(values: tuple[float, ...], *, log: bool) -> list[float]:
    """Return the values with a point between each two, for a smoother boundary."""
    ends = np.sort(values)
    return sorted([*ends, *(np.sqrt(ends[:-1] * ends[1:]) if log else (ends[:-1] + ends[1:]) / 2)])


def closed_form_gains(deployment: Deployment, lengths: Traffic, settings: Crossover) -> pd.DataFrame:
    """Evaluate the paper's throughput formulas at the threshold that its controller would settle on."""
    rows, tuning, limits = [], settings.scheduler, deployment.limits
    for share in _refined(settings.decode_shares, log=False):
        scaled = at_decode_share(lengths, share)
        mean_input, mean_output, context = _moments(scaled)
        hazard = rising_hazard(scaled.output_tokens[:_HAZARD_SAMPLE].astype(np.int64))
        room = kv_room(limits.memory, mean_input, mean_output)
        for clients in _refined(settings.concurrency, log=True):
            slots = min(max(clients / limits.ranks, 1), usable_slots(limits))
            for _ in range(2):  # The threshold and the memory-safe batch depend on each other, weakly.
                cost = linear_cost(deployment, mean_input, mean_output, slots, context=context)
                theta = tuning.theta or best_threshold(cost, hazard, slots, tuning.theta_min)
                slots = min(slots, largest_safe_batch(room.capacity, room.start, hazard.p0, theta))
            mb = mb_throughput(cost, mean_input, mean_output, slots)
            eb = eb_throughput(cost, mean_input, mean_output, slots, theta)
            rows.append((share, clients, theta, eb / mb - 1))
    return pd.DataFrame(rows, columns=["share", "clients", "theta", "eb_gain"])


def marginal_costs(deployment: Deployment, lengths: Traffic) -> pd.DataFrame:
    """Return the slope of step time against tokens, at each share of decodes among those tokens."""
    mean_input, _, context = _moments(lengths)

    def step_s(share: float, tokens: int) -> float:
        decodes, prefill = share * tokens / (1 + deployment.limits.speculation.drafts), (1 - share) * tokens
        return batch_seconds(
            deployment.limits, deployment.cost, decodes, context, prefill, mean_input, prefill
        )

    shares, slopes_us = np.linspace(0, 1, 101), []
    for share in shares:
        small, large = (step_s(share, tokens) for tokens in (_SMALL_STEP, _LARGE_STEP))
        slopes_us.append((large - small) / (_LARGE_STEP - _SMALL_STEP) * 1e6)
    apart_us = (1 - shares) * slopes_us[0] + shares * slopes_us[-1]
    return pd.DataFrame({"share": shares, "mixed_us": slopes_us, "apart_us": apart_us, "context": context})
