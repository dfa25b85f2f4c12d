"""The last stage of `lite`: move each edge of a box to the outline of what it holds.

As in LocNet and SABL, each side is a choice among a grid's lines, plus an offset.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from aptdet_cli.detectors.lite.edge_features import (
    CUES,
    USUAL_SIDE,
    Scene,
    contrast_of,
    cues_around,
    sampling_grid,
)
from aptdet_cli.detectors.lite.ops import centre_and_size

GRID = 20
REACH = 0.85  # of the grid from a box's centre, in box sizes. The box's own edges are at 0.5
SIDE_WIDTH = 32
# These three are in box sizes.
MOST_OFFSET = 0.06
EDGE_SPREAD = 0.025  # how far off a label's edge is expected to be
USUAL_UNCERTAINTY = 0.05
CONTRAST_POWER, SIZE_POWER = 0.5, 0.2


@dataclass
class Edges:
    starts: Tensor  # [B, n, 4] the boxes that were looked at
    logits: Tensor  # [B, n, 4, GRID / 2]
    places: Tensor  # [B, n, 4, GRID / 2] outwards from the centre, in box sizes
    contrasts: Tensor  # [B, n]
    iou_logits: Tensor | None  # [B, n] of `boxes()`

    def boxes(self) -> Tensor:
        chances = (2 * self.logits).softmax(dim=3)  # sharpened, to pick one edge and not blend two
        centre, size = centre_and_size(self.starts)
        return centre + _outwards(size * (chances * self.places).sum(dim=3).clamp(min=0.05))

    def evidence(self) -> Tensor:
        """[B, n] logits. An object has sure edges, and stands out, which is harder for a large one."""
        chances = self.logits.softmax(dim=3)
        expected = (chances * self.places).sum(dim=3, keepdim=True)
        uncertainty = (chances * (self.places - expected).abs()).sum(dim=3).mean(dim=2)
        size = centre_and_size(self.starts)[1].log().mean(dim=2).exp() / USUAL_SIDE
        standing_out = self.contrasts.clamp(min=0.01) ** CONTRAST_POWER * size**SIZE_POWER
        return 1 - uncertainty / USUAL_UNCERTAINTY + standing_out.log()

    def negative_log_likelihood(self, truth: Tensor) -> Tensor:
        """[B, n], under a mixture of Laplacians: where a part and its whole compete, both can be likely."""
        centre, size = centre_and_size(self.starts)
        misses = (self.places - _outwards((truth - centre) / size)[..., None]).abs() / EDGE_SPREAD
        return -(self.logits.log_softmax(dim=3) - misses).logsumexp(dim=3).mean(dim=2)


def _outwards(offsets: Tensor) -> Tensor:
    return torch.cat([-offsets[..., :2], offsets[..., 2:]], dim=2)


def outline_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(width, width, 3, padding=2, dilation=2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)),
    ).to(memory_format=torch.channels_last)


class EdgeHead(nn.Module):
    def __init__(self, width: int, detail_channels: int, predict_iou: bool) -> None:
        super().__init__()
        self.outline = outline_layers(CUES + detail_channels, width)
        self.side = nn.Sequential(  # shared by the four sides
            *(nn.Conv1d(2 * width + 1, SIDE_WIDTH, 5, padding=2), nn.ReLU(inplace=True)),
            *(nn.Conv1d(SIDE_WIDTH, SIDE_WIDTH, 3, padding=2, dilation=2), nn.ReLU(inplace=True)),
        )
        self.place = nn.Conv1d(SIDE_WIDTH, 2, 1)
        self.predict_iou = predict_iou
        if predict_iou:
            self.side_quality = nn.Sequential(nn.Linear(SIDE_WIDTH * GRID // 2, SIDE_WIDTH), nn.ReLU())
            self.iou = nn.Sequential(nn.Linear(SIDE_WIDTH, SIDE_WIDTH), nn.ReLU(), nn.Linear(SIDE_WIDTH, 1))

    def forward(self, scene: Scene, details: Tensor | None, boxes: Tensor) -> Edges:
        """The pixel path's details, if there is one, and boxes [B, n, 4] in pixels."""
        lines = torch.linspace(-REACH, REACH, GRID, device=boxes.device)
        seen = cues = cues_around(scene, boxes, lines)
        if details is not None:
            sampled = grid_sample(
                details, sampling_grid(scene, boxes, lines).flatten(1, 2), align_corners=False
            )
            seen = torch.cat([cues, sampled.permute(0, 2, 3, 1).unflatten(1, (-1, GRID))], dim=4)
        outline = self.outline(seen.flatten(0, 1).permute(0, 3, 1, 2))  # [B * n, width, GRID, GRID]
        across, down = (torch.cat([outline.amax(axis), outline.mean(axis)], dim=1) for axis in (2, 3))
        sides = torch.stack([across.flip(2), down.flip(2), across, down], dim=1)[..., GRID // 2 :]
        lines = lines[GRID // 2 :]
        placed = torch.cat([sides, (4 * lines - 2).expand_as(sides[:, :, :1])], dim=2)
        hidden = self.side(placed.flatten(0, 1))  # [B * n * 4, SIDE_WIDTH, GRID / 2]
        logits, offsets = self.place(hidden).float().view(*boxes.shape[:2], 4, 2, GRID // 2).unbind(dim=3)
        iou_logits = None
        if self.predict_iou:
            qualities = self.side_quality(hidden.flatten(1)).view(*boxes.shape[:2], 4, SIDE_WIDTH)
            iou_logits = self.iou(qualities.mean(dim=2)).float()[..., 0]
        return Edges(boxes, logits, lines + MOST_OFFSET * offsets.tanh(), contrast_of(cues), iou_logits)
