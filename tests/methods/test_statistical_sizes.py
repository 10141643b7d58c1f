"""The statistical studies refuse sizes that cannot fit in memory, and accept those that they ship."""

import pytest

from hwbed import InputError
from hwbed.sweep import expand
from hwbed.sweep.read import read

BILLION = 10**9


@pytest.fixture(autouse=True)
def eight_gb(monkeypatch):
    monkeypatch.setattr(expand, "machine_bytes", lambda: 8 * BILLION)


@pytest.mark.parametrize(
    ("study", "keys", "blamed"),
    [
        ("ifci", {"trials": {"samples": BILLION}}, "trials.samples"),
        ("ksos-conformal", {"benchmark": {"large_rows": BILLION}}, "benchmark.large_rows"),
        ("ksos-conformal", {"benchmark": {"train_rows": 10**5}, "rank": 10**4}, "rank"),
        ("ksos-conformal", {"splits": 10**7}, "splits"),
        ("mmfld", {"simplex": {"particles": BILLION}}, "simplex.particles"),
        ("mmfld", {"scaling": {"particles": [8, BILLION]}}, "scaling.particles"),
        ("mmfld", {"comparison": {"matrices": 10**7, "order": 10}}, "comparison.matrices"),
        ("mmfld", {"network": {"neurons": 10**7}}, "network.neurons"),
        ("pvi", {"gaussian": {"draws": 10**8}}, "gaussian.draws"),
        ("pvi", {"simulator": {"rows": BILLION}}, "simulator.rows"),
        ("pvi", {"parts": ["regressions"], "regressions": {"rows": BILLION}}, "regressions.rows"),
    ],
)
def test_a_size_that_cannot_fit_is_named(study, keys, blamed):
    with pytest.raises(InputError, match=f"{blamed}: a cell would need at least"):
        expand.expand(read({"study": study} | keys, {}))


def test_large_matrices_for_your_own_functional_are_refused(tmp_path):
    (tmp_path / "mine.py").write_text("def flat(x):\n    return 0 * x.sum()\n")
    own = {"functional": f"{tmp_path}/mine.py:flat", "domain": "spectraplex", "dimension": 2000}
    with pytest.raises(InputError, match=r"own\.dimension: a cell would need at least 192\.0 GB"):
        expand.expand(read({"study": "mmfld", "own": own}, {}))


@pytest.mark.parametrize("name", ["ksos-conformal-full", "mmfld-full"])
def test_a_full_scenario_leaves_room_for_several_cells(name):
    assert expand.expand(read(name, {})).room_for_cells > 1
