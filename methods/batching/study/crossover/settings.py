"""The settings of the `crossover` study."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu, Rate
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.model import Model
from hwbed.core.settings import Count, OpenShare, Settings, require_distinct
from hwbed.methods.batching.own_policy import OwnPolicy
from hwbed.methods.batching.schedulers import Threshold
from hwbed.methods.batching.study import PAPER_STACK
from hwbed.methods.shared.closed_loop import Clients, RequestLengths
from hwbed.sim.deployment import NO_CACHING, Deployment, DeploymentSettings
from hwbed.sim.server.settings import Engine
from hwbed.sim.stacks.stack import StackName, load_stack
from hwbed.sim.traffic.lengths import whole_lengths
from hwbed.sim.traffic.requests import Traffic
from hwbed.sim.traffic.workload import MOST_REQUESTS

_SLOT_DIVISORS = (1, 4, 16)


def at_decode_share(traffic: Traffic, share: float | None) -> Traffic:
    """Scale inputs and outputs so that outputs are `share` of the same total. Zeros stay zero."""
    if share is None:
        return traffic
    columns = (traffic.input_tokens, traffic.output_tokens)
    total = sum(column.mean() for column in columns)
    inputs, outputs = (
        np.where(column > 0, whole_lengths(column * (part * total / column.mean())), 0)
        for column, part in zip(columns, (1 - share, share), strict=True)
    )
    return Traffic(inputs, outputs)


class Shift(Settings):
    requests: Count = Field(le=10_000_000)
    """How many requests, taken from the workload in turn."""
    concurrency: Count = Field(le=MOST_REQUESTS)
    """Clients."""
    decode_share: OpenShare | None = None
    """Scales the workload's lengths to this share of output tokens."""


class EvenEngine(Engine):
    """vLLM's engine arguments, the same for every scheduler."""

    scheduler_reserve_full_isl: bool = True
    """MB admits only prompts that fit whole, as EB does. Without this, MB thrashes on long prompts."""


class EbAgainstMb(Settings):
    """What the studies that set EB against MB on several GPUs share."""

    gpus: tuple[Gpu, ...] = Field(min_length=1, max_length=12)
    model: ModelSetting
    """A shipped name, a config.json or its folder, or a Hugging Face id."""
    stack: StackName = PAPER_STACK
    """By default the vLLM that the paper ran. vllm, sglang and trtllm are the newest releases."""
    engine: EvenEngine = EvenEngine()
    scheduler: Threshold = Threshold()
    workload: RequestLengths = RequestLengths()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        for name, items in self:
            if isinstance(items, tuple) and name != "shifts":
                require_distinct(items, name)
        return self

    @property
    def models_by_size(self) -> list[Model]:
        return [self.model]

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        yield NO_CACHING
        for index, gpu in enumerate(self.gpus):
            ignored = [dict(self._on(gpu, model).unused()) for model in self.models_by_size]
            for key, reason in ignored[0].items():
                if all(key in other for other in ignored):
                    yield (("gpus", index, *key[1:]) if key[0] == "gpu" else key), reason

    def _on(self, gpu: Gpu, model: Model) -> DeploymentSettings:
        return DeploymentSettings.model_construct(gpu=gpu, model=model, stack=self.stack, engine=self.engine)

    def deployment(self, gpu: Gpu) -> Deployment:
        return self._on(gpu, self.model).deployment()


class Crossover(EbAgainstMb):
    """Map where exclusive batching (EB) beats mixed batching (MB), and try the hybrid EB+."""

    models: tuple[ModelSetting, ...] = ()
    """Further models, for the gain against model size. One that does not fit a GPU is left out there."""
    policies: tuple[OwnPolicy, ...] = ()
    """Your own schedulers, each as mine.py:name. They join the others by clients, and on shifting traffic."""
    concurrency: tuple[Clients, ...] = Field(default=(8, 16, 32, 64, 128, 256, 512, 1024, 2048), min_length=2)
    """Numbers of clients. Bandwidth and model size are varied at the largest."""
    decode_shares: tuple[OpenShare, ...] = Field(
        default=(0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95), min_length=2
    )
    """Output tokens as a share of all tokens. The map scales the workload's lengths to each."""
    memory_bandwidths_gb_s: tuple[Rate, ...] = Field(default=(800, 1200, 2400, 3600, 8000), min_length=1)
    """Bandwidths to give each GPU beside its own, with all else unchanged."""
    shifts: tuple[Shift, ...] = Field(
        default=(
            Shift(requests=1000, concurrency=32),
            Shift(requests=3000, concurrency=512),
            Shift(requests=3000, concurrency=2048, decode_share=0.1),
            Shift(requests=3000, concurrency=2048, decode_share=0.5),
            Shift(requests=1000, concurrency=24),
        ),
        min_length=1,
    )
    """The phases of the shifting traffic."""

    @model_validator(mode="after")
    def _named_apart(self) -> Self:
        for index, model in enumerate(self.models):
            if model.name == self.model.name and model != self.model:
                problem = f"two different models are named {model.name}. Rename one file."
                raise InputError(problem, key=("models", index))
        return self

    @property
    def models_by_size(self) -> list[Model]:
        return sorted({self.model, *self.models}, key=lambda model: (model.parameters, model.name))

    @property
    def other_rivals(self) -> tuple[str, ...]:
        """The stack's own scheduler, unless that is MB, and the user's."""
        return ("default", *self.policies) if load_stack(self.stack).prefill_first else self.policies

    def sized_deployments(self, gpu: Gpu) -> tuple[list[Deployment], list[str]]:
        """Return each model's deployments on `gpu` at a few slot counts, and why any model has none.

        Slots take memory from the KV cache, so one count for all would penalise the large models.
        """
        deployments, refusals = [], []
        usual = self.deployment(gpu).limits.max_num_seqs
        for model in self.models_by_size:
            for slots in sorted({max(usual // divisor, 1) for divisor in _SLOT_DIVISORS}):
                engine = self.engine.model_copy(update={"max_num_seqs": slots})
                server = self._on(gpu, model).model_copy(update={"engine": engine})
                try:
                    deployments.append(server.deployment())
                except InputError as error:
                    if not deployments or deployments[-1].model != model:
                        refusals.append(f"{model.name} is left out of the model-size figure: {error.message}")
                    break
        return deployments, refusals
