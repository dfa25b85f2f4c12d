"""Small regions that follow colour edges, so that boxes end at objects and not at patch borders."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

SMOOTHING = 2  # passes of a 1-2-1 filter over the gradient; more gives fewer superpixels
SPACING, DIMPLE = 14, 0.002  # a faint grid of dimples splits flat areas, which features may tell apart
HALF_EDGE = 0.1  # the colour gradient at which an edge has strength 0.5
LEAST_CONTRAST, MOST_GAIN = 0.16, 5  # a dim image is stretched to this deviation of brightness


@dataclass(frozen=True)
class Superpixels:
    """S for each image. Those past an image's own count have no area and no neighbours."""

    labels: Tensor  # [B, H, W]: the superpixel of each pixel
    areas: Tensor  # [B, S] in pixels
    colours: Tensor  # [B, S, 3]
    colour_squares: Tensor  # [B, S]: the mean square length of its pixels' colours
    textures: Tensor  # [B, S]: their mean edge strength
    centres: Tensor  # [B, S, 2]: x and y, from -1 to 1
    extents: Tensor  # [B, S, 4]: -left, -top, right, bottom, so that the maximum gives a union's
    neighbours: Tensor  # [E, 2]: positions among all B * S
    # [E, 4]: their common boundary's length, and sums along it: of edge strength, of its logarithm, and of
    # the logarithm of the step between the two colours. A faint stretch pulls the last two far down.
    boundaries: Tensor

    def sample(self, maps: Tensor) -> Tensor:
        """[B, h, w, C] -> [B, S, C], interpolated at the centres."""
        values = functional.grid_sample(
            maps.permute(0, 3, 1, 2), self.centres[:, None], padding_mode="border", align_corners=False
        )
        return values[:, :, 0].mT


def opponent_colours(pixels: Tensor) -> Tensor:
    """[B, H, W, 3] uint8 -> [B, 3, H, W]: brightness, red against green, and yellow against blue."""
    red, green, blue = pixels.permute(3, 0, 1, 2).contiguous() / 255
    colours = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], dim=1)
    gain = (LEAST_CONTRAST / colours[:, :1].std(dim=(2, 3), correction=0, keepdim=True)).clamp(1, MOST_GAIN)
    return colours * ((8 * gain).round() / 8)  # in steps, so that a sum's rounding moves no boundary


def find_superpixels(colours: Tensor) -> Superpixels:
    """The watershed basins of the gradient of [B, 3, H, W] colours."""
    batch, _, height, width = colours.shape
    padded = functional.pad(colours, (1, 1, 1, 1), mode="replicate")
    down, across = (
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
        padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
    )
    gradient = (down.square() + across.square()).sum(dim=1).sqrt()
    strength = gradient / (gradient + HALF_EDGE)

    labels = _basins(gradient)
    count = int(labels.max()) + 1
    owners = labels + count * torch.arange(batch, device=labels.device)[:, None, None]

    def over_pixels(values: Tensor, reduction: str) -> Tensor:
        totals = torch.zeros(batch * count, device=labels.device)
        totals.scatter_reduce_(0, owners.flatten(), values.expand_as(owners).flatten(), reduction)
        return totals.view(batch, count)

    x = torch.arange(width, device=labels.device) + 0.5
    y = torch.arange(height, device=labels.device)[:, None] + 0.5
    areas = over_pixels(torch.ones_like(x), "sum")
    values = (
        *colours.unbind(1),
        colours.square().sum(dim=1),
        strength,
        2 * x / width - 1,
        2 * y / height - 1,
    )
    means = torch.stack([over_pixels(value, "sum") / areas.clamp(min=1) for value in values], dim=2)
    sides = ((width - x, width), (height - y, height), (x, 0), (y, 0))
    extents = torch.stack([over_pixels(reach, "amax") + 0.5 - offset for reach, offset in sides], dim=2)
    neighbours, boundaries = _touching(owners, strength, batch * count)
    mean_colours, squares, textures, centres = means[..., :3], means[..., 3], means[..., 4], means[..., 5:]
    first, second = mean_colours.flatten(0, 1)[neighbours.T]
    lengths, strengths = boundaries.unbind(1)
    cues = torch.stack([strengths / lengths + 0.03, (first - second).norm(dim=1) + 0.01], dim=1)
    boundaries = torch.cat([boundaries, lengths[:, None] * cues.log()], dim=1)
    return Superpixels(
        labels, areas, mean_colours, squares, textures, centres, extents, neighbours, boundaries
    )


def _basins(gradient: Tensor) -> Tensor:
    """Each pixel runs downhill, and those that end in one place get one label."""
    batch, height, width = gradient.shape
    relief = functional.pad(gradient, (SMOOTHING,) * 4, mode="replicate")
    for _ in range(2 * SMOOTHING):
        relief = relief[:, 1:] + relief[:, :-1]
        relief = relief[:, :, 1:] + relief[:, :, :-1]
    slope = (torch.arange(max(height, width), device=gradient.device) % SPACING - (SPACING / 2 - 0.4)).abs()
    relief = relief / 16**SMOOTHING + DIMPLE * (slope[:height, None] + slope[:width])
    downhill = functional.max_pool2d(-relief, 3, stride=1, padding=1, return_indices=True)[1].flatten(1)
    for step in range((height * width).bit_length()):  # each step doubles the distance run
        downhill, before = downhill.gather(1, downhill), downhill
        if step > 3 and step % 2 and torch.equal(downhill, before):
            break
    is_lowest = downhill == torch.arange(height * width, device=gradient.device)
    return (is_lowest.cumsum(dim=1) - 1).gather(1, downhill).view(batch, height, width)


def _touching(owners: Tensor, strength: Tensor, count: int) -> tuple[Tensor, Tensor]:
    def sides(values: Tensor) -> tuple[Tensor, Tensor]:
        """The two pixels of every vertical and horizontal pair."""
        first = torch.cat([values[:, 1:].flatten(), values[:, :, 1:].flatten()])
        return first, torch.cat([values[:, :-1].flatten(), values[:, :, :-1].flatten()])

    first, second = sides(owners)
    crossing = (first != second).nonzero()[:, 0]
    strengths = torch.maximum(*sides(strength))[crossing]
    boundaries = torch.stack([torch.ones_like(strengths), strengths], dim=1)
    first, second = first[crossing], second[crossing]
    return join_boundaries(pair_keys(first.minimum(second), first.maximum(second), count), boundaries, count)


def join_boundaries(keys: Tensor, boundaries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each pair of `count` regions once, in order, with the sum of its pieces of boundary."""
    pairs, pair_of_piece = keys.unique(return_inverse=True)
    sums = boundaries.new_zeros(len(pairs), boundaries.shape[1]).scatter_add_(
        0, pair_of_piece[:, None].expand_as(boundaries), boundaries
    )
    lower = pairs // count
    return torch.stack([lower, pairs.sub(lower, alpha=count)], dim=1), sums


def pair_keys(lower: Tensor, higher: Tensor, count: int) -> Tensor:
    return torch.add(higher, lower, alpha=count)
