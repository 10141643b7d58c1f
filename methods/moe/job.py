"""A training job: a model on its GPUs, with the FLOPs and the memory of a step at each K."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import DEFAULT_STACK
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model
from hwbed.core.models.model import Model
from hwbed.core.models.precision import quantized
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Share, validate
from hwbed.methods.moe.bound import require_top_k
from hwbed.sim.cost.constants import Constants, constants
from hwbed.sim.cost.kernels import Prefill, small_kernel_bytes
from hwbed.sim.cost.step import Layers, no_prefill, with_chunk

_HELD_BYTES = 4  # per parameter: a weight and its gradient, in BF16
_ADAM_BYTES = 12  # a master weight and two moments, in float32
_LOGIT_BYTES = 6  # in BF16, and in float32 for the loss
_MOST_GPUS = 65_536
NODE_GPUS = 8


class Recipe(Settings):
    """How a step is run. The defaults for imbalance and jitter are assumed, not measured."""

    sequences: Count = 256
    """Sequences in an optimiser step, over all GPUs."""
    sequence_tokens: Count = 4096
    """Tokens in a sequence."""
    micro_batch: Count = 1
    """Sequences that a GPU takes in one forward and backward pass."""
    recompute: bool | None = None
    """Whether the backward pass repeats every layer's forward. By default, as few as memory needs."""
    deduplicate: bool = False
    """Send a token once to each GPU that it visits, and not once for each expert."""
    imbalance: NonNegative = Field(default=0.3, le=10)
    """The standard deviation of the experts' popularity, over its mean."""
    jitter: NonNegative = Field(default=0.02, le=1)
    """The standard deviation of a GPU's time for one block of work, over its mean."""
    straggler: Positive = Field(default=1, ge=1)
    """How many times slower than the others one GPU is."""
    memory_utilization: Share = 0.9
    """The share of a GPU's memory that tensors can fill."""


class Memory(NamedTuple):
    """The bytes of one GPU."""

    usable: float
    state: float
    """Weights, gradients and the optimiser's."""
    activations: float
    recomputed_layers: int
    """This many of the lowest layers keep only their input."""

    @property
    def needed(self) -> float:
        return self.state + self.activations

    @property
    def fits(self) -> bool:
        return self.needed <= self.usable


