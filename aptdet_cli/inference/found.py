"""One image's detections, as the Python API returns them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class Found:
    """Best first, in the pixels of the upright image."""

    xyxy: np.ndarray  # [n, 4] left, top, right, bottom
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n] positions in the run's class list
    class_ids: np.ndarray  # [n] the category ids that the run was trained on
    class_names: np.ndarray  # [n]
    size: tuple[int, int]  # the image's width and height
    box_masks: np.ndarray | None = None  # [n, m, m] probabilities, each spanning its box

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Found":
        columns = ("xyxy", "scores", "labels", "class_ids", "class_names", "box_masks")
        taken = {name: getattr(self, name)[rows] for name in columns if getattr(self, name) is not None}
        return replace(self, **taken)

    @cached_property
    def masks(self) -> np.ndarray | None:
        """[n, height, width] bool. They are drawn when first asked for, as they can be large."""
        if self.box_masks is None:
            return None
        masks = np.zeros((len(self), self.size[1], self.size[0]), bool)
        for row, mask in enumerate(masks):
            patch, x, y = self.mask_patch(row)
            mask[y : y + patch.shape[0], x : x + patch.shape[1]] = patch
        return masks

    def mask_patch(self, row: int) -> tuple[np.ndarray, int, int]:
        """One mask as [h, w] bool over its box alone, and that box's left and top."""
        assert self.box_masks is not None
        x1, y1 = np.minimum(self.xyxy[row, :2] + 0.5, np.subtract(self.size, 1)).astype(int).tolist()
        x2, y2 = (self.xyxy[row, 2:] + 0.5).astype(int).tolist()
        shape = max(1, y2 - y1), max(1, x2 - x1)
        chances = interpolate(torch.from_numpy(self.box_masks[row])[None, None], shape, mode="bilinear")
        return (chances[0, 0] > 0.5).numpy(), x1, y1
