"""The cell that tests frozen embeddings: ridge probes and retrieval, each with its controls."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.study import Context, Result
from hwbed.methods.triforces.frames import element_counts
from hwbed.methods.triforces.options import SEARCHES
from hwbed.methods.triforces.retrieval import embed, nearest
from hwbed.methods.triforces.study.curves import model_of, pretrained
from hwbed.methods.triforces.study.settings import Triforces
from hwbed.methods.triforces.study.similarity import fractions, retrieval_score, true_distances
from hwbed.methods.triforces.study.splits import Probed, probed_of

PENALTIES = np.logspace(-6, 4, 21)
_MOST_QUERIES = 500


def ridge(features: Floats, targets: Floats, queries: Floats) -> Floats:
    """Predict [queries, targets] from standardised features. Leave-one-out error picks each penalty."""
    spread = features.std(0)
    varied = spread > 1e-6 * np.abs(features).max(0)  # The rest is constant, but for rounding.
    known, asked = ((x - features.mean(0))[:, varied] / spread[varied] for x in (features, queries))
    u, singular, vt = np.linalg.svd(known, full_matrices=False)
    centred = targets - targets.mean(0)
    projected, errors, predictions = u.T @ centred, [], []
    for penalty in PENALTIES:
        shrink = singular**2 / (singular**2 + penalty)
        leverage = u**2 @ shrink + 1 / len(known)
        errors.append((((centred - (u * shrink) @ projected) / (1 - leverage)[:, None]) ** 2).mean(0))
        predictions.append(asked @ (vt.T * (singular / (singular**2 + penalty))) @ projected)
    chosen = np.array(predictions)[np.argmin(errors, 0), :, np.arange(targets.shape[1])]
    return np.asarray(chosen.T + targets.mean(0))


def _probes(data: Probed, embeddings: dict[str, Floats]) -> pd.DataFrame:
    """Every probe has the counts and fractions. An embedding adds its atoms' mean and their sum."""
    frames, split, targets = data.library + data.held_out, len(data.library), data.targets.to_numpy()
    counts = element_counts(frames)
    plain, sizes = np.hstack([counts, fractions(frames)]), counts.sum(1, keepdims=True)
    sets = {"counts": plain} | {name: np.hstack([plain, x, x * sizes]) for name, x in embeddings.items()}
    guesses = {"mean": targets[:split].mean(0)}
    guesses |= {name: ridge(x[:split], targets[:split], x[split:]) for name, x in sets.items()}
    rows = [
        (name, target, error)
        for name, guess in guesses.items()
        for target, error in zip(data.targets, np.abs(guess - targets[split:]).mean(0), strict=True)
    ]
    return pd.DataFrame(rows, columns=["features", "target", "mae"])


def _retrieval(data: Probed, embeddings: dict[tuple[str, str], Floats], count: int) -> pd.DataFrame:
    split, rows = len(data.library), []
    truths = true_distances(data.library, data.held_out[:_MOST_QUERIES])
    for (model, by), embedded in embeddings.items():
        matches, _ = nearest(embedded[:split], embedded[split : split + _MOST_QUERIES], count)
        scores = {f"{name}_score": retrieval_score(truth, matches) for name, truth in truths.items()}
        rows.append({"model": model, "by": by, **scores})
    return pd.DataFrame(rows)


@dataclass(frozen=True)
class Probing:
    settings: Triforces

    def run(self, context: Context) -> Result:
        settings, data = self.settings, probed_of(self.settings)
        frames, model = data.library + data.held_out, model_of(settings, settings.network, "both", context)
        found = {("counts", "composition"): element_counts(frames)}
        found |= {("untrained", by): embed(model, frames, by=by) for by in SEARCHES}
        tables = {"pretraining": pretrained(model, data.library, settings, context, 0, 2)}
        found |= {("pretrained", by): embed(model, frames, by=by) for by in SEARCHES}
        alone = model_of(settings, settings.network, "baseline", context)
        pretrained(alone, data.library, settings, context, 1, 2)
        found["pretrained, no streams", "both"] = embed(alone, frames)
        tables["retrieval_runs"] = _retrieval(data, found, settings.probes.matches)
        if len(data.targets.columns):
            tables["probe_runs"] = _probes(data, {name: x for (name, by), x in found.items() if by == "both"})
        copies = f"{data.copies} structures are copies of held-out ones, and were left out of the probes."
        metrics = {"structures": len(data.library), "held_out": len(data.held_out)}
        return Result(metrics, tables, warnings=[copies] if data.copies else [])
