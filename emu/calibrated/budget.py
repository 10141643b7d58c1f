"""Chooses a format for each group of layers, so that a budget of bits goes where it saves most.

Rounding a layer changes its output at each token by some δ. To second order, the KL divergence that this
causes is ½·E[(g·δ)²], where g is the gradient, at that output, of the log probability of tokens drawn from
the model itself. We sum this over the tokens, and leave out the terms between two tokens or two layers. So
one backward pass prices every layer in every format.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.emu.calibrated.walk import Device, Walk, moved, replaced
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.inputs import RoundsInput, served_inputs
from hwbed.emu.models.matrices import Matrix, find_matrices, format_groups, like
from hwbed.emu.models.nearest import WeightFormat, bits_of, nearest, require_budget, restored
from hwbed.emu.models.rounded import InputRounding, LayerFormat
from hwbed.emu.models.taps import Tap, tapped

_BATCHES = 2
"""Of about 2,048 tokens. The layers' costs differ by far more than their errors do on so many."""

Costs = dict[tuple[str, WeightFormat], float]


def choose_formats(
    model: nn.Module,
    windows: Any,
    layers: Collection[str],
    format: Format,
    bits: float,
    *,
    activations: bool = False,
    device: Device = None,
    progress: Callable[[float], None] = unwatched,
) -> dict[str, LayerFormat]:
    """Give each of `layers` the 4-bit format, FP8, or None for 16 bits, with a mean of at most `bits`.

    Layers that a server needs in one format get one.
    """
    require_budget(bits, format)
    costs = sensitivities(
        model, windows, layers, (format, "fp8"), activations=activations, device=device, progress=progress
    )
    weights = {each.name: each.weight for each in find_matrices(model)}

    def option(group: Sequence[str], choice: LayerFormat) -> Option:
        size = sum(weights[name].numel() * bits_of(choice, weights[name].shape[-1]) for name in group)
        return Option(choice, size, sum(costs[name, choice] for name in group) if choice else 0.0)

    groups, menus = format_groups(layers), []
    for group in groups:
        has_fp8 = activations or ".experts." not in f".{group[0]}"  # vLLM has no weight-only FP8 experts.
        choices: list[LayerFormat] = [format, "fp8", None] if has_fp8 else [format, None]
        menus.append([option(group, choice) for choice in choices])
    chosen = spend(menus, bits * sum(weights[name].numel() for name in layers))
    return {name: pick.format for group, pick in zip(groups, chosen, strict=True) for name in group}


class Option(NamedTuple):
    format: LayerFormat
    bits: float
    cost: float


def spend(menus: Sequence[Sequence[Option]], bits: float) -> list[Option]:
    """Start from each menu's first option, and keep taking the step that fits and saves most for a bit."""
    chosen = [menu[0] for menu in menus]
    while True:
        left = bits - sum(each.bits for each in chosen)
        steps = [
            ((now.cost - option.cost) / (option.bits - now.bits), index, option)
            for index, (now, menu) in enumerate(zip(chosen, menus, strict=True))
            for option in menu
            if 0 < option.bits - now.bits <= left and option.cost < now.cost
        ]
        if not steps:
            return chosen
        _, index, option = max(steps, key=lambda step: step[0])
        chosen[index] = option


def sensitivities(
    model: nn.Module,
    windows: Any,
    layers: Collection[str],
    formats: Sequence[WeightFormat],
    *,
    activations: bool = False,
    device: Device = None,
    progress: Callable[[float], None] = unwatched,
) -> Costs:
    """Estimate the KL divergence, in nats a token, of rounding each layer alone to each format.

    For a model that predicts no tokens, it is half the squared error of the first output.
    """
    walk = Walk(model, windows, layers, device)
    totals: Costs = defaultdict(float)
    batches, generator = walk.batches[:_BATCHES], torch.Generator().manual_seed(0)

    def priced(matrices: Mapping[str, Matrix]) -> Any:
        return tapped((each, _Pricer(each, formats, activations, totals)) for each in matrices.values())

    inside = tuple(f"{name}." for name in walk.blocks)
    outside = {name: each for name, each in walk.matrices.items() if not f"{name}.".startswith(inside)}
    stand_ins = [
        (block, functools.partial(_copied, walk, name, priced)) for name, block in walk.blocks.items()
    ]
    tokens = 0
    with torch.enable_grad(), _frozen(model), priced(outside), replaced(stand_ins):
        for number, batch in enumerate(batches, 1):
            output = walk.forward(batch)
            first = tree_leaves(output)[0]
            if first.requires_grad:
                first.backward(_drawn_gradient(first.detach(), hasattr(output, "logits"), generator))
            tokens += first[..., 0].numel()
            progress(number / len(batches))
    return {(name, format): totals[name, format] / tokens for name in layers for format in formats}


def _drawn_gradient(output: Tensor, is_logits: bool, generator: torch.Generator) -> Tensor:
    """Return a random gradient whose covariance is the Hessian of the loss."""
    if not output.isfinite().all():
        raise InputError("the model's output is not finite on the calibration text. Check for NaN and Inf.")
    if not is_logits:
        return torch.randn(output.shape, generator=generator).to(output)
    probabilities = output.float().softmax(-1)
    draws = torch.rand((*output.shape[:-1], 1), generator=generator).to(output.device)
    labels = torch.searchsorted(probabilities.cumsum(-1), draws).clamp_(max=output.shape[-1] - 1)
    return probabilities.scatter_add_(-1, labels, -torch.ones_like(draws)).to(output)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    learning = [each for each in model.parameters() if each.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for each in learning:
            each.requires_grad_(True)


def _copied(walk: Walk, name: str, priced: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a block's working copy. Only its arguments are kept, and the backward pass copies it again."""
    leaves, nesting = tree_flatten((args, kwargs))
    hidden = next(
        at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_floating_point()
    )
    leaves[hidden] = _with_gradient(leaves[hidden])

    def run(*given: Any) -> Any:
        block, matrices = walk.working_copy(name)
        args, kwargs = moved(tree_unflatten(given, nesting), walk.device, torch.float32)
        with priced(matrices):
            return walk.at_home(block.forward(*args, **kwargs))

    return checkpoint(run, *leaves, use_reentrant=True, preserve_rng_state=False)


def _with_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_().clone()


class _Pricer(Tap):
    def __init__(
        self, matrix: Matrix, formats: Sequence[WeightFormat], activations: bool, totals: Costs
    ) -> None:
        self._matrix, self._formats, self._activations, self._totals = matrix, formats, activations, totals

    def before(self, x: Tensor, expert: int | None) -> Tensor:
        return _with_gradient(x) if torch.is_grad_enabled() else x

    def after(self, x: Tensor, y: Tensor, expert: int | None) -> None:
        if y.requires_grad:
            y.register_hook(functools.partial(self._add, x.detach(), expert))  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def _add(self, x: Tensor, expert: int | None, gradient: Tensor) -> None:
        weight, name = self._matrix.part(expert).float(), self._matrix.part_name(expert)
        x, gradient = (each.reshape(-1, each.shape[-1]).float() for each in (x, gradient))
        for format in self._formats:
            rounded = like(restored(nearest(weight, format, None, name)), weight)
            change = x @ (rounded - weight).T
            if self._activations and (inputs := served_inputs(format)):
                tap = RoundsInput(InputRounding(inputs), "numba", f"the input of {self._matrix.name}")
                change.addmm_(tap.rounded(x) - x, rounded.T)
            self._totals[self._matrix.name, format] += float((gradient * change).sum(1).square().sum()) / 2
