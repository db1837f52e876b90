"""Benchmarks against plain PyTorch."""
