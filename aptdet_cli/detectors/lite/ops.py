"""What `lite` does with batches of boxes, x1 y1 x2 y2. All shapes are fixed, so nothing waits for a GPU."""

import torch
from torch import Tensor


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each [B, n, 4], as x y x y."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low + high] * 2, dim=2) / 2, torch.cat([high - low] * 2, dim=2)


def draw_rows(weights: Tensor, count: int, offsets: Tensor) -> Tensor:
    """Systematic resampling: [B, count] rows, as often as [B, n] weights ask. [B, 1] offsets are uniform."""
    totals = weights.float().cumsum(dim=1)
    marks = (torch.arange(count, device=weights.device) + offsets) / count * totals[:, -1:]
    return torch.searchsorted(totals, marks).clamp(max=weights.shape[1] - 1)
