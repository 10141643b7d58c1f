"""CMA-ES from the `cma` package, kept away from files and from numpy's global random stream."""

import math
from collections.abc import Sequence

import cma
import numpy as np

from hwbed.core.arrays import Floats

BOUND = 6.0


def ranks(fitness: Sequence[float]) -> Floats:
    """Return 0 for the fittest. NaN, which marks an invalid or unstable robot, ranks last."""
    return np.argsort(np.argsort(-np.nan_to_num(fitness, nan=-np.inf), kind="stable")).astype(float)


class Strategy:
    def __init__(self, start: Floats, population: int, rng: np.random.Generator) -> None:
        options = {
            "popsize": population,
            "bounds": [-BOUND, BOUND],
            "maxstd": 1.0,  # A wider search soon leaves the latents that the decoder was made for.
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": math.nan,
            # The default for 300 or more dimensions draws from the global stream.
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "CMA_mirrors": 0,
            "verbose": -9,
            "verb_log": 0,
            "signals_filename": "",
        }
        self._strategy = cma.CMAEvolutionStrategy(start, 1.0, options)
        self._asked: list[Floats] = []

    @property
    def mean(self) -> Floats:
        return np.array(self._strategy.result.xfavorite)

    def ask(self) -> Floats:
        self._asked = self._strategy.ask()
        return np.array(self._asked)

    def tell(self, fitness: Sequence[float]) -> None:
        if not np.isnan(fitness).all():
            self._strategy.tell(self._asked, ranks(fitness).tolist())
