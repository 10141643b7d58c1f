from dataclasses import replace

import pytest

from hwbed.methods.kernels import runs

_MADE = {}


@pytest.fixture(autouse=True)
def _cases_are_made_once(monkeypatch):
    """Many tests judge other kernels on the same cases."""
    make_case = runs.make_case

    def remembered(task, *others):
        key = repr((replace(task, skip=(), is_described=False), others))
        if key not in _MADE:
            _MADE[key] = make_case(task, *others)
        return _MADE[key]

    monkeypatch.setattr(runs, "make_case", remembered)
    yield
    while len(_MADE) > 400:
        del _MADE[next(iter(_MADE))]
