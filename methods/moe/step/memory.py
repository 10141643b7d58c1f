"""The memory of the fullest GPU, and the least that must be recomputed or rounded for a layout to fit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hwbed.core.models.layers import Layer, Matrix
from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.step.layouts import Layout, Sizes
from hwbed.methods.moe.step.recipe import GRADIENT_BYTES, OPTIMISER_BYTES
from hwbed.sim.cost.kernels import Real

WEIGHT_BYTES = 2
"""In BF16, or in FP8 once by rows and once by columns."""
_LOGIT_BYTES = 6  # in BF16, and in float32 for the loss
_WORKING_LAYERS = 2  # The layer at work also holds its activations' gradients, and its buffers.


class Memory(NamedTuple):
    """The bytes of the fullest GPU."""

    usable: float
    state: Real
    """Weights, gradients and the optimiser's."""
    activations: Real
    optimiser_bytes: Sizes
    """For each parameter."""
    selective: Sizes
    """Whether norms, activation functions and latent attention's keys are computed again, which is cheap."""
    recomputed_layers: Sizes
    """This many layers of each stage keep only their input."""

    @property
    def needed(self) -> Real:
        """The state and the activations."""
        return self.state + self.activations

    @property
    def fits(self) -> Real:
        """Whether those are within what is usable."""
        return self.needed <= self.usable


class Kept(NamedTuple):
    """What the backward pass needs of one token, in bytes."""

    essential: float
    cheap: float
    """What selective recomputation drops."""


def product_inputs(matrices: tuple[Matrix, ...]) -> list[int]:
    """Return the width of each product's input. Fused matrices share one."""
    return list({each.fused or each.name: each.inputs for each in matrices}.values())


def _dense_kept(job: Job, layer: Layer, input_bytes: int) -> Kept:
    """Norms and products keep their inputs. Attention, activations and scans keep what a product made."""
    inputs: float = sum(product_inputs(layer.matrices)) * input_bytes
    outputs = 2 * sum(each.outputs for each in layer.matrices if each.split == "outputs")
    is_latent = any(each.kind == "latent" for each in layer.attention)
    heads = [each for each in layer.matrices if each.split == "outputs" and "attn" in each.name]
    expanded = 2 * sum(each.outputs for each in heads) if is_latent else 0
    attended = sum(each.prefill_flops_per_pair / 2 for each in layer.attention)
    if input_bytes == 2:  # Attention's output is then the next product's input too.
        inputs -= attended
    scanned = 4 * layer.recurrence.width if layer.recurrence else 0
    norms = 2 * layer.blocks * job.model.hidden_size
    return Kept(norms + outputs - expanded + attended + scanned, inputs + expanded)


def over_layers(job: Job, of_layer: Callable[[Layer], float]) -> float:
    """Return the mean over the model's layers."""
    return sum(group.count * of_layer(group.layer) for group in job.model.groups) / job.model.layers


def dense_kept(job: Job, input_bytes: int) -> Kept:
    """Return what the mean layer keeps outside its routed experts, at `input_bytes` for a product's input."""
    return Kept(
        over_layers(job, lambda layer: _dense_kept(job, layer, input_bytes).essential),
        over_layers(job, lambda layer: _dense_kept(job, layer, input_bytes).cheap),
    )


def visit_kept(job: Job, input_bytes: int) -> Kept:
    """Return what the mean layer keeps for each expert that a token visits."""
    experts, share = job.experts, job.model.expert_layers / job.model.layers
    first_outputs = 2 * sum(each.outputs for each in experts.matrices[:-1])
    essential = input_bytes * experts.token_width + first_outputs
    return Kept(share * essential, share * input_bytes * experts.width)


def layer_parameters(job: Job, layout: Layout) -> tuple[Real, Real]:
    """Return the dense and the routed parameters of the mean layer on one GPU, before any sharding."""
    model = job.model
    dense, routed = model.dense_parameters / layout.tensor, model.expert_parameters / layout.expert
    return dense / model.layers, routed / model.layers


class _Stage(NamedTuple):
    layers: Sizes
    table_parameters: Real
    layers_in_flight: Real
    """How many layers' activations it holds at once, each of one micro-batch."""
    logit_bytes: float


