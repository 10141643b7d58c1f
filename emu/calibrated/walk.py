"""Runs a model on many windows a block at a time, so that one block is in the device's memory.

The model itself is never moved or changed. Each block is copied to the device in float32. Its arguments come
from the model's own forward pass, in which the blocks before it only hand on a stored output. So masks,
positions and whatever else differs from layer to layer need no code here.
"""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hwbed.core.errors import InputError, suggest
from hwbed.core.models.hub import first_line
from hwbed.emu.models.devices import release_freed_memory, usable_device
from hwbed.emu.models.matrices import Matrix, find_matrices

_TOKENS_IN_A_BATCH = 2048
_TRIAL_TOKENS = 8

Device = torch.device | str | None


class _Reached(Exception):
    """Stops a forward pass at a block, with the block's arguments."""


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _Reached(args, kwargs)


@contextmanager
def replaced(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Run these functions in place of the modules."""
    earlier = []
    for module, forward in forwards:
        earlier.append((module, vars(module).get("forward")))
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in reversed(earlier):
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


def moved(values: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Move every tensor in a nest of tuples and dicts. Those that hold floats take `dtype`."""
    return tree_map_only(Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), values)


class Walk:
    """A model, the layers of interest, and the windows in batches.

    `blocks` is empty if the model is no chain of blocks, each fed by the one before. It then runs whole,
    where it is.
    """

    def __init__(self, model: nn.Module, windows: Any, layers: Collection[str], device: Device = None):
        self.model = model
        self.device = usable_device(device)
        found = {each.name: each for each in find_matrices(model)}
        if unknown := set(layers) - found.keys():
            raise InputError(f"the model has no layer '{min(unknown)}'. {suggest(min(unknown), found)}")
        self.matrices = {name: each for name, each in found.items() if name in layers}
        self._home = next(iter(self.matrices.values() or found.values())).parameter
        self._training = [module for module in model.modules() if module.training]
        samples = _checked_samples(model, windows)
        size = samples.shape[1] if not samples.is_floating_point() else samples[0, ..., 0].numel()
        self.batches = torch.split(samples, max(_TOKENS_IN_A_BATCH // size, 1))
        self.blocks = _largest_list(model, self.matrices.values())
        if not self._is_chain(samples[:1, :_TRIAL_TOKENS] if hasattr(model, "config") else samples[:1]):
            self.blocks = {}

    def forward(self, batch: Tensor) -> Any:
        """Run the whole model, without dropout or a cache."""
        batch, options = self.at_home(batch), dict[str, Any]()
        if (config := getattr(self.model, "config", None)) is not None:
            options["use_cache"] = False
            if getattr(config, "is_encoder_decoder", False):
                options["decoder_input_ids"] = batch
        for module in self._training:
            module.training = False
        try:
            return self.model(batch, **options)
        finally:
            for module in self._training:
                module.training = True

    def at_home(self, values: Any) -> Any:
        """Return the values on the model's own device, and in its type."""
        return moved(values, self._home.device, self._home.dtype)

    def working_copy(self, name: str) -> tuple[nn.Module, dict[str, Matrix]]:
        """Return a block in float32 on the device, and its layers of interest."""
        block = self.blocks[name]
        # Naming the parameters' copies in advance spares a second copy in the stored type.
        copies: dict[int, Any] = {
            id(each): nn.Parameter(
                each.detach().to(self.device, torch.float32 if each.is_floating_point() else None, copy=True),
                requires_grad=False,
            )
            for each in block.parameters()
        }
        stand_in = vars(block).pop("forward", None)
        try:
            twin = copy.deepcopy(block, copies).to(self.device, torch.float32).eval()
        finally:
            if stand_in is not None:
                vars(block)["forward"] = stand_in
        return twin, {each.name: each for each in find_matrices(twin, name) if each.name in self.matrices}

    def resumed(self, batch: Tensor, done: int, output: Any) -> Any:
        """Run the model as if the first `done` blocks had each given `output`."""
        with replaced((block, lambda *_, **__: output) for block in list(self.blocks.values())[:done]):
            return self.forward(batch)

    def arguments(self, batch: Tensor, index: int, before: Any) -> Any:
        """Return the positional and keyword arguments of a block, given the output of the one before."""
        try:
            with replaced([(list(self.blocks.values())[index], _stop)]):
                self.resumed(batch, index, before)
        except _Reached as reached:
            return reached.args
        raise InputError(f"the model skips {list(self.blocks)[index]} on some of the calibration text.")

    def stages(self) -> Iterator["Stage"]:
        """Yield each block, and then what lies outside them. The caller must `advance` each."""
        outputs: list[Any] = [None] * len(self.batches)
        outside = dict(self.matrices)
        for index, name in enumerate(self.blocks):
            stage = Stage(self, index, outputs, *self.working_copy(name))
            for layer in stage.matrices:
                del outside[layer]
            yield stage
            stage.release()
        if outside:
            yield Stage(self, len(self.blocks), outputs, None, outside)

    @torch.no_grad()
    def _is_chain(self, trial: Tensor) -> bool:
        """Say whether `arguments` gives each block what a real forward pass does."""
        calls, outputs = list[tuple[nn.Module, Any]](), list[Any]([None])

        def record(block: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            calls.append((block, _cloned((args, kwargs))))
            outputs.append(_cloned(output := own(*args, **kwargs)))
            return output

        blocks = list(self.blocks.values())
        try:
            with replaced([(block, functools.partial(record, block, block.forward)) for block in blocks]):
                self.forward(trial)
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
            raise InputError(
                f"the model does not run on the calibration data: {first_line(error)}"
            ) from error
        if [block for block, _ in calls] != blocks:
            return False
        with suppress(TypeError, ValueError, RuntimeError, LookupError):
            return all(
                _same(self.arguments(trial, index, outputs[index]), real)
                for index, (_, real) in enumerate(calls)
            )
        return False


class Stage:
    """One block's working copy, whose weights the caller may change; or the layers outside every block."""

    def __init__(
        self, walk: Walk, index: int, outputs: list[Any], block: nn.Module | None, matrices: dict[str, Matrix]
    ) -> None:
        self._walk, self._index, self._outputs, self._block = walk, index, outputs, block
        self.matrices = matrices
        self.is_copy = block is not None
        self.share_done = min((index + 1) / max(len(walk.blocks), 1), 1.0)

    def run(self) -> None:
        """Pass every window through, for the taps to see."""
        for number in range(len(self._outputs)):
            self._output(number)

    def advance(self) -> None:
        """Run, and keep the outputs for the next stage."""
        for number in range(len(self._outputs)):
            self._outputs[number] = self._walk.at_home(self._output(number))

    def release(self) -> None:
        self._block, self.matrices = None, {}
        release_freed_memory()

    @torch.no_grad()
    def _output(self, number: int) -> Any:
        walk, before = self._walk, self._outputs[number]
        if self._block is None:
            walk.resumed(walk.batches[number], self._index, before)
            return None
        arguments = walk.arguments(walk.batches[number], self._index, before)
        args, kwargs = moved(arguments, walk.device, torch.float32)
        return self._block.forward(*args, **kwargs)


def _checked_samples(model: Any, windows: Any) -> Tensor:
    try:
        samples = windows.detach() if isinstance(windows, Tensor) else torch.tensor(windows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"calibration takes token ids as [windows, tokens]: {first_line(error)}. "
            "`emu.calibration_windows(tokenizer, text)` makes them."
        ) from error
    if samples.ndim < 2 or not samples.numel():
        raise InputError(f"calibration takes [windows, tokens]; got the shape {list(samples.shape)}.")
    if samples.is_floating_point():
        return samples
    table = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    if isinstance(table, nn.Embedding) and not 0 <= samples.min() <= samples.max() < table.num_embeddings:
        raise InputError(
            f"the model has {table.num_embeddings:,} tokens, but the calibration text has ids from "
            f"{int(samples.min()):,} to {int(samples.max()):,}. Is the tokenizer another model's?"
        )
    return samples.long()


def _largest_list(model: nn.Module, matrices: Iterable[Matrix]) -> dict[str, nn.Module]:
    """Return the members of the list of modules that holds the most of these weights."""
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    sizes = dict.fromkeys(lists, 0)
    for matrix in matrices:
        if outermost := next((name for name in lists if matrix.name.startswith(f"{name}.")), None):
            sizes[outermost] += matrix.parameter.numel()
    if not any(sizes.values()):
        return {}
    name = max(sizes, key=lambda name: sizes[name])
    return {f"{name}.{index}": block for index, block in enumerate(lists[name])}


def _cloned(values: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, values)


def _same(ours: Any, real: Any) -> bool:
    """Any object but a tensor or a plain value may carry state from block to block, so it never passes."""
    ours, real = tree_leaves(ours), tree_leaves(real)
    return len(ours) == len(real) and all(map(_same_leaf, ours, real))


def _same_leaf(ours: Any, real: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(real, Tensor):
        return ours.shape == real.shape and torch.allclose(ours, real, 0, 0, equal_nan=True)
    return isinstance(ours, int | float | str | None) and type(ours) is type(real) and ours == real
