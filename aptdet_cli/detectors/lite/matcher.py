"""Which of the dense head's points learn which box: centre sampling with a soft choice of level."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from aptdet_cli.detectors.box_ops import pad_rows
from aptdet_cli.detectors.interface import Target
from aptdet_cli.detectors.lite.dense_head import BOX_STRIDES, Points

MOST_POINTS = 7  # for each box
LEVEL_COST = 0.1  # of being one level off. Being one box size off the centre costs 1
MOST_COST = 0.2


@dataclass
class PaddedTargets:
    """Each image's labels, padded to n rows, and always with one row of padding."""

    boxes: Tensor  # [B, n, 4]; padding is one pixel, at the origin
    labels: Tensor  # [B, n]
    weights: Tensor  # [B, n]; 0 for padding
    crowds: Tensor  # [B, m, 4]; padding has no area

    @classmethod
    def of(cls, targets: list[Target]) -> Self:
        boxes, labels, weights, crowds = (
            pad_rows([getattr(target, name) for target in targets])
            for name in ("boxes", "labels", "weights", "crowds")
        )
        boxes, labels, weights = pad(boxes, (0, 0, 0, 1)), pad(labels, (0, 1)), pad(weights, (0, 1))
        boxes[..., 2:] += (weights == 0)[..., None]
        return cls(boxes, labels, weights, crowds)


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