@dataclass(frozen=True)
class Job:
    """BF16 training with Adam, whose state is sharded over the GPUs that hold the same weights.

    Every GPU holds the dense weights and takes its own sequences. A group of GPUs divides the
    experts between them, and further groups are copies of it.
    """

    gpu: Gpu
    model: Model
    gpus: int
    recipe: Recipe

    @property
    def name(self) -> str:
        """The count of GPUs and their name."""
        return f"{self.gpus} × {self.gpu.name}"

    @property
    def group(self) -> int:
        """How many GPUs divide one copy of the experts."""
        return math.gcd(self.gpus, self.model.expert_count)

    @property
    def pass_tokens(self) -> int:
        """The tokens of one GPU's micro-batch."""
        return self.recipe.micro_batch * self.recipe.sequence_tokens

    @property
    def passes(self) -> int:
        """The micro-batches that each GPU takes in a step."""
        return self.recipe.sequences // (self.gpus * self.recipe.micro_batch)

    @property
    def step_tokens(self) -> int:
        """The tokens of a step, over all GPUs."""
        return self.recipe.sequences * self.recipe.sequence_tokens

    @property
    def dense_parameters(self) -> int:
        """The parameters outside the routed experts, which every GPU holds."""
        return self.model.dense.parameters + self.model.embedding_parameters

    @cached_property
    def constants(self) -> Constants:
        """The GPU's constants for the kernel costs."""
        return constants(self.gpu, DEFAULT_STACK)

    @cached_property
    def prefill(self) -> Prefill:
        """The attention work of one GPU's pass."""
        one = with_chunk(no_prefill(), Layers.of(self.model), 0, self.recipe.sequence_tokens)
        sums = ("chunks", "tokens", "keys", "pairs")
        return one._replace(**{name: getattr(one, name) * self.recipe.micro_batch for name in sums})

    @property
    def fixed_cost(self) -> float:
        """c: a token's FLOPs outside the routed experts, in units of one expert in every layer."""
        model = self.model
        attention = self.prefill.pairs * model.attention.prefill_flops_per_pair / self.pass_tokens
        products = 2 * (model.dense.parameters + model.vocab_size * model.hidden_size)
        return float((attention + products) / (2 * model.experts.parameters / model.expert_count))

    def flops(self, k: int) -> float:
        """Return a step's FLOPs: a forward pass, twice that backward, and no recomputation."""
        require_top_k(k, self.model.expert_count)
        expert = 2 * self.model.experts.parameters / self.model.expert_count
        return 3 * self.step_tokens * expert * (self.fixed_cost + k)

    def memory(self, k: int) -> Memory:
        """Return one GPU's memory at `k`. By default, as few layers are recomputed as let it fit."""
        model, recipe, hidden = self.model, self.recipe, self.model.hidden_size
        require_top_k(k, model.expert_count)
        if not isinstance(k, Integral):
            raise InputError(f"K must be a whole number; got {k!r}.")
        state = _HELD_BYTES * (self.dense_parameters + model.experts.parameters / self.group)
        state += _ADAM_BYTES * (self.dense_parameters + model.experts.parameters) / self.gpus
        # What the backward pass needs of a token in a layer. Attention keeps Q, K, V and its output.
        attention = model.attention.prefill_flops_per_pair + model.key_bytes()
        shared_width = max(model.ffn_width - model.experts_per_token * model.expert_width, 0)
        routed = k * 2 * (2 * hidden + 3 * model.expert_width)
        sparse = attention + small_kernel_bytes(hidden, shared_width) + routed
        dense = attention + small_kernel_bytes(hidden, model.ffn_width)
        layers = [dense] * (model.layers - model.expert_layers) + [sparse] * model.expert_layers
        usable = self.gpu.memory_bytes * recipe.memory_utilization
        counts = {None: range(model.layers + 1), False: [0], True: [model.layers]}[recipe.recompute]
        # A layer's activations come back only once those above it are gone.
        kept = {count: 2 * hidden * count + max(sum(layers[count:]), sparse) for count in counts}
        logits = _LOGIT_BYTES * model.vocab_size
        plans = [Memory(usable, state, self.pass_tokens * (held + logits), n) for n, held in kept.items()]
        return next((plan for plan in plans if plan.fits), plans[-1])

    def require_fit(self, k: int) -> Memory:
        """Return `memory(k)`, or raise `InputError` if it does not fit."""
        if not (memory := self.memory(k)).fits:
            remedy = "Use more GPUs or larger ones"
            if self.group < min(self.gpus, self.model.expert_count):
                remedy = f"Use a count of GPUs that shares a larger factor with {self.model.expert_count}"
            if memory.state < memory.usable:
                remedy += ", or fewer tokens in a micro-batch"
                if not memory.recomputed_layers:
                    remedy += ", or recompute"
            raise InputError(
                f"{self.model.name} does not fit {self.name} at K = {k}: each GPU needs "
                f"{memory.state / 1e9:,.1f} GB for weights, gradients and Adam and "
                f"{memory.activations / 1e9:,.1f} GB for activations, and has {memory.usable / 1e9:,.1f} GB. "
                f"{remedy}."
            )
        return memory


def planned_job(gpu: Gpu, model: Model, gpus: int, recipe: Recipe) -> Job:
    """Check that the parts go together. An error has the study's key, unless it is about the GPUs."""
    if not model.expert_count:
        raise InputError(f"{model.name} has no routed experts, so it has no K to choose.", key=("model",))
    if not isinstance(gpus, Integral) or not 1 <= gpus <= _MOST_GPUS:
        raise InputError(f"gpus must be a whole number from 1 to {_MOST_GPUS:,}; got {gpus}.")
    if gpus > 1 and gpu.link is None:
        raise InputError(f"{gpu.name} has no `link`, which {gpus} GPUs need. Set link.bandwidth_gb_s.")
    if recipe.sequences % (gpus * recipe.micro_batch):
        problem = f"{recipe.sequences} sequences do not divide among {gpus} GPUs"
        remedy = f"with {recipe.micro_batch} in a micro-batch. Use a multiple of {gpus * recipe.micro_batch}."
        raise InputError(f"{problem} {remedy}", key=("step", "sequences"))
    if recipe.sequence_tokens > model.max_length:
        problem = f"{model.name} reads at most {model.max_length:,} tokens; got {recipe.sequence_tokens:,}."
        raise InputError(problem, key=("step", "sequence_tokens"))
    return Job(gpu, quantized(model, "bf16"), int(gpus), recipe)


def training_job(gpu: Gpu | str | Path, model: Model | str | Path, gpus: int = 8, **step: Any) -> Job:
    """Return a job, from names or paths and the keys of the study's `step`."""
    return planned_job(
        gpu if isinstance(gpu, Gpu) else load_gpu(gpu),
        model if isinstance(model, Model) else load_model(model),
        gpus,
        validate(Recipe, Document(step)),
    )
