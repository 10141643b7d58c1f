"""Self-supervised pretraining: L = 10·L_denoise + L_mask + 0.1·L_JEPA, on two views of each structure.

A view has Gaussian noise on its positions, a random rotation, and 10 to 30% of its elements masked.
L_JEPA = ½·mean(‖u − u′‖²/4) + ½·SIGReg, averaged over atoms' and structures' projections, with no
stop-gradient. The heads are ours. The noise is predicted as a weighted sum of edge directions, so any
network with invariant features can be pretrained.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from hwbed.core.study import unwatched
from hwbed.methods.shared.torch_setup import initialised_from
from hwbed.methods.triforces.descent import Descent
from hwbed.methods.triforces.frames import ELEMENTS, Frame, Structures, element_counts, frames_of
from hwbed.methods.triforces.graph import Graph
from hwbed.methods.triforces.model import Model
from hwbed.methods.triforces.networks import RADIALS, mlp, radial_features
from hwbed.methods.triforces.options import Pretraining

_MASKED = (0.1, 0.3)
_POINTS = 17
_SKIN_SIGMAS = 4 * math.sqrt(2)  # Noise can bring a pair from beyond the cutoff into it.


def sigreg(points: Tensor, directions: Tensor) -> Tensor:
    """Return the Epps-Pulley distance of [N, d] from N(0, I), averaged over [d, directions] (LeJEPA)."""
    t = torch.linspace(0, 3, _POINTS, dtype=points.dtype, device=points.device)
    gaussian = torch.exp(-t.square() / 2)
    phases = (points @ nn.functional.normalize(directions, dim=0))[:, :, None] * t
    gaps = (phases.cos().mean(0) - gaussian).square() + phases.sin().mean(0).square()
    return 2 * len(points) * torch.trapezoid(gaps * gaussian, t).mean()


def corrupted(graph: Graph, plan: Pretraining, rng: np.random.Generator) -> tuple[Graph, Tensor, Tensor]:
    """Return a view, its atoms' noise and which are masked. `graph` may have edges past its cutoff."""
    count, owners = len(graph.sizes), graph.structures.cpu().numpy()
    noise = rng.normal(size=(len(owners), 3)) * rng.uniform(0, plan.noise, count)[owners, None]
    masks = (rng.random(len(owners)) < rng.uniform(*_MASKED, count)[owners]) & (plan.mask_weight > 0)
    turns = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix()
    shifts, rotations = (torch.from_numpy(each).to(graph.vectors) for each in (noise, turns))
    masked = torch.from_numpy(masks).to(graph.numbers.device)
    turned = (rotations[graph.structures[graph.centres]] * graph.vectors[:, None]).sum(2)
    vectors = turned + shifts[graph.neighbours] - shifts[graph.centres]
    kept = (vectors.square().sum(1) < graph.cutoff**2).nonzero()[:, 0]
    edges = {"centres": graph.centres[kept], "neighbours": graph.neighbours[kept], "vectors": vectors[kept]}
    view = Graph(graph.numbers * ~masked, graph.structures, graph.sizes, cutoff=graph.cutoff, **edges)
    return view, shifts, masked


class _Objective(nn.Module):
    """The model with the three heads, which are dropped afterwards."""

    def __init__(self, model: Model, plan: Pretraining, rng: np.random.Generator) -> None:
        super().__init__()
        self.model, self.plan, self.rng = model, plan, rng
        width = model.architecture.width
        self.centre, self.neighbour = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.radial, self.pull = nn.Linear(RADIALS, width), nn.Linear(width, 1)
        for weight in self.pull.parameters():  # A random start predicts far more noise than there is.
            nn.init.zeros_(weight)
        self.element = mlp(width, width, ELEMENTS)
        self.atom, self.structure = (mlp(width, width, max(width // 4, 2)) for _ in range(2))

    def _noise(self, features: Tensor, view: Graph) -> Tensor:
        hidden = self.radial(radial_features(view))
        hidden = hidden + self.centre(features).index_select(0, view.centres)
        hidden = hidden + self.neighbour(features).index_select(0, view.neighbours)
        return view.sum_edges(self.pull(nn.functional.silu(hidden)) * view.envelope * view.directions)

    def _jepa(self, projections: Tensor) -> Tensor:
        first, second = projections.chunk(2)
        directions = torch.from_numpy(self.rng.normal(size=(first.shape[1], self.plan.directions))).to(first)
        spread = (sigreg(first, directions) + sigreg(second, directions)) / 2
        return ((first - second).square().sum(1).mean() / 4 + spread) / 2

    def forward(self, frames: Sequence[Frame]) -> dict[str, Tensor]:
        clean, plan = self.model._graph([*frames, *frames]), self.plan
        view, noise, masked = corrupted(clean, plan, self.rng)
        features = self.model._features(view)
        denoise = (self._noise(features, view) - noise).square().sum(1).mean()
        hidden = masked.nonzero()[:, 0]
        logits, elements = self.element(features[hidden]), clean.numbers[hidden]
        mask = nn.functional.cross_entropy(logits, elements, reduction="sum") / max(len(hidden), 1)
        jepa = (self._jepa(self.atom(features)) + self._jepa(self.structure(view.mean_atoms(features)))) / 2
        loss = plan.denoise_weight * denoise + plan.mask_weight * mask + plan.jepa_weight * jepa
        unlearned = noise.square().sum(1).mean()
        return {"loss": loss, "denoise": denoise, "noise": unlearned, "mask": mask, "jepa": jepa}


def pretraining(model: Model, structures: Structures, plan: Pretraining, seed: int) -> Descent:
    with initialised_from(seed):
        rng = np.random.default_rng(seed)
        objective = _Objective(model, plan, rng).to(model._like)
    frames = frames_of(structures, model.architecture.cutoff + _SKIN_SIGMAS * plan.noise)
    model.seen |= torch.from_numpy(element_counts(frames).any(0)).to(model.seen)
    model.fitted.fill_(False)  # The features change, so the energy head must be fitted again.
    return Descent(objective, objective, frames, plan, rng)


@torch.inference_mode(False)
def pretrain(
    model: Model,
    structures: Structures,
    plan: Pretraining | None = None,
    *,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> pd.DataFrame:
    """Train the model in place without labels, and return each step's losses. Call `fit` afterwards.

    `noise` in the result is what `denoise` would be for a prediction of zero. Leave your test structures out.
    """
    return pretraining(model, structures, plan or Pretraining(), seed).run(progress)
