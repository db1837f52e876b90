"""Autograd ops, a folder for each family: its reference, its definition and any Triton kernels."""
