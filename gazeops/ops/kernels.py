"""Finds the kernels for a tensor. A kernel fills the outputs that it is given and returns nothing."""

import importlib
from typing import Any

import torch
from torch import Tensor


def compiled() -> Any:
    """The C++ and CUDA kernels; torch's dispatcher picks between the two."""
    return torch.ops.gazeops_kernels


def triton(family: str) -> Any:
    """A family's Triton launchers, imported on first use because importing Triton is slow."""
    return importlib.import_module(f"gazeops.ops.{family}.triton_launch")


def triton_or_cpu(family: str, x: Tensor) -> Any:
    return triton(family) if x.is_cuda else compiled()
