"""DETR's training: queries are paired one to one with an image's boxes, and the rest learn background."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from aptdet_cli.detectors.box_ops import in_crowd
from aptdet_cli.detectors.interface import Target

CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2.0, 5.0, 2.0  # in the matching and in the losses alike


@torch.no_grad()
def hungarian_match(logits: Tensor, boxes: Tensor, target: Target, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The cheapest pairing, as the queries and the target's rows.

    `logits` is [N, classes], `boxes` [N, 4] x1 y1 x2 y2 in pixels, `scale` the image's w h w h.
    """
    logits = logits[:, target.labels]  # [N, n]
    as_object = sigmoid_focal_loss(logits, torch.ones_like(logits))
    as_background = sigmoid_focal_loss(logits, torch.zeros_like(logits))
    costs = (
        CLASS_WEIGHT * (as_object - as_background)
        + L1_WEIGHT * torch.cdist(_centre_and_size(boxes, scale), _centre_and_size(target.boxes, scale), p=1)
        - GIOU_WEIGHT * generalized_box_iou(boxes, target.boxes)
    )
    # SciPy raises on an overflow, which should reach the training loop as a loss that is not finite.
    queries, rows = linear_sum_assignment(costs.nan_to_num(0, 0, 0).cpu())
    return torch.as_tensor(queries, device=boxes.device), torch.as_tensor(rows, device=boxes.device)


def set_losses(
    logits: Tensor, boxes: Tensor, target: Target, scale: Tensor, queries: Tensor, rows: Tensor
) -> dict[str, Tensor]:
    """One image's weighted sums, for the arguments and the result of `hungarian_match`."""
    wanted = torch.zeros_like(logits)
    wanted[queries, target.labels[rows]] = 1
    counted = ~in_crowd(boxes.detach(), target.crowds)
    counted[queries] = True
    found, truth = boxes[queries], target.boxes[rows]
    distance = F.l1_loss(_centre_and_size(found, scale), _centre_and_size(truth, scale), reduction="sum")
    return {
        "class": CLASS_WEIGHT * (sigmoid_focal_loss(logits, wanted).sum(1) * counted).sum(),
        "l1": L1_WEIGHT * distance,
        "giou": GIOU_WEIGHT * generalized_box_iou_loss(found, truth, reduction="sum"),
    }


def _centre_and_size(boxes: Tensor, scale: Tensor) -> Tensor:
    return box_convert(boxes / scale, "xyxy", "cxcywh")
