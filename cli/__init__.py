"""The `gazeops` command."""
