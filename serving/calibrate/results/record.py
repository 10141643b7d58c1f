"""What every tool's result becomes, and what the tools' readers share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hwbed.core.io.documents import Document
from hwbed.core.settings import NonNegative, Whole, validate
from hwbed.sim.calibration.source import Unusable
from hwbed.sim.traffic.requests import Traffic

MOST_REQUESTS = 10_000_000
Requests = Annotated[Whole, Field(le=MOST_REQUESTS)]
Tokens = Annotated[NonNegative, Field(le=1e9)]
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Origin:
    """A result's place: `label` names it in tables and notes, and `where` in errors."""

    path: Path
    label: str
    where: str


@dataclass(frozen=True)
class BenchResult:
    label: str
    where: str
    tool: str
    model_id: str | None
    traffic: Traffic
    measured: Mapping[str, float]
    """Under the metrics' names in `summary.csv`, and as `vllm bench serve` defines them."""
    stack: str | None = None
    """The engine, with its version or month if the file has one: sglang-0.5.3, vllm-2025-10, trtllm."""
    stack_is_presumed: bool = False
    """The file names only the client's option, which drives any OpenAI-compatible server as well."""
    engine: dict[str, Any] = field(default_factory=dict)
    """What the file records of the server, under vLLM's names."""
    notes: tuple[str, ...] = ()
    not_for_fits: str | None = None
    """Why no constant may be fitted to it, though it can be compared with a replay."""


class Fields(BaseModel):
    """The keys of a tool's JSON object that we use. Other keys are ignored, and null means absent."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def read(cls, record: Record, where: str) -> Self:
        return validate(cls, Document(dict(record), {(): where}))


def lacking(key: str, remedy: str) -> Unusable:
    return Unusable(f"a replay needs {key}, which is missing. {remedy}")


def none_completed() -> Unusable:
    return Unusable("no request completed.")


def latency(
    name: str, mean_ms: float | None, median_ms: float | None, p99_ms: float | None
) -> dict[str, float]:
    """Name one latency's statistics. Tools write 0 for a latency that they could not measure."""
    found = {"mean": mean_ms, "p99": p99_ms} if mean_ms else {"median": median_ms, "p99": p99_ms}
    return {f"{statistic}_{name}_ms": value for statistic, value in found.items() if value}


def note_failures(label: str, completed: int, sent: int, notes: list[str]) -> None:
    if sent > completed:
        notes.append(
            f"{label}: only {completed:,} of {sent:,} requests completed. The others are not replayed."
        )


def note_cache_hits(label: str, share: float, notes: list[str]) -> None:
    if share > 0.05:
        notes.append(f"{label} found {share:.0%} of its prompts in the cache, but is replayed with no hits.")
