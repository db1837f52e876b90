"""DeiT: timm's layers and state-dict keys, on the fused attention."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeops.models.layers import Linear
from gazeops.models.options import CTAOptions
from gazeops.models.pretrained import from_timm, no_weights_for
from gazeops.nn import SelfAttention
from gazeops.nn.trunk import may_rewrite
from gazeops.ops.norm import ADDED_LAYER_NORM
from gazeops.ops.norm import op as norm_op

PATCH = 16
PRETRAINED = {192: "tiny", 384: "small", 768: "base"}


class Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1 = block.norm1
        self.attn = SelfAttention(block.attn.qkv.in_features, block.attn.num_heads)
        self.attn.load_state_dict(block.attn.state_dict())
        self.norm2, self.mlp = block.norm2, block.mlp
        for layer in (self.attn.qkv, self.attn.proj, self.mlp.fc1, self.mlp.fc2):
            layer.__class__ = Linear
        self.norm1.__class__ = self.norm2.__class__ = nn.LayerNorm

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def _add_and_norm(norm: Any, x: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    if may_rewrite(norm, nn.LayerNorm) and norm.bias is not None and norm.bias.dtype == x.dtype:
        inputs = x, branch, norm.weight, norm.bias, norm.eps
        if ADDED_LAYER_NORM.takes(*inputs):
            return ADDED_LAYER_NORM.run_kernel(*inputs)
    x = x + branch
    return x, norm(x)


class Encoder(nn.Module):
    """[B, N, width] tokens -> [B, 1 + N, width], the class token first."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.cls_token, self.pos_embed = source.cls_token, source.pos_embed
        self.blocks = nn.Sequential(*map(Block, source.blocks))
        self.norm = source.norm
        self.grid: tuple[int, int] = source.patch_embed.grid_size

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        return self.norm(self._through_blocks(tokens + self.pos_embed))

    def _through_blocks(self, x: Tensor) -> Tensor:
        """On a GPU each residual sum goes with the norm after it, which may be the next block's."""
        blocks: Any = self.blocks
        is_plain = may_rewrite(blocks, nn.Sequential) and all(may_rewrite(block, Block) for block in blocks)
        if not (norm_op.has_gpu_forms(x) and is_plain):
            return blocks(x)
        branch = None
        for block in blocks:
            for norm, layer in ((block.norm1, block.attn), (block.norm2, block.mlp)):
                x, normed = (x, norm(x)) if branch is None else _add_and_norm(norm, x, branch)
                branch = layer(normed)
        return x if branch is None else x + branch

    def positions_for(self, grid: tuple[int, int]) -> Tensor:
        """The position embedding, resampled to another grid of tokens."""
        from timm.layers import resample_abs_pos_embed

        return resample_abs_pos_embed(self.pos_embed.detach(), list(grid), list(self.grid))


class ViT(Encoder):
    """The same from [B, 3, size, size] images."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.patch_embed = source.patch_embed

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(self.patch_embed(images))


def timm_deit(options: CTAOptions, pretrained: bool, rows: int, columns: int) -> Any:
    """timm's DeiT for a grid of patches; timm resamples the pretrained position embedding to it."""
    width = options.vit_width
    if pretrained and width not in PRETRAINED:
        raise no_weights_for(f"vit_width={width}")
    source = from_timm(
        f"deit_{PRETRAINED.get(width, 'tiny')}_patch16_224.fb_in1k",
        pretrained,
        img_size=(rows * PATCH, columns * PATCH),
        embed_dim=width,
        num_heads=max(width // 64, 1),
        depth=12 if pretrained else options.vit_depth,
    )
    source.blocks = source.blocks[: options.vit_depth]
    return source
