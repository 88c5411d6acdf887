import pytest


@pytest.fixture
def undrawn(monkeypatch):
    """Reports get no figures, which take most of their time."""
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda *_: None)
