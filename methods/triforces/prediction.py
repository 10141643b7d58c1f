"""Energies, and forces and stress as their exact derivatives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.triforces.frames import Frame, Structures, frames_of, require_elements
from hwbed.methods.triforces.graph import Graph
from hwbed.methods.triforces.model import Model, numbers_in
from hwbed.methods.triforces.options import Labels

_EDGES_AT_ONCE = 10_000


@dataclass(frozen=True)
class Prediction:
    energies: Floats
    """[atoms], in eV."""
    forces: Floats
    virial: Floats
    """[3, 3]: the energy's derivative in the strain."""


def differentiated(model: Model, graph: Graph, *, training: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return the atoms' energies above the references, their forces, and ∂E/∂vector for each edge."""
    with torch.enable_grad():
        graph.vectors.requires_grad_()
        energies = model(graph)
        total = energies.sum()
        (slopes,) = torch.autograd.grad(total, graph.vectors, create_graph=training, materialize_grads=True)
        return energies, graph.sum_edges(slopes).index_add(0, graph.neighbours, -slopes), slopes


def chunks(frames: Sequence[Frame]) -> Iterator[list[Frame]]:
    """Yield runs of frames that are small enough to take at once."""
    chunk: list[Frame] = []
    size = 0
    for frame in frames:
        chunk.append(frame)
        size += len(frame.centres) + len(frame.atoms)
        if size >= _EDGES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def require_fitted(model: Model) -> None:
    if not model.fitted.any():
        raise InputError("this model has not been fitted to energies or forces. Call `fit` first.")


def predict(model: Model, frames: Sequence[Frame]) -> Iterator[Prediction]:
    require_fitted(model)
    require_elements(frames, numbers_in(model.fitted), "the model was not fitted to")
    model.eval()
    for chunk in chunks(frames):
        with torch.inference_mode(False):  # Forces need gradients.
            parts = differentiated(model, model._graph(chunk))
        energies, forces, slopes = (each.detach().cpu().double().numpy() for each in parts)
        atom = edge = 0
        for frame in chunk:
            atoms, edges = slice(atom, atom + len(frame.atoms)), slice(edge, edge + len(frame.centres))
            totals = energies[atoms] + model._references[frame.numbers]
            yield Prediction(totals, forces[atoms], frame.vectors.T @ slopes[edges])
            atom, edge = atoms.stop, edges.stop


def mean_errors(frames: Sequence[Frame], predictions: Sequence[Prediction]) -> dict[str, float]:
    pairs = list(zip(frames, predictions, strict=True))
    energy = [(p.energies.sum() - f.energy) / len(f.atoms) for f, p in pairs if f.energy is not None]
    forces = [p.forces - f.forces for f, p in pairs if f.forces is not None]
    return {
        "energy_mae_mev_atom": 1e3 * float(np.abs(energy).mean()) if energy else np.nan,
        "force_mae_mev_a": 1e3 * float(np.abs(np.concatenate(forces)).mean()) if forces else np.nan,
    }


def evaluate(model: Model, structures: Structures, *, labels: Labels | None = None) -> dict[str, float]:
    """Return the mean absolute errors of energies per atom and of force components. No label gives NaN."""
    frames = frames_of(structures, model.architecture.cutoff, labels or Labels())
    return mean_errors(frames, list(predict(model, frames)))
