"""What `lite` does with batches of boxes, x1 y1 x2 y2. Unlike NMS, these operations can be exported."""

import torch
from torch import Tensor

VOTING_SPREAD = 0.05  # a box with an IoU of 0.8 has about half a vote
SAME_GUESS = 0.7  # the IoU from which two first boxes would end as one
NMS_ROUNDS = 3


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, n, 4], as x y x y."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low + high] * 2, dim=2) / 2, torch.cat([high - low] * 2, dim=2)


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high[..., 0] - low[..., 0]).clamp(min=0) * (high[..., 1] - low[..., 1]).clamp(min=0)

    shared = area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
    return shared / (area(*first.chunk(2, dim=-1)) + area(*second.chunk(2, dim=-1)) - shared)


def shift(boxes: Tensor, shares: Tensor) -> Tensor:
    """Move each edge by a share of the box's size, never so far that the box turns inside out."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes + 0.45 * torch.tanh(shares / 0.45) * torch.cat([size, size], dim=-1)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))


def vote(boxes: Tensor, logits: Tensor) -> Tensor:
    """[B, K, 4]: each box averaged with those that nearly repeat it, the likelier ones counting more."""
    distances = 1 - paired_iou(boxes[:, :, None], boxes[:, None])
    votes = (logits.sigmoid()[:, None] + 1e-9) * torch.exp(-distances.square() / VOTING_SPREAD)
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


def matrix_nms_decay(boxes: Tensor) -> Tensor:
    """[n] for boxes [n, 4] that come best first: 0 where one repeats a better box, 1 where it is apart."""
    return 1 - paired_iou(boxes[:, None], boxes).triu(diagonal=1).amax(dim=0).square()


def noise(seed: int, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def draw_rows(weights: Tensor, count: int, seed: int) -> Tensor:
    """[count] rows, evenly spread and each as often as its weight asks; none if there are no rows."""
    if len(weights) == 0:
        return weights.long()
    totals = weights.float().cumsum(dim=0)
    marks = (torch.arange(count) + noise(seed, 1)).to(totals) / count * totals[-1]
    return torch.searchsorted(totals, marks).clamp(max=len(weights) - 1)
