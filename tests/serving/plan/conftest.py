import pytest

from hwbed.serving.plan import figures


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing takes longer than a small plan. A test that asks for `drawn` gets the figures."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(figures, "charts", lambda *_: [])


@pytest.fixture
def drawn():
    pass
