"""Finds the weight matrices of a torch model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hwbed.emu.models import layers
from hwbed.emu.models.fused import fused_groups

if TYPE_CHECKING:
    import torch


@dataclass
class Matrix:
    """A layer's weight, or the same weight of all of a layer's experts."""

    name: str
    module: "torch.nn.Module"
    attribute: str
    transposed: bool
    kept_because: str

    def keep(self, reason: str) -> None:
        self.kept_because = self.kept_because or reason

    @property
    def parameter(self) -> "torch.Tensor":
        return self.module.get_parameter(self.attribute)

    @property
    def weight(self) -> "torch.Tensor":
        """[..., outputs, inputs], sharing the parameter's memory."""
        return self.parameter.detach().mT if self.transposed else self.parameter.detach()

    @property
    def is_stack(self) -> bool:
        return self.parameter.ndim == 3

    @property
    def experts(self) -> list[int | None]:
        """What `part` takes: each expert's number, or None alone for an ordinary layer."""
        return list(range(len(self.parameter))) if self.is_stack else [None]

    def part(self, expert: int | None) -> "torch.Tensor":
        """Return [outputs, inputs], sharing the parameter's memory."""
        return self.weight if expert is None else self.weight[expert]

    def part_name(self, expert: int | None) -> str:
        return f"{self.name}.weight" if expert is None else f"{self.name}[{expert}]"


def find_matrices(model: "torch.nn.Module", prefix: str = "") -> Iterator[Matrix]:
    """Yield every parameter of two or more axes, so that the report leaves none out."""
    from torch import nn

    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    for path, module in model.named_modules(prefix=prefix):
        conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim < 2:
                continue
            # transformers stacks a layer's experts in one parameter, and says which way round they lie.
            experts = parameter.ndim == 3 and (hasattr(module, "is_transposed") or is_llama4_stack(module))
            obstacle = ""
            if not experts and (name != "weight" or not (conv1d or isinstance(module, nn.Linear))):
                obstacle = f"it belongs to {type(module).__name__}, not to a linear layer"
            elif module is head:
                obstacle = layers.HEAD
            elif not parameter.is_floating_point() or parameter.dtype.itemsize < 2:
                obstacle = f"it is stored as {parameter.dtype}"
            layer = f"{path}.{name}".removesuffix(".weight").lstrip(".") or type(module).__name__
            yield Matrix(layer, module, name, is_transposed(module) if experts else conv1d, obstacle)


def is_llama4_stack(module: "torch.nn.Module") -> bool:
    """Its experts are outside transformers' common interface."""
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(stack: "torch.nn.Module") -> bool:
    return bool(getattr(stack, "is_transposed", True))


def format_groups(names: Iterable[str]) -> list[tuple[str, ...]]:
    """Split layers into those that a server needs in one format: a fused group, or a layer's experts."""
    groups: dict[str, tuple[str, ...]] = {}
    for group in fused_groups(names):
        parent, experts, _ = f".{group[0]}".partition(".experts.")
        key = parent + experts if experts else group[0]
        groups[key] = groups.get(key, ()) + group
    return list(groups.values())


def like(values: Any, original: "torch.Tensor") -> "torch.Tensor":
    """Return the values in the type of `original`, where they saturate, and on its device."""
    import torch

    tensor, largest = torch.as_tensor(values), torch.finfo(original.dtype).max
    return (tensor.clamp_(-largest, largest) if original.dtype.itemsize < 4 else tensor).to(original)
