import gc

from hwbed.core import collector


def test_frozen_objects_are_not_counted_again_and_are_released(monkeypatch):
    """With torch loaded, one count takes longer than a short run."""
    counts, count = [], gc.get_freeze_count
    monkeypatch.setattr(gc, "get_freeze_count", lambda: counts.append(count()) or counts[-1])
    with collector.frozen():
        with collector.loading(), collector.frozen():
            assert not gc.isenabled()
        assert count() and gc.isenabled()
    assert counts == [0] and count() == 0
