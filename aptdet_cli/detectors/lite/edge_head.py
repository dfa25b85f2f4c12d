"""The last step of `lite`: move each edge of a box to the outline of what it holds."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d

from aptdet_cli.detectors.interface import Target
from aptdet_cli.detectors.lite.edge_features import (
    CUES,
    GRID,
    USUAL_SIDE,
    Scene,
    contrast_of,
    cues_around,
    grid_lines,
)
from aptdet_cli.detectors.lite.ops import centre_and_size, draw_rows, noise, shift

LOOKS = 16  # boxes an image in training
JITTER = 0.35  # of a box's size
EDGE_SPREAD = 0.025  # in box sizes: how far off a label's edge is expected to be
USUAL_DOUBT = 0.05  # likewise
CONTRAST_POWER, SIZE_POWER = 0.5, 0.2
OUTWARDS = (-1, -1, 1, 1)


@dataclass
class Edges:
    """For each side of each box, a choice among the grid's lines."""

    starts: Tensor  # [B, n, 4] the boxes that were looked at
    logits: Tensor  # [B, n, 4, GRID / 2]
    places: Tensor  # [B, n, 4, GRID / 2] outwards from the centre, in box sizes
    contrasts: Tensor  # [B, n]

    def boxes(self) -> Tensor:
        chances = (2 * self.logits).softmax(dim=3)  # sharpened, to pick one edge and not blend two
        reach = (chances * self.places).sum(dim=3)
        centre, size = centre_and_size(self.starts)
        return centre + size * reach.clamp(min=0.05) * reach.new_tensor(OUTWARDS)

    def evidence(self) -> Tensor:
        """[B, n] logits. An object has sure edges, and stands out, which is harder for a large one."""
        chances = self.logits.softmax(dim=3)
        expected = (chances * self.places).sum(dim=3, keepdim=True)
        doubt = (chances * (self.places - expected).abs()).sum(dim=3).mean(dim=2)
        size = centre_and_size(self.starts)[1].log().mean(dim=2).exp() / USUAL_SIDE
        standing_out = self.contrasts.clamp(min=0.01) ** CONTRAST_POWER * size**SIZE_POWER
        return 1 - doubt / USUAL_DOUBT + standing_out.log()

    def errors(self, truth: Tensor) -> Tensor:
        """[B, n]: how unlikely the true boxes are. Where a part and its whole compete, both can be likely."""
        centre, size = centre_and_size(self.starts)
        wanted = (truth - centre) / size * truth.new_tensor(OUTWARDS)
        misses = (self.places - wanted[..., None]).abs() / EDGE_SPREAD
        return -(self.logits.log_softmax(dim=3) - misses).logsumexp(dim=3).mean(dim=2)


class EdgeFinder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.outline = nn.Sequential(
            *(nn.Conv2d(CUES, width, 3, padding=1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, padding=2, dilation=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)),
        ).to(memory_format=torch.channels_last)
        self.side = nn.Sequential(  # shared by the four sides
            *(nn.Conv1d(2 * width + 1, 32, 5, padding=2), nn.ReLU(inplace=True)),
            *(nn.Conv1d(32, 32, 3, padding=2, dilation=2), nn.ReLU(inplace=True)),
        )
        self.place = nn.Conv1d(32, 2, 1)

    def forward(self, scene: Scene, boxes: Tensor) -> Edges:
        """Boxes [B, n, 4] in pixels."""
        with torch.no_grad():
            cues = cues_around(scene, boxes)
        outline = self.outline(cues.flatten(0, 1).permute(0, 3, 1, 2))  # [B * n, width, GRID, GRID]
        across, down = (
            torch.cat([max_pool2d(outline, line), avg_pool2d(outline, line)], dim=1).flatten(2)
            for line in ((GRID, 1), (1, GRID))
        )
        sides = torch.stack([across.flip(2), down.flip(2), across, down], dim=1)[..., GRID // 2 :]
        lines = grid_lines(boxes)[GRID // 2 :]
        placed = torch.cat([sides, (4 * lines - 2).expand_as(sides[:, :, :1])], dim=2)
        found = self.place(self.side(placed.flatten(0, 1))).float()
        logits, nudges = found.view(*boxes.shape[:2], 4, 2, GRID // 2).unbind(dim=3)
        return Edges(boxes, logits, lines + 0.06 * nudges.tanh(), contrast_of(cues))

    def loss(self, scene: Scene, targets: list[Target]) -> Tensor:
        """The finder learns to bring shaken labels back.

        Weights only choose among an image's labels: a region has an outline, be it an object or not.
        """
        truths, starts = [], []
        for target in targets:
            truth = target.boxes[draw_rows(target.weights, LOOKS, target.seed)]
            if len(truth) == 0:  # a stand-in keeps the batch whole, and is not counted
                truth = truth.new_tensor([[0, 0, 1, 1]] * LOOKS)
            draws = noise(target.seed, LOOKS, 5).to(truth)
            truths.append(truth)
            starts.append(shift(truth, JITTER * (2 * draws[:, :4] - 1) * draws[:, 4:]))
        errors = self(scene, torch.stack(starts)).errors(torch.stack(truths)).mean(dim=1)
        return (errors * errors.new_tensor([len(target.boxes) > 0 for target in targets])).mean()

    def fit(self, scene: Scene, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes after two looks, and [B, n] logits that speak for or against an object in each."""
        edges = self(scene, self(scene, boxes).boxes())
        return edges.boxes(), edges.evidence()
