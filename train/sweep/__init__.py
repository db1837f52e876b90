"""Many runs from one command: rows of settings, each over several seeds."""

from gazeops.train.sweep.running import Outcome, sweep, sweep_commands

__all__ = ["Outcome", "sweep", "sweep_commands"]