def _end_stages(job: Job, layout: Layout) -> tuple[_Stage, _Stage]:
    """The first stage has most micro-batches in flight, by Megatron's 1F1B schedules. The last has logits."""
    model, stages, chunks = job.model, layout.pipeline, layout.chunks
    full, last = layout.stage_layers(model.layers)

    def in_flight(later_stages: Sizes) -> Real:
        ahead = np.where(chunks > 1, 2 * later_stages + (chunks - 1) * stages, later_stages)
        return np.minimum((ahead + 1) / chunks, layout.passes)

    head = np.where(stages > 1, model.head.parameters, model.embedding_parameters)
    logits = job.heads * _LOGIT_BYTES * model.vocab_size
    return (
        _Stage(full, model.table_parameters / layout.tensor, full * in_flight(stages - 1), 0),
        _Stage(last, head / layout.tensor, last * in_flight(0), logits),
    )


def _state(job: Job, layout: Layout, stage: _Stage, optimiser_bytes: Sizes) -> Real:
    dense, routed = layer_parameters(job, layout)
    held = stage.layers * (dense + routed) + stage.table_parameters
    owned = (stage.layers * dense + stage.table_parameters) / layout.data
    owned = owned + stage.layers * routed / layout.expert_copies
    gathered = np.maximum(_WORKING_LAYERS * (dense + routed), stage.table_parameters)
    working = np.where(layout.sharded, np.minimum(owned + gathered, held), held)
    return (WEIGHT_BYTES + GRADIENT_BYTES[job.recipe.gradient_precision]) * working + optimiser_bytes * owned


def plan_memory(job: Job, layout: Layout, k: int) -> Memory:
    """Return the first of these that fits, within what the recipe fixes.

    Everything kept; selective recomputation; both again with Adam's moments in BF16; whole layers recomputed.
    """
    recipe, stages = job.recipe, _end_stages(job, layout)
    usable, input_bytes = job.gpu.memory_bytes * recipe.memory_utilization, 1 if job.is_fp8 else 2
    tokens = layout.micro_batch * recipe.sequence_tokens / layout.tensor
    essential, cheap = np.add(dense_kept(job, input_bytes), k * np.array(visit_kept(job, input_bytes)))
    layer_input, full = 2 * job.model.hidden_size, stages[0].layers

    def plan(optimiser_bytes: int, selective: bool, recomputed: Sizes) -> Memory:
        kept = essential if selective else essential + cheap
        kept = kept + (layer_input - kept) * recomputed / full
        working = _WORKING_LAYERS * (essential + cheap)
        first, last = (
            (
                _state(job, layout, stage, optimiser_bytes),
                tokens * (stage.layers_in_flight * kept + working + stage.logit_bytes),
            )
            for stage in stages
        )
        state, activations = np.where(sum(first) > sum(last), first, last)
        every = np.ones_like(full)
        return Memory(
            usable, state, activations, optimiser_bytes * every, selective * every, recomputed * every
        )

    def fewest_layers(optimiser_bytes: int) -> Sizes:
        """Each stage's need falls in a straight line with the layers that it recomputes."""
        shares = []
        for stage in stages:
            rest = tokens * (_WORKING_LAYERS * (essential + cheap) + stage.logit_bytes)
            room = usable - _state(job, layout, stage, optimiser_bytes) - rest
            in_flight = np.maximum(tokens * stage.layers_in_flight, 1e-9)
            shares.append((essential - room / in_flight) / max(essential - layer_input, 1))
        return np.clip(np.ceil(np.maximum(*shares) * full), 0, full).astype(int)

    names = [recipe.optimiser_precision] if recipe.optimiser_precision else job.framework.optimiser_precisions
    sizes = [OPTIMISER_BYTES[name] for name in names]
    if recipe.recompute is None:
        plans = [plan(size, selective, 0) for size in sizes for selective in (False, True)]
        plans.append(plan(sizes[-1], True, fewest_layers(sizes[-1])))
    else:
        plans = [plan(size, False, full * recipe.recompute) for size in sizes]
    chosen = np.argmax([each.fits for each in plans[:-1]] + [np.ones_like(full, bool)], axis=0)
    return Memory(usable, *(np.choose(chosen, field) for field in list(zip(*plans, strict=True))[1:]))
