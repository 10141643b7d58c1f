"""Loads a quantized checkpoint as a plain transformers model, with the values that its bytes stand for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import BFLOAT16
from hwbed.emu.checkpoint.experts import expert_of
from hwbed.emu.checkpoint.layout import WEIGHT
from hwbed.emu.checkpoint.loading import Checkpoint
from hwbed.emu.checkpoint.safe_loading import filled_model, loading, without_hub_kernels
from hwbed.emu.checkpoint.torch_names import Renamer, empty_model
from hwbed.emu.models.rounded import InputRounding

_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Loaded:
    """A checkpoint as a model. Its layers go by their names in the model."""

    model: Any
    """On the CPU. It does not round its inputs."""
    formats: dict[str, str]
    """Of each quantized layer, or stack of experts."""
    inputs: dict[str, InputRounding]
    """How a server rounds their inputs."""
    bits_per_weight: float


def load_checkpoint(model: str | Path, dtype: str = "float32") -> Loaded:
    """Return any checkpoint that `Checkpoint` reads as a transformers model. Only float32 is exact."""
    require_choice("dtype", dtype, _DTYPES)
    checkpoint = Checkpoint(model)
    empty = empty_model(checkpoint.source)
    renamer = Renamer(empty)
    layers = renamer.layers(checkpoint.formats)
    inputs: dict[str, InputRounding] = {}
    for tensor, rounding in checkpoint.inputs.items():
        for layer in layers[tensor]:  # A stack takes the widest range of its experts, as FlashInfer does.
            inputs[layer] = max(inputs.get(layer, rounding), rounding, key=lambda each: each.peak or 0)
    state = {name: _tensor(checkpoint[name], dtype if name in layers else None) for name in checkpoint}
    with loading(str(model)), without_hub_kernels():
        _stack_experts(state, empty, renamer)
        built = filled_model(type(empty), None, dtype, config=empty.config, state_dict=state)
    formats = {layer: format for tensor, format in checkpoint.formats.items() for layer in layers[tensor]}
    return Loaded(built.eval(), formats, inputs, checkpoint.bits_per_weight)


def _tensor(values: NDArray[Any], dtype: str | None) -> Any:
    import torch

    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16)
    tensor = torch.from_numpy(values)
    return tensor if dtype is None else tensor.to(getattr(torch, dtype))


def _stack_experts(state: dict[str, Any], model: Any, renamer: Renamer) -> None:
    """Stack the experts of a family whose 16-bit checkpoints are stacked, as transformers then does not."""
    import torch

    stacks: dict[str, dict[int, dict[str, Any]]] = {}
    for name in list(state):
        if (stack := renamer.stack_for(name)) and (expert := expert_of(name.removesuffix(WEIGHT))):
            stacks.setdefault(stack, {}).setdefault(expert.number, {})[expert.part] = state.pop(name)
    for stack, experts in stacks.items():
        module = model.get_submodule(renamer.parameters(stack)[0].rpartition(".")[0])
        if not getattr(module, "is_concatenated", True):
            raise InputError(f"hwbed cannot stack the experts of {stack}, whose gate and up alternate.")
        matrices = [
            torch.cat([parts[part] for part in sorted(parts)]) for _, parts in sorted(experts.items())
        ]
        # Llama 4's are transposed, and do not say so.
        state[stack] = (
            torch.stack(matrices).mT.contiguous()
            if getattr(module, "is_transposed", True)
            else torch.stack(matrices)
        )
