"""The ways to lay a model over GPUs, under Megatron's rules.

A stage's GPUs are laid out twice: as tensor × data for the dense weights, and as expert × copies for the
experts, which stay whole. Neighbours share a tensor or an expert group, and stages lie farthest apart.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.methods.moe.step.recipe import Recipe

Sizes = Any
"""A whole number, or an array with one for each layout."""
_TENSORS = _MICRO_BATCHES = (1, 2, 4, 8)
_CHUNKS = (1, 2, 3, 4, 6, 8, 12)
_MOST_STAGES = 16  # in the search: the deepest pipeline of any published step
_ENDS = 2  # The input table and the head may each stand for a layer of the pipeline.


class Layout(NamedTuple):
    """How a step is laid over the GPUs. As text, it is what `step.layout` takes."""

    tensor: Sizes
    pipeline: Sizes
    chunks: Sizes
    expert: Sizes
    data: Sizes
    sharded: Sizes
    micro_batch: Sizes
    passes: Sizes
    """The micro-batches that go through each pipeline in a step."""

    def __str__(self) -> str:
        chunks = f" VP{self.chunks}" if self.chunks > 1 else ""
        data = f"{'FSDP' if self.sharded else 'DP'}{self.data}"
        return f"TP{self.tensor} PP{self.pipeline}{chunks} EP{self.expert} {data}"

    @property
    def expert_copies(self) -> Sizes:
        """How many GPUs hold the same experts."""
        return self.tensor * self.data // self.expert

    def stage_layers(self, layers: int) -> tuple[Sizes, Sizes]:
        """Return the layers of a full stage, and those left for the last, which also has the head."""
        full = -(-layers // self.pipeline)
        return full, np.maximum(layers - (self.pipeline - 1) * full, 0)


def for_each(function: Callable[..., Any], *sizes: Sizes) -> Any:
    """Call `function` once for each distinct set of sizes. Several results come back as an array each."""
    codes = np.ravel_multi_index(sizes, [each.max() + 1 for each in sizes])
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    found = [function(*(int(each[index]) for each in sizes)) for index in first]
    return np.array(found, float)[places].T


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _splits_heads(model: Model, tensor: int) -> bool:
    heads = [each.query_heads for _, each in model.attentions()]
    heads += [group.layer.recurrence.heads for group in model.groups if group.layer.recurrence]
    return all(count % tensor == 0 for count in heads)


def _require_possible(model: Model, gpus: int, recipe: Recipe) -> None:
    given = recipe.layout
    tensor, pipeline, chunks, expert, data = (
        size or 1 for size in (given.tensor, given.pipeline, given.chunks, given.expert, given.data)
    )
    dense, is_whole = tensor * pipeline * data, given.tensor and given.pipeline and given.data
    problem = ""
    if gpus % dense or (is_whole and dense != gpus):
        problem = f"TP × PP × DP must make the {gpus} GPUs, and the sizes given make {dense}."
    elif not _splits_heads(model, tensor):
        problem = f"TP{tensor} does not divide {model.name}'s heads."
    elif model.expert_count % expert:
        problem = f"EP{expert} does not divide the {model.expert_count} experts."
    elif gpus // pipeline % expert:
        problem = f"EP{expert} does not divide the {gpus // pipeline} GPUs of a stage."
    elif pipeline * chunks > model.layers + _ENDS:
        problem = f"PP × VP is {pipeline * chunks}, and {model.name} has only {model.layers} layers."
    elif chunks > 1 and given.pipeline == 1:
        problem = f"VP{chunks} interleaves a pipeline, so it needs PP2 or more."
    if problem:
        raise InputError(problem, key=("step", "layout"))


def _splits(gpu: Gpu, model: Model, gpus: int, recipe: Recipe) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the tensor, pipeline, chunk, expert and data sizes."""
    given, host = recipe.layout, gpu.link.gpus_per_node if gpu.link else 1
    tensors = [each for each in _TENSORS if each <= host and _splits_heads(model, each)]
    stages = [each for each in _divisors(gpus) if each <= min(model.layers, _MOST_STAGES)]
    for tensor, pipeline in itertools.product(
        [given.tensor] if given.tensor else tensors, [given.pipeline] if given.pipeline else stages
    ):
        data, spare = divmod(gpus, tensor * pipeline)
        if spare or given.data not in (None, data):
            continue
        even = [each for each in _CHUNKS if -(-model.layers // pipeline) % each == 0]
        for chunks, expert in itertools.product(
            [given.chunks] if given.chunks else even, _divisors(math.gcd(tensor * data, model.expert_count))
        ):
            interleaves = pipeline > 1 and pipeline * chunks <= model.layers + _ENDS
            if given.expert in (None, expert) and (chunks == 1 or interleaves):
                yield tensor, pipeline, chunks, expert, data


def candidates(gpu: Gpu, model: Model, gpus: int, recipe: Recipe) -> Layout:
    """Return every layout that the recipe leaves open, the simplest first."""
    _require_possible(model, gpus, recipe)
    if not (splits := list(_splits(gpu, model, gpus, recipe))):
        raise InputError(f"no layout of {gpus} GPUs has these sizes.", key=("step", "layout"))
    micro_batches = [recipe.micro_batch] if recipe.micro_batch else _MICRO_BATCHES
    shardings = (False, True) if recipe.layout.sharded is None else (recipe.layout.sharded,)
    found = []
    for sharded, split, micro_batch in itertools.product(shardings, splits, micro_batches):
        _, pipeline, chunks, _, data = split
        passes, spare = divmod(recipe.sequences, data * micro_batch)
        if not spare and (chunks == 1 or passes >= pipeline):
            found.append((*split, sharded, micro_batch, passes))
    if not found:
        least = min(
            data * micro_batches[0] * (pipeline if chunks > 1 else 1)
            for _, pipeline, chunks, _, data in splits
        )
        problem = f"{recipe.sequences} sequences do not divide into whole micro-batches on {gpus} GPUs."
        raise InputError(f"{problem} Use a multiple of {least}.", key=("step", "sequences"))
    return Layout(*np.array(found, np.int64).T)
