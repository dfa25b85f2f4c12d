"""What the edge and mask heads see, on a grid over each box and its margin.

Ours. No cue is a raw feature. Each says how a place resembles the box's middle, or differs from its
surroundings. That holds for any kind of object, so a few thousand weights can learn from them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, normalize, pad

from aptdet_cli.detectors.lite.ops import centre_and_size

CUES = 14
HALF_CHANGE = 0.15  # the step in colour that counts as half an edge
USUAL_SIDE = 80  # pixels


@dataclass
class Scene:
    cells: Tensor  # [B, h, w, D] features of length 1, less the image's mean
    picture: Tensor  # [B, 5, H / 2, W / 2]: three of colour, and how fast it changes across and down

    @staticmethod
    def of(maps: Tensor, pixels: Tensor) -> "Scene":
        cells = maps.detach().permute(0, 2, 3, 1)[..., ::2]  # half of the channels is enough
        red, green, blue = avg_pool2d(pixels, 2).unbind(dim=1)
        colours = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], dim=1)
        framed = pad(colours, (1, 1, 1, 1), mode="replicate")
        steps = framed[..., 1:-1, 2:] - framed[..., 1:-1, :-2], framed[..., 2:, 1:-1] - framed[..., :-2, 1:-1]
        changes = torch.stack([step.abs().sum(dim=1) for step in steps], dim=1)
        picture = torch.cat([colours, changes / (changes + HALF_CHANGE)], dim=1)
        return Scene(normalize(cells - cells.mean(dim=(1, 2), keepdim=True), dim=3), picture)


def sampling_grid(scene: Scene, boxes: Tensor, lines: Tensor) -> Tensor:
    """[B, n, G, G, 2] for `grid_sample`. The [G] lines are in box sizes from a box's centre."""
    centre, size = centre_and_size(boxes)
    height, width = (2 * side for side in scene.picture.shape[2:])
    x = (centre[..., 0, None, None] + lines * size[..., 0, None, None]) / width * 2 - 1
    y = (centre[..., 1, None, None] + lines[:, None] * size[..., 1, None, None]) / height * 2 - 1
    return torch.stack(torch.broadcast_tensors(x, y), dim=4)


@torch.no_grad()
def cues_around(scene: Scene, boxes: Tensor, lines: Tensor) -> Tensor:
    """[B, n, G, G, CUES]."""
    grid, size = sampling_grid(scene, boxes, lines), centre_and_size(boxes)[1]
    batch, count, side = grid.shape[:3]
    height = 2 * scene.picture.shape[2]
    x, y = grid[:, :, :1, :, 0], grid[:, :, :, :1, 1]
    shown = ((x.abs() <= 1) & (y.abs() <= 1)).float()[:, :, None]  # [B, n, 1, G, G]

    similarity = _similarity(scene.cells, boxes * (scene.cells.shape[1] / height)).flatten(0, 1)
    similarity = grid_sample(similarity, grid.flatten(0, 1), padding_mode="border", align_corners=False)
    similarity = similarity.view(batch, count, 4, side, side)
    picture = grid_sample(scene.picture, grid.flatten(1, 2), align_corners=False)
    colours, changes = picture.view(batch, 5, count, side, side).transpose(1, 2).split([3, 2], dim=2)

    distance = torch.maximum(lines.abs(), lines.abs()[:, None])
    figure = _decide(similarity[:, :, 3:])
    colours = _contrasts(colours, figure * shown * (distance < 0.5), (1 - figure) * shown)
    scale = (size[..., 0] * size[..., 1] / USUAL_SIDE**2).log()[..., None, None, None] / 2
    layout = [part.expand_as(shown) for part in (scale, 2 * distance - 1)]
    return torch.cat([similarity * shown, colours * shown, 2 * changes, shown, *layout], dim=2).permute(
        0, 1, 3, 4, 2
    )


def contrast_of(cues: Tensor) -> Tensor:
    """[B, n]: how much more a box's middle resembles itself than the ring around the box."""
    middle = slice(cues.shape[2] // 2 - 3, cues.shape[2] // 2 + 3)
    return (cues[:, :, middle, middle, 0] - cues[:, :, middle, middle, 1]).mean(dim=(2, 3))


def _similarity(cells: Tensor, boxes: Tensor) -> Tensor:
    """[B, n, 4, h, w]: each cell's similarity to a box's middle and to the ring around it, and two
    rounds of 2-means between figure and ground. Boxes are in cells.
    """
    rows, columns = cells.shape[1:3]
    cells = cells.flatten(1, 2)
    centre, size = centre_and_size(boxes)

    def window(reach: float, steepness: int) -> Tensor:
        falls = []
        for axis, count in enumerate((columns, rows)):
            offsets = torch.arange(count, device=boxes.device) + 0.5 - centre[..., axis, None]
            distance = offsets / (reach * size[..., axis, None].clamp(min=2))
            falls.append((-(distance.square() ** steepness).clamp(max=15)).exp())
        return (falls[1][..., None] * falls[0][..., None, :]).flatten(2)  # [B, n, h * w]

    def mean(weights: Tensor) -> Tensor:
        return weights @ cells / (weights.sum(dim=2, keepdim=True) + 1e-12)  # [B, n, D]

    def between(figure: Tensor, ground: Tensor, lead: Tensor) -> Tensor:
        """`lead`, the similarity to the figure less that to the ground, scaled to 1 and 0 at those two."""
        step = figure - ground
        return (lead - (step * ground).sum(dim=2, keepdim=True)) / (
            step.square().sum(dim=2, keepdim=True) + 0.02
        )

    within, around = window(0.5, 3), window(0.9, 3)
    middle, ring = mean(window(0.3, 1)), mean(around - around * within)
    like_middle, like_ring = (middle @ cells.mT).float(), (ring @ cells.mT).float()
    first = between(middle, ring, like_middle - like_ring)
    chosen = _decide(first)
    figure, ground = mean(chosen * within), mean(around - chosen * around)
    second = between(figure, ground, (figure - ground) @ cells.mT)
    return torch.stack([2 * like_middle, 2 * like_ring, first, second], dim=2).unflatten(3, (rows, columns))


def _decide(between: Tensor) -> Tensor:
    return (8 * between - 4).sigmoid()


def _contrasts(colours: Tensor, figure: Tensor, ground: Tensor) -> Tensor:
    """[B, n, 5, G, G]: colours less the figure's, and their distances from figure and ground."""

    def mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum(dim=(3, 4), keepdim=True) / (
            weights.sum(dim=(3, 4), keepdim=True) + 1e-3
        )

    off_figure, off_ground = colours - mean(colours, figure), colours - mean(colours, ground)
    squares = [off.square().sum(dim=2, keepdim=True) for off in (off_figure, off_ground)]
    spread = (mean(squares[0], figure) + mean(squares[1], ground)).sqrt() + 0.02
    return (torch.cat([off_figure, *(square.sqrt() for square in squares)], dim=2) / spread).tanh()
