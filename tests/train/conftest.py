import pytest

from gazeops.report.page import Section
from gazeops.train import outputs


@pytest.fixture
def no_plots(monkeypatch):
    """Plots are most of a tiny run's time; the tests of the report draw them."""
    for plot in ("learning_curves", "error_plot"):
        monkeypatch.setattr(outputs, plot, lambda *arguments: b"")
    monkeypatch.setattr(outputs, "map_section", lambda *arguments: Section("Maps"))
