"""The settings of LLM serving as an environment: configurations, priced tokens, and pools of GPUs."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key, about, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import Because, Count, Distinct, NonNegative, Positive, Settings
from hwbed.methods.batching import Scheduler
from hwbed.sim import Deployment
from hwbed.sim.deployment import NO_CACHING, DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import DEFAULT_STACK, StackName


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


class Targets(Settings):
    """A request that misses one of these earns nothing."""

    ttft_ms: Positive | None = None
    """The time to its first token."""
    tpot_ms: Positive | None = None
    """Its mean time for each later token."""
    e2el_ms: Positive | None = None
    """The time to its last token."""

    def met(self, ttft_s: Any, e2el_s: Any, output_tokens: Any) -> Any:
        """Judge one request, or arrays of them."""
        on_time = ttft_s >= 0
        if self.ttft_ms:
            on_time &= 1e3 * ttft_s <= self.ttft_ms
        if self.tpot_ms:
            on_time &= 1e3 * (e2el_s - ttft_s) <= self.tpot_ms * (output_tokens - 1)
        if self.e2el_ms:
            on_time &= 1e3 * e2el_s <= self.e2el_ms
        return on_time


class Crossover(Settings):
    """Also find the delay at which switching stops paying."""

    delays_s: Distinct[Positive] = Field(default=(1, 5, 20, 60, 180), min_length=2)
    """The gate runs with each."""
    budget_shares: Distinct[Positive] = (1, 0.5)
    """A panel for each, with every budget scaled by it. Mixing pays more as budgets shrink."""


class Serving(Settings):
    """Requests from `workload`, admitted one by one to simulated servers."""

    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = DEFAULT_STACK
    """vllm, sglang or trtllm, for the newest release; or with a version or a month, as vllm-0.11."""
    configurations: tuple[Configuration, ...] = Field(min_length=1, max_length=64)
    budget: dict[str, Pool]
    """By the name of a GPU."""
    prices: Prices
    targets: Targets = Targets()
    switching_delay_s: NonNegative = 0
    """Also run with one configuration live at a time. A switch loses the requests of this many seconds."""
    dwell: Count | None = None
    """Also run the paper's policy with that delay, keeping each configuration for this many requests."""
    crossover: Crossover | None = None
    unknown_lengths: bool = False
    """Also run the gate with output lengths unknown at admission."""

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
