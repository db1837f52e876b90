"""Any of timm's backbones as a trunk. It runs as timm wrote it; added modules come in through hooks."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from gazeops.errors import InputError
from gazeops.models.options import RESNETS, ModelOptions
from gazeops.models.preprocess import GREY_MEAN, GREY_STD, MEAN, STD
from gazeops.models.pretrained import from_timm
from gazeops.models.resnet import STAGES, ResNet


class TimmTrunk(nn.Module):
    """The map after the first `layers` of four stages; without `layers`, the pooled features as a 1×1 map."""

    gain: Tensor
    offset: Tensor

    def __init__(self, options: ModelOptions, pretrained: bool, layers: int | None, in_channels: int) -> None:
        import timm

        super().__init__()
        self.name, self.example = options.trunk, (1, in_channels, options.image_size, options.image_size)
        arguments: dict[str, Any] = {"in_chans": in_channels}
        if layers is not None:
            arguments |= {"features_only": True, "out_indices": (layers - 5,)}
        if getattr(timm.get_pretrained_cfg(self.name), "fixed_input_size", False):
            arguments["img_size"] = options.image_size
        try:
            self.net = from_timm(self.name, pretrained, **arguments)
            self._match_statistics(in_channels)
            self.out_channels, self.side = self._try_out().shape[1:3]
        except (RuntimeError, AssertionError, TypeError, IndexError) as error:
            part = "" if layers is None else f" up to stage {layers}"
            raise InputError(
                f"trunk={self.name} does not run{part} at {options.image_size} px: {error}"
            ) from error
        self.after = nn.ModuleDict()

    def forward(self, x: Tensor) -> Tensor:
        features = self.net(x * self.gain + self.offset)
        if isinstance(features, Tensor):
            return features[..., None, None]
        return features[0].permute(0, 3, 1, 2) if self._has_channels_last() else features[0]

    def stem_parameters(self) -> list[nn.Parameter]:
        return list(next(m for m in self.net.modules() if isinstance(m, nn.Conv2d | nn.Linear)).parameters())

    def stages(self) -> list[list[Any]]:
        """The blocks of each stage. Only the ResNet family has the paper's place for a strip gate."""
        from timm.models.resnet import ResNet as Family

        if not isinstance(self.net, Family):
            raise InputError(
                f"strip gates sit in a ResNet's blocks, and trunk={self.name} has none. Choose one of that "
                "family, such as resnet50d, resnext50_32x4d or seresnet50, or set strip_places=none"
            )
        return [list(getattr(self.net, stage)) for stage in STAGES]

    def channels_after(self, stage: str) -> int:
        shapes: list[torch.Size] = []
        module, channels = self._end_of(stage)
        with module.register_forward_hook(lambda _, __, x: shapes.append(getattr(x, "shape", torch.Size()))):
            self._try_out()
        if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] != channels or self._has_channels_last():
            raise self._no_map(stage)
        return channels

    def add_after(self, stage: str, module: nn.Module) -> None:
        self.after[stage] = module
        follow(self._end_of(stage)[0], module)

    def _end_of(self, stage: str) -> tuple[nn.Module, int]:
        try:
            info = self.net.feature_info[STAGES.index(stage) - 4]
            return self.net.get_submodule(info["module"]), info["num_chs"]
        except (AttributeError, IndexError):
            raise self._no_map(stage) from None

    def _no_map(self, stage: str) -> InputError:
        return InputError(
            f"MCCA needs a [B, C, H, W] map after {stage}, and trunk={self.name} gives none. "
            "Choose a convolutional trunk, or set mcca_after=none"
        )

    def _has_channels_last(self) -> bool:
        return getattr(self.net, "output_fmt", None) == "NHWC"

    def _match_statistics(self, channels: int) -> None:
        """The input has ImageNet's statistics taken out, and some weights were trained with others."""
        ours = torch.tensor([MEAN, STD] if channels == 3 else [[GREY_MEAN], [GREY_STD]])
        theirs = torch.tensor([self.net.pretrained_cfg[key] for key in ("mean", "std")])
        theirs = theirs if channels == 3 else theirs.mean(1, keepdim=True)
        self.register_buffer("gain", (ours[1] / theirs[1]).view(1, -1, 1, 1))
        self.register_buffer("offset", ((ours[0] - theirs[0]) / theirs[1]).view(1, -1, 1, 1))

    @torch.no_grad()
    def _try_out(self) -> Tensor:
        output: Tensor = self.eval()(torch.zeros(self.example))
        self.train()
        return output


def create_trunk(
    options: ModelOptions, pretrained: bool, layers: int | None = None, in_channels: int = 3
) -> ResNet | TimmTrunk:
    if options.trunk in RESNETS:
        return ResNet(options, pretrained, layers or 4, in_channels)
    return TimmTrunk(options, pretrained, layers, in_channels)


def follow(layer: nn.Module, added: nn.Module) -> None:
    """Pass the layer's output through `added`. Unlike a wrapper, a hook renames no weight."""
    # A partial, unlike a closure, is copied and pickled with the model.
    layer.register_forward_hook(functools.partial(_apply, added))


def _apply(added: nn.Module, layer: nn.Module, inputs: Any, output: Tensor) -> Any:
    return added(output)
