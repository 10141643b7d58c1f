"""The serving environment: a simulated server for each configuration, facing one stream of traffic."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.study import Result
from hwbed.methods.admission.saddle import Reals, Samples
from hwbed.methods.admission.study.episode import Episode, Market
from hwbed.methods.admission.study.load_test import LoadTest, load_test
from hwbed.methods.admission.study.serving import Serving, Targets
from hwbed.methods.admission.study.usage import Usage
from hwbed.sim import Deployment, Traffic
from hwbed.sim.engine.policy import Policy
from hwbed.sim.live import LiveServer
from hwbed.sim.simulation import servable

_GUESSES = 32
_HEADROOM = 0.95
"""Of a load test's throughput. Requests that come at random would often find the server full at all of it."""
_MEASURED: dict[object, tuple[Usage, LoadTest]] = {}


class Estimates(NamedTuple):
    """What a policy is told in place of the truth, shaped as in `Market`."""

    rewards: Reals
    consumption: Reals
    at_most: Reals


def _measured(
    server: Deployment, policy: Policy, traffic: Traffic, targets: Targets
) -> tuple[Usage, LoadTest]:
    """Many cells meet the same server and traffic, so a process measures each pair once."""
    lengths = hashlib.sha256(traffic.input_tokens.tobytes() + traffic.output_tokens.tobytes()).digest()
    shape = server.limits, server.cost, server.gpus, server.page_bytes, server.max_model_len
    key = *shape, server.prefix_caching, policy.decide, tuple(policy.initial_state), targets, lengths
    if key not in _MEASURED:
        _MEASURED[key] = Usage(server, policy, traffic), load_test(server, policy, traffic, targets)
    return _MEASURED[key]


