"""Simulates candidates on one stream of traffic, each at most once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hwbed.serving.plan.settings import Shape
from hwbed.serving.simulate import targets
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import Run, Traffic
from hwbed.sim.results.load import offered_rate, saturated_rate

REFUSED = "refused requests"
OVERLOAD = "overload"
_SCREENED_PART = 8


def has_stock_scheduler(serving: Serving) -> bool:
    """Every engine can mix the phases, and keep them on separate GPUs."""
    name = serving.scheduler.name
    return name in ("default", "mb", "pd") or (name == "prefill-first" and serving.rules.prefill_first)


@dataclass(frozen=True, eq=False)
class Trial:
    shape: Shape
    replicas: int
    values: dict[str, float]
    """The targets' metrics, over all requests. One is infinite if too many of them failed."""
    refused: int
    """Requests that the model allows, but that this server's memory, or a budget with no chunks, cannot hold."""
    duration_s: float
    load: float = math.nan
    """The mean rate over the saturated rate. Found only if the latencies pass, as they can in overload."""

    @property
    def cost(self) -> float:
        return self.shape.cost(self.replicas)

    @property
    def is_hopeless(self) -> bool:
        """It fails requests, which more replicas would fail too."""
        return bool(self.refused) or math.inf in self.values.values()

    @property
    def _shares(self) -> dict[str, float]:
        if self.refused:
            return {REFUSED: math.inf}
        shares = targets.shares(self.values, self.shape.serving.targets)
        return shares | ({OVERLOAD: self.load} if self.load > 1 else {})

    @property
    def strain(self) -> float:
        """The largest of the metrics, each over its target."""
        return max(self._shares.values())

    @property
    def binding(self) -> str:
        return max(self._shares, key=self._shares.__getitem__)

    @property
    def meets(self) -> bool:
        return self.strain <= 1

    @property
    def is_stock(self) -> bool:
        serving = self.shape.serving
        return has_stock_scheduler(serving) and serving.engine.quantization != "mixfp4"

    @property
    def rank(self) -> tuple[float, bool, float]:
        """At equal cost, the stock engine comes first, and then the most room under the targets."""
        return self.cost, not self.is_stock, self.strain

    def row(self) -> dict[str, Any]:
        serving = self.shape.at(self.replicas)
        return {
            "gpu": serving.gpu.name,
            "replicas": self.replicas,
            "tensor_parallel_size": serving.engine.tensor_parallel_size,
            "pipeline_parallel_size": serving.engine.pipeline_parallel_size,
            "data_parallel_size": serving.engine.data_parallel_size,
            "gpus_in_all": self.replicas * self.shape.gpus,
            "quantization": serving.engine.quantization or "none",
            "scheduler": serving.scheduler.title,
            "prefill_replicas": serving.fleet().prefill_replicas,
            "max_num_batched_tokens": serving.engine.max_num_batched_tokens,
            "max_num_seqs": serving.engine.max_num_seqs,
            "cost_per_hour": self.cost,
            **self.values,
            "load": self.load,
            "refused": self.refused,
            "strain": self.strain,
            "binding": self.binding,
            "meets_targets": self.meets,
        }


def described(row: Mapping[Any, Any]) -> str:
    prefills, scheduler = row["prefill_replicas"], "" if row["scheduler"] == "default" else row["scheduler"]
    splits = {
        "TP": row["tensor_parallel_size"],
        "PP": row["pipeline_parallel_size"],
        "DP": row["data_parallel_size"],
    }
    parts = [
        *(f"{name} {size}" for name, size in splits.items() if size > 1),
        "" if row["quantization"] == "none" else row["quantization"],
        f"pd {prefills}+{row['replicas'] - prefills}" if prefills else scheduler,
        f"budget {row['max_num_batched_tokens']:,}",
        f"{row['max_num_seqs']:,} slots",
    ]
    return f"{row['replicas']} × {row['gpu']} ({', '.join(filter(None, parts))})"


def _candidate(shape: Shape, replicas: int) -> object:
    """Several shares of prefill can give the same split of a small fleet."""
    serving = shape.at(replicas)
    return shape.offer.name, serving.engine, serving.scheduler.policy(), serving.fleet()


@dataclass
class Trials:
    traffic: Traffic
    possible: Traffic
    """The traffic without the requests that no deployment of the model would serve."""
    made: dict[object, Trial] = field(default_factory=dict)
    """The trials that ran in full, with step times not stretched."""
    invariants: dict[str, bool] = field(default_factory=dict)
    stopped: list[Trial] = field(default_factory=list)
    """The trials that were stopped early, with their figures on the start of the traffic."""
    _screened: dict[object, bool] = field(default_factory=dict)

    @property
    def offered_rate(self) -> float:
        return offered_rate(self.possible)

    def judged(self, shape: Shape, replicas: int, run: Run) -> Trial:
        for statement, holds in run.invariants().items():
            self.invariants[statement] = holds and self.invariants.get(statement, True)
        refused = sum(run.failures.values()) - (len(self.traffic) - len(self.possible))
        if not (limits := run.deployment.limits).chunked_prefill:
            refused += int((run.traffic.input_tokens[run.served] > limits.max_num_batched_tokens).sum())
        return Trial(shape, replicas, targets.judged(run, shape.serving.targets), refused, run.duration_s)

    def stretched(self, shape: Shape, replicas: int, stretch: float) -> Trial:
        run = shape.at(replicas).serve(self.traffic, stretch=stretch)
        trial = self.judged(shape, replicas, run)
        return replace(trial, load=self.offered_rate / self.capacity(shape, run)) if trial.meets else trial

    def capacity(self, shape: Shape, run: Run) -> float:
        policy = shape.serving.scheduler.policy()
        return saturated_rate(run.deployment, self.possible, policy, fleet=run.fleet)

    def of(self, shape: Shape, replicas: int) -> Trial:
        if (key := _candidate(shape, replicas)) not in self.made:
            self.made[key] = self.stretched(shape, replicas, 1.0)
        return replace(self.made[key], shape=shape)

    def fails_early(self, shape: Shape, replicas: int, slack: float = 1.0) -> bool:
        """Whether the start of the traffic proves a miss, even of targets `slack` times as loose.

        Until the next request comes, a run of the start is the same as a run of the whole.
        """
        assert self.traffic.arrival_s is not None
        limits = {name: slack * limit for name, limit in shape.serving.targets.items()}
        if (key := (_candidate(shape, replicas), *limits.items())) in self._screened:
            return self._screened[key]
        count = -(-len(self.traffic) // _SCREENED_PART)
        run, until_s = shape.at(replicas).serve(self.traffic[:count]), self.traffic.arrival_s[count]
        if missed := targets.missed_already(run, until_s, len(self.traffic), limits):
            self.stopped.append(Trial(shape, replicas, targets.reached(run, limits), 0, run.duration_s))
        self._screened[key] = missed
        return missed
