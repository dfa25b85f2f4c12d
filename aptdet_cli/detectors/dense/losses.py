"""The losses of the points, on the whole padded batch."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from aptdet_cli.detectors.box_ops import giou_loss, in_any, paired_iou, take_rows
from aptdet_cli.detectors.dense.matcher import Matches
from aptdet_cli.detectors.dense.points import Points

POINTS_PER_BOX = 6  # about so many points learn each box; a constant keeps the loss equal on any ranks


def dense_losses(points: Points, matches: Matches, crowds: Tensor) -> dict[str, Tensor]:
    """Sums over boxes."""
    boxes = take_rows(points.boxes, matches.points)
    ious = matches.weights * paired_iou(boxes.detach(), matches.boxes)
    quality = torch.zeros_like(points.logits).scatter_reduce(1, matches.points, ious, "amax")
    counted = (quality > 0) | ~in_any(points.centres[None], crowds)
    return {
        "objectness": (quality_focal_loss(points.logits, quality) * counted).sum() / POINTS_PER_BOX,
        "box": (giou_loss(boxes, matches.boxes) * matches.shares).sum(),
    }


def quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Generalized Focal Loss's: learn the IoU that each point's box reaches, with easy points turned down."""
    errors = binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return errors * (logits.sigmoid() - quality).square()
