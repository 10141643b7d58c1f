"""A training job: a model on its GPUs, with the FLOPs and the memory of a step at each K."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model
from hwbed.core.models.layers import Attention, Layer
from hwbed.core.models.model import Model
from hwbed.core.models.precision import quantized
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Share, validate
from hwbed.methods.moe.bound import require_top_k
from hwbed.sim.cost.attention import AttentionCost, attention_cost, chunk_reads
from hwbed.sim.cost.constants import Constants, attention_kernel, plain_constants, sustained
from hwbed.sim.cost.kernels import small_kernel_bytes
from hwbed.sim.stacks.stack import load_stack

_HELD_BYTES = 4  # per parameter: a weight and its gradient, in BF16
_ADAM_BYTES = 12  # a master weight and two moments, in float32
_LOGIT_BYTES = 6  # in BF16, and in float32 for the loss
_MOST_GPUS = 65_536
_KERNELS_OF = "vllm-2025-12"  # whose attention kernels the shipped profiles were measured with


def kernel_constants(gpu: Gpu, peers: Sequence[Gpu] | None = None) -> Constants:
    """Return the constants of kernels timed alone, without the factors of any serving engine."""
    return plain_constants(gpu, attention_kernel(gpu, load_stack(_KERNELS_OF)), peers)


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
        return self.model.dense_parameters + self.model.embedding_parameters

    @cached_property
    def constants(self) -> Constants:
        """The GPU's constants for the kernel costs."""
        return kernel_constants(self.gpu)

    def attentions(self) -> Iterator[tuple[int, Attention, AttentionCost]]:
        """Yield each kind of attention, with its number of layers and their cost."""
        for layers, each in self.model.attentions():
            yield layers, each, attention_cost(self.gpu, sustained(self.constants), each, layers=layers)

    @property
    def fixed_cost(self) -> float:
        """c: a token's FLOPs outside the routed experts, in units of one expert in every layer."""
        model = self.model
        attention, tokens = 0.0, self.recipe.sequence_tokens
        for layers, each, cost in self.attentions():
            attention += layers * chunk_reads(cost, 0, tokens)[1] * each.prefill_flops_per_pair / tokens
        products = 2 * (model.dense_parameters + model.vocab_size * model.hidden_size)
        return float((attention + products) / (2 * model.expert_parameters / model.expert_count))

    def flops(self, k: int) -> float:
        """Return a step's FLOPs: a forward pass, twice that backward, and no recomputation."""
        require_top_k(k, self.model.expert_count)
        expert = 2 * self.model.expert_parameters / self.model.expert_count
        return 3 * self.step_tokens * expert * (self.fixed_cost + k)

    def memory(self, k: int) -> Memory:
        """Return one GPU's memory at `k`. By default, as few layers are recomputed as let it fit."""
        model, recipe, hidden = self.model, self.recipe, self.model.hidden_size
        require_top_k(k, model.expert_count)
        if not isinstance(k, Integral):
            raise InputError(f"K must be a whole number; got {k!r}.")
        state = _HELD_BYTES * (self.dense_parameters + model.expert_parameters / self.group)
        state += _ADAM_BYTES * (self.dense_parameters + model.expert_parameters) / self.gpus
        by_index = {
            index: self._kept_bytes(group.layer, k) for group in model.groups for index in group.indices
        }
        layers = [by_index[index] for index in sorted(by_index)]
        usable = self.gpu.memory_bytes * recipe.memory_utilization
        counts = {None: range(model.layers + 1), False: [0], True: [model.layers]}[recipe.recompute]
        # A layer's activations come back only once those above it are gone.
        kept = {count: 2 * hidden * count + max(sum(layers[count:]), *layers) for count in counts}
        logits = _LOGIT_BYTES * model.vocab_size
        plans = [Memory(usable, state, self.pass_tokens * (held + logits), n) for n, held in kept.items()]
        return next((plan for plan in plans if plan.fits), plans[-1])

    def _kept_bytes(self, layer: Layer, k: int) -> float:
        """Return what the backward pass needs of a token. Attention keeps Q, K, V and its output."""
        hidden = self.model.hidden_size
        attention = sum(each.prefill_flops_per_pair + each.key_bytes() for each in layer.attention)
        routed = k * 2 * (2 * hidden + 3 * layer.experts.width) if layer.experts else 0
        return float(attention + small_kernel_bytes(hidden, layer.mlp_width) + routed)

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


def _not_costed(model: Model) -> Iterator[str]:
    """Name the parts for which we know neither the backward pass nor what it keeps."""
    for group in model.groups:
        if recurrence := group.layer.recurrence:
            yield f"recurrent layers ({recurrence.kind})"
    for _, each in model.attentions():
        if each.top_keys or each.kind == "indexer" or each.stride > 1:
            yield "sparse attention"
    if len({(each.count, each.width) for _, each in model.routed()}) > 1:
        yield "experts that differ between layers"
    for _, experts in model.routed():
        if sum(matrix.parameters for matrix in experts.matrices) != 3 * model.hidden_size * experts.width:
            yield "experts that have no gate, or work in a smaller space"


def planned_job(gpu: Gpu, model: Model, gpus: int, recipe: Recipe) -> Job:
    """Check that the parts go together. An error has the study's key, unless it is about the GPUs."""
    if not model.expert_count:
        raise InputError(f"{model.name} has no routed experts, so it has no K to choose.", key=("model",))
    if features := list(dict.fromkeys(_not_costed(model))):
        problem = f"{model.name} has {' and '.join(features)}, whose training this study cannot cost."
        raise InputError(f"{problem} Choose a model with plain attention and gated experts.", key=("model",))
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
