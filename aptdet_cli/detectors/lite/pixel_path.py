"""A small ResNet on the pixels. A ViT's patch is too coarse to place an edge or to see a small object.

It plays the part of ViT-Adapter's spatial prior module. Strides below are those of a 16-pixel patch:
the pixels are resized to that, so that the levels line up with any backbone's cells.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

PATCH = 16
DETAIL_CHANNELS = 8  # what the edge head gets
GROUPS = 4
LEAST_CONTRAST = 0.02  # below this, local contrast normalisation would only amplify noise


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2)
    assert layer.bias is not None
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return layer


class BasicBlock(nn.Module):
    """ResNet's, without norms: its branch starts small instead, as in Fixup."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _conv(width, width), _conv(width, width)
        self.second.weight.data *= 0.1

    def forward(self, values: Tensor) -> Tensor:
        return (values + self.second(self.first(values).relu_())).relu_()


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    halve = _conv(inputs, outputs, 4, 2)
    return nn.Sequential(halve, nn.GroupNorm(GROUPS, outputs), nn.ReLU(inplace=True), BasicBlock(outputs))


class PixelPath(nn.Module):
    def __init__(self, width: int, fine_width: int, coarse_width: int) -> None:
        super().__init__()
        self.stride4 = nn.Sequential(_conv(4, width, 6, 4), nn.ReLU(inplace=True), BasicBlock(width))
        self.stride8 = _stage(width, fine_width)
        self.stride16 = nn.Sequential(_stage(fine_width, 4 * width), nn.Conv2d(4 * width, coarse_width, 1))
        self.lateral = nn.Conv2d(fine_width, width, 1)
        self.detail = nn.Sequential(
            nn.ReLU(), _conv(width, width), nn.ReLU(inplace=True), nn.Conv2d(width, DETAIL_CHANNELS, 1)
        )

    def forward(self, pixels: Tensor, cells: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
        """[B, 3, H, W] over h by w cells -> maps of 4h by 4w, 2h by 2w, and h by w."""
        pixels = interpolate(pixels, (PATCH * cells[0], PATCH * cells[1]), mode="bilinear")
        standardised = torch.cat([4 * pixels - 1.8, _local_contrast(pixels)], dim=1)
        finest = self.stride4(standardised.contiguous(memory_format=torch.channels_last))
        fine = self.stride8(finest)
        return finest, fine, self.stride16(fine)

    def details(self, finest: Tensor, fine: Tensor) -> Tensor:
        """[B, DETAIL_CHANNELS, 4h, 4w]: the finest map, told by the pyramid's what it is looking at."""
        return self.detail(
            finest + interpolate(self.lateral(fine), scale_factor=2.0, mode="bilinear")
        ).float()


def _local_contrast(pixels: Tensor) -> Tensor:
    """[B, 1, H, W]: brightness in deviations from the five patches around, so that dim objects show."""
    grey = (pixels[:, :1] + pixels[:, 1:2] + pixels[:, 2:]) / 3
    moments = torch.cat([avg_pool2d(values, PATCH) for values in (grey, grey.square())], dim=1)
    mean, square = avg_pool2d(moments, 5, 1, 2, count_include_pad=False).split(1, dim=1)
    gain = ((square - mean.square()).clamp(min=0) + LEAST_CONTRAST**2).rsqrt()
    mean, gain = interpolate(torch.cat([mean, gain], dim=1), scale_factor=PATCH, mode="bilinear").split(1, 1)
    return ((grey - mean) * gain).clamp(-4, 4)
