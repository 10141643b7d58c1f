"""The layout that vLLM's and SGLang's benchmarks share: one flat object, with lists if asked for."""

from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, Field, StringConstraints, field_validator

from hwbed.core.errors import InputError
from hwbed.core.settings import Count, NonNegative, Positive, Whole
from hwbed.serving.calibrate.results.lengths import Spread
from hwbed.serving.calibrate.results.load import Sent
from hwbed.serving.calibrate.results.record import (
    MOST_REQUESTS,
    Fields,
    Record,
    lacking,
    latency,
    none_completed,
)

_NEEDED = ("completed", "duration", "total_input_tokens", "total_output_tokens")


def is_infinite(value: object) -> bool:
    return str(value).lower() in ("inf", "infinity")


def require_totals(record: Record, remedy: str) -> None:
    if record.get("completed") == 0:
        raise none_completed()
    if missing := [key for key in _NEEDED if record.get(key) is None]:
        raise lacking(missing[0], remedy)


def _end_to_end(statistic: str) -> Any:
    return Field(0, validation_alias=AliasChoices(f"{statistic}_e2el_ms", f"{statistic}_e2e_latency_ms"))


class Totals(Fields):
    completed: Count = Field(le=MOST_REQUESTS)
    duration: Positive
    total_input_tokens: Count
    total_output_tokens: Count
    mean_ttft_ms: NonNegative = 0
    median_ttft_ms: NonNegative = 0
    p99_ttft_ms: NonNegative = 0
    mean_tpot_ms: NonNegative = 0
    median_tpot_ms: NonNegative = 0
    p99_tpot_ms: NonNegative = 0
    mean_e2el_ms: NonNegative = _end_to_end("mean")
    median_e2el_ms: NonNegative = _end_to_end("median")
    p99_e2el_ms: NonNegative = _end_to_end("p99")
    backend: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] = ""
    request_rate: Positive | None = None
    max_concurrency: Count | None = None
    input_lens: list[Whole] | None = None
    output_lens: list[Whole] | None = None
    start_times: list[float] | None = None

    @field_validator("request_rate", mode="before")
    @classmethod
    def _all_at_once(cls, rate: object) -> object:
        return None if is_infinite(rate) else rate

    def measured(self) -> dict[str, float]:
        return (
            {"request_throughput": self.completed / self.duration}
            | latency("ttft", self.mean_ttft_ms, self.median_ttft_ms, self.p99_ttft_ms)
            | latency("tpot", self.mean_tpot_ms, self.median_tpot_ms, self.p99_tpot_ms)
            | latency("e2el", self.mean_e2el_ms, self.median_e2el_ms, self.p99_e2el_ms)
        )

    def means(self) -> tuple[Spread, Spread]:
        return Spread(self.total_input_tokens / self.completed), Spread(
            self.total_output_tokens / self.completed
        )

    def listed(self) -> Sent | None:
        """Return the completed requests, if the file lists them."""
        if not (self.input_lens and self.output_lens):
            return None
        if len({len(each) for each in (self.input_lens, self.output_lens, self.start_times) if each}) > 1:
            raise InputError("input_lens, output_lens and start_times differ in length.")
        inputs, outputs = np.array(self.input_lens), np.array(self.output_lens)
        order = np.argsort(self.start_times or np.arange(len(inputs)), kind="stable")
        order = order[outputs[order] > 0]  # A failed request has no output.
        if len(order) != self.completed:
            problem = f"{len(order):,} requests have output, but {self.completed:,} completed."
            raise InputError(problem, key=("output_lens",))
        starts_s = np.array(self.start_times)[order] if self.start_times else None
        return Sent(inputs[order], outputs[order], starts_s)
