"""LLM serving as an environment: real configurations, priced tokens, and pools of GPUs as budgets."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key, about, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import Because, Count, NonNegative, Positive, Settings
from hwbed.core.study import Result
from hwbed.methods.admission.saddle import Reals, Samples
from hwbed.methods.admission.study.episode import Episode, Estimates, Market
from hwbed.methods.admission.study.usage import Usage
from hwbed.methods.batching import Scheduler
from hwbed.sim import Deployment, Traffic, simulate
from hwbed.sim.deployment import NO_CACHING, DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.simulation import servable
from hwbed.sim.stacks.stack import DEFAULT_STACK, StackName

_GUESSES = 32
_SHORT = (
    "Trying each configuration once takes over a fifth of the traffic's span in switches, so the runs with a "
    "switching delay mostly show that start. Give more requests."
)


class Configuration(Settings):
    name: str | None = None
    """By default its GPU, precision, parallelism, speculation and scheduler."""
    gpu: Gpu
    engine: Engine = Engine()
    scheduler: Scheduler = Scheduler()
    price_share: Positive = 1
    """What its tokens sell for, as a share of `prices`. Lower precision may earn less."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield NO_CACHING

    @property
    def title(self) -> str:
        engine = self.engine
        sizes = {
            "tp": engine.tensor_parallel_size,
            "pp": engine.pipeline_parallel_size,
            "dp": engine.data_parallel_size,
        }
        splits = (f"{kind}{size}" for kind, size in sizes.items() if size > 1)
        drafter = engine.speculative_config.method if engine.speculative_config else None
        parts = (self.gpu.name, engine.quantization, *splits, drafter, self.scheduler.title)
        return self.name or " ".join(filter(None, parts))


class Pool(Settings):
    """What may be in use on average, over the time that the requests span."""

    gpus: Positive
    """GPUs, fully loaded."""
    kv_gb: Positive | None = None
    """KV cache. By default it has no budget."""


class Prices(Settings):
    """Dollars for a million tokens."""

    input: NonNegative
    output: NonNegative


