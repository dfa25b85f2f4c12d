"""What several detectors do with boxes. All are [n, 4] x1 y1 x2 y2."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image, remove_small_boxes

from aptdet_cli.detectors.interface import Batch, Detections

NMS_CANDIDATES = 3000  # of the millions of box and class pairs that 2048 classes make


def pad_rows(parts: list[Tensor]) -> Tensor:
    """Each image's [n, ...] -> [B, most n, ...], padded with zeros, in as few launches whatever B is."""
    counts, first = torch.tensor([[len(part)] for part in parts]), parts[0]
    places = torch.arange(max(map(len, parts)))
    rows = torch.where(places < counts, counts.cumsum(0) - counts + places, -1)
    return torch.cat([*parts, first.new_zeros(1, *first.shape[1:])])[rows.to(first.device, non_blocking=True)]


def image_scales(batch: Batch) -> Tensor:
    """[B, 4] each image's width, height, width and height."""
    return torch.tensor(batch.sizes).flip(1).repeat(1, 2).float().to(batch.pixels.device, non_blocking=True)


def in_crowd(boxes: Tensor, crowds: Tensor) -> Tensor:
    """[..., n] whether one crowd covers most of each box, so that COCO does not count it as a mistake."""
    starts = torch.maximum(boxes[..., None, :2], crowds[..., None, :, :2])
    ends = torch.minimum(boxes[..., None, 2:], crowds[..., None, :, 2:])
    return ((ends - starts).clamp(min=0).prod(-1) >= box_area(boxes)[..., None] / 2).any(-1)


def has_mask(masks: Tensor | None, rows: Tensor) -> Tensor:
    """[n] whether each of these rows of a target has a mask."""
    return torch.zeros_like(rows, dtype=torch.bool) if masks is None else masks.flatten(1).any(1)[rows]


def crop_masks(masks: Tensor | None, rows: Tensor, boxes: Tensor, side: int) -> Tensor:
    """[n, side, side] float: each of these rows of `masks`, sampled over its box."""
    if masks is None:
        return boxes.new_zeros(len(rows), side, side)
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side
    points = boxes[:, :2, None] + (boxes[:, 2:] - boxes[:, :2])[:, :, None] * steps  # [n, 2, side]
    x = points[:, 0].long().clamp(0, masks.shape[2] - 1)
    y = points[:, 1].long().clamp(0, masks.shape[1] - 1)
    return masks[rows[:, None, None], y[:, :, None], x[:, None, :]].float()


def best_detections(
    boxes: Tensor,
    scores: Tensor,
    size: tuple[int, int],
    limit: int,
    across_classes: bool,
    nms_iou: float | None,
) -> tuple[Detections, Tensor]:
    """An image's best detections from boxes and their [n, classes] scores, and the row that gave each."""
    boxes = clip_boxes_to_image(boxes, size)
    rows = remove_small_boxes(boxes, 0.01)
    candidates = limit if nms_iou is None else max(limit, NMS_CANDIDATES)
    best, best_labels = scores.max(1)
    rows = rows[best[rows].topk(min(candidates, len(rows))).indices]
    if across_classes:
        best, labels = best[rows], best_labels[rows]
    else:
        pairs = scores[rows].flatten()
        best, places = pairs.topk(min(candidates, len(pairs)))
        rows, labels = rows[places // scores.shape[1]], places % scores.shape[1]
    if nms_iou is not None:
        groups = torch.zeros_like(labels) if across_classes else labels
        kept = batched_nms(boxes[rows], best, groups, nms_iou)[:limit]
        rows, best, labels = rows[kept], best[kept], labels[kept]
    return Detections(boxes[rows], best, labels), rows
