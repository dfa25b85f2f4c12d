"""Which of the dense head's points learn which box: centre sampling with a soft choice of level."""

import torch
from torch import Tensor

from aptdet_cli.detectors.lite.dense_head import BOX_STRIDES, Points
from aptdet_cli.detectors.padded import PaddedTargets

MOST_POINTS = 7  # for each box
LEVEL_COST = 0.1  # of being one level off. Being one box size off the centre costs 1
MOST_COST = 0.2


def match_points(points: Points, targets: PaddedTargets) -> tuple[Tensor, Tensor]:
    """Each box's nearest points [B, n, MOST_POINTS], in centre and in scale, and which of them it gets.

    A point that two boxes want goes to the one that it suits better.
    """
    low, high = targets.boxes[..., None, :2], targets.boxes[..., None, 2:]  # [B, n, 1, 2]
    size, centre = high - low, (high + low) / 2
    suited = (size.prod(dim=3).sqrt() / BOX_STRIDES).clamp(points.strides[0], points.strides[-1])
    cost = LEVEL_COST * (points.strides.log2() - suited.log2()).square_()  # [B, n, P]
    for axis in (0, 1):
        cost += ((points.centres[:, axis] - centre[..., axis]) / size[..., axis]).square_()
    cost, nearest = cost.topk(min(MOST_POINTS, cost.shape[2]), largest=False)
    wanted = ((cost < MOST_COST) | (cost == cost[..., :1])) & (targets.weights > 0)[..., None]
    cost = cost.where(wanted, torch.inf).flatten(1)
    lowest = torch.full_like(points.logits, torch.inf).scatter_reduce(1, nearest.flatten(1), cost, "amin")
    return nearest, wanted & (cost == lowest.gather(1, nearest.flatten(1))).view_as(wanted)
