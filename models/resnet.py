"""The ResNet trunk: timm's layers and state-dict keys, with places for the modules that papers add."""

from typing import Any

from torch import Tensor, nn

from gazeops.compat import has_hooks
from gazeops.models.options import ModelOptions
from gazeops.models.pretrained import from_timm, no_weights_for
from gazeops.nn.trunk import conv_norm_act, conv_norm_act_pool, forked_conv_norm_act, may_rewrite
from gazeops.ops.norm import op as norm_op

STAGES = ("layer1", "layer2", "layer3", "layer4")


class Block(nn.Module):
    """A basic or bottleneck block. `gate` follows the first 3×3 convolution's norm and ReLU."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.bottleneck = hasattr(block, "conv3")
        self.conv1, self.bn1, self.conv2, self.bn2 = block.conv1, block.bn1, block.conv2, block.bn2
        if self.bottleneck:
            self.conv3, self.bn3 = block.conv3, block.bn3
        self.downsample = block.downsample
        # oneDNN's backward of a strided 1×1 convolution on few channels writes past its workspace
        # (github.com/uxlfoundation/oneDNN/issues/6035), so a narrow trunk takes that stride by slicing.
        self.shortcut_step = 1
        if self.downsample is not None and (conv := self.downsample[0]).in_channels % 16:
            self.shortcut_step, conv.stride = conv.stride[0], (1, 1)
        self.gate: nn.Module = nn.Identity()
        self.gate_channels: int = block.conv2.out_channels

    def norms(self) -> list[nn.BatchNorm2d]:
        """The main path's own norms: not the shortcut's, nor the gate's."""
        return [module for module in self.children() if isinstance(module, nn.BatchNorm2d)]

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self._shortcut(x)
        return conv_norm_act(*self._last_unit(x), shortcut)

    def forked(self, x: Tensor, twin: Tensor) -> tuple[Tensor, Tensor]:
        """The same from and to a pair of equal maps: one for a main path, and one for a shortcut."""
        shortcut = self._shortcut(twin)
        return forked_conv_norm_act(*self._last_unit(x), shortcut)

    def _last_unit(self, x: Tensor) -> tuple[nn.Module, nn.Module, Tensor]:
        """The main path's last convolution and norm, and their input."""
        x = conv_norm_act(self.conv1, self.bn1, x)
        if self.bottleneck:
            return self.conv3, self.bn3, self.gate(conv_norm_act(self.conv2, self.bn2, x))
        return self.conv2, self.bn2, self.gate(x)

    def _shortcut(self, x: Tensor) -> Tensor:
        if self.shortcut_step > 1:
            x = x[:, :, :: self.shortcut_step, :: self.shortcut_step]
        if may_rewrite(self.downsample, nn.Sequential):
            conv, norm = self.downsample
            return conv_norm_act(conv, norm, x, relu=False)
        return x if self.downsample is None else self.downsample(x)


class ResNet(nn.Module):
    """The stem and the first `layers` stages. A module put in `after[stage]` follows that stage."""

    def __init__(
        self, options: ModelOptions, pretrained: bool, layers: int = 4, in_channels: int = 3
    ) -> None:
        super().__init__()
        source = _timm_resnet(options, pretrained, in_channels)
        self.conv1, self.bn1, self.maxpool = source.conv1, source.bn1, source.maxpool
        widths = {info["module"]: info["num_chs"] for info in source.feature_info}
        self.channels: dict[str, int] = {stage: widths[stage] for stage in STAGES[:layers]}
        self.out_channels: int = widths[STAGES[layers - 1]]
        for stage in self.channels:
            self.add_module(stage, nn.Sequential(*map(Block, getattr(source, stage))))
        self.after = nn.ModuleDict()

    def stem_parameters(self) -> list[nn.Parameter]:
        return [*self.conv1.parameters(), *self.bn1.parameters()]

    def forward(self, x: Tensor) -> Tensor:
        x = twin = conv_norm_act_pool(self.conv1, self.bn1, self.maxpool, x)
        for stage in self.channels:
            blocks = getattr(self, stage)
            if _may_fork(blocks, x):
                for block in blocks:
                    x, twin = block.forked(x, twin)
            else:
                x = twin = blocks(x)
            if stage in self.after:
                x = twin = self.after[stage](x)
        return x


def _may_fork(blocks: Any, x: Tensor) -> bool:
    """Not where a hook could ask for a map's gradient: each of a pair has only its own part."""
    return (
        norm_op.has_gpu_forms(x)
        and may_rewrite(blocks, nn.Sequential)
        and all(may_rewrite(block, Block) for block in blocks)
        and not any(has_hooks(module) for module in blocks.modules())
    )


def _timm_resnet(options: ModelOptions, pretrained: bool, in_channels: int) -> Any:
    name, width = options.trunk, options.trunk_width
    if pretrained and (name == "resnet10" or width != 64):
        raise no_weights_for(f"trunk={name} with trunk_width={width}")
    arguments = {"in_chans": in_channels, "channels": (width, 2 * width, 4 * width, 8 * width)}
    if name == "resnet10":
        return from_timm("resnet18", False, layers=(1, 1, 1, 1), **arguments)
    return from_timm(f"{name}.tv_in1k", pretrained, **arguments)
