import torch

import gazeops
from gazeops.ops.attention import ATTENTION, PACKED_ATTENTION
from tests.ops.specs import Spec


def attention(q, k, v, bias=0):
    return (q @ k.mT / q.shape[3] ** 0.5 + bias).softmax(3) @ v


def masked_attention(q, k, v, attn_mask, scale=None):
    return gazeops.attention(q, k, v, scale, attn_mask=attn_mask)


def shapes(b, heads, queries, keys, d, dv):
    return [(b, heads, queries, d), (b, heads, keys, d), (b, heads, keys, dv)]


def packed_attention(qkv):
    heads = [attention(*(qkv[:, None, :, part, head] for part in range(3))) for head in range(qkv.shape[3])]
    return torch.cat(heads, 1).transpose(1, 2)


SPECS = [
    Spec(
        gazeops.attention,
        ATTENTION,
        attention,
        ("q", "k", "v"),
        shapes,
        [
            (2, 2, 7, 9, 16, 16),
            (2, 1, 1, 1, 16, 16),
            (1, 2, 1, 70, 32, 32),
            (1, 2, 65, 3, 40, 24),
            (1, 2, 197, 197, 64, 64),
            (1, 1, 257, 129, 128, 128),
            (1, 1, 33, 600, 72, 72),
        ],
        constants=(None, 0.25),
    ),
    # test_attention_masks.py has the other kinds of mask.
    Spec(
        masked_attention,
        ATTENTION,
        attention,
        ("q", "k", "v", "attn_mask"),
        lambda b, heads, n, m, d, dv: [*shapes(b, heads, n, m, d, dv), (b, 1, n, m)],
        [(2, 2, 7, 9, 16, 16), (1, 2, 65, 3, 40, 24), (1, 2, 1, 70, 32, 32), (1, 2, 49, 49, 32, 32)],
        constants=(0.25,),
        variant="_masked",
    ),
    Spec(
        gazeops.packed_attention,
        PACKED_ATTENTION,
        packed_attention,
        ("qkv",),
        lambda b, n, heads, d: [(b, n, 3, heads, d)],
        [(2, 7, 2, 16), (2, 1, 3, 32), (1, 50, 3, 48), (1, 197, 2, 64), (1, 257, 1, 128)],
        constants=(None, 0.25),
    ),
]
