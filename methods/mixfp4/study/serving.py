"""The simulated serving gain of 4-bit weights, which but for MixFP4's W4A4 depends only on the block size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pandas as pd
from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.layers import Arithmetic
from hwbed.core.models.model import Model
from hwbed.core.models.precision import MIXFP4, quantized, with_precision
from hwbed.core.settings import Because, Distinct, Positive, Settings
from hwbed.core.study import Context, Result
from hwbed.methods.batching import scheduler
from hwbed.methods.mixfp4.study.arms import TWO_PRODUCTS, UNQUANTIZED
from hwbed.methods.shared.closed_loop import Clients, RequestLengths
from hwbed.sim.deployment import NO_CACHING, Deployment, DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.simulation import simulate
from hwbed.sim.traffic.requests import Traffic

_ARITHMETIC: dict[str, Arithmetic] = {UNQUANTIZED: "bf16", "w4a16": "bf16", "w4a4": "fp4"}


class Serving(Settings):
    """The servers on which the gain is simulated."""

    gpus: Distinct[Gpu] = Field(default=("h200-sxm", "rtx-pro-6000-server"), validate_default=True)
    models: tuple[ModelSetting, ...] = ()
    """Models to serve, beside the one whose perplexity is taken. They need only a config."""
    concurrency: Distinct[Clients] = (1, 8, 64, 512)
    """Numbers of clients."""
    engine: Engine = Engine()
    workload: RequestLengths = RequestLengths()
    price_per_hour: dict[str, Positive] = Field(default_factory=dict)
    """Of one GPU, by its name. Without a price, a million tokens cost GPU seconds."""

    @model_validator(mode="after")
    def _prices_fit(self) -> Self:
        names = [gpu.name for gpu in self.gpus]
        for name in self.price_per_hour:
            if name not in names:
                message = f"this is not among `gpus`. {suggest(name, names)}"
                raise InputError(message, key=("price_per_hour", name))
        if self.price_per_hour and (missing := [name for name in names if name not in self.price_per_hour]):
            raise InputError(
                f"{missing[0]} needs a price too, or leave it out of `gpus`.", key=("price_per_hour",)
            )
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield ("engine", "quantization"), Because("`schemes` sets it", "choose it by `schemes`")
        yield NO_CACHING

    def deployment(self, gpu: Gpu, model: Model, scheme: str, bits: float) -> Deployment:
        if scheme == TWO_PRODUCTS:
            served = with_precision(model, MIXFP4)
        else:
            served = quantized(model, _ARITHMETIC[scheme], None if scheme == UNQUANTIZED else bits)
        return self.deployed(gpu, served)

    def deployed(self, gpu: Gpu, model: Model) -> Deployment:
        return DeploymentSettings.model_construct(gpu=gpu, model=model, engine=self.engine).deployment()


@dataclass(frozen=True)
class Served:
    deployment: Deployment
    lengths: RequestLengths
    concurrency: int

    def run(self, context: Context) -> Result:
        lengths = self.lengths.draw(context)
        traffic = Traffic(lengths.input_tokens, lengths.output_tokens, concurrency=self.concurrency)
        served = simulate(self.deployment, traffic, scheduler("default"), progress=context.progress)
        metrics, trust = served.metrics(), served.trust()
        return Result(
            {name: metrics[name] for name in ("output_throughput", "total_token_throughput")}
            | trust.columns(),
            tables={"caveats": pd.DataFrame({"caveat": trust.warnings}, dtype=str)},
            checks=served.invariants(),
            warnings=served.warnings(),
        )
