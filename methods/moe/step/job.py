"""A training job: a model on its GPUs, with the FLOPs of a step at each K."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.core.io.documents import Document
from hwbed.core.models.catalog import load_model
from hwbed.core.models.layers import BF16, Experts
from hwbed.core.models.model import Model
from hwbed.core.models.precision import FP8, MXFP8, with_precision
from hwbed.core.settings import validate
from hwbed.methods.moe.bound import require_top_k
from hwbed.methods.moe.step.frameworks import Framework, framework_on
from hwbed.methods.moe.step.layouts import Layout, candidates
from hwbed.methods.moe.step.recipe import Recipe
from hwbed.sim.cost.attention import attention_cost, chunk_reads
from hwbed.sim.cost.constants import MEASURED_UNDER, Constants, attention_kernel, plain_constants
from hwbed.sim.cost.placement import Execution, Placement
from hwbed.sim.cost.pricing import step_cost
from hwbed.sim.cost.step import StepCost
from hwbed.sim.stacks.stack import load_stack

ASSUMED_NETWORK_GB_S = 50
"""A 400 Gb/s port for each GPU, where a profile names no network."""
_MOST_GPUS = 65_536
_PRECISIONS = {"bf16": BF16, "fp8": FP8, "mxfp8": MXFP8}


def kernel_constants(gpu: Gpu, peers: Sequence[Gpu] | None = None) -> Constants:
    """Return the constants of kernels timed alone, without the factors of any serving engine."""
    return plain_constants(gpu, attention_kernel(gpu, load_stack(MEASURED_UNDER)), peers)


@dataclass(frozen=True)
class Job:
    """Pre-training with Adam. Made by `training_job`."""

    gpu: Gpu
    model: Model
    """In the recipe's precision. The MTP layers that are trained are among its layers."""
    gpus: int
    recipe: Recipe
    framework: Framework

    @property
    def name(self) -> str:
        """The count of GPUs and their name."""
        return f"{self.gpus} × {self.gpu.name}"

    @property
    def step_tokens(self) -> int:
        """The tokens of a step, over all GPUs."""
        return self.recipe.sequences * self.recipe.sequence_tokens

    @property
    def experts(self) -> Experts:
        """The routed experts of one layer."""
        return next(self.model.routed())[1]

    @property
    def heads(self) -> int:
        """How often a token passes the output head: once, and once for each further token it predicts."""
        return 1 + sum(group.count for group in self.model.mtp)

    @property
    def is_fp8(self) -> bool:
        """Whether the layers' products run in 8 bits."""
        return self.recipe.precision != "bf16"

    @cached_property
    def constants(self) -> Constants:
        """The GPU's constants for the kernel costs."""
        return kernel_constants(self.gpu)

    @cached_property
    def _forward_costs(self) -> dict[int, StepCost]:
        return {}

    def forward_cost(self, tensor: int) -> StepCost:
        """Return the serving simulator's rates for a forward pass, with each matrix on `tensor` GPUs."""
        if tensor not in self._forward_costs:
            placed = Placement(tensor=tensor), Execution()
            self._forward_costs[tensor] = step_cost(self.gpu, self.model, self.constants, *placed)
        return self._forward_costs[tensor]

    @cached_property
    def layouts(self) -> Layout:
        """Every layout that the recipe allows, as arrays."""
        return candidates(self.gpu, self.model, self.gpus, self.recipe)

    @cached_property
    def fixed_cost(self) -> float:
        """c: a token's FLOPs outside the routed experts, in units of one expert in every layer."""
        model, tokens = self.model, self.recipe.sequence_tokens
        flops = 2.0 * (model.dense_parameters + self.heads * model.head.parameters)
        for layers, each in model.attentions():
            _, pairs = chunk_reads(attention_cost(self.gpu, self.constants, each, layers=1), 0, tokens)
            flops += layers * pairs * each.prefill_flops_per_pair / tokens
        for group in model.groups:
            flops += group.count * group.layer.recurrence.flops_per_token if group.layer.recurrence else 0
        return float(flops / (2 * model.expert_parameters / model.expert_count))

    def flops(self, k: int) -> float:
        """Return a step's FLOPs: a forward pass, twice that backward, and no recomputation."""
        require_top_k(k, self.model.expert_count)
        expert = 2 * self.model.expert_parameters / self.model.expert_count
        return 3 * self.step_tokens * expert * (self.fixed_cost + k)


