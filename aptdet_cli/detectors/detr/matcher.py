"""DETR's Hungarian matcher: queries are paired one to one with each image's boxes.

One call matches S sets of Q queries (decoder layers, or groups) in B images, and waits for the device once.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

from aptdet_cli.detectors.box_ops import pad_rows
from aptdet_cli.detectors.interface import Target

CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2.0, 5.0, 2.0  # in the matching costs and in the losses alike


@dataclass
class Matches:
    """M pairs of a query and a true box."""

    queries: tuple[Tensor, Tensor, Tensor]  # set, image and query: an index into [S, B, Q, ...]
    rows: tuple[Tensor, Tensor]  # image and row: an index into `pad_rows` of the targets
    boxes: Tensor  # [M, 4] the true ones
    labels: Tensor  # [M]


@torch.no_grad()
def hungarian_match(logits: Tensor, boxes: Tensor, targets: list[Target], scales: Tensor) -> Matches:
    """The cheapest pairing in each set and image.

    `logits` is [S, B, Q, classes], `boxes` [S, B, Q, 4] x1 y1 x2 y2 in pixels, `scales` [B, 4] w h w h.
    """
    truth = pad_rows([target.boxes for target in targets])  # [B, n, 4]
    labels = pad_rows([target.labels for target in targets])
    logits = logits.gather(3, labels[:, None].expand(*logits.shape[:3], -1))  # [S, B, Q, n], as are the costs
    as_object = sigmoid_focal_loss(logits, torch.ones_like(logits))
    as_background = sigmoid_focal_loss(logits, torch.zeros_like(logits))
    distances = l1_distance(boxes[..., None, :], truth[:, None], scales[:, None, None])
    costs = CLASS_WEIGHT * (as_object - as_background) + L1_WEIGHT * distances
    costs -= GIOU_WEIGHT * generalized_box_iou(boxes, truth)
    # SciPy raises on an overflow, which should reach the training loop as a loss that is not finite.
    on_host, pairs = costs.nan_to_num(0, 0, 0).cpu().numpy(), []
    for one, image in np.ndindex(on_host.shape[:2]):
        paired = linear_sum_assignment(on_host[one, image, :, : len(targets[image].boxes)])
        pairs.append(np.broadcast_arrays(one, image, *paired))
    sets, images, queries, rows = torch.from_numpy(np.hstack(pairs)).to(boxes.device, non_blocking=True)
    return Matches((sets, images, queries), (images, rows), truth[images, rows], labels[images, rows])


def l1_distance(boxes: Tensor, others: Tensor, scales: Tensor) -> Tensor:
    """Of centres and sizes, as shares of the image. The three [..., 4] tensors broadcast."""
    return box_convert((boxes - others) / scales, "xyxy", "cxcywh").abs().sum(-1)
