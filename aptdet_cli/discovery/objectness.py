"""How much a region looks like a whole object: a product of plain cues, none of them learned."""

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.discovery.forest import Forest
from aptdet_cli.discovery.superpixels import Superpixels

SMALLEST_AREA = 60  # pixels
RING_PIXELS, RING_SHARE = 14, 0.1  # how far a region's surroundings reach past its box


def traits_of(superpixels: Superpixels, features: Tensor) -> Tensor:
    """[B, S, 4 + D]: what `objectness` needs the mean of in every region."""
    colours = superpixels.colours
    return torch.cat([colours.square().sum(dim=2, keepdim=True), colours, features], dim=2)


def objectness(forest: Forest, view: Tensor, height: int, width: int) -> Tensor:
    """[R] merits from 0 up. `view` [B, h, w, D] is the map whose samples went into the traits."""
    colour_squares, colours, features = forest.means.split([1, 3, view.shape[3]], dim=1)
    length, strength = forest.boundaries.unbind(1)
    left, top, right, bottom = forest.boxes.unbind(1)
    contrast = (features - _surroundings(forest, features, view, height, width)).square().sum(dim=1)
    edge = (strength / length).clamp(min=0)
    variety = colour_squares[:, 0] - colours.square().sum(dim=1) + 0.003
    size = forest.areas / (height * width)
    sides_cut = (left == 0).int() + (top == 0) + (right == width) + (bottom == height)
    merits = contrast * edge**1.5 * (variety * size) ** 0.3 * 0.8**sides_cut
    return merits * (forest.areas >= SMALLEST_AREA)


def _surroundings(forest: Forest, features: Tensor, view: Tensor, height: int, width: int) -> Tensor:
    """[R, D]: the mean features of what lies in and around each region's box, but is not the region."""
    rows, columns = view.shape[1:3]
    starts, ends = forest.boxes.chunk(2, dim=1)
    margin = RING_PIXELS + RING_SHARE * (ends - starts).prod(dim=1, keepdim=True).sqrt()
    cell = view.new_tensor([width / columns, height / rows])
    left, top = ((starts - margin) / cell).round().clamp(min=0).long().unbind(1)
    right, bottom = (
        ((ends + margin) / cell).round().minimum(view.new_tensor([columns, rows])).long().unbind(1)
    )
    sums = functional.pad(view.cumsum(dim=1).cumsum(dim=2), (0, 0, 1, 0, 1, 0)).flatten(0, 2)
    first_row = forest.images * (rows + 1)

    def up_to(y: Tensor, x: Tensor) -> Tensor:
        return sums.index_select(0, (first_row + y) * (columns + 1) + x)

    total = up_to(bottom, right) - up_to(bottom, left) - up_to(top, right) + up_to(top, left)
    own = (forest.areas / cell.prod())[:, None]  # in cells
    cells = ((right - left) * (bottom - top))[:, None]
    return (total - own * features) / (cells - own).clamp(min=1)
