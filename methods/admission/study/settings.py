"""The settings of the `admission` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.settings import Because, Count, Distinct, NonNegative, OpenShare, Settings, Sources
from hwbed.methods.admission.study.environments import Horizon, Linear, Orthogonal, RequestTable
from hwbed.methods.admission.study.serving import Serving
from hwbed.sim.deployment import NO_CACHING
from hwbed.sim.traffic.workload import Workload

_ENVIRONMENTS = ("serving", "table", "linear", "orthogonal")
_LENGTHS = {
    "input_tokens": {"lognormal": {"mean": 1000, "sigma": 0.9}},
    "output_tokens": {"lognormal": {"mean": 220, "sigma": 0.7}},
}


class Scaling(Settings):
    """Also find how regret grows, in the orthogonal environment, whose oracle is known."""

    horizons: Distinct[Annotated[Horizon, Field(ge=10)]] = Field(
        default=(1250, 5000, 20000, 80000), min_length=2
    )
    """Values of T, each with two configurations."""
    configurations: Distinct[Annotated[Count, Field(ge=2, le=64)]] = Field(
        default=(2, 4, 8, 16), min_length=2
    )
    """Values of K, each with 5,000 periods."""
    alphas: Distinct[NonNegative] = (0.1, 1)
    """A line for each."""


class Admission(Settings):
    """Choose configurations and admit requests online. Give one of serving, table, linear and orthogonal."""

    alpha: NonNegative = 0.01
    """The weight of SP-UCB–OLP's bonus. The paper's headline has 0.01, and its theorem needs at least 1."""
    matters: OpenShare = 0.03
    """The smallest gain that matters, as a share of the oracle's reward. The control loses as much."""
    workload: Workload | None = None
    """For serving and linear. By default 30,000 and 5,000 requests, of about 1,000 tokens in and 220 out."""
    serving: Serving | None = None
    table: RequestTable | None = None
    linear: Linear | None = None
    orthogonal: Orthogonal | None = None
    scaling: Scaling | None = None

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        """Generated traffic is a default, so that setting a trace is enough to replace it."""
        given = data.get("workload", {})
        is_generated = isinstance(given, dict) and not given.get("trace") and not given.get("phases")
        if not (is_generated and data.keys() & {"serving", "linear"}):
            return data
        return data | {"workload": {"requests": 30_000 if "serving" in data else 5000, **_LENGTHS, **given}}

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        given = [name for name in _ENVIRONMENTS if getattr(self, name)]
        if len(given) != 1:
            found = "`orthogonal: {}` is the simplest"
            if given:
                found = f"{' and '.join(given)} are given; `null` unsets one"
            problem = f"give exactly one of {', '.join(_ENVIRONMENTS)}: {found}."
            raise InputError(problem, key=tuple(given[1:2]))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.table or self.orthogonal:
            yield (
                ("workload",),
                Because("only serving and linear have requests of tokens", "give `serving` or `linear`"),
            )
        yield from ((("workload", name), NO_CACHING[1]) for name in ("shared_prefix", "tokens_per_hash_id"))
        yield ("workload", "conversation"), NO_CACHING[1]
        for name in ("concurrency", "rate", "speedup", "burstiness") if self.linear else ():
            yield ("workload", name), Because("linear has no clock", "give `serving` in place of `linear`")
