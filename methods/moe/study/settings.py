"""The settings of the `moe-top-k` study."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.files import read_text
from hwbed.core.io.tables.reader import DecimalMark
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    NonNegative,
    Positive,
    Settings,
    Sources,
    one_of,
)
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import QUANTITIES, RATES
from hwbed.methods.moe.step.recipe import Recipe
from hwbed.sim.calibration.published import data_folder

HEAD_SIZE = 32
EXAMPLE_PRICES = {"h100-sxm": 2.8, "h200-sxm": 3.5, "b200-sxm": 5.5, "gb200": 7.0, "rtx-pro-6000-server": 1.8}
"""Round figures in dollars a GPU-hour, which are nobody's quote."""


class Cluster(Settings):
    """GPUs that you could rent."""

    shorthand: ClassVar[str] = "gpu"

    gpu: Gpu
    name: str = ""
    """What tables call it. By default its count and GPU."""
    gpus: Count = 8
    """How many. The profile's `link` says how many share a host, and gives the network between hosts."""
    hourly_price: Positive | None = None
    """Dollars for one GPU. h100-sxm, h200-sxm, b200-sxm, gb200 and rtx-pro-6000-server have examples."""

    @model_validator(mode="after")
    def _named(self) -> Self:
        vars(self)["name"] = self.name or f"{self.gpus} × {self.gpu.name}"
        return self

    @property
    def price(self) -> float | None:
        return self.hourly_price or EXAMPLE_PRICES.get(self.gpu.name.removesuffix(" (modified)"))


class Given(Settings):
    """`paper`, or constants that you assume. Nothing is then trained or fitted. Only their ratios matter."""

    shorthand: ClassVar[str] = "source"

    source: Annotated[str, one_of("source of constants", "paper")] | None = None
    """paper: those that give its K* of 2 at M = 16."""
    a: NonNegative | None = None
    """The part of the bound that K does not change."""
    b: NonNegative | None = None
    """The part that is multiplied by M/K."""
    routing: NonNegative = 0
    """The part from tokens that switch experts, which is multiplied by M/K − K/M."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.source and None in (self.a, self.b):
            raise InputError("give both a and b, or write `paper`.")
        if not self.source:
            self.bound(1)
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.source:
            reason = Because("the constants are the paper's", "remove `source`")
            yield from (((name,), reason) for name in ("a", "b", "routing"))

    def bound(self, experts: int) -> Bound:
        if self.source:
            return Bound.from_paper(experts)
        return Bound(self.a or 0, self.b or 0, experts, self.routing)


class Logs(Settings):
    """Your own runs at three values of K or more, in place of training here."""

    shorthand: ClassVar[str] = "file"

    file: FileSetting
    """A table of k, step, and grad_norm or loss; with seed and rate if runs differ in them."""
    experts: Count | None = None
    """The experts in a layer of the logged model. By default, as in `model`."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234, where the table does not settle it: point or comma."""


