"""Attention on separate q, k and v, and on one packed projection."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gazeops.ops import kernels
from gazeops.ops.attention import masks, reference
from gazeops.ops.autograd import Gradients, Needs
from gazeops.ops.base import Op
from gazeops.ops.registration import Kernel
from gazeops.ops.tensors import autocast, check_leading, check_matches
from gazeops.select import rules
from gazeops.select.calls import Shape

MAX_GPU_WIDTH = 256  # of queries and keys, which a program holds whole; values may be of any width


def check_saved(
    grad: Tensor, out: Tensor, lse: Tensor, shape: tuple[int, ...], lse_shape: tuple[int, ...], v: Tensor
) -> None:
    """Check what an attention's backward takes beyond the forward's inputs."""
    check_matches("grad", grad, shape, "v", v)
    check_matches("out", out, shape, "v", v)
    check_matches("lse", lse, lse_shape, "v", v, dtype=False)
    if lse.dtype != torch.float64:
        raise TypeError(f"lse must be float64, got {lse.dtype}")


def _empty_tokens(like: Tensor, width: int) -> Tensor:
    """[B, heads, N, width]. Heads lie inside tokens if they do in `like`, so merging them again is a view."""
    b, heads, n, _ = like.shape
    _, head_step, token_step, _ = like.stride()
    if head_step < token_step:
        return like.new_empty_strided((b, heads, n, width), (n * heads * width, width, heads * width, 1))
    return like.new_empty(b, heads, n, width)


def _unpack(qkv: Tensor) -> tuple[Tensor, ...]:
    return qkv.permute(2, 0, 3, 1, 4).unbind(0)


class _AttentionOp(Op):
    """The second output is each query's log-sum-exp, `lse`, from which backward makes the weights again."""

    toolkit = "triton"
    family = "attention"
    kept_outputs = (0, 1)
    peer_is_a_library = True
    mask_index: ClassVar[int]

    def shortened(self, shapes: Sequence[Shape], shorten: Callable[[int], int]) -> list[Shape]:
        mask = [(b, *map(shorten, sides)) for b, *sides in shapes[self.mask_index :]]
        return [*super().shortened(shapes[: self.mask_index], shorten), *mask]

    def differentiable_reference(self, *inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # the fused back ends have no second derivative
            return self.run_reference(*inputs)


class _Attention(_AttentionOp):
    schema = "attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float scale) -> (Tensor, Tensor)"
    reference = staticmethod(reference.attention)
    batched_inputs = 4
    length_axes = (1, 2)
    mask_index = 3

    def check(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> None:
        for name, x in (("q", q), ("k", k), ("v", v)):
            check_leading(name, x, "B, heads, N, D")
        (b, heads, queries, width), keys = q.shape, k.shape[2]
        check_matches("k", k, (b, heads, keys, width), "q", q)
        check_matches("v", v, (b, heads, keys, v.shape[3]), "k", k)
        if mask is not None:
            masks.check(mask, (b, heads, queries, keys), "q", q)

    def unsupported(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> str | None:
        return _unsupported(q, q.shape[2], k.shape[2], q.shape[3], v.shape[3])

    def slower(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> str | None:
        (b, heads, queries, width), (_, _, keys, v_width) = q.shape, v.shape
        return rules.attention(q.dtype, b * heads, queries, keys, width + v_width, mask)

    def allocate(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return _empty_tokens(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float64)

    def backward(
        self,
        needs: Needs,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
        out: Tensor,
        lse: Tensor,
    ) -> Gradients:
        return _backward(grad, q, k, v, mask, out, lse, scale, needs[self.mask_index])


class _PackedAttention(_AttentionOp):
    schema = "packed_attention(Tensor qkv, Tensor? attn_mask, float scale) -> (Tensor, Tensor)"
    reference = staticmethod(reference.packed_attention)
    batched_inputs = 2
    length_axes = (1, 3)
    mask_index = 1

    def check(self, qkv: Tensor, mask: Tensor | None, scale: float) -> None:
        check_leading("qkv", qkv, "B, N, 3, heads, D")
        b, n, three, heads, _ = qkv.shape
        if three != 3:
            raise ValueError(f"qkv must have shape [B, N, 3, heads, D], got {list(qkv.shape)}")
        if mask is not None:
            masks.check(mask, (b, heads, n, n), "qkv", qkv)

    def unsupported(self, qkv: Tensor, mask: Tensor | None, scale: float) -> str | None:
        _, n, _, _, width = qkv.shape
        return _unsupported(qkv, n, n, width, width)

    def slower(self, qkv: Tensor, mask: Tensor | None, scale: float) -> str | None:
        b, n, _, heads, width = qkv.shape
        return rules.attention(qkv.dtype, b * heads, n, n, 2 * width, mask)

    def allocate(self, qkv: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        b, n, _, heads, width = qkv.shape
        return qkv.new_empty(b, n, heads, width), qkv.new_empty(b, heads, n, dtype=torch.float64)

    def launch(self, qkv: Tensor, mask: Tensor | None, scale: float, out: Tensor, lse: Tensor) -> None:
        found = kernels.triton_or_cpu("attention", qkv)
        found.attention(*_unpack(qkv), mask, scale, out.transpose(1, 2), lse)

    def backward(
        self,
        needs: Needs,
        grad: Tensor,
        qkv: Tensor,
        mask: Tensor | None,
        scale: float,
        out: Tensor,
        lse: Tensor,
    ) -> Gradients:
        return _packed_backward(grad, qkv, mask, out, lse, scale, needs[self.mask_index])


def _unsupported(x: Tensor, queries: int, keys: int, width: int, v_width: int) -> str | None:
    if queries == 0 or keys == 0 or width == 0 or v_width == 0:
        return "the kernels need at least one query, one key and one channel"
    return too_wide(x, width)


def too_wide(x: Tensor, width: int) -> str | None:
    if x.is_cuda and width > MAX_GPU_WIDTH:
        return f"the GPU kernels take queries and keys of up to {MAX_GPU_WIDTH} channels, not {width}"
    return None


ATTENTION = _Attention()
PACKED_ATTENTION = _PackedAttention()


def _check_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scale: float,
    _: bool,
) -> None:
    ATTENTION.check(q, k, v, mask, scale)
    check_saved(grad, out, lse, (*q.shape[:3], v.shape[3]), q.shape[:3], v)


def _allocate_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any
) -> Gradients:
    return *(_empty_tokens(x, x.shape[3]) for x in (q, k, v)), masks.empty_gradient(mask, wanted=rest[-1])


def _launch_backward(grad: Tensor, *rest: Any) -> None:
    *inputs, _, dq, dk, dv, dmask = rest
    # Nothing is summed in an empty batch, and a softmax does not change if all of its scores shift alike.
    if dmask is not None and (grad.numel() == 0 or dmask.shape[3] == 1):
        dmask.zero_()
        dmask = None
    kernels.triton_or_cpu("attention", grad).attention_backward(grad, *inputs, dq, dk, dv, dmask)


_backward = Kernel(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor out, "
    "Tensor lse, float scale, bool mask_gradient) -> (Tensor, Tensor, Tensor, Tensor?)",
    allocate=_allocate_backward,
    launch=_launch_backward,
    check=_check_backward,
    toolkit="triton",
)


def _check_packed_backward(
    grad: Tensor, qkv: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor, scale: float, _: bool
) -> None:
    PACKED_ATTENTION.check(qkv, mask, scale)
    (b, n), (heads, width) = qkv.shape[:2], qkv.shape[3:]
    check_saved(grad, out, lse, (b, n, heads, width), (b, heads, n), qkv)


def _launch_packed_backward(grad: Tensor, qkv: Tensor, mask: Tensor | None, out: Tensor, *rest: Any) -> None:
    *others, dqkv, dmask = rest
    grad, out = grad.transpose(1, 2), out.transpose(1, 2)
    _launch_backward(grad, *_unpack(qkv), mask, out, *others, *_unpack(dqkv), dmask)


_packed_backward = Kernel(
    "packed_attention_backward(Tensor grad, Tensor qkv, Tensor? attn_mask, Tensor out, Tensor lse, "
    "float scale, bool mask_gradient) -> (Tensor, Tensor?)",
    allocate=lambda grad, qkv, mask, *rest: (qkv.new_empty(qkv.shape), masks.empty_gradient(mask, rest[-1])),
    launch=_launch_packed_backward,
    check=_check_packed_backward,
    toolkit="triton",
)


def _scale_for(x: Tensor, scale: float | None) -> float:
    if scale is not None:
        return float(scale)
    # A malformed x gets its error from the op's own check.
    return x.shape[-1] ** -0.5 if isinstance(x, Tensor) and x.dim() > 0 and x.shape[-1] > 0 else 1.0


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, *, attn_mask: Tensor | None = None
) -> Tensor:
    """`softmax(scale * q @ k.mT + attn_mask) @ v`, as `scaled_dot_product_attention` without dropout.

    Args:
        q: queries, [B, heads, N, D].
        k: keys, [B, heads, M, D].
        v: values, [B, heads, M, Dv].
        scale: by default 1 / √D.
        attn_mask: broadcasts to [B, heads, N, M]. If boolean, a query sees the keys that are True. Otherwise
            it is added to the scores, in float32 or the dtype of q, and may require a gradient. A query that
            sees no key gives zeros.

    Returns:
        [B, heads, N, Dv].

    Example:
        >>> q, k, v = torch.randn(3, 8, 6, 197, 64)
        >>> gazeops.attention(q, k, v).shape
        torch.Size([8, 6, 197, 64])
    """
    return ATTENTION(*autocast(q, k, v), masks.prepared(attn_mask), _scale_for(q, scale))


def packed_attention(qkv: Tensor, scale: float | None = None, *, attn_mask: Tensor | None = None) -> Tensor:
    """Self-attention straight on a fused projection, whose gradient comes back as one tensor.

    Args:
        qkv: each token's query, key and value, [B, N, 3, heads, D].
        scale: by default 1 / √D.
        attn_mask: broadcasts to [B, heads, N, N]; see `attention`.

    Returns:
        [B, N, heads, D].

    Example:
        >>> qkv = torch.nn.Linear(384, 3 * 384)(torch.randn(8, 197, 384))
        >>> gazeops.packed_attention(qkv.unflatten(2, (3, 6, 64))).flatten(2).shape
        torch.Size([8, 197, 384])
    """
    return PACKED_ATTENTION(*autocast(qkv), masks.prepared(attn_mask), _scale_for(qkv, scale))
