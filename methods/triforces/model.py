"""The TriForces model: h = MLP([h_composition, h_structure, h_interaction]), and an energy for each atom."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from ase.data import chemical_symbols
from safetensors.torch import save
from torch import Tensor, nn

from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.staging import replace_bytes
from hwbed.core.settings import FormatVersion2, Settings
from hwbed.methods.shared.tensor_files import read_tensors
from hwbed.methods.shared.torch_setup import initialised_from, usable_device
from hwbed.methods.triforces.composition import CompositionStream
from hwbed.methods.triforces.frames import ELEMENTS, Frame, at
from hwbed.methods.triforces.graph import Graph, graph_of
from hwbed.methods.triforces.mace import Mace
from hwbed.methods.triforces.networks import SHIPPED, Network, mlp
from hwbed.methods.triforces.options import STREAMS, Architecture
from hwbed.methods.triforces.structure import StructureStream

_OWN = "own"
_KEY = "hwbed.triforces"


class _Header(Settings):
    """What a model's file holds as JSON, under the metadata key `_KEY`."""

    format_version: FormatVersion2
    network: str
    streams: tuple[str, ...]
    architecture: Architecture
    local: bool = False
    """Version 1 has no such key."""


def _interaction(network: str | Network, architecture: Architecture) -> nn.Module:
    if isinstance(network, str):
        require_choice("network", network, SHIPPED)
        network = SHIPPED[network]
    rule = "a network is a class or function that takes (width, cutoff) and makes a torch module"
    if isinstance(network, nn.Module) or not callable(network):
        raise InputError(f"{rule}; got an instance of {type(network).__name__}.")
    try:
        module = network(architecture.width, architecture.cutoff)
    except TypeError as error:
        raise InputError(f"{rule}; calling it gave: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{rule}; it made a {type(module).__name__}.")
    return module


class Model(nn.Module):
    """An interaction network with the chosen streams around it. With none, it is the baseline.

    `network` is "pairs", "distance", "angular", "mace" (from mace-torch) or your own: see `Graph`.
    The model is on CUDA if there is one.
    With `local`, energies take from the composition stream only each atom's own element, so those of distant
    parts add up. Without it, as in the paper, every atom changes every other's energy at any distance.
    Embeddings and pretraining see the whole composition either way.
    """

    fitted: Tensor
    seen: Tensor

    @torch.inference_mode(False)  # Weights made in that mode could give no forces.
    def __init__(
        self,
        network: str | Network = "angular",
        architecture: Architecture | None = None,
        *,
        streams: Collection[str] = STREAMS,
        local: bool = True,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        streams = [streams] if isinstance(streams, str) else streams
        for name in streams:
            require_choice("stream", name, STREAMS)
        self.architecture = architecture = architecture or Architecture()
        self.streams = tuple(name for name in STREAMS if name in streams)
        self.local = bool(local)
        self._network = network if isinstance(network, str) else _OWN
        width, kinds = architecture.width, {"composition": CompositionStream, "structure": StructureStream}
        with initialised_from(seed):
            self.parts = nn.ModuleDict({"interaction": _interaction(network, architecture)})
            self.parts.update({name: kinds[name](architecture) for name in self.streams})
            self.fuse = mlp(len(self.parts) * width, width, width)
            self.head = nn.Sequential(nn.SiLU(), nn.Linear(width, 1))
        self.register_buffer("seen", torch.zeros(ELEMENTS, dtype=torch.bool))
        self.register_buffer("fitted", torch.zeros(ELEMENTS, dtype=torch.bool))
        # Not a buffer, so that it stays in float64: total energies are large, and their differences small.
        self._references = torch.zeros(ELEMENTS, dtype=torch.float64).numpy()
        self.to(usable_device(device))

    def get_extra_state(self) -> Tensor:
        """Give `state_dict` the elements' reference energies."""
        return torch.tensor(self._references)

    def set_extra_state(self, state: Any) -> None:
        """Take the reference energies from `load_state_dict`."""
        self._references = state.to("cpu", torch.float64).reshape(ELEMENTS).numpy().copy()

    @property
    def elements(self) -> list[str]:
        """The elements whose energies and forces it has been fitted to."""
        return [chemical_symbols[number] for number in numbers_in(self.fitted)]

    @property
    def _like(self) -> Tensor:
        """A tensor with the model's device and precision."""
        return next(self.head.parameters())

    def _graph(self, frames: Sequence[Frame]) -> Graph:
        return graph_of(frames, self.architecture.cutoff, self._like)

    def _part(self, name: str, graph: Graph) -> Tensor:
        features, shape = self.parts[name](graph), (len(graph.numbers), self.architecture.width)
        if not isinstance(features, Tensor) or features.shape != shape:
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(f"the network must return [atoms, width], here {shape}; got {got}.")
        return features

    def _features(self, graph: Graph, *, local: bool = False) -> Tensor:
        parts = [
            part.alone(graph) if local and isinstance(part, CompositionStream) else self._part(name, graph)
            for name, part in self.parts.items()
        ]
        fused: Tensor = self.fuse(torch.cat(parts, 1))
        return fused

    def forward(self, graph: Graph) -> Tensor:
        """Return each atom's energy above its element's reference, in eV."""
        energies: Tensor = self.head(self._features(graph, local=self.local))[:, 0]
        return energies

    def _bytes(self) -> bytes:
        design = {"streams": self.streams, "architecture": self.architecture, "local": self.local}
        header = _Header.model_validate({"format_version": 2, "network": self._network, **design})
        # Copies, since safetensors refuses tied weights.
        tensors = {name: value.cpu().contiguous().clone() for name, value in self.state_dict().items()}
        return save(tensors, {_KEY: header.model_dump_json()})

    def save(self, path: str | Path) -> None:
        """Write a file named *.safetensors. A failure leaves any earlier one as it was."""
        if Path(path).suffix != ".safetensors":
            raise InputError(f"a model's file name must end in .safetensors; got {path}.")
        replace_bytes(Path(path), self._bytes())

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls, path: str | Path, network: Network | None = None, *, device: str | torch.device | None = None
    ) -> Self:
        """A file holds no code, so a model around your own network needs that `network` again."""
        header, tensors = read_tensors(Path(path), _KEY, _Header, "a TriForces model")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("its weights are not finite.", where=str(path))
        if (header.network == _OWN) != (network is not None):
            remedy = "Leave out `network`" if network else "Pass the same one as `network`"
            kind = "the shipped" if network else "its maker's"
            raise InputError(f"it was made with {kind} {header.network} network. {remedy}.", where=str(path))
        design, chosen = header.architecture, network or header.network
        with at(str(path)):
            model = cls(chosen, design, streams=header.streams, local=header.local, device=device)
        try:
            model.to(tensors["head.1.bias"].dtype).load_state_dict(tensors)
        except (RuntimeError, KeyError, TypeError) as error:
            raise InputError("its weights do not fit the network or its sizes.", where=str(path)) from error
        return model


def numbers_in(mask: Tensor) -> list[int]:
    return mask.nonzero()[:, 0].tolist()


def parameter_count(model: nn.Module) -> int:
    """Count the weights outside the tables of elements, most of whose rows are never used."""
    tables: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    tables += [
        table for layer in model.modules() if isinstance(layer, Mace) for table in layer.element_tables()
    ]
    left_out = {weight for table in tables for weight in table.parameters()}
    return sum(weight.numel() for weight in model.parameters() if weight not in left_out)
