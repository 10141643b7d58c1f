"""Structures' embeddings, and a search for the nearest by composition, by structure or by both."""

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.triforces.frames import Frame, Structures, frames_of, require_elements
from hwbed.methods.triforces.model import Model, numbers_in
from hwbed.methods.triforces.neighbours import Floats
from hwbed.methods.triforces.options import SEARCHES
from hwbed.methods.triforces.prediction import chunks


def embed(model: Model, structures: Structures, *, by: str = "both") -> Floats:
    """Return [structures, width]: the atoms' mean of one stream, or of the fused features for "both".

    A trained model refuses elements that it never saw, except by structure, which does not look at them.
    """
    require_choice("kind of embedding", by, SEARCHES)
    if by not in (*model.streams, "both"):
        raise InputError(f"this model has no {by} stream.")
    frames, rows = frames_of(structures, model.architecture.cutoff), []
    if by != "structure" and model.seen.any():
        require_elements(frames, numbers_in(model.seen), "the model never saw in training")
    model.eval()
    with torch.no_grad():
        for graph in map(model._graph, chunks(frames)):
            rows.append(graph.mean_atoms(model._features(graph) if by == "both" else model._part(by, graph)))
    return torch.cat(rows).cpu().double().numpy()


class Index:
    """Structures to search, by the cosine of their embeddings. It keeps its own copy of the model."""

    def __init__(self, model: Model, structures: Structures) -> None:
        self._model = copy.deepcopy(model)
        self._frames = frames_of(structures, model.architecture.cutoff)
        self._formulas = [frame.atoms.get_chemical_formula() for frame in self._frames]
        self._embedded: dict[str, Floats] = {}

    def _units(self, structures: Structures | Sequence[Frame], by: str) -> Floats:
        rows = embed(self._model, structures, by=by)
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-300))

    def search(self, queries: Structures, *, by: str = "both", count: int = 5) -> pd.DataFrame:
        """Return each query's `count` best matches, best first. `query` and `match` count from 0."""
        require_count("count", count)
        asked = self._units(queries, by)
        if by not in self._embedded:
            self._embedded[by] = self._units(self._frames, by)
        rows = []
        for query, unit in enumerate(asked):
            cosines = self._embedded[by] @ unit
            best = np.argsort(-cosines, kind="stable")[:count]
            rows += [(query, int(match), self._formulas[match], cosines[match]) for match in best]
        return pd.DataFrame(rows, columns=["query", "match", "formula", "similarity"])