def _not_costed(model: Model) -> Iterator[str]:
    """Name the parts for which we know neither the backward pass nor what it keeps."""
    for _, each in model.attentions():
        if each.top_keys or each.kind == "indexer" or each.stride > 1:
            yield "sparse attention"
    if len({(each.count, each.width) for _, each in model.routed()}) > 1:
        yield "experts that differ between layers"


def _with_mtp(model: Model) -> Model:
    groups, first = list(model.groups), model.layers
    for group in model.mtp:
        groups.append(replace(group, indices=tuple(range(first, first + group.count))))
        first += group.count
    return replace(model, groups=tuple(groups))


def _networked(gpu: Gpu) -> Gpu:
    if gpu.link is None or gpu.link.between_nodes_gb_s:
        return gpu
    network = min(ASSUMED_NETWORK_GB_S, gpu.link.bandwidth_gb_s)
    return gpu.changed(link=gpu.link.model_copy(update={"between_nodes_gb_s": network}))


def planned_job(gpu: Gpu, model: Model, gpus: int, recipe: Recipe) -> Job:
    """Check that the parts go together. An error has the study's key, unless it is about the GPUs."""
    if not model.expert_count:
        raise InputError(f"{model.name} has no routed experts, so it has no K to choose.", key=("model",))
    if features := list(dict.fromkeys(_not_costed(model))):
        problem = f"{model.name} has {' and '.join(features)}, whose training this study cannot cost."
        raise InputError(f"{problem} Choose another model.", key=("model",))
    if not isinstance(gpus, Integral) or not 1 <= gpus <= _MOST_GPUS:
        raise InputError(f"gpus must be a whole number from 1 to {_MOST_GPUS:,}; got {gpus}.")
    if gpus > 1 and gpu.link is None:
        raise InputError(f"{gpu.name} has no `link`, which {gpus} GPUs need. Set link.bandwidth_gb_s.")
    if recipe.sequence_tokens > model.max_length:
        problem = f"{model.name} reads at most {model.max_length:,} tokens; got {recipe.sequence_tokens:,}."
        raise InputError(problem, key=("step", "sequence_tokens"))
    if recipe.precision != "bf16" and not gpu.tflops.fp8:
        raise InputError(f"{gpu.name} has no FP8 products. Use bf16.", key=("step", "precision"))
    framework = framework_on(recipe.framework, gpu, fp8=recipe.precision != "bf16")
    if recipe.layout.sharded and not framework.is_megatron:
        # AutoModel's FSDP keeps the gathered weights between micro-batches, unless it is told to save memory.
        recipe = recipe.model_copy(update={"layout": recipe.layout.model_copy(update={"sharded": None})})
    trains_mtp = framework.is_megatron if recipe.mtp is None else recipe.mtp
    trained = _with_mtp(model) if trains_mtp else replace(model, mtp=())
    stored = with_precision(trained, _PRECISIONS[recipe.precision])
    job = Job(_networked(gpu), stored, int(gpus), recipe, framework)
    assert len(job.layouts.tensor), "a recipe that allows no layout is refused"
    return job


def training_job(gpu: Gpu | str | Path, model: Model | str | Path, gpus: int = 8, **step: Any) -> Job:
    """Return a job, from names or paths and the keys of the study's `step`."""
    return planned_job(
        gpu if isinstance(gpu, Gpu) else load_gpu(gpu),
        model if isinstance(model, Model) else load_model(model),
        gpus,
        validate(Recipe, Document(step)),
    )
