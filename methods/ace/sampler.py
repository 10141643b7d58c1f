"""A trained GFlowNet: it draws objects, and is stored as safetensors with a description in the metadata."""

import json
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.staging import replace_bytes
from hwbed.core.settings import Count, FormatVersion, Settings, one_of
from hwbed.methods.ace.environment import Environment, Space, States
from hwbed.methods.ace.names import BACKWARD_POLICIES
from hwbed.methods.ace.network import Network
from hwbed.methods.ace.walks import Walker
from hwbed.methods.shared.tensor_files import read_tensors
from hwbed.methods.shared.torch_setup import usable_device

_KEY = "hwbed.ace.sampler"
_DRAWN_AT_ONCE = 4096


class _Description(Settings):
    format_version: FormatVersion
    hidden: tuple[Count, ...]
    backward: Annotated[str, one_of("backward policy", *BACKWARD_POLICIES)]
    actions: Count
    features: Count
    start: tuple[int, ...]


class Sampler:
    """A trained GFlowNet, from `train` or `Sampler.load`."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def log_z(self) -> float:
        """The learned estimate of log ΣR. It is too low while modes are missed."""
        return self._network.log_z.item()

    def sample(self, count: int, *, seed: int) -> States:
        """Return `count` objects, as [count, size]. This evaluates no reward."""
        require_count("count", count)
        require_count("seed", seed, least=0)
        walker, rng = Walker(self._network.space), np.random.default_rng(seed)
        sizes = [min(_DRAWN_AT_ONCE, count - done) for done in range(0, count, _DRAWN_AT_ONCE)]
        return np.concatenate([walker.forward(self._network.forward_logits, n, rng).objects for n in sizes])

    def _bytes(self) -> bytes:
        require_packages("saving a sampler needs safetensors", "safetensors")
        from safetensors.torch import save

        network = self._network
        described = {"format_version": 1, "hidden": network.hidden, "backward": network.backward}
        tensors = {name: value.cpu() for name, value in network.state_dict().items()}
        return save(tensors, {_KEY: json.dumps(described | network.space.shape)})

    def save(self, path: str | Path) -> None:
        """Write the weights, but not the environment. A failure leaves any earlier file as it was."""
        replace_bytes(Path(path), self._bytes())

    @classmethod
    def load(
        cls, path: str | Path, environment: Environment, *, device: torch.device | str | None = None
    ) -> Self:
        """Give the environment that it was trained on. One with other sizes or another start is refused."""
        space, where, device = Space(environment), str(path), usable_device(device)
        described, tensors = read_tensors(Path(path), _KEY, _Description, "a saved ACE sampler")
        for name, value in space.shape.items():
            if (saved := getattr(described, name)) != value:
                message = f"it was trained on another environment: its {name} is {saved}, and not {value}."
                raise InputError(message, where=where)
        biases = [tensors.get(f"policy.bias_{index}") for index in range(len(described.hidden))]
        damaged = InputError("its weights do not match its description, or are not finite.", where=where)
        if tuple(None if bias is None else bias.numel() for bias in biases) != described.hidden:
            raise damaged
        network = Network(space, described.hidden, described.backward, np.random.default_rng(0), device)
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise damaged from error
        if not all(weight.isfinite().all() for weight in network.parameters()):
            raise damaged
        return cls(network)
