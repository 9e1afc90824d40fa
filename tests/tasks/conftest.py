import pytest


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Build each plot, but leave the slow drawing of its pixels to tests/reports."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
