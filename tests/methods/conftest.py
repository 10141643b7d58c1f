from dataclasses import replace

import pytest

from hwbed.methods.shared.hardware_view import costs


@pytest.fixture(autouse=True)
def view_at_one_batch(request, monkeypatch):
    """The crossover doubles a view's time. Each study draws it once, in the test of its quick scenario."""
    if "quick" not in request.node.name and request.path.name != "test_hardware_view.py":
        record = costs.record
        monkeypatch.setattr(costs, "_RUNGS", [0])
        monkeypatch.setattr(costs, "record", lambda step, *rest: record(replace(step, grows="not"), *rest))