class Fleet:
    def __init__(self, settings: Serving, traffic: Traffic, budget_share: float = 1) -> None:
        if traffic.arrival_s is None or not np.ptp(traffic.arrival_s):
            problem = "admission needs arrival times. Give `rate`, or a trace that has them."
            raise InputError(problem, key=("workload",))
        self.settings, self.arrival_s, self._notes = settings, traffic.arrival_s, traffic.notes
        self.traffic = traffic = Traffic(
            traffic.input_tokens, traffic.output_tokens, arrival_s=self.arrival_s
        )
        self.period_s = float(np.ptp(self.arrival_s)) / len(traffic)
        self._deployments = settings.deployments()
        self._policies = [each.scheduler.policy() for each in settings.configurations]
        self.fits = [servable(deployment, traffic)[0] for deployment in self._deployments]
        for index, fits in enumerate(self.fits):
            if not fits.any():
                problem = "every request is too long for it, or empty."
                raise InputError(problem, key=("serving", "configurations", index))
        measured = [
            _measured(deployment, policy, traffic[fits], settings.targets)
            for deployment, policy, fits in zip(self._deployments, self._policies, self.fits, strict=True)
        ]
        self._usages, self.load_tests = [each[0] for each in measured], [each[1] for each in measured]
        self._budget = {
            f"{gpu} {unit}": budget_share * amount * self.period_s
            for gpu, pool in settings.budget.items()
            for unit, amount in (("GPU s", pool.gpus), ("KV GB·s", pool.kv_gb))
            if amount
        }
        self._gpu_resources = [
            list(self._budget).index(f"{c.gpu.name} GPU s") for c in settings.configurations
        ]
        rewards, consumption = self._terms(traffic.output_tokens)
        titles = (each.title for each in settings.configurations)
        population = dict(zip(titles, map(Samples, rewards, consumption), strict=True))
        self.market = Market(population, self._budget, rewards, consumption)

    def _terms(self, outputs: Any) -> tuple[Reals, Reals]:
        """Return rewards and consumption at these output lengths. What cannot be served pays nothing."""
        settings, inputs, resources = self.settings, self.traffic.input_tokens, list(self._budget)
        dollars = (settings.prices.input * inputs + settings.prices.output * outputs) / 1e6
        rewards = np.array([dollars * each.price_share for each in settings.configurations]) * self.fits
        consumption = np.zeros((*rewards.shape, len(resources)))
        for index, (each, usage) in enumerate(zip(settings.configurations, self._usages, strict=True)):
            consumption[index, :, self._gpu_resources[index]] = usage.gpu_seconds(inputs, outputs)
            if (memory := f"{each.gpu.name} KV GB·s") in resources:
                consumption[index, :, resources.index(memory)] = usage.kv_byte_seconds(inputs, outputs) / 1e9
        return rewards, consumption * np.array(self.fits)[:, :, None]

    def mean_use(self, configuration: int) -> Reals:
        """Return the consumption of a typical request that this configuration can serve."""
        return np.asarray(self.market.consumption[configuration, self.fits[configuration]].mean(axis=0))

    def capacity(self) -> Reals:
        """[configurations, resources]: the GPU seconds that each serves in a period, in its load test."""
        limits = np.full((len(self.fits), len(self._budget)), np.inf)
        for index, (test, resource) in enumerate(zip(self.load_tests, self._gpu_resources, strict=True)):
            limits[index, resource] = (
                _HEADROOM * test.requests_per_s * self.period_s * self.mean_use(index)[resource]
            )
        return limits

    def estimates(self) -> Estimates:
        """A gateway knows the prompt, and how outputs are distributed. It reserves for the longest."""
        outputs = np.sort(self.traffic.output_tokens)
        strata = np.array_split(outputs, min(_GUESSES, len(outputs)))
        rewards, consumption = np.zeros_like(self.market.rewards), np.zeros_like(self.market.consumption)
        for stratum in strata:
            paid, used = self._terms(stratum.mean())
            rewards += paid * len(stratum) / len(outputs)
            consumption += used * len(stratum) / len(outputs)
        longest = self._terms(outputs[-1])[1]
        at_most = np.max([longest, consumption, self.market.consumption], axis=0)
        return Estimates(rewards, consumption, at_most)

    def ready_at(self, delay_s: float) -> NDArray[np.int64]:
        return np.searchsorted(self.arrival_s, self.arrival_s + delay_s)

    def servers(self) -> list[LiveServer]:
        """Return an idle server for each configuration."""
        pairs = zip(self._deployments, self._policies, strict=True)
        return [LiveServer(deployment, self.traffic, policy) for deployment, policy in pairs]

    def finish(self, episode: Episode, servers: Sequence[LiveServer]) -> tuple[Episode, Result]:
        """Let the servers finish. Return the episode with only timely requests paid, and the latencies."""
        runs, paid, tables = [], np.zeros_like(episode.accepted), []
        for index, server in enumerate(servers):
            if run := server.finish():
                table = run.requests()
                ttft_s, e2el_s = (table[name] - table["sent_s"] for name in ("first_token_s", "finished_s"))
                sent = episode.accepted & (episode.chosen == index)
                paid[sent] = self.settings.targets.met(ttft_s, e2el_s, table["output_tokens"])
                runs.append(run)
                tables.append(
                    pd.DataFrame({"ttft": ttft_s, "tpot": (e2el_s - ttft_s) / (table["output_tokens"] - 1)})
                )
        episode = replace(episode, paid=paid)
        if not runs:
            return episode, Result({})
        latencies_ms, trusts = 1e3 * pd.concat(tables), [run.trust() for run in runs]
        metrics = {
            "on_time_share": paid.sum() / episode.accepted.sum(),
            "median_ttft_ms": latencies_ms["ttft"].median(),
            "p99_ttft_ms": latencies_ms["ttft"].quantile(0.99),
            "p99_tpot_ms": latencies_ms["tpot"].quantile(0.99),
        }
        for name in ("throughput", "p99_ttft", "p99_tpot"):
            metrics[f"{name}_band"] = max(getattr(each.bands, name) for each in trusts)
        invariants = [run.invariants() for run in runs]
        checks = {statement: all(each[statement] for each in invariants) for statement in invariants[0]}
        warnings = list(dict.fromkeys(text for each in trusts for text in each.warnings))
        return episode, Result(metrics, checks=checks, warnings=warnings)

    def warnings(self) -> list[str]:
        found = list(self._notes)
        for each, fits, test in zip(self.settings.configurations, self.fits, self.load_tests, strict=True):
            if not fits.all():
                found.append(f"{np.count_nonzero(~fits):,} requests are empty or too long for {each.title}.")
            if test.on_time < 0.5:
                found.append(f"In its load test, {each.title} misses serving.targets for most requests.")
        return found
