"""Lengths drawn from statistics have those statistics."""

import numpy as np
import pytest

from hwbed import InputError
from hwbed.serving.calibrate.results.lengths import Spread, matching, redrawn

PERCENTS = [0, 5, 25, 50, 75, 90, 99, 100]


@pytest.mark.parametrize("sigma", [0, 0.3, 1.2])
def test_drawn_lengths_have_the_total_and_the_percentiles(sigma):
    real = np.ceil(np.random.default_rng(0).lognormal(6, sigma, 2000))
    spread = Spread(real.mean(), dict(zip(PERCENTS, np.percentile(real, PERCENTS), strict=True)))
    drawn = matching(spread, len(real), "lengths")
    assert drawn.sum() == real.sum()
    assert np.percentile(drawn, PERCENTS) == pytest.approx(np.percentile(real, PERCENTS), rel=0.02, abs=1)
    assert (drawn == matching(spread, len(real), "lengths")).all()


@pytest.mark.parametrize("count", [1, 2, 3, 500])
def test_a_mean_far_from_the_middle_of_the_range_is_kept(count):
    assert matching(Spread(100, {0: 10, 100: 1000}), count, "lengths").sum() == 100 * count


def test_inputs_and_outputs_are_drawn_apart():
    spread = Spread(500, {0: 1, 100: 999})
    assert abs(np.corrcoef(*redrawn(spread, spread, 1000, "run", "", []))[0, 1]) < 0.1  # three sigmas


def test_statistics_that_no_lengths_have_are_refused():
    with pytest.raises(InputError, match="contradict"):
        matching(Spread(5000, {0: 10, 100: 1000}), 10, "lengths")
