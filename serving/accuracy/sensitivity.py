"""How a replayed run's metrics move with each fitted factor, without replaying it for each.

With the schedule held fixed, a metric is a weighted sum of step times. The sampled steps of one replay give
those weights, and timing the same steps again with one factor changed gives the slope.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arrays import Floats
from hwbed.methods.batching import scheduler
from hwbed.serving.accuracy.corpus import METRICS, PublicRun
from hwbed.serving.accuracy.regression import Evidence
from hwbed.sim import Deployment, Run, simulate
from hwbed.sim.cost.attention import Shape, slowdown_kind
from hwbed.sim.cost.constants import kin_of, own_constants, plain_constants, with_factors
from hwbed.sim.cost.factors import FITTED, Effect, factors_of
from hwbed.sim.cost.kernels import kernel_of
from hwbed.sim.cost.probe import typical_load
from hwbed.sim.cost.step import StepCost, step_parts, step_seconds
from hwbed.sim.deployment import repriced
from hwbed.sim.stacks.stack import load_stack

FITTED_METRICS = METRICS[:3]
_NOISE = np.array([0.04, 0.04, 0.4])
"""What the model is expected to miss a run by, in each of those."""
_STEADY_NOISE = np.array([0.04, 0.04, 0.1])
"""The same in a closed loop of unequal requests, whose TTFT does not hang on how its waves happen to form."""
_TIMELINE_ROWS = 4096
_SAMPLED = 96
_NUDGE, _FRONT_NUDGE = 0.05, 0.3


class _Steps(NamedTuple):
    shape: Shape
    context: Floats
    start: Floats
    length: Floats
    has_prefill: bool
    ranks: Floats
    """The step's tokens over those of its busiest rank."""
    weights: Floats
    """[metrics, steps]"""

    def seconds(self, cost: StepCost) -> Floats:
        load = typical_load(cost, self.shape, self.context, 0.1, self.start, self.length, self.has_prefill)
        load = load._replace(all_tokens=load.tokens * self.ranks, all_requests=load.requests * self.ranks)
        return np.asarray(step_seconds(cost, step_parts(cost, load, self.has_prefill)))


def _under_way(times_s: Floats, starts_s: ArrayLike, ends_s: ArrayLike, weights: ArrayLike) -> Floats:
    """Sum the weights of the requests that are between their start and their end at each time."""
    edges_s, changes = np.concatenate([starts_s, ends_s]), np.concatenate([weights, np.negative(weights)])
    order = np.argsort(edges_s)
    levels = np.append(0, np.cumsum(changes[order]))
    return np.asarray(np.maximum(levels[np.searchsorted(edges_s[order], times_s)], 0))


