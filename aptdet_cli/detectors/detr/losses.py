"""DETR's set losses, as weighted sums over all sets and images. Shapes are those of `hungarian_match`."""

import torch
from torch import Tensor
from torchvision.ops import box_iou, generalized_box_iou, sigmoid_focal_loss

from aptdet_cli.detectors.box_ops import in_crowd, pad_rows
from aptdet_cli.detectors.detr.matcher import CLASS_WEIGHT, GIOU_WEIGHT, L1_WEIGHT, Matches, l1_distance
from aptdet_cli.detectors.interface import Target


def focal_class_loss(logits: Tensor, boxes: Tensor, targets: list[Target], matches: Matches) -> Tensor:
    """Matched queries learn their class, and the rest learn background, unless they lie in a crowd."""
    ones = logits.new_ones(len(matches.labels))
    wanted = torch.zeros_like(logits).index_put_((*matches.queries, matches.labels), ones)
    counted = outside_crowds(boxes, targets).index_put_(matches.queries, ones.bool())
    return CLASS_WEIGHT * (sigmoid_focal_loss(logits, wanted).sum(3) * counted).sum()


def box_losses(boxes: Tensor, scales: Tensor, matches: Matches) -> dict[str, Tensor]:
    found = boxes[matches.queries]
    # Not torchvision's GIoU loss, whose boolean indexing waits for the device.
    gious = generalized_box_iou(found[:, None], matches.boxes[:, None])
    distances = l1_distance(found, matches.boxes, scales[matches.rows[0]])
    return {"l1": L1_WEIGHT * distances.sum(), "giou": GIOU_WEIGHT * (1 - gious).sum()}


def matched_ious(boxes: Tensor, matches: Matches) -> Tensor:
    return box_iou(boxes[matches.queries][:, None], matches.boxes[:, None]).flatten()


def outside_crowds(boxes: Tensor, targets: list[Target]) -> Tensor:
    return ~in_crowd(boxes.detach(), pad_rows([target.crowds for target in targets]))
