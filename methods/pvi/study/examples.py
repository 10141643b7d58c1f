"""The models and data of the shipped experiments."""

import math
from typing import Any

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor
from torch.distributions import Binomial, Distribution, HalfNormal, Normal, Uniform

from hwbed.core.arrays import Floats
from hwbed.methods.pvi.model import Model, Theta

GAUSSIAN = Model({"mean": Normal(0.0, 1.0)}, likelihood=lambda theta, _: Normal(theta["mean"], 1.0))

# Professional putts by distance in feet: from Berry (1996), as given by Gelman and Nolan (2002).
FEET = np.arange(2.0, 21)
TRIES = np.array(
    [1443, 694, 455, 353, 272, 256, 240, 217, 200, 237, 202, 192, 174, 167, 201, 195, 191, 147, 152]
)
HOLED = np.array([1346, 577, 337, 208, 149, 136, 111, 69, 67, 75, 52, 46, 54, 28, 27, 31, 33, 20, 24])
_CLEARANCE_FEET = (4.25 - 1.68) / 2 / 12  # The hole's radius less the ball's


def _logistic(theta: Theta, x: Any) -> Distribution:
    return Binomial(x["tries"], logits=theta["slope"] * x["feet"] + theta["intercept"])


def _geometric(theta: Theta, x: Any) -> Distribution:
    """A putt drops if its angle, which is normal about the true line, is within the hole's."""
    widest = torch.asin(_CLEARANCE_FEET / x["feet"])
    return Binomial(x["tries"], probs=torch.erf(widest / theta["angle_sd"] / math.sqrt(2)))


GOLF = {
    "logistic": Model({"slope": Normal(0.0, 1.0), "intercept": Normal(0.0, 5.0)}, likelihood=_logistic),
    "geometric": Model({"angle_sd": HalfNormal(0.1)}, likelihood=_geometric),
}

_PIXELS = 12


def _image(theta: Theta, _: None) -> Tensor:
    """Blur the tips of a hinged molecule onto a line of pixels, at an unknown tilt, and add noise."""
    half = theta["angle"][..., None] / 2  # [draws, 1, 1]
    tilt = 0.1 * torch.randn_like(half)
    pixels = torch.linspace(-1.2, 1.2, _PIXELS, dtype=half.dtype, device=half.device)
    left, right = ((-((pixels - (tilt + side).sin()) ** 2) / 0.08).exp() for side in (-half, half))
    return left + right + 0.2 * torch.randn_like(left)


HINGE = Model({"angle": Uniform(0.0, math.pi)}, simulator=_image)


def hinge_angles(count: int, rng: np.random.Generator) -> Floats:
    """Return opening angles in radians: 60% of the molecules are closed, and the rest are open."""
    return np.where(rng.random(count) < 0.6, rng.normal(0.7, 0.1, count), rng.normal(1.9, 0.15, count))


def standard_normal_at(share: float, rows: int, rng: np.random.Generator) -> Floats:
    """Return a sample whose variance is at this quantile. With a uniform `share`, it is exactly N(0, 1)."""
    y = rng.normal(size=rows)
    centred: Floats = (y - y.mean()) / y.std() * math.sqrt(chi2.ppf(share, rows - 1) / rows)
    return centred + float(y.mean())


FEATURES = ("x1", "x2", "x3")
_GROUPS = 50


def varying_slopes(rows: int, spread: float, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return x and the mean of y. The first slope differs between unlabelled groups, with this sd."""
    x, offsets = rng.normal(size=(rows, len(FEATURES))), rng.normal(size=_GROUPS)
    offsets = spread * (offsets - offsets.mean()) / offsets.std()
    return x, 0.5 + x @ [1, -1, 0.5] + offsets[rng.integers(_GROUPS, size=rows)] * x[:, 0]
