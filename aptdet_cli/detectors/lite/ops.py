"""What `lite` does with batches of boxes, x1 y1 x2 y2. All shapes are fixed, so nothing waits for a GPU."""

import torch
from torch import Tensor

MOST_SHIFT = 0.45  # of a box's size. At 0.5, two edges could cross
SAME_GUESS = 0.7  # the IoU from which two first boxes would end as one
NMS_ROUNDS = 3
EPSILON = 1e-9  # padding boxes have no area


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, n, 4], as x y x y."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low + high] * 2, dim=2) / 2, torch.cat([high - low] * 2, dim=2)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., 4] and [..., 4], which broadcast -> [...]."""
    shared, union = _intersection_and_union(first, second)
    return shared / union


def giou_loss(first: Tensor, second: Tensor) -> Tensor:
    """As torchvision's `generalized_box_iou_loss`, whose boolean indexing waits for the device."""
    shared, union = _intersection_and_union(first, second)
    hull = _area(first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:]))
    return 2 - shared / union - union / (hull + EPSILON)


def _intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    shared = _area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
    areas = _area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:])
    return shared, areas - shared + EPSILON


def _area(low: Tensor, high: Tensor) -> Tensor:
    return (high[..., 0] - low[..., 0]).clamp(min=0) * (high[..., 1] - low[..., 1]).clamp(min=0)


def in_any(points: Tensor, boxes: Tensor) -> Tensor:
    """[B, P] whether each of [B or 1, P, 2] points lies in one of [B, n, 4] boxes."""
    x, y = points[:, None].unbind(dim=3)
    left, top, right, bottom = boxes[..., None].unbind(dim=2)
    return ((x > left) & (x < right) & (y > top) & (y < bottom)).any(dim=1)


def shift(boxes: Tensor, shares: Tensor) -> Tensor:
    """Move each edge by a share of the box's size, never so far that the box turns inside out."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes + MOST_SHIFT * torch.tanh(shares / MOST_SHIFT) * torch.cat([size, size], dim=-1)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """[B, N, D] and [B, n] -> [B, n, D]."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))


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
