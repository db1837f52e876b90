"""The `attn_mask` of the attentions. Past the public functions, it always has four axes."""

import torch
from torch import Tensor

from gazeops.ops.tensors import autocast


def prepared(mask: Tensor | None) -> Tensor | None:
    """With four axes and, under autocast, the dtype that SDPA gives it."""
    if not isinstance(mask, Tensor):
        return mask
    (mask,) = autocast(mask)
    return mask if mask.dim() >= 4 else mask[(None,) * (4 - mask.dim())]


def check(mask: Tensor, scores: tuple[int, ...], like_name: str, like: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got {type(mask).__name__}")
    fits = mask.dim() == 4
    for size, whole in zip(mask.shape, scores, strict=False):
        fits = fits and (size == 1 or size == whole)
    if not fits:
        raise ValueError(
            f"attn_mask must broadcast to {list(scores)} to go with {like_name} {list(like.shape)}, "
            f"got {list(mask.shape)}"
        )
    if mask.dtype not in (like.dtype, torch.bool, torch.float32):
        raise TypeError(
            f"attn_mask must be bool, float32 or, as {like_name} is, {like.dtype}; got {mask.dtype}"
        )
    if mask.device != like.device:
        raise ValueError(f"attn_mask is on {mask.device} but {like_name} is on {like.device}")


def empty_gradient(mask: Tensor | None, wanted: bool) -> Tensor | None:
    if not wanted:
        return None
    if mask is None or not mask.is_floating_point():
        raise ValueError("mask_gradient needs an additive attn_mask")
    return mask.new_empty(mask.shape)
