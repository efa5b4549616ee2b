import pytest


@pytest.fixture(autouse=True)
def few_stops(monkeypatch):
    """So that a page is quick to make, and the same on a machine of any speed."""
    monkeypatch.setattr("liverange.report.charts.stops.MOST_PLANS", 12)
    monkeypatch.setattr("liverange.report.charts.stops.CPU_SECONDS", 1000)
