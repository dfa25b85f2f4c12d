"""Maps of one width at strides that are powers of two, from a hierarchical backbone or a plain ViT."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, FeaturePyramidNetwork

from aptdet_cli.backbones import Backbone
from aptdet_cli.errors import UserError


class Pyramid(nn.Module):
    """torchvision's FPN on a backbone. The backbone stays the detector's, so it is passed to each call."""

    def __init__(self, backbone: Backbone, strides: list[int], width: int, coarser: ExtraFPNBlock) -> None:
        super().__init__()
        last_layer_at = {stride: layer for layer, stride in enumerate(backbone.strides)}
        self.zoom = 1.0
        if len(last_layer_at) == 1:
            # A patch of 14 pixels would put no level at a power of two. The backbone is shown the batch
            # at 14/16 of its size, where each patch covers exactly 16 of the batch's pixels.
            patch, depth = backbone.strides[0], len(backbone.strides)
            cell = 2 ** round(math.log2(patch))
            self.zoom = patch / cell
            self.layers = torch.linspace((depth - 1) // 2, depth - 1, len(strides)).round().int().tolist()
            resamplers = [_resampler(backbone.channels[-1], width, cell, stride) for stride in strides]
            channels = [width if stride < cell else backbone.channels[-1] for stride in strides]
        elif last_layer_at.keys() >= set(strides):
            self.layers = [last_layer_at[stride] for stride in strides]
            resamplers = [nn.Identity() for _ in strides]
            channels = [backbone.channels[layer] for layer in self.layers]
        else:
            raise UserError(
                f"{backbone.name}: has maps at strides {sorted(last_layer_at)}, and this detector needs "
                f"{strides}; choose a backbone such as resnet50, or a plain ViT"
            )
        self.resamplers = nn.ModuleList(resamplers)
        self.fpn = FeaturePyramidNetwork(channels, width, coarser)

    def forward(self, backbone: Backbone, pixels: Tensor) -> dict[str, Tensor]:
        """[B, 3, H, W] -> [B, width, H / stride, W / stride] maps, finest first, named "0", "1" and so on."""
        if self.zoom != 1:
            size = [round(side * self.zoom) for side in pixels.shape[-2:]]
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        maps = zip(self.resamplers, backbone(pixels, self.layers), strict=True)
        levels = self.fpn({str(level): resample(features) for level, (resample, features) in enumerate(maps)})
        # torchvision makes anchors in the maps' type, and half precision cannot count pixels.
        return {name: level.float() for name, level in levels.items()}


def _resampler(channels: int, width: int, cell: int, stride: int) -> nn.Module:
    if stride < cell:
        return nn.ConvTranspose2d(channels, width, cell // stride, cell // stride)
    return nn.AvgPool2d(stride // cell)
