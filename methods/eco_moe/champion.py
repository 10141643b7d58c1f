"""A robot with its controller, and the file that holds both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Generator, Tensor

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.io.files import read_text
from hwbed.core.io.staging import replace_bytes, replace_text
from hwbed.core.settings import FormatVersion, Settings
from hwbed.methods.eco_moe.bodies import compile_body
from hwbed.methods.eco_moe.controller import FEATURES, LEVELS, Mixture, Networks
from hwbed.methods.eco_moe.episodes import Episodes, run_episodes
from hwbed.methods.eco_moe.plan import Task
from hwbed.methods.shared.tensor_files import read_tensors

_KEY = "hwbed.eco_moe"


class _Header(Settings):
    format_version: FormatVersion
    mjcf: str
    latent: tuple[float, ...]
    task: Task


@dataclass(frozen=True)
class Walk:
    """What `Champion.walk` returns."""

    episodes: pd.DataFrame
    """A row for each seed: distance_m, second_half_m, fell, unstable, and the share of steps `dragging`."""
    qpos: Floats
    """[seeds, steps + 1, nq]: MuJoCo's positions, for the champion's `mjcf`."""


def outcomes(episodes: Episodes) -> dict[str, Floats]:
    """Return each episode's figures, as [robots, episodes]. An unstable one has walked nowhere."""
    progress = np.where(episodes.unstable, 0, episodes.progress_m)
    return {
        "distance_m": progress[-1],
        "second_half_m": progress[-1] - progress[len(progress) // 2],
        "fell": 1.0 * (~episodes.experience.running[-1] & ~episodes.unstable),
        "unstable": 1.0 * episodes.unstable,
        "dragging": episodes.dragging,
    }


def _networks(tensors: dict[str, Tensor], name: str, inputs: int) -> Networks:
    count, width, _ = tensors[f"{name}.weights.0"].shape
    return Networks(count, inputs, width, LEVELS, Generator())


def _controller(tensors: dict[str, Tensor], dimension: int) -> Mixture:
    try:
        inputs = FEATURES + dimension * (tensors["experts.weights.0"].shape[-1] > FEATURES)
        frozen = _networks(tensors, "frozen", FEATURES) if "frozen.weights.0" in tensors else None
        controller = Mixture(_networks(tensors, "experts", inputs), dimension, Generator(), frozen)
        controller.load_state_dict(tensors)
    except (KeyError, IndexError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(f"these are not a controller's tensors: {' '.join(str(error).split())}") from error
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(f"{broken[0]} holds NaN or infinity.")
    return controller


def _saved_mjcf(path: Path) -> str:
    try:
        return Champion.load(path).mjcf
    except InputError:
        return ""


@dataclass(frozen=True, eq=False)
class Champion:
    """A robot with its controller, from `evolve`, `pretrain` or `Champion.load`."""

    mjcf: str
    """The body on its ground. MuJoCo loads it as it is."""
    latent: Floats
    task: Task
    controller: Mixture
    """Internal. It is on the CPU."""

    def routing(self, latents: Floats | None = None) -> Floats:
        """Return the gate's weights, [latents, experts]. By default, for the champion's own latent."""
        z = np.atleast_2d(self.latent if latents is None else latents)
        if z.shape[1:] != self.latent.shape:
            raise InputError(f"expected latents of {len(self.latent)} numbers; got the shape {z.shape}.")
        return self.controller.gate(torch.tensor(z, dtype=torch.float32)).detach().double().numpy()

    def walk(self, seeds: Sequence[int] = range(8), *, refine: int = 1) -> Walk:
        """Run an episode for each seed. The same seeds give the same walks.

        `refine` divides MuJoCo's time step. A gait that exploits the integrator's errors then fails.
        """
        require_count("refine", refine)
        require_count("the number of seeds", len(seeds))
        for seed in seeds:
            require_count("a seed", seed, least=0)
        body = compile_body(self.mjcf, self.task)
        body.model.opt.timestep /= refine
        body = replace(body, substeps=body.substeps * refine)
        episodes = run_episodes(self.controller, [body], self.latent[None], self.task, seeds, watch=True)
        table = pd.DataFrame({"seed": seeds} | {name: rows[0] for name, rows in outcomes(episodes).items()})
        return Walk(table.astype({"fell": bool, "unstable": bool}), episodes.qpos.swapaxes(0, 1))

    def to_bytes(self) -> bytes:
        """Return a safetensors file. Its metadata holds the version, the MJCF, the latent and the task."""
        header = _Header(format_version=1, mjcf=self.mjcf, latent=tuple(self.latent), task=self.task)
        return safetensors.torch.save(self.controller.state_dict(), {_KEY: header.model_dump_json()})

    def save(self, path: str | Path) -> None:
        """Write NAME.safetensors, which is complete, and beside it NAME.xml for MuJoCo's own tools.

        An existing NAME.xml is replaced only if it is that of the champion being replaced.
        """
        path = Path(path)
        if path.suffix != ".safetensors":
            raise InputError(f"a champion's file must end in .safetensors; got {path}.")
        xml = path.with_suffix(".xml")
        if xml.exists() and read_text(xml).split() not in (self.mjcf.split(), _saved_mjcf(path).split()):
            raise InputError(f"{xml} exists, and is not a saved champion's. Choose another name.")
        replace_bytes(path, self.to_bytes())
        replace_text(xml, self.mjcf)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote."""
        header, tensors = read_tensors(Path(path), _KEY, _Header, "a champion's safetensors file")
        try:
            controller = _controller(tensors, len(header.latent))
        except InputError as error:
            raise InputError(error.message, where=str(path)) from error
        return cls(header.mjcf, np.array(header.latent), header.task, controller)
