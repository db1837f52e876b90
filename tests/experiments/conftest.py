from tests.train.conftest import no_plots

__all__ = ["no_plots"]
