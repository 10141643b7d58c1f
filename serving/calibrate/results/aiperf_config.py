"""The `input_config` of AIPerf and GenAI-Perf: the model and the load. AIPerf leaves defaults out."""

from typing import Any

from pydantic import AliasChoices, Field

from hwbed.core.settings import Count, Positive
from hwbed.serving.calibrate.results.aiperf_requests import REMEDY
from hwbed.serving.calibrate.results.load import EVEN, Load
from hwbed.serving.calibrate.results.record import Fields, lacking
from hwbed.sim.calibration.source import Unusable

_IRREGULAR = Load(
    irregular=f"its load was not one rate or concurrency, so a replay needs each request's time: {REMEDY}"
)
_STEADY = ("concurrency", "concurrency_burst", "poisson", "constant", "gamma")
_UNSTEADY_KEYS = (
    "concurrency_ramp",
    "concurrency_ramp_duration",
    "rate_ramp",
    "request_rate_ramp_duration",
    "rate_series",
    "prefill_concurrency",
    "user_centric_rate",
    "adaptive_scale",
)
_TRITON_BACKENDS = {"tensorrtllm": "trtllm", "vllm": "vllm"}


class _Phase(Fields, extra="allow"):
    """One of `phases`, or what older releases call `loadgen`, or GenAI-Perf's `stimulus`."""

    name: str = ""
    kind: str = ""
    exclude_from_results: bool = False
    pattern: str = Field(
        "poisson", validation_alias=AliasChoices("type", "arrival_pattern", "request_rate_mode")
    )
    concurrency: Count | None = None
    rate: Positive | None = Field(None, validation_alias=AliasChoices("rate", "request_rate"))
    smoothness: Positive = Field(
        1, ge=0.001, validation_alias=AliasChoices("smoothness", "arrival_smoothness")
    )

    @property
    def is_measured(self) -> bool:
        return not self.exclude_from_results and (self.kind or self.name) != "warmup"

    def load(self) -> Load:
        others = self.model_extra or {}
        if self.pattern not in _STEADY or any(others.get(key) for key in _UNSTEADY_KEYS):
            return _IRREGULAR
        if self.rate is None:
            return Load(self.concurrency or 1)
        return Load(self.concurrency, self.rate, EVEN if self.pattern == "constant" else self.smoothness)


class _Endpoint(Fields):
    model_names: list[str] = Field(default_factory=list)
    type: str = ""
    backend: str = ""


class _Model(Fields):
    name: str


class _Models(Fields):
    items: list[_Model] = Field(default_factory=list)


class _Input(Fields):
    fixed_schedule: bool = False
    file: Any = None


class _Analyzer(Fields):
    stimulus: _Phase | None = None


class Config(Fields):
    endpoint: _Endpoint | str = ""
    models: _Models = Field(default_factory=_Models)
    phases: list[_Phase] = Field(default_factory=list)
    loadgen: _Phase | None = None
    input: _Input = Field(default_factory=_Input)
    # The rest is GenAI-Perf's, whose older releases have no sections.
    perf_analyzer: _Analyzer | None = None
    model_names: list[str] | str = Field("", validation_alias=AliasChoices("model_names", "model"))
    service_kind: str = ""
    backend: str = ""
    concurrency: Count | None = None
    request_rate: Positive | None = None

    @property
    def tool(self) -> str:
        return "GenAI-Perf" if self.perf_analyzer or self.service_kind else "AIPerf"

    def model_id(self) -> str | None:
        names = {item.name for item in self.models.items}
        names.update([self.model_names] if isinstance(self.model_names, str) else self.model_names)
        if isinstance(self.endpoint, _Endpoint):
            names.update(self.endpoint.model_names)
        if len(names := names - {""}) > 1:
            raise Unusable(f"it spread its requests over {len(names)} models, and a replay runs one.")
        return next(iter(names), None)

    def stack(self) -> str | None:
        """GenAI-Perf writes a backend for every run, but it means something only for Triton."""
        if isinstance(self.endpoint, _Endpoint) and self.endpoint.type == "kserve":
            return _TRITON_BACKENDS.get(self.endpoint.backend)
        return _TRITON_BACKENDS.get(self.backend) if self.service_kind == "triton" else None

    def load(self) -> Load:
        if self.tool == "GenAI-Perf":
            given = (self.perf_analyzer and self.perf_analyzer.stimulus) or None
            clients, rate = (
                (given.concurrency, given.rate) if given else (self.concurrency, self.request_rate)
            )
            if not (clients or rate):
                raise lacking(
                    "a concurrency or a request_rate", "Run it with --concurrency or --request-rate."
                )
            return Load(rate=rate, burstiness=EVEN) if rate else Load(clients)
        if self.phases:
            loads = {phase.load() for phase in self.phases if phase.is_measured}
            return loads.pop() if len(loads) == 1 else _IRREGULAR
        given = self.loadgen or _Phase.model_validate({})
        # A file with times sets the pace even without --fixed-schedule.
        if self.input.fixed_schedule or (self.input.file and not (given.rate or given.concurrency)):
            return _IRREGULAR
        if not (self.loadgen or self.endpoint):
            raise lacking(
                "input_config.phases or input_config.loadgen", "Run it with --concurrency or --request-rate."
            )
        return given.load()
