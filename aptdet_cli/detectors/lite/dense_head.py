"""The first stage of `lite`: an FPN whose points each predict a box and its objectness, as in FCOS."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from aptdet_cli.detectors.dense.points import Points, start_at_prior
from aptdet_cli.detectors.lite.options import LiteOptions
from aptdet_cli.detectors.lite.pixel_path import GROUPS, PixelPath

LEVELS = 4  # from half the backbone's stride to four times it
DIRECTIONS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]
NEIGHBOURS = [(x * reach, y * reach) for x, y in DIRECTIONS for reach in (1, 2, 3, 5, 8)]


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(GROUPS, outputs), nn.ReLU(inplace=True))


class DenseHead(nn.Module):
    neighbours: Tensor

    def __init__(self, channels: int, stride: int, options: LiteOptions) -> None:
        super().__init__()
        width, fine_width = options.width, options.width // 2
        self.stride, self.fine_width, self.centred = stride, fine_width, options.balanced
        self.register_buffer("neighbours", torch.tensor(NEIGHBOURS), persistent=False)
        self.project = _layer(channels, width, 1)
        self.relate = _layer(len(NEIGHBOURS), width, 1)
        self.context = _layer(width, width)
        self.down = nn.ModuleList(_layer(width, width, stride=2) for _ in range(LEVELS - 2))
        self.mix = nn.ModuleList(_layer(width, width) for _ in range(LEVELS - 2))
        self.tower = _layer(width, width)  # shared by the coarse levels, so they pool their examples
        self.predict = nn.Conv2d(width, 5, 3, padding=1)
        self.pixel_path = PixelPath(options.pixel_width, fine_width, width) if options.pixel_width else None
        if not self.pixel_path:
            patches = nn.Conv2d(3, fine_width, stride // 2, stride // 2)
            self.stem = nn.Sequential(patches, nn.GroupNorm(GROUPS, fine_width), nn.ReLU())
        self.lateral = nn.Conv2d(width, fine_width, 1)
        self.fine_mix = _layer(fine_width, fine_width)
        self.fine_tower = _layer(fine_width, fine_width)
        self.fine_predict = nn.Conv2d(fine_width, 5, 1)
        start_at_prior(self.predict)
        start_at_prior(self.fine_predict)
        self.to(memory_format=torch.channels_last)

    def forward(
        self, maps: Tensor, pixels: Tensor, present: Tensor | None
    ) -> tuple[Points, Tensor, Tensor | None]:
        """Maps [B, C, h, w] and their pixels -> the points, the finest level [B, width / 2, 2h, 2w],
        and the pixel path's details. Where `present` [B, 1, 1, 1] is false, the maps are left out.
        """
        base = self.project(maps) + self.relate(self._self_similarity(maps.detach()))
        if present is not None:
            base = base * present
        if self.pixel_path:
            finest, fine, coarse = self.pixel_path(pixels, maps.shape[2:])
            base = base + coarse
        else:
            fine = self.stem(pixels - 0.5)
        levels = [base + self.context(base)]
        for down, mix in zip(self.down, self.mix, strict=True):
            coarser = down(levels[-1])
            levels.append(coarser + mix(coarser))
        for finer in reversed(range(len(levels) - 1)):
            levels[finer] = levels[finer] + _doubled(levels[finer + 1], levels[finer])
        fine = self.fine_mix(fine + _doubled(self.lateral(levels[0]), fine))
        outputs = [self.fine_predict(self.fine_tower(fine)), *(self.predict(self.tower(x)) for x in levels)]
        details = self.pixel_path.details(finest, fine) if self.pixel_path else None
        return Points.of(outputs, self.stride / 2), fine, details

    def _self_similarity(self, maps: Tensor) -> Tensor:
        """[B, neighbours, h, w]: each cell's cosine with cells around it.

        Ours. These show an object's extent whatever the object is, so they carry over to unseen kinds.
        """
        height, width = maps.shape[2:]
        cells = maps[:, ::4].flatten(2).transpose(1, 2)  # a quarter of the channels is enough
        cells = normalize(cells - cells.mean(dim=1, keepdim=True) if self.centred else cells, dim=2)
        x = torch.arange(width, device=maps.device)[None, :, None] + self.neighbours[:, 0]
        y = torch.arange(height, device=maps.device)[:, None, None] + self.neighbours[:, 1]
        within = (x >= 0) & (x < width) & (y >= 0) & (y < height)  # [h, w, neighbours]
        index = ((y * width + x) * within).flatten(0, 1).expand(maps.shape[0], -1, -1)
        cosines = (cells @ cells.transpose(1, 2)).gather(2, index).unflatten(1, (height, width))
        return (cosines * within).permute(0, 3, 1, 2)


def _doubled(coarse: Tensor, like: Tensor) -> Tensor:
    return interpolate(coarse, scale_factor=2.0, mode="bilinear")[:, :, : like.shape[2], : like.shape[3]]