class Training(Settings):
    """The small model that the paper's claims are tried on."""

    task: Annotated[str, one_of("task", "clusters", "language")] = "clusters"
    """clusters, a regression by one layer of experts; or language, a byte-level transformer in torch."""
    gate: Annotated[str, one_of("gate", "renormalised", "plain")] = "renormalised"
    """renormalised, the paper's softmax over the chosen experts; or plain, their share of one over all."""
    experts: Count = Field(default=16, le=4096)
    """M, the experts in a layer."""
    ks: Distinct[Count] | None = None
    """The values of K to train, three or more. By default the powers of two, and M."""
    seeds: Count = 24
    """Each has its own data, weights and batches, which every K and rate share."""
    rates: Distinct[Positive] = (45, 64, 90, 128, 180)
    """Values of η₀. A run of T steps has the constant learning rate η₀/√T."""
    optimiser: Annotated[str, one_of("optimiser", "sgd", "adam")] = "sgd"
    """sgd, which the bound is for, or adam."""
    steps: Count = Field(default=200, ge=2, le=1_000_000)
    """The steps of every K at equal steps. The other budgets are what the largest K spends on these."""
    budgets: Distinct[Annotated[str, one_of("budget", "flops", "time")]] = ("flops",)
    """What else to hold equal: flops, and time as measured on this machine."""
    batch: Count = 32
    """Points or windows in a step."""
    balance: NonNegative = 0.01
    """The weight of the balance loss."""
    hidden: Count = Field(default=16, le=8192)
    """The width of a token. For language, a multiple of 32."""
    expert_width: Count = Field(default=16, le=32_768)
    """The width inside an expert, the same at every K."""
    layers: Count = 6
    """Layers of the language model."""
    context: Count = 256
    """Bytes in its window."""
    text: FileSetting | None = None
    """Its text. By default, the source of Python's standard library."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.task != "language":
            yield from (
                ((name,), Because("the task is not language", "set `task` to language"))
                for name in ("layers", "context", "text")
            )

    @property
    def trained_ks(self) -> list[int]:
        return sorted(self.ks or {*(2**power for power in range(self.experts.bit_length())), self.experts})

    @property
    def judged_budget(self) -> str:
        """What the headline claim holds equal."""
        return "flops" if "flops" in self.budgets else "time"

    @property
    def fixed_cost(self) -> float:
        """A token's FLOPs outside the experts, in units of one expert in every layer."""
        per_hidden: float = self.experts
        if self.task == "language":  # Attention's projections and its causal scores, and the head.
            per_hidden += 4 * self.hidden + self.context + 256 / self.layers
        return per_hidden / (2 * self.expert_width)

    def corpus(self) -> bytes:
        if self.text:
            return read_text(self.text.path).encode()
        return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


class Crossover(Settings):
    """The grid of the map of K*."""

    link_gb_s: Distinct[Annotated[Positive, Field(ge=1e-3)]] = (16, 64, 200, 450, 900)
    """Bandwidths within a host, each way."""
    passes: Distinct[Count] = (1, 4, 16, 64)
    """Batch sizes, in micro-batches for each GPU. A micro-batch that is searched counts as one sequence."""


class MoeTopK(Settings):
    """Choose how many experts a token should visit in training, by FLOPs, wall-clock time and cost."""

    model: ModelSetting = Field(default="qwen3-30b-a3b", validate_default=True)
    """The MoE that you would train: a shipped name, a config.json or its folder, or a Hugging Face id."""
    clusters: Distinct[Cluster] = Field(default=("h200-sxm", "rtx-pro-6000-server"), validate_default=True)
    step: Recipe = Recipe()
    budget_tokens: Positive = 1e11
    """Hours and dollars are for the bound that the model's own K reaches after this many tokens."""
    ks: Distinct[Count] | None = None
    """The values of K to choose from. By default each up to 16, then four to a doubling."""
    constants: Given | None = None
    logs: Logs | None = None
    training: Training = Training()
    fit_to: Annotated[str, one_of("quantity", *QUANTITIES)] | None = None
    """gradient or loss. By default the gradient, which the theory bounds, unless K explains only the loss."""
    fit_rates: Annotated[str, one_of("choice of rates", *RATES)] = "shared"
    """The runs that are fitted: one learning rate shared by every K, or one tuned for each."""
    crossover: Crossover = Crossover()
    kernels: FileSetting | None = None
    """Measured expert kernels to check against. By default aiconfigurator/moe.parquet under HWBED_DATA."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if "kernels" in data or not (folder := data_folder()):
            return data
        published = folder / "aiconfigurator/moe.parquet"
        return data | {"kernels": published} if published.is_file() else data

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.constants:
            for name in ("logs", "training", "fit_to", "fit_rates"):
                yield (name,), Because("`constants` are given", "remove `constants`")
        elif self.logs:
            yield ("training",), Because("`logs` are given", "remove `logs`")

    @property
    def candidates(self) -> list[int]:
        experts, own = self.model.expert_count, self.model.experts_per_token
        ladder = (k for k in range(1, experts) if k <= 16 or k % 2 ** (k.bit_length() - 3) == 0)
        return sorted(self.ks or {*ladder, own, experts})

    @property
    def fitted_experts(self) -> int:
        """M in the runs that the constants are fitted to."""
        return (self.logs.experts or self.model.expert_count) if self.logs else self.training.experts
