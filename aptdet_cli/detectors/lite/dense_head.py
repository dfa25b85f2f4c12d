"""The dense half of `lite`: a pyramid of points that each predict a box, and which of them learn what."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from torchvision.ops import box_area

from aptdet_cli.amp import frozen_precision

LEVELS = 4  # from half the backbone's stride to four times it
BOX_STRIDES = 5.0  # the size of box that suits a level, in its strides
PRIOR_LOGIT = -4.0
DIRECTIONS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]
NEIGHBOURS = [(x * reach, y * reach) for x, y in DIRECTIONS for reach in (1, 2, 3, 5, 8)]


@dataclass
class Points:
    centres: Tensor  # [P, 2] x y in pixels
    strides: Tensor  # [P]
    logits: Tensor  # [B, P] objectness
    boxes: Tensor  # [B, P, 4] x1 y1 x2 y2


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True))


class PointPyramid(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, centred: bool) -> None:
        super().__init__()
        self.stride, self.fine_width, self.centred = stride, width // 2, centred
        self.project = _layer(channels, width, 1)
        self.relate = _layer(len(NEIGHBOURS), width, 1)
        self.context = _layer(width, width)
        self.down = nn.ModuleList(_layer(width, width, stride=2) for _ in range(LEVELS - 2))
        self.mix = nn.ModuleList(_layer(width, width) for _ in range(LEVELS - 2))
        self.tower = _layer(width, width)  # shared by the coarse levels, so they pool their examples
        self.predict = nn.Conv2d(width, 5, 3, padding=1)
        # A patch is too coarse to place an edge or a small object: the finest level sees pixels too.
        self.stem = nn.Sequential(
            nn.Conv2d(3, self.fine_width, stride // 2, stride // 2),
            nn.GroupNorm(4, self.fine_width),
            nn.ReLU(),
        )
        self.lateral = nn.Conv2d(width, self.fine_width, 1)
        self.fine_mix = _layer(self.fine_width, self.fine_width)
        self.fine_tower = _layer(self.fine_width, self.fine_width)
        self.fine_predict = nn.Conv2d(self.fine_width, 5, 1)
        for layer in (self.predict, self.fine_predict):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias.data.copy_(torch.tensor([PRIOR_LOGIT, 0, 0, 0, 0]))
        self.to(memory_format=torch.channels_last)

    def forward(self, maps: Tensor, pixels: Tensor) -> tuple[Points, Tensor]:
        """Maps [B, C, h, w] and their pixels -> the points, and the finest level [B, width / 2, 2h, 2w]."""
        with frozen_precision(maps.device) if self.training else nullcontext():
            likeness = _likeness(maps.detach(), self.centred).float()
        base = self.project(maps) + self.relate(likeness)
        levels = [base + self.context(base)]
        for down, mix in zip(self.down, self.mix, strict=True):
            coarser = down(levels[-1])
            levels.append(coarser + mix(coarser))
        for finer in reversed(range(len(levels) - 1)):
            levels[finer] = levels[finer] + _doubled(levels[finer + 1], levels[finer])
        edges = self.stem(pixels - 0.5)
        fine = self.fine_mix(edges + _doubled(self.lateral(levels[0]), edges))
        outputs = [self.fine_predict(self.fine_tower(fine)), *(self.predict(self.tower(x)) for x in levels)]

        places = [_places(output, self.stride * 2.0 ** (level - 1)) for level, output in enumerate(outputs)]
        centres, strides = torch.cat(places).split([2, 1], dim=1)
        flat = torch.cat([output.flatten(2) for output in outputs], dim=2).mT.float()  # [B, P, 5]
        reach = flat[..., 1:].clamp(-4, 4).exp() * strides * BOX_STRIDES / 2
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=2)
        return Points(centres, strides[:, 0], flat[..., 0], boxes), fine


def _likeness(maps: Tensor, centred: bool) -> Tensor:
    """[B, neighbours, h, w]: each cell's cosine with cells around it.

    These show an object's extent whatever the object is, so they carry over to unseen kinds.
    """
    height, width = maps.shape[2:]
    cells = maps[:, ::4].flatten(2).transpose(1, 2)  # a quarter of the channels is enough
    cells = normalize(cells - cells.mean(dim=1, keepdim=True) if centred else cells, dim=2)
    offsets = torch.tensor(NEIGHBOURS, device=maps.device)
    x = torch.arange(width, device=maps.device)[None, :, None] + offsets[:, 0]
    y = torch.arange(height, device=maps.device)[:, None, None] + offsets[:, 1]
    within = (x >= 0) & (x < width) & (y >= 0) & (y < height)  # [h, w, neighbours]
    index = ((y * width + x) * within).flatten(0, 1).expand(maps.shape[0], -1, -1)
    cosines = (cells @ cells.transpose(1, 2)).gather(2, index).unflatten(1, (height, width))
    return (cosines * within).permute(0, 3, 1, 2)


def _doubled(coarse: Tensor, like: Tensor) -> Tensor:
    return interpolate(coarse, scale_factor=2.0, mode="bilinear")[:, :, : like.shape[2], : like.shape[3]]


def _places(output: Tensor, stride: float) -> Tensor:
    """[h * w, 3]: x, y and stride of each cell."""
    rows, columns = (torch.arange(side, device=output.device) + 0.5 for side in output.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=2).flatten(0, 1) * stride


def inside(centres: Tensor, boxes: Tensor) -> Tensor:
    """[P, n] whether each point lies in each box."""
    return ((centres[:, None] > boxes[:, :2]) & (centres[:, None] < boxes[:, 2:])).all(dim=2)


def assign_points(points: Points, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The points that learn a box, and the box of each.

    A box takes the points nearest to its centre and to its scale. A point that two boxes want
    goes to the one that it suits better.
    """
    if len(boxes) == 0:
        return (torch.zeros(0, dtype=torch.long, device=boxes.device),) * 2
    size, centre = boxes[:, 2:] - boxes[:, :2], (boxes[:, 2:] + boxes[:, :2]) / 2
    suited = (box_area(boxes).sqrt() / BOX_STRIDES).clamp(points.strides[0], points.strides[-1])
    cost = 0.1 * (points.strides.log2() - suited.log2()[:, None]) ** 2  # [n, P]
    for axis in (0, 1):
        cost += ((points.centres[:, axis] - centre[:, axis, None]) / size[:, axis, None]) ** 2
    lowest, nearest = cost.topk(min(7, cost.shape[1]), largest=False)
    lowest[:, 1:] = lowest[:, 1:].where(lowest[:, 1:] < 0.2, torch.inf)  # but a tiny box keeps one point
    best, owner = torch.full_like(cost, torch.inf).scatter(1, nearest, lowest).min(dim=0)
    positive = best.isfinite().nonzero()[:, 0]
    return positive, owner[positive]
