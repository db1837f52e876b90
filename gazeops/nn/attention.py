"""A vision transformer's self-attention layer."""

from torch import Tensor, fx, nn

from gazeops.ops.attention import packed_attention

fx.wrap("packed_attention")


class SelfAttention(nn.Module):
    """Multi-head self-attention on [B, N, channels], with the parameter names of timm's ViT."""

    def __init__(self, channels: int, heads: int, qkv_bias: bool = True) -> None:
        super().__init__()
        if channels % heads:
            raise ValueError(f"channels ({channels}) must be a multiple of heads ({heads})")
        self.heads = heads
        self.qkv = nn.Linear(channels, 3 * channels, bias=qkv_bias)
        self.proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(packed_attention(self.qkv(x).unflatten(2, (3, self.heads, -1))).flatten(2))
