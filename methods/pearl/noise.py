"""The only way out for anything computed from the documents: two mechanisms behind a privacy filter."""

import random

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.pearl.accounting import ROUNDING, gaussian_sigma, token_epsilon


class Noise:
    """Releases values until their ρ reaches a cap that was fixed beforehand.

    Under such a filter each release's ρ may depend on earlier releases, and the whole is `cap`-zCDP
    (Feldman and Zrnic, 2021). Randomness is the operating system's, unless an experiment gives a `source`.
    """

    def __init__(self, cap: float, source: random.Random | None = None) -> None:
        self.cap, self.spent = cap, 0.0
        self._source = source or random.SystemRandom()

    def choose(self, utility: Floats, spread: float, rho: float) -> int:
        """The exponential mechanism. A document moves a difference of utilities by at most `spread`."""
        self._spend(rho)
        return self._sample(utility * (token_epsilon(rho) / spread), rho)

    def measure(self, values: Floats, sensitivity: float, rho: float) -> Floats:
        """The Gaussian mechanism. A document moves `values` by at most `sensitivity`, in Euclidean length."""
        self._spend(rho)
        return self._perturb(values, gaussian_sigma(sensitivity, rho), rho)

    def order(self, count: int) -> list[int]:
        """Return a random permutation, which reads no data and costs nothing."""
        return self._source.sample(range(count), count)

    def _spend(self, rho: float) -> None:
        if not self.spent + rho <= self.cap * (1 + ROUNDING):
            raise RuntimeError(f"a release of ρ = {rho:g} would pass the answer's cap of {self.cap:g}.")
        self.spent += rho

    def _sample(self, logits: Floats, rho: float) -> int:
        # Gumbel's trick: unlike a cumulative sum, it does not round an unlikely token's chance away.
        bits = np.frombuffer(self._source.randbytes(8 * len(logits)), dtype="<u8") >> np.uint64(12)
        return int(np.argmax(logits - np.log(-np.log((bits + 0.5) / 2**52))))

    def _perturb(self, values: Floats, sigma: float, rho: float) -> Floats:
        noisy = values + [self._source.normalvariate(0, sigma) for _ in values]
        return np.round(noisy, 2)  # A float's last bits can tell which value the noise was added to.
