"""How much a region looks like a whole object: a product of plain cues, each raised to a power.

The cues follow Alexe, Deselaers and Ferrari's objectness, on self-supervised features as well as pixels.
"""

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.discovery.forest import Forest
from aptdet_cli.discovery.superpixels import Superpixels

SMALLEST_AREA, USUAL_AREA, LARGEST_AREA = 40, 665, 300_000  # pixels
# A cue's power at the usual area, and what each e-fold of area adds to it. Small things are told by their
# outline and by plain surroundings, and large ones by their features.
POWERS = {
    "area": (1.55, -0.12),
    "colour step": (1.78, -0.28),
    "edge": (1.78, -0.42),
    "enclosure": (0.21, -0.03),
    "contrast": (0.62, 0.12),
    "rarity": (1.54, 1.66),
    "local rarity": (1.07, -0.21),
    "colour clutter": (-0.56, 0.21),
    "feature clutter": (-0.43, 0.23),
    "sides cut": (-0.39, -0.04),
    "elongation": (-0.35, 0.0),
}
# How far a region's surroundings reach past its box: pixels, and a share of its side.
COLOUR_RING, FEATURE_RING = (10, 0.3), (14, 0.1)
COLOUR_CELL = 4  # pixels
NEIGHBOURHOOD = 7  # cells


def traits_of(superpixels: Superpixels, features: Tensor, view: Tensor) -> Tensor:
    """[B, S, M]: what `log_objectness` needs the mean of in every region, ending with `view`'s channels.

    `features` [B, h, w, C] is the encoder's last map, and `view` [B, h, w, D] its principal components,
    which lose most of what sets a small thing apart.
    """
    cells = functional.normalize(features, dim=3)
    rarity = torch.linalg.vector_norm(cells - cells.mean(dim=(1, 2), keepdim=True), dim=3)
    nearby = cells.permute(0, 3, 1, 2)
    for kernel in ((NEIGHBOURHOOD, 1), (1, NEIGHBOURHOOD)):
        nearby = functional.avg_pool2d(nearby, kernel, 1, (kernel[0] // 2, kernel[1] // 2))
    similarity = (cells * functional.normalize(nearby.permute(0, 2, 3, 1), dim=3)).sum(dim=3)
    rarities = torch.stack([rarity + 1e-6, 1.02 - similarity], dim=3).log()
    colours = [superpixels.colour_squares[..., None], superpixels.colours]
    return torch.cat([*colours, superpixels.sample(torch.cat([rarities, _with_square(view)], dim=3))], dim=2)


def log_objectness(forest: Forest, colours: Tensor, view: Tensor) -> Tensor:
    """[R], and minus infinity for specks and for regions with no outline. `colours` is [B, 3, H, W]."""
    height, width = colours.shape[2:]
    own_colours, rarities, own_features = forest.means.split([4, 2, 1 + view.shape[3]], dim=1)
    colour_map = functional.avg_pool2d(_with_square(colours, 1), COLOUR_CELL, ceil_mode=True)
    ring_colours = _surroundings(
        forest, own_colours, colour_map.permute(0, 2, 3, 1), COLOUR_RING, width, height
    )
    ring_features = _surroundings(forest, own_features, _with_square(view), FEATURE_RING, width, height)
    length, strength, log_strength, log_step = forest.boundaries.unbind(1)
    left, top, right, bottom = forest.boxes.unbind(1)
    size = (forest.areas.clamp(max=LARGEST_AREA) / USUAL_AREA).log()
    log_cues = {
        "area": size,
        "colour step": log_step / length,
        "edge": log_strength / length,
        "enclosure": (forest.shared_lengths / length).log(),
        "contrast": ((own_features - ring_features)[:, 1:].square().sum(dim=1) + 0.02).log(),
        "rarity": rarities[:, 0],
        "local rarity": rarities[:, 1],
        "colour clutter": (_variance(ring_colours) + 0.001).log(),
        "feature clutter": (_variance(ring_features) + 0.05).log(),
        "sides cut": (left == 0).int() + (top == 0) + (right == width) + (bottom == height),
        "elongation": ((right - left) / (bottom - top)).log().abs(),
    }
    total = torch.zeros_like(size)
    for name, (power, growth) in POWERS.items():
        total += log_cues[name] * (power + growth * size)
    return total.masked_fill((forest.areas < SMALLEST_AREA) | (strength <= 0), -torch.inf)


def _with_square(vectors: Tensor, dim: int = -1) -> Tensor:
    """Their square length, then the vectors: the mean of these gives the variance too."""
    return torch.cat([vectors.square().sum(dim=dim, keepdim=True), vectors], dim=dim)


def _variance(moments: Tensor) -> Tensor:
    return (moments[:, 0] - moments[:, 1:].square().sum(dim=1)).clamp(min=0)


def _surroundings(
    forest: Forest, own: Tensor, maps: Tensor, ring: tuple[float, float], width: int, height: int
) -> Tensor:
    """[R, D]: the mean of [B, h, w, D] `maps` in and around each region's box, less the region's `own`."""
    rows, columns = maps.shape[1:3]
    cell_width, cell_height = width / columns, height / rows
    left, top, right, bottom = forest.boxes.unbind(1)
    margin = ring[0] + ring[1] * ((right - left) * (bottom - top)).sqrt()
    left, right = ((x / cell_width).round().clamp(0, columns).long() for x in (left - margin, right + margin))
    top, bottom = ((y / cell_height).round().clamp(0, rows).long() for y in (top - margin, bottom + margin))
    integral = functional.pad(maps.cumsum(dim=1).cumsum(dim=2), (0, 0, 1, 0, 1, 0)).flatten(0, 2)
    first_row = forest.images * (rows + 1)

    def up_to(y: Tensor, x: Tensor) -> Tensor:
        return integral.index_select(0, (first_row + y) * (columns + 1) + x)

    total = up_to(bottom, right).sub_(up_to(bottom, left)).sub_(up_to(top, right)).add_(up_to(top, left))
    own_cells = (forest.areas / (cell_width * cell_height))[:, None]
    cells = ((right - left) * (bottom - top))[:, None]
    return total.sub_(own_cells * own).div_((cells - own_cells).clamp(min=1))
