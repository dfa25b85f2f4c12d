"""Reading maps within boxes. Boxes are in the map's own cells."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

ROI_GRID = 7
ROI_REACH = 0.65  # of the grid from a box's centre, in box sizes. The box's own edges are at 0.5
BELL_WIDTH = 0.3  # in box sizes


def roi_sample(maps: Tensor, boxes: Tensor) -> Tensor:
    """[B, n, C * ROI_GRID * ROI_GRID]: RoIAlign with one sample a bin, over each box and a margin."""
    steps = torch.linspace(-ROI_REACH, ROI_REACH, ROI_GRID, device=boxes.device)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).view(-1, 2)
    low, high = boxes[:, :, None, :2], boxes[:, :, None, 2:]
    x, y = ((low + high) / 2 + grid * (high - low)).unbind(dim=3)
    places = torch.stack([x / maps.shape[3], y / maps.shape[2]], dim=3) * 2 - 1
    return grid_sample(maps.float(), places, align_corners=False).transpose(1, 2).flatten(2)


def gaussian_pool(maps: Tensor, boxes: Tensor) -> Tensor:
    """[B, n, C]: the mean of the maps under a bell on each box's middle."""
    centre, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    bells = []
    for axis, cells in enumerate((maps.shape[3], maps.shape[2])):
        distance = torch.arange(cells, device=boxes.device) + 0.5 - centre[..., axis, None]
        bells.append(
            (-((distance / (BELL_WIDTH * size[..., axis, None]).clamp(min=0.5)) ** 2)).softmax(dim=2)
        )
    return (bells[1][..., None] * bells[0][..., None, :]).flatten(2) @ maps.flatten(2).transpose(1, 2)