def _sampled_steps(run: Run) -> list[_Steps]:
    rows, ranks = run.sampled_steps(), run.deployment.limits.ranks
    span = np.diff(rows["end_ns"], prepend=rows["start_ns"][0]).astype(float)
    middle_s, requests = (rows["start_ns"] + rows["end_ns"]) / 2e9, run.requests()
    decoding = _under_way(
        middle_s, requests["first_token_s"], requests["finished_s"], 1 / requests["output_tokens"]
    )
    waiting = _under_way(middle_s, requests["sent_s"], requests["first_token_s"], np.ones(len(requests)))
    weights = span * np.array([np.ones(len(rows)), decoding, waiting])
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
    samples = []
    for has_prefill in (False, True):
        if not (chosen := (rows["chunks"] > 0) == has_prefill).any():
            continue
        # Each sample stands for the steps around it, whose weights add up to the same.
        shares = np.cumsum(weights[:, chosen].sum(0))
        picks = np.unique(np.searchsorted(shares, (np.arange(_SAMPLED) + 0.5) / _SAMPLED * shares[-1]))
        own, firsts = rows[chosen][picks], np.append(0, (picks[1:] + picks[:-1] + 1) // 2)
        decodes, chunks = np.maximum(own["decodes"], 1), np.maximum(own["chunks"], 1)
        length, share = np.maximum(own["prefill_tokens"] / chunks, 1), np.ceil(own["chunks"] / ranks)
        rank_decodes = np.ceil(own["decodes"] / ranks)
        checked = rank_decodes * own["decode_tokens"] / decodes
        shape = Shape(rank_decodes, checked, share, share * length, length * has_prefill)
        start = np.maximum(own["prefill_keys"] / chunks - length, 0)
        spread = (own["decode_tokens"] + own["prefill_tokens"]) / (shape.decode_tokens + shape.tokens)
        summed = np.add.reduceat(weights[:, chosen], firsts, axis=1)
        samples.append(_Steps(shape, own["contexts"] / decodes, start, length, has_prefill, spread, summed))
    return samples


def _may_matter(server: Deployment) -> list[str]:
    """Leave out the factors of kernels that the server does not run."""
    model, gpu = server.model, server.gpu
    dense = (matrix for group in model.groups for matrix in group.layer.matrices)
    used = {f"dense.{kernel_of(gpu, matrix.precision).format}" for matrix in dense}
    used |= {f"experts.{kernel_of(gpu, each.matrices[0].precision).format}" for _, each in model.routed()}
    used |= {f"attention.{slowdown_kind(each)}" for _, each in model.attentions()}
    kernels = ("dense.", "experts.", "attention.")
    names = (name for name in FITTED if not name.startswith(("front_", "host.template")))
    return [name for name in names if not name.startswith(kernels) or name.rpartition(".")[0] in used]


def _log_times(public: PublicRun, run: Run) -> Floats:
    simulated = public.simulated(run)
    return np.log([simulated[name] / public.measured[name] for name in FITTED_METRICS]) * [-1, 1, 1]


def _front_share(public: PublicRun, server: Deployment, misses: Floats, *times: str) -> Floats:
    front = server.cost.front
    slower = front._replace(**{name: getattr(front, name) * np.exp(_FRONT_NUDGE) for name in times})
    server = replace(server, cost=server.cost._replace(front=slower))
    again = _log_times(public, simulate(server, public.traffic, scheduler("default")))
    return np.asarray(np.clip(np.nan_to_num(again - misses) / _FRONT_NUDGE, -1, 1))


def linearised(public: PublicRun, effects: tuple[Effect, ...], noise: float = 1.0) -> Evidence:
    run, slopes = public.replay(effects, _TIMELINE_ROWS), np.zeros((len(FITTED_METRICS), len(FITTED)))
    server, stack, misses = run.deployment, load_stack(run.deployment.stack), _log_times(public, run)
    samples = _sampled_steps(run)
    plain, factors = (
        plain_constants(server.gpu, server.attention_kernel),
        factors_of(kin_of(server.gpu, stack), effects),
    )
    before, own = [each.seconds(server.cost) for each in samples], own_constants(server.gpu, stack)
    for name in _may_matter(server):
        nudged = {**factors, name: factors[name] * np.exp(_NUDGE)}
        cost = repriced(server, with_factors(plain, nudged, stack).changed(own)).cost
        for each, seconds in zip(samples, before, strict=True) if cost != server.cost else ():
            slopes[:, FITTED.index(name)] += each.weights @ np.log(each.seconds(cost) / seconds) / _NUDGE

    # The front end is a queue, so it takes a second replay. Whatever share it does not have is the GPU's.
    front, template_share = server.cost.front, np.zeros(len(FITTED_METRICS))
    queue_share = _front_share(public, server, misses, "request_s", "token_s")
    if front.template_s:
        template_share = _front_share(public, server, misses, "template_s")
    clients, token_s = public.traffic.concurrency, front.token_s * public.traffic.input_tokens.mean()
    metrics, is_free = run.metrics(), clients is not None and run.peak_running >= 0.8 * clients.max()
    latency_share = (
        is_free * 1e3 * front.latency_s / np.array([metrics["mean_e2el_ms"], np.inf, metrics["mean_ttft_ms"]])
    )
    slopes *= np.maximum(1 - queue_share - template_share - latency_share, 0)[:, None]
    slopes[:, FITTED.index("front_request_ms")] = queue_share * front.request_s / (front.request_s + token_s)
    slopes[:, FITTED.index("front_token_us")] = queue_share * token_s / (front.request_s + token_s)
    slopes[:, FITTED.index("front_latency_ms")] = latency_share
    slopes[:, FITTED.index("host.template")] = template_share
    known, is_steady = np.isfinite(misses), clients is not None and np.ptp(public.traffic.output_tokens) > 0
    expected = _STEADY_NOISE if is_steady else _NOISE
    return Evidence(kin_of(server.gpu, stack), misses[known], slopes[known], noise * expected[known])
