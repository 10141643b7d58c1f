"""Finds the factors of a peft model's LoRA adapters, and refuses those that cannot safely be replaced."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwbed.core.errors import InputError, require_choice, require_packages

# peft's other initialisations may move part of the base weights into the adapter.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "nora")
_START_AFRESH = "Call merge_and_unload() to keep it, and add a new adapter with the default initialisation."


@dataclass(frozen=True, eq=False)
class Site:
    """One adapter in one layer."""

    name: str
    adapter: str
    layer: Any
    random: Tensor
    """The factor that peft draws, with the rank first: A, or a view of an embedding's Bᵀ."""
    zeros: tuple[Tensor, ...]
    """What peft sets to zero: B and any bias of it, or an embedding's A."""
    blocks: int
    """How many matrices `random` stacks: one for each fused expert or diagonal block."""

    @property
    def is_embedding(self) -> bool:
        return self.adapter in self.layer.lora_embedding_A

    def matrices(self, values: Tensor) -> Tensor:
        """Return values in the shape of `random` as [blocks, rank, width]."""
        return values.reshape(self.blocks, len(values) // self.blocks, -1)

    def resets(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tensor with the value that leaves the layer as its base."""
        yield from ((zero, torch.zeros_like(zero)) for zero in self.zeros)
        if self.adapter in (magnitudes := self.layer.lora_magnitude_vector):  # DoRA's are trained too.
            a, b = self.random, torch.zeros_like(self.zeros[0])
            if self.is_embedding:
                a, b = b, a.T
            fresh = copy.deepcopy(magnitudes[self.adapter])
            fresh.update_layer(base_layer=self.layer.get_base_layer(), lora_A=a, lora_B=b, scaling=1.0)
            yield magnitudes[self.adapter].weight.detach(), fresh.weight.detach()


def _site(name: str, layer: Any, adapter: str) -> Site:
    embedding = adapter in layer.lora_embedding_A
    if embedding:
        tensors, blocks = [layer.lora_embedding_B[adapter], layer.lora_embedding_A[adapter]], 1
    else:
        a, b = layer.lora_A[adapter], layer.lora_B[adapter]
        if not hasattr(a, "weight"):
            raise InputError(f"{name} is a {type(layer).__name__}, which has no plain LoRA factors.")
        tensors, blocks = [a.weight, *b.parameters()], getattr(a, "nblocks", getattr(layer, "num_experts", 1))
    if any(tensor.is_meta for tensor in tensors):
        raise InputError(f"{name} is on the meta device. Load its weights first.")
    if tensors[0].ndim < 2 or any(hasattr(t, "ds_shape") or hasattr(t, "placements") for t in tensors):
        raise InputError(f"{name} is sharded across devices. Initialise the model before sharding it.")
    if adapter in layer.merged_adapters:
        raise InputError(f"adapter '{adapter}' is merged into {name}. Call unmerge_adapter() first.")
    random, *zeros = (tensor.detach() for tensor in tensors)
    return Site(name, adapter, layer, random.T if embedding else random, tuple(zeros), blocks)


def _require_plain_start(model: torch.nn.Module, adapter: str) -> None:
    for module in model.modules():
        config = (getattr(module, "peft_config", None) or {}).get(adapter)
        start = getattr(config, "init_lora_weights", True)
        if str(start).lower() not in _PLAIN_STARTS:
            raise InputError(
                f"adapter '{adapter}' was made from the base weights (init_lora_weights='{start}'), and "
                f"the model depends on its values. {_START_AFRESH}"
            )


def find_sites(model: Any, adapter: str | Sequence[str] | None, *, discard: bool) -> list[Site]:
    """Return the sites of the named adapters, or of the active ones."""
    require_packages("LoRA needs one more package", "peft")
    from peft.tuners.lora import LoraLayer

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch model with LoRA adapters; got a {type(model).__name__}.")
    held = [
        (name, layer, own)
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        for own in (*layer.lora_A, *layer.lora_embedding_A)
    ]
    if not held:
        raise InputError("the model has no LoRA layers. Add them with peft.get_peft_model first.")
    known = list(dict.fromkeys(own for _, _, own in held))
    if adapter is None:
        adapter = [own for _, layer, own in held if own in layer.active_adapters]
    named = adapter if isinstance(adapter, Iterable) and not isinstance(adapter, str) else [adapter]
    chosen = list(dict.fromkeys(named))
    if not chosen:
        raise InputError(f"no LoRA adapter is named or active. Give `adapter` one of: {', '.join(known)}.")
    for own in chosen:
        require_choice("adapter", own, known)
        _require_plain_start(model, own)
    sites = [_site(name, layer, own) for name, layer, own in held if own in chosen]
    for site in sites:
        if not discard and any(zero.any() for zero in site.zeros):
            raise InputError(
                f"adapter '{site.adapter}' is not zero in {site.name}, so a new frame would change the "
                f"model's outputs. {_START_AFRESH} Or pass discard=True to lose what it has learned."
            )
    return sites
