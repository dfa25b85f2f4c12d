"""From many overlapping boxes, x1 y1 x2 y2, to one for each object. ONNX can express all of it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import nms

from aptdet_cli.detectors.box_ops import EPSILON, paired_iou

SAME_GUESS = 0.7  # the IoU from which two first boxes would end as one
NMS_ROUNDS = 3
FEWEST_PAIRS = 1600  # of a box and a class, that go into NMS


def box_voting(boxes: Tensor, scores: Tensor, spread: float) -> Tensor:
    """[B, K, 4]: each box averaged with those that nearly repeat it, the likelier ones counting more."""
    distances = 1 - paired_iou(boxes[:, :, None], boxes[:, None])
    votes = (scores[:, None] + EPSILON) * torch.exp(-distances.square() / spread)
    with torch.autocast(boxes.device.type, enabled=False):  # sixteen bits would move edges by pixels
        return votes @ boxes / votes.sum(dim=2, keepdim=True)


def cluster_nms(boxes: Tensor, count: int) -> Tensor:
    """[B, count] of boxes [B, K, 4] that come best first: what a few rounds of NMS keep, then the rest."""
    covers = (paired_iou(boxes[:, :, None], boxes[:, None]) > SAME_GUESS).float().triu(diagonal=1)
    kept = torch.ones_like(covers[:, :1])
    for _ in range(NMS_ROUNDS):  # a box that was dropped covers no other in the next round
        kept = (kept @ covers < 0.5).float()
    places = torch.arange(boxes.shape[1], device=boxes.device)
    return (kept[:, 0] * boxes.shape[1] - places).topk(torch.sym_min(count, boxes.shape[1])).indices


def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    limit: int,
    across_classes: bool,
    threshold: float,
    decay: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """One image's boxes [K, 4] and scores [K, classes] -> the rows, labels and scores that stay, best first.

    After plain NMS, `decay` gets each score and the IoU with the closest better box of its class. That is
    Matrix NMS without its compensation.
    """
    if across_classes:
        rows = torch.arange(len(boxes), device=boxes.device)
        labels, scores, groups = scores.argmax(dim=1), scores.sum(dim=1), torch.zeros_like(rows)
    else:
        classes, count = scores.shape[1], torch.sym_min(scores.numel(), max(FEWEST_PAIRS, 2 * limit))
        scores, pairs = scores.flatten().topk(count)
        rows, labels = pairs // classes, pairs % classes
        groups = labels
    # Groups are moved apart, as `batched_nms` does for few boxes. For many it loops, which ONNX cannot.
    kept = nms(boxes[rows] + groups[:, None] * (boxes.max() - boxes.min() + 1), scores, threshold)
    rows, labels, groups = rows[kept], labels[kept], groups[kept]
    ious = paired_iou(boxes[:, None], boxes).index_select(0, rows).index_select(1, rows)
    scores = decay(scores[kept], (ious * (groups[:, None] == groups)).triu(diagonal=1).amax(dim=0))
    best = scores.argsort(descending=True)[:limit]
    return rows[best], labels[best], scores[best]
