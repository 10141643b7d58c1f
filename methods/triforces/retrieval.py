"""Structures' embeddings, and a search for the nearest by composition, by structure or by both."""

import copy

import numpy as np
import pandas as pd
import torch

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.triforces.frames import Structures, frames_of, require_elements
from hwbed.methods.triforces.model import Model, numbers_in
from hwbed.methods.triforces.neighbours import Indices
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


def nearest(library: Floats, queries: Floats, count: int) -> tuple[Indices, Floats]:
    """Return each query's best rows of the library and their cosines, both as [queries, count]."""
    rows, asked = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-300) for x in (library, queries))
    best = np.array([np.argsort(-(rows @ query), kind="stable")[:count].copy() for query in asked])
    return best, np.einsum("qcw,qw->qc", rows[best], asked)


class Index:
    """Structures to search, by the cosine of their embeddings. It keeps its own copy of the model."""

    def __init__(self, model: Model, structures: Structures) -> None:
        self._model = copy.deepcopy(model)
        self._frames = frames_of(structures, model.architecture.cutoff)
        self._embedded: dict[str, Floats] = {}

    def search(self, queries: Structures, *, by: str = "both", count: int = 5) -> pd.DataFrame:
        """Return each query's `count` best matches, best first. `query` and `match` count from 0."""
        require_count("count", count)
        asked = embed(self._model, queries, by=by)
        if by not in self._embedded:
            self._embedded[by] = embed(self._model, self._frames, by=by)
        best, cosines = nearest(self._embedded[by], asked, count)
        table = {"query": np.indices(best.shape)[0].ravel(), "match": best.ravel()}
        formulas = [self._frames[match].atoms.get_chemical_formula() for match in best.ravel()]
        return pd.DataFrame({**table, "formula": formulas, "similarity": cosines.ravel()})
