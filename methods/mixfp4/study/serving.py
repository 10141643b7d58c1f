"""The simulated serving gain of 4-bit weights, which but for MixFP4's W4A4 depends only on the block size."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from pydantic import Field

from hwbed.core.errors import Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.layers import Arithmetic
from hwbed.core.models.model import Model
from hwbed.core.models.precision import MIXFP4, quantized, with_precision
from hwbed.core.settings import Because, Distinct, Settings
from hwbed.core.study import Context, Result
from hwbed.methods.batching import scheduler
from hwbed.methods.shared.closed_loop import Clients, RequestLengths
from hwbed.sim.deployment import NO_CACHING, Deployment, DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.simulation import simulate
from hwbed.sim.traffic.requests import Traffic

UNQUANTIZED = "w16a16"
TWO_PRODUCTS = "w4a4-mix"
"""MixFP4 weights times NVFP4 activations, on FP4 tensor cores."""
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

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield ("engine", "quantization"), Because("`schemes` sets it", "choose it by `schemes`")
        yield NO_CACHING

    def deployment(self, gpu: Gpu, model: Model, scheme: str, bits: float) -> Deployment:
        if scheme == TWO_PRODUCTS:
            served = with_precision(model, MIXFP4)
        else:
            served = quantized(model, _ARITHMETIC[scheme], None if scheme == UNQUANTIZED else bits)
        return DeploymentSettings.model_construct(gpu=gpu, model=served, engine=self.engine).deployment()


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
            {"output_throughput": metrics["output_throughput"], **trust.columns()},
            tables={"caveats": pd.DataFrame({"caveat": trust.warnings}, dtype=str)},
            checks=served.invariants(),
            warnings=served.warnings(),
        )
