"""What several detectors do with boxes. All are [..., 4] x1 y1 x2 y2."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image, remove_small_boxes

from aptdet_cli.detectors.interface import Batch, Detections

NMS_CANDIDATES = 3000  # of the millions of box and class pairs that 2048 classes make
MOST_SHIFT = 0.45  # of a box's size. At 0.5, two edges could cross
EPSILON = 1e-9  # padding boxes have no area


def pad_rows(parts: list[Tensor]) -> Tensor:
    """Each image's [n, ...] -> [B, most n, ...], padded with zeros, in as few launches whatever B is."""
    counts, first = torch.tensor([[len(part)] for part in parts]), parts[0]
    places = torch.arange(max(map(len, parts)))
    rows = torch.where(places < counts, counts.cumsum(0) - counts + places, -1)
    return torch.cat([*parts, first.new_zeros(1, *first.shape[1:])])[rows.to(first.device, non_blocking=True)]


def image_scales(batch: Batch) -> Tensor:
    """[B, 4] each image's width, height, width and height."""
    return torch.tensor(batch.sizes).flip(1).repeat(1, 2).float().to(batch.pixels.device, non_blocking=True)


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


def clip_or_drop(boxes: Tensor, scales: Tensor, least_side: float) -> Tensor:
    """[B, n, 4] clipped to their `image_scales`. Those that are then too thin become zeros, as padding is."""
    boxes = boxes.clamp(min=0).minimum(scales[:, None])
    return boxes.where((boxes[..., 2:] - boxes[..., :2] >= least_side).all(dim=2, keepdim=True), 0)


def in_crowd(boxes: Tensor, crowds: Tensor) -> Tensor:
    """[..., n] whether one crowd covers most of each box, so that COCO does not count it as a mistake."""
    starts = torch.maximum(boxes[..., None, :2], crowds[..., None, :, :2])
    ends = torch.minimum(boxes[..., None, 2:], crowds[..., None, :, 2:])
    return ((ends - starts).clamp(min=0).prod(-1) >= box_area(boxes)[..., None] / 2).any(-1)


def crop_masks(masks: Tensor, spans: Tensor, windows: Tensor, shape: Sequence[int]) -> Tensor:
    """[n, *shape] bool: [n, h, w] masks that cover the boxes `spans`, sampled over the boxes `windows`."""
    cells, within = [], []
    for axis, (steps, side) in enumerate(zip(shape[::-1], masks.shape[:0:-1], strict=True)):
        (start, end), (low, high) = (boxes[:, axis::2, None].unbind(dim=1) for boxes in (windows, spans))
        points = start + (end - start) * (torch.arange(steps, device=masks.device) + 0.5) / steps
        cell = ((points - low) / (high - low).clamp(min=1e-9) * side).floor().long()  # [n, steps]
        cells.append(cell.clamp(0, side - 1))
        within.append(cell == cells[-1])
    # One axis at a time: to index both at once, CUDA writes out 24 bytes of indices for each cell.
    rows = masks.gather(1, cells[1][:, :, None].expand(-1, -1, masks.shape[2])) & within[1][:, :, None]
    return rows.gather(2, cells[0][:, None].expand(-1, shape[0], -1)).bitwise_and_(within[0][:, None])


def paste_masks(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """[n, height, width] bool: masks that cover their boxes, in the whole image."""
    frame = torch.tensor([0, 0, size[1], size[0]]).to(boxes, non_blocking=True)
    return crop_masks(masks, boxes, frame.expand_as(boxes), size)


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