class Serving(Settings):
    """Requests from `workload`, on the step-cost model and the event simulator."""

    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """vllm, sglang or trtllm, for the newest release; or with a version or a month, as vllm-0.11."""
    configurations: tuple[Configuration, ...] = Field(min_length=1, max_length=64)
    budget: dict[str, Pool]
    """By the name of a GPU."""
    prices: Prices
    switching_delay_s: NonNegative = 0
    """Also run with one configuration live at a time. A switch loses the requests of this many seconds."""
    dwell: Count | None = None
    """Requests between switches, in the run that dwells. By default √(requests × those lost in one)."""
    unknown_lengths: bool = False
    """Also run with output lengths unknown at admission."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        titles = [each.title for each in self.configurations]
        gpus = {each.gpu.name for each in self.configurations}
        for index, title in enumerate(titles):
            if title in titles[:index]:
                problem = f"two are called '{title}'. Give each its own `name`."
                raise InputError(problem, key=("configurations", index))
        for name in self.budget.keys() - gpus:
            raise InputError(f"no configuration has this GPU. {suggest(name, gpus)}", key=("budget", name))
        for name in gpus - self.budget.keys():
            raise InputError(f"{name} needs one, such as `{name}: {{gpus: 1}}`.", key=("budget",))
        if not self.prices.input + self.prices.output:
            raise InputError("one of them must be above zero.", key=("prices",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.switching_delay_s:
            yield ("dwell",), Because("there is no `switching_delay_s`", "set `switching_delay_s`")

    def deployments(self) -> list[Deployment]:
        made = []
        for index, each in enumerate(self.configurations):
            settings = DeploymentSettings.model_construct(
                gpu=each.gpu, model=self.model, stack=self.stack, engine=each.engine
            )
            with about("serving", "configurations", index, dropping=("model",)):
                made.append(settings.deployment())
        return made


class Fleet:
    """The configurations, facing one stream of traffic."""

    def __init__(self, settings: Serving, traffic: Traffic) -> None:
        if traffic.arrival_s is None or not np.ptp(traffic.arrival_s):
            problem = "admission needs arrival times. Give `rate`, or a trace that has them."
            raise InputError(problem, key=("workload",))
        self._settings, self._traffic, self._arrival_s = settings, traffic, traffic.arrival_s
        self._deployments = settings.deployments()
        self._policies = [each.scheduler.policy() for each in settings.configurations]
        self._fits = [servable(deployment, traffic)[0] for deployment in self._deployments]
        for index, fits in enumerate(self._fits):
            if not fits.any():
                problem = "every request is too long for it, or empty."
                raise InputError(problem, key=("serving", "configurations", index))
        self._usages = [
            Usage(deployment, policy, traffic[fits])
            for deployment, policy, fits in zip(self._deployments, self._policies, self._fits, strict=True)
        ]
        self._period_s = float(np.ptp(self._arrival_s)) / len(traffic)
        self._budget = {
            f"{gpu} {unit}": amount * self._period_s
            for gpu, pool in settings.budget.items()
            for unit, amount in (("GPU s", pool.gpus), ("KV GB·s", pool.kv_gb))
            if amount
        }
        rewards, consumption = self._terms(traffic.output_tokens)
        titles = (each.title for each in settings.configurations)
        population = dict(zip(titles, map(Samples, rewards, consumption), strict=True))
        self.market = Market(population, self._budget, rewards, consumption)

    def _terms(self, outputs: Any) -> tuple[Reals, Reals]:
        """Return rewards and consumption at these output lengths. What cannot be served pays nothing."""
        settings, inputs, resources = self._settings, self._traffic.input_tokens, list(self._budget)
        dollars = (settings.prices.input * inputs + settings.prices.output * outputs) / 1e6
        rewards = np.array([dollars * each.price_share for each in settings.configurations]) * self._fits
        consumption = np.zeros((*rewards.shape, len(resources)))
        for each, usage, own in zip(settings.configurations, self._usages, consumption, strict=True):
            own[:, resources.index(f"{each.gpu.name} GPU s")] = usage.gpu_seconds(inputs, outputs)
            if (memory := f"{each.gpu.name} KV GB·s") in resources:
                own[:, resources.index(memory)] = usage.kv_byte_seconds(inputs, outputs) / 1e9
        return rewards, consumption * np.array(self._fits)[:, :, None]

    def estimates(self) -> Estimates:
        """A gateway knows the prompt, and how outputs are distributed. It reserves for the longest."""
        outputs = np.sort(self._traffic.output_tokens)
        strata = np.array_split(outputs, min(_GUESSES, len(outputs)))
        rewards, consumption = np.zeros_like(self.market.rewards), np.zeros_like(self.market.consumption)
        for stratum in strata:
            paid, used = self._terms(stratum.mean())
            rewards += paid * len(stratum) / len(outputs)
            consumption += used * len(stratum) / len(outputs)
        longest = self._terms(outputs[-1])[1]
        at_most = np.max([longest, consumption, self.market.consumption], axis=0)
        return Estimates(rewards, consumption, at_most)

    def ready_at(self) -> NDArray[np.int64]:
        return np.searchsorted(self._arrival_s, self._arrival_s + self._settings.switching_delay_s)

    def dwell(self) -> int:
        """Switches lose about delay/dwell of the requests, and the mixture is off by dwell/requests."""
        lost = self._settings.switching_delay_s / self._period_s
        return self._settings.dwell or max(round(math.sqrt(len(self._traffic) * lost)), 2)

    def serve(self, episode: Episode) -> Result:
        """Run the admitted requests through the event simulator, with a server for each configuration."""
        runs = []
        for index, (deployment, policy) in enumerate(zip(self._deployments, self._policies, strict=True)):
            admitted = episode.accepted & (episode.chosen == index)
            if admitted.any():
                runs.append(simulate(deployment, self._traffic[admitted], policy, timeline_rows=2))
        revenue = {"revenue_per_hour": episode.rewards.sum() / np.ptp(self._arrival_s) * 3600}
        if not runs:
            return Result(revenue)
        requests, trusts = pd.concat(run.requests() for run in runs), [run.trust() for run in runs]
        ttft_ms = 1e3 * (requests["first_token_s"] - requests["sent_s"])
        tpot_ms = 1e3 * (requests["finished_s"] - requests["first_token_s"]) / (requests["output_tokens"] - 1)
        metrics = {
            **revenue,
            "median_ttft_ms": ttft_ms.median(),
            "p99_ttft_ms": ttft_ms.quantile(0.99),
            "p99_tpot_ms": tpot_ms.quantile(0.99),
        }
        for name in ("throughput", "p99_ttft", "p99_tpot"):
            metrics[f"{name}_band"] = max(getattr(each.bands, name) for each in trusts)
        invariants = [run.invariants() for run in runs]
        checks = {statement: all(each[statement] for each in invariants) for statement in invariants[0]}
        checks["No admitted request is refused by its server"] = not requests["failed"].any()
        warnings = list(dict.fromkeys(text for each in trusts for text in each.warnings))
        return Result(metrics, checks=checks, warnings=warnings)

    def warnings(self) -> list[str]:
        settings = self._settings
        touring = settings.switching_delay_s * (len(settings.configurations) - 1) / np.ptp(self._arrival_s)
        short = [_SHORT] if touring > 0.2 else []
        return [*self._traffic.notes, *short] + [
            f"{np.count_nonzero(~fits):,} requests are empty or too long for {each.title}."
            for each, fits in zip(self._settings.configurations, self._fits, strict=True)
            if not fits.all()
        ]
