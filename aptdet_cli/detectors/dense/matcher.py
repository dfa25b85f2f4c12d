"""Which points learn which box: centre sampling with a soft choice of level."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aptdet_cli.detectors.box_ops import take_rows
from aptdet_cli.detectors.dense.points import BOX_STRIDES, Points
from aptdet_cli.detectors.padded import PaddedTargets

MOST_POINTS = 7  # for each box
LEVEL_COST = 0.1  # of being one level off. Being one box size off the centre costs 1
MOST_COST = 0.2


@dataclass
class Matches:
    """M pairs of a point and a label: MOST_POINTS for each label, of which those with no weight are void."""

    points: Tensor  # [B, M] positions among the points
    boxes: Tensor  # [B, M, 4] the labels'
    labels: Tensor  # [B, M]
    weights: Tensor  # [B, M] the labels'
    shares: Tensor  # [B, M] each label's weight, divided among its points


def match_points(points: Points, targets: PaddedTargets) -> Matches:
    """Each box gets its nearest points, in centre and in scale.

    A point that two boxes want goes to the one that it suits better.
    """
    low, high = targets.boxes[..., None, :2], targets.boxes[..., None, 2:]  # [B, n, 1, 2]
    high = high + (targets.weights == 0)[..., None, None]  # padding has no size to divide by
    size, centre = high - low, (high + low) / 2
    suited = (size.prod(dim=3).sqrt() / BOX_STRIDES).clamp(points.strides[0], points.strides[-1])
    cost = LEVEL_COST * (points.strides.log2() - suited.log2()).square_()  # [B, n, P]
    for axis in (0, 1):
        cost += ((points.centres[:, axis] - centre[..., axis]) / size[..., axis]).square_()
    cost, nearest = cost.topk(min(MOST_POINTS, cost.shape[2]), largest=False)
    wanted = ((cost < MOST_COST) | (cost == cost[..., :1])) & (targets.weights > 0)[..., None]
    cost = cost.where(wanted, torch.inf).flatten(1)
    lowest = torch.full_like(points.logits, torch.inf).scatter_reduce(1, nearest.flatten(1), cost, "amin")
    matched = wanted & (cost == lowest.gather(1, nearest.flatten(1))).view_as(wanted)  # [B, n, MOST_POINTS]
    weights = matched * targets.weights[..., None]
    shares = weights / matched.sum(dim=2, keepdim=True).clamp(min=1)
    owners = torch.arange(nearest.shape[1], device=nearest.device)[:, None].expand_as(nearest).flatten(1)
    boxes, labels = take_rows(targets.boxes, owners), targets.labels.gather(1, owners)
    return Matches(nearest.flatten(1), boxes, labels, weights.flatten(1), shares.flatten(1))
