"""How much a region looks like a whole object: a product of plain cues, each raised to a power.

The cues follow Alexe, Deselaers and Ferrari's objectness, on self-supervised features as well as pixels.
"""

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.discovery.forest import Forest
from aptdet_cli.discovery.superpixels import Superpixels

SMALLEST_AREA, USUAL_AREA, LARGEST_AREA = 16, 665, 300_000  # pixels
# A cue's power at the usual area, and what each e-fold of area adds to it. Small things are told by their
# outline and by plain surroundings, and large ones by their features.
POWERS = {
    "area": (1.95, -0.05),
    "edge": (3.5, -0.64),
    "colour step": (1.8, -0.31),
    "clutter": (-0.85, 0.24),
    "enclosure": (0.55, -0.05),
    "contrast": (0.85, 0.14),
    "rarity": (2.6, 1.75),
    "variety": (0.25, 0.02),
    "fill": (1.8, -0.18),
    "sides cut": (-0.85, -0.11),
}
# How far a region's surroundings reach past its box: pixels, and a share of its side.
COLOUR_RING, FEATURE_RING = (3, 0.1), (14, 0.1)


def traits_of(superpixels: Superpixels, features: Tensor, view: Tensor) -> Tensor:
    """[B, S, 5 + D]: what `log_objectness` needs the mean of in every region, ending with `view`.

    `features` [B, h, w, C] is the encoder's last map, and `view` [B, h, w, D] its principal components,
    which lose most of what sets a small thing apart.
    """
    cells = functional.normalize(features, dim=3)
    rarity = (cells - cells.mean(dim=(1, 2), keepdim=True)).norm(dim=3, keepdim=True)
    samples = superpixels.sample(torch.cat([(rarity + 1e-6).log(), view], dim=3))
    return torch.cat([superpixels.colour_squares[..., None], superpixels.colours, samples], dim=2)


def log_objectness(forest: Forest, colours: Tensor, view: Tensor) -> Tensor:
    """[R], and minus infinity for specks and for regions with no outline. `colours` is [B, 3, H, W]."""
    height, width = colours.shape[2:]
    own_moments, rarity, own_features = forest.means.split([4, 1, view.shape[3]], dim=1)
    moments = torch.cat([colours.square().sum(dim=1, keepdim=True), colours], dim=1).permute(0, 2, 3, 1)
    ring_moments = _surroundings(forest, own_moments, moments, COLOUR_RING, width, height)
    ring_variance = ring_moments[:, 0] - ring_moments[:, 1:].square().sum(dim=1)
    ring_features = _surroundings(forest, own_features, view, FEATURE_RING, width, height)
    length, strength, log_strength, log_step = forest.boundaries.unbind(1)
    left, top, right, bottom = forest.boxes.unbind(1)
    size = log_size(forest.areas)
    log_cues = {
        "area": size,
        "edge": log_strength / length,
        "colour step": log_step / length,
        "clutter": (ring_variance.clamp(min=0) + 0.001).log(),
        "enclosure": (forest.shared_lengths / length).log(),
        "contrast": (ring_features.sub_(own_features).square_().sum(dim=1) + 0.02).log(),
        "rarity": rarity[:, 0],
        "variety": (forest.costs / forest.areas**0.75 + 0.001).log(),
        "fill": forest.fills.log(),
        "sides cut": (left == 0).int() + (top == 0) + (right == width) + (bottom == height),
    }
    powers = torch.tensor(list(POWERS.values())).to(size.device, non_blocking=True)
    usual, growth = (powers[..., None] * torch.stack([log_cues[name] for name in POWERS])[:, None]).sum(dim=0)
    total = usual.addcmul_(growth, size)
    return total.masked_fill((forest.areas < SMALLEST_AREA) | (strength <= 0), -torch.inf)


def log_size(areas: Tensor) -> Tensor:
    return (areas.clamp(max=LARGEST_AREA) / USUAL_AREA).log()


def _surroundings(
    forest: Forest, own: Tensor, maps: Tensor, ring: tuple[float, float], width: int, height: int
) -> Tensor:
    """[R, D]: the mean of [B, h, w, D] `maps` in and around each region's box, less the region's `own`."""
    rows, columns = maps.shape[1:3]
    cell_width, cell_height = width / columns, height / rows
    boxes = forest.boxes.T.contiguous()
    margins = ring[0] + ring[1] * ((boxes[2] - boxes[0]) * (boxes[3] - boxes[1])).sqrt()
    boxes = torch.cat([boxes[:2] - margins, boxes[2:] + margins])
    x = (boxes[0::2] / cell_width).round_().clamp_(0, columns).long()
    y = (boxes[1::2] / cell_height).round_().clamp_(0, rows).long()
    integral = functional.pad(maps, (0, 0, 1, 0, 1, 0)).cumsum_(dim=1).cumsum_(dim=2).flatten(0, 2)
    corners = torch.add(x, y.add(forest.images, alpha=rows + 1)[:, None], alpha=columns + 1)  # [y, x, R]
    total = integral.index_select(0, corners[1, 1])
    for corner, sign in ((corners[1, 0], -1), (corners[0, 1], -1), (corners[0, 0], 1)):
        total.add_(integral.index_select(0, corner), alpha=sign)
    own_cells = (forest.areas / (cell_width * cell_height))[:, None]
    cells = ((x[1] - x[0]) * (y[1] - y[0]))[:, None]
    return total.addcmul_(own_cells, own, value=-1).div_((cells - own_cells).clamp(min=1))
