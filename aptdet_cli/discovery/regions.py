"""What every method takes and gives, and the choice of a few boxes among many candidates."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

SHORTLIST = 1500  # candidates of an image that are compared with each other
SAME_BOX = 0.75  # IoU from which two boxes are one


@dataclass(frozen=True)
class FeatureBatch:
    """B images of one shape."""

    pixels: Tensor  # [B, H, W, 3] uint8
    maps: list[Tensor]  # [B, h, w, C] float32, with the encoder's last layer last


@dataclass(frozen=True)
class Regions:
    """K places for each image, best first."""

    boxes: Tensor  # [B, K, 4]: left, top, right, bottom, in pixels of the batch
    scores: Tensor  # [B, K]: up to 1, and 0 in unused places
    descriptors: Tensor  # [B, K, C]
    # Masks, as a [B, h, w] grid of labels and [B, K, labels] booleans: which of them a region holds.
    masks: tuple[Tensor, Tensor] | None


def pool_descriptors(weights: Tensor, features: Tensor) -> Tensor:
    """[B, K, S] weights of [B, S, C] features -> [B, K, C] of unit length."""
    lengths = features.square().sum(dim=2).sqrt().clamp(min=1e-12)  # `norm` is slow across strides
    return functional.normalize(weights / lengths[:, None] @ features, dim=2)


def shortlist(images: Tensor, scores: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """The [B, SHORTLIST] positions of each image's best candidates, and their scores: 0 past the last."""
    order = ((images << 32) - scores.view(torch.int32)).argsort(stable=True)  # floats sort as their bits do
    starts = torch.searchsorted(images[order], torch.arange(batch_size + 1, device=images.device))
    longest = min(SHORTLIST, int(starts.diff().max()))
    places = starts[:-1, None] + torch.arange(longest, device=images.device)
    positions = order[places.clamp(max=len(order) - 1)]
    return positions, scores[positions] * (places < starts[1:, None])


def overlaps_of(boxes: Tensor) -> Tensor:
    """[B, N, 4] -> [B, N, N] IoU. Importing torchvision for it would double the time to start."""
    left, top, right, bottom = boxes.permute(2, 0, 1).contiguous()[..., None]
    width = torch.minimum(right, right.mT).sub_(torch.maximum(left, left.mT)).clamp_(min=0)
    common = torch.minimum(bottom, bottom.mT).sub_(torch.maximum(top, top.mT)).clamp_(min=0).mul_(width)
    areas = (right - left) * (bottom - top)
    return common.div_((areas + areas.mT).sub_(common))


def agreement(overlaps: Tensor, voters: Tensor, scores: Tensor, voter_count: int) -> Tensor:
    """[B, N] from 0 to 1: how closely the clusterings, numbered in `voters` [B, N], repeat each box."""
    columns = voters.masked_fill(scores == 0, voter_count)[:, None].expand_as(overlaps)
    closest = overlaps.new_zeros(*voters.shape, voter_count + 1).scatter_reduce_(2, columns, overlaps, "amax")
    return closest[..., :voter_count].square().square().mean(dim=2)


def soft_nms(scores: Tensor, overlaps: Tensor, count: int, crowding: float) -> tuple[Tensor, Tensor]:
    """Gaussian soft non-maximum suppression: [B, count] positions, best first, and their lowered scores.

    `crowding` is 1 / sigma: how much a chosen box lowers those that it overlaps. A smaller count gives the
    start of what a larger one gives.
    """
    images = torch.arange(len(scores), device=scores.device)
    decays = None
    if scores.is_cuda:  # all rows at once: there, launches cost more than arithmetic
        decays = _decays(overlaps, crowding)
    positions, kept = [], []
    for _ in range(min(count, scores.shape[1])):
        score, position = scores.max(dim=1)
        positions.append(position)
        kept.append(score)
        scores = scores * (
            _decays(overlaps[images, position], crowding) if decays is None else decays[images, position]
        )
    return torch.stack(positions, dim=1), torch.stack(kept, dim=1)


def _decays(overlaps: Tensor, crowding: float) -> Tensor:
    return overlaps.square().mul_(-crowding).exp_().mul_(overlaps < SAME_BOX)


def widened(boxes: Tensor, margins: Tensor | float) -> Tensor:
    return torch.cat([boxes[..., :2] - margins, boxes[..., 2:] + margins], dim=-1)


def no_regions(batch: FeatureBatch) -> Regions:
    empty = torch.zeros(len(batch.pixels), 0, batch.maps[-1].shape[-1])
    return Regions(torch.zeros(len(empty), 0, 4), empty.sum(dim=2), empty, None)
