"""A timm network by name, behind one small interface for encoders and detectors alike."""

import timm
import torch
from torch import Tensor, nn

from aptdet_cli.formats.errors import UserError


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, net: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.net = net
        self.strides = [level["reduction"] for level in net.feature_info]  # one for each layer
        self.channels = [level["num_chs"] for level in net.feature_info]
        for statistic in ("mean", "std"):
            values = torch.tensor(net.pretrained_cfg[statistic]).view(3, 1, 1)
            self.register_buffer(statistic, values, persistent=False)

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def forward(self, pixels: Tensor, layers: list[int]) -> list[Tensor]:
        """[B, 3, H, W] from 0 to 1 -> a [B, C, H / stride, W / stride] map for each layer, in rising order."""
        return self.net.forward_intermediates(
            self.normalise(pixels), indices=layers, norm=True, stop_early=True, intermediates_only=True
        )


def load_backbone(name: str, weights: str) -> Backbone:
    """`weights` is "hub" for the name's own, "none" for random ones, or a file."""
    if not timm.is_model(name):
        raise UserError(f"{name}: timm has no such model; timm.list_models() names them")
    sizing = {"dynamic_img_size": True} if name.startswith("vit_") else {}
    return Backbone(name, timm.create_model(name, pretrained=weights == "hub", num_classes=0, **sizing))
