"""What `lite` does with batches of boxes, x1 y1 x2 y2. All shapes are fixed, so nothing waits for a GPU."""

import torch
from torch import Tensor

from aptdet_cli.detectors.box_ops import EPSILON, paired_iou

SAME_GUESS = 0.7  # the IoU from which two first boxes would end as one
NMS_ROUNDS = 3


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, n, 4], as x y x y."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low + high] * 2, dim=2) / 2, torch.cat([high - low] * 2, dim=2)


def draw_rows(weights: Tensor, count: int, offsets: Tensor) -> Tensor:
    """Systematic resampling: [B, count] rows, as often as [B, n] weights ask. [B, 1] offsets are uniform."""
    totals = weights.float().cumsum(dim=1)
    marks = (torch.arange(count, device=weights.device) + offsets) / count * totals[:, -1:]
    return torch.searchsorted(totals, marks).clamp(max=weights.shape[1] - 1)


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


def highest_overlap(boxes: Tensor, groups: Tensor) -> Tensor:
    """[n] for boxes [n, 4] that come best first: the IoU with the closest better box of the same group."""
    return (paired_iou(boxes[:, None], boxes) * (groups[:, None] == groups)).triu(diagonal=1).amax(dim=0)
