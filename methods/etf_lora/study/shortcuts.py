"""Two ways to make a fine-tuning cheap enough to repeat on a CPU.

Blocks below the adapters give the same output in every arm, so one arm computes it for all. And a small
model spends most of a step on its vocabulary, of which the answers use a small part.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwbed.core.errors import InputError

_MOST_BYTES = 2**30
_UNKNOWN = "we cannot find this model's layers. Set this to null, to adapt all of them."


def blocks_of(model: Any) -> torch.nn.ModuleList:
    """Return the model's layers, from the lowest."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise InputError(_UNKNOWN, key=("top_layers",))


def lower_blocks(model: Any, top_layers: int | None) -> list[Any]:
    return list(blocks_of(model))[:-top_layers] if top_layers else []


class FrozenOutputs:
    """What the blocks below the adapters give for each batch of tokens. It serves any copy of one model."""

    def __init__(self, top_layers: int | None) -> None:
        self._top_layers, self._bytes = top_layers, 0
        self._outputs: dict[object, Any] = {}

    @contextmanager
    def reused(self, model: Any, batch: object) -> Iterator[None]:
        """Within this, the model's lower blocks run only if `batch`, which names its input, is new."""
        if not (lower := lower_blocks(model, self._top_layers)):
            yield
        elif batch not in self._outputs:
            with lower[-1].register_forward_hook(partial(self._keep, batch)):
                yield
        else:
            with _replaced(lower, lambda *_, **__: self._outputs[batch]):
                yield

    def _keep(self, batch: object, block: Any, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if not hidden.requires_grad and self._bytes + hidden.nbytes <= _MOST_BYTES:
            self._outputs[batch] = output
            self._bytes += hidden.nbytes


@contextmanager
def _replaced(blocks: Sequence[Any], forward: Callable[..., Any]) -> Iterator[None]:
    for block in blocks:
        block.forward = forward
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def trimmed(model: Any, vocabulary: Sequence[int]) -> Any:
    """Make the model predict only these tokens, in their order, if there are any. It still reads all."""
    head = model.get_output_embeddings()
    if vocabulary:
        for name, whole in list(head.named_parameters()):
            setattr(head, name, torch.nn.Parameter(whole.detach()[list(vocabulary)], requires_grad=False))
    return model
