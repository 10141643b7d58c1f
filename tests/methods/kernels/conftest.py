import collections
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


@pytest.fixture
def shapes_take_turns(monkeypatch):
    """Give each kernel every family at one of its shapes, and the next kernel the next shapes.

    The kernels of one source share most of their code. `hwbed run kernels` gives every kernel every case.
    """
    plans, turns = runs.plans, collections.Counter()

    def some(task):
        by_family = collections.defaultdict(list)
        for index, plan in enumerate(planned := plans(task)):
            by_family[index if plan.stage == "aligned" else plan.family].append(index)
        turn = turns[task.operation] = turns[task.operation] + 1
        kept = {each[turn % len(each)] for each in by_family.values()}
        return [planned[index] for index in sorted(kept)]

    monkeypatch.setattr(runs, "plans", some)


@pytest.fixture
def small_cases(monkeypatch):
    plans = runs.plans
    monkeypatch.setattr(runs, "plans", lambda task: [each for each in plans(task) if each.stage != "large"])
