import numpy as np
import pytest

from hwbed.sim.results.percentiles import percentiles_in_place


@pytest.mark.parametrize("percents", [(50, 99), (100, 0, 50, 50), (99.9,), tuple(np.linspace(0, 100, 41))])
def test_they_equal_numpys(percents):
    rng = np.random.default_rng(0)
    for count in (1, 2, 3, 101, 5000):
        for values in (rng.exponential(1e9, count), rng.integers(3, size=count).astype(float)):
            assert percentiles_in_place(values.copy(), percents) == np.percentile(values, percents).tolist()
