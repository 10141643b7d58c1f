"""Fine-tuning on energies and forces, after a least-squares reference energy for each element."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from ase.data import chemical_symbols
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats, Mask
from hwbed.core.study import unwatched
from hwbed.methods.triforces.descent import Descent
from hwbed.methods.triforces.frames import ELEMENTS, Frame, Structures, element_counts, frames_of
from hwbed.methods.triforces.model import Model
from hwbed.methods.triforces.options import Labels, Training
from hwbed.methods.triforces.prediction import differentiated, predict


def reference_energies(
    frames: Sequence[Frame], predicted: Sequence[float] | None = None, new: Mask | None = None
) -> Floats:
    """Return the energy for each element that best explains, per atom, what `predicted` leaves.

    The `new` elements explain all that they can before any other moves.
    """
    references = np.zeros(ELEMENTS)
    left = np.array([f.energy for f in frames], dtype=float) - np.array(predicted or 0.0)  # NaN for None
    if (known := np.isfinite(left)).any():
        counts = element_counts(frames)[known]
        sizes, present = counts.sum(1), counts.any(0)
        shares, left = counts / sizes[:, None], left[known] / sizes
        if new is not None and (present & new).any() and (present & ~new).any():
            references[present & new] = np.linalg.lstsq(shares[:, present & new], left)[0]
        references[present] += np.linalg.lstsq(shares[:, present], left - shares @ references)[0]
    return references


def undetermined(frames: Sequence[Frame]) -> str:
    """Return a warning if the frames' compositions leave some reference energies open, or else nothing."""
    counts = element_counts(frames)[[frame.energy is not None for frame in frames]]
    numbers = np.flatnonzero(counts.any(0))
    if not len(numbers):
        return ""
    shares = counts[:, numbers] / counts.sum(1, keepdims=True)
    is_open = np.diag(np.linalg.pinv(shares, 1e-10) @ shares) < 1 - 1e-9
    if not is_open.any():
        return ""
    names = ", ".join(chemical_symbols[number] for number in numbers[is_open])
    return (
        f"The training structures' compositions cannot determine the reference energies of {names}, so "
        "energies at other compositions may be far off. Add structures with other proportions."
    )


def _calibrate(model: Model, frames: Sequence[Frame]) -> None:
    """Admit the frames' elements, and move their reference energies to take out the mean error."""
    present = torch.from_numpy(element_counts(frames).any(0)).to(model.fitted)
    model.fitted |= present
    model.seen |= present
    predicted = [each.energies.sum() for each in predict(model, frames)]
    # An element fitted only to forces has no reference yet, so it is new too.
    model._references += reference_energies(frames, predicted, new=model._references == 0)


def _losses(model: Model, plan: Training, frames: Sequence[Frame]) -> dict[str, Tensor]:
    graph = model._graph(frames)
    energies = [
        np.nan if f.energy is None else (f.energy - model._references[f.numbers].sum()) / len(f.atoms)
        for f in frames
    ]
    forces = [np.full((len(f.atoms), 3), np.nan) if f.forces is None else f.forces for f in frames]

    def error(predicted: Tensor, labels: Floats) -> Tensor:
        target = torch.from_numpy(labels).to(predicted)
        known = ~target.isnan()
        gaps = (predicted - target.nan_to_num()) * known
        if plan.loss == "l1":
            sizes = gaps.abs()
        else:
            sizes = torch.where(gaps.abs() < 1, gaps**2 / 2, gaps.abs() - 0.5)
        return sizes.sum() / known.sum().clamp(min=1)

    if plan.force_weight and any(f.forces is not None for f in frames):
        per_atom, predicted, _ = differentiated(model, graph, training=True)
        force = error(predicted, np.concatenate(forces))
    else:
        per_atom, force = model(graph), model._like.new_zeros(())
    energy = error(graph.mean_atoms(per_atom[:, None])[:, 0], np.array(energies))
    return {"loss": energy + plan.force_weight * force, "energy": energy, "forces": force}


def fitting(model: Model, frames: Sequence[Frame], plan: Training, seed: int) -> Descent:
    require_count("seed", seed, least=0)
    frames = [frame for frame in frames if frame.is_labelled]
    _calibrate(model, frames)
    return Descent(model, partial(_losses, model, plan), frames, plan, np.random.default_rng(seed))


@torch.inference_mode(False)
def fit(
    model: Model,
    structures: Structures,
    plan: Training | None = None,
    *,
    labels: Labels | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> pd.DataFrame:
    """Train the model in place, and return each step's losses. A fitted model goes on from where it is."""
    frames = frames_of(structures, model.architecture.cutoff, labels or Labels())
    if message := undetermined(frames):
        warnings.warn(message, stacklevel=3)
    return fitting(model, frames, plan or Training(), seed).run(progress)
