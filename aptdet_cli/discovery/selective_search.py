"""Selective Search, from OpenCV: the baseline that looks at colour and texture alone. It gives no masks."""

import ctypes

import numpy as np
import torch

from aptdet_cli.discovery import regions
from aptdet_cli.discovery.regions import FeatureBatch, Regions
from aptdet_cli.errors import UserError

SHRINK = 2  # it works at half size


def find_regions(batch: FeatureBatch, max_boxes: int, seed: int) -> Regions:
    boxes, scores = torch.zeros(len(batch.pixels), max_boxes, 4), torch.zeros(len(batch.pixels), max_boxes)
    for row, pixels in enumerate(batch.pixels.numpy()):
        found = _search(pixels, seed)[:max_boxes]
        boxes[row, : len(found)] = torch.from_numpy(found)
        scores[row, : len(found)] = 1 / torch.arange(1, len(found) + 1)  # it gives only an order

    features = batch.maps[-1]
    down = _covered(boxes[..., 1::2], features.shape[1], batch.pixels.shape[1])
    across = _covered(boxes[..., 0::2], features.shape[2], batch.pixels.shape[2])
    weights = (down[..., None] * across[..., None, :]).flatten(2)
    return Regions(boxes, scores, regions.pool_descriptors(weights, features.flatten(1, 2)), None)


def _covered(spans: torch.Tensor, cells: int, side: int) -> torch.Tensor:
    """[B, K, 2] starts and ends in pixels -> [B, K, cells]: the share of each cell between them."""
    start, end = (spans[..., None] * cells / side - torch.arange(cells)).clamp(0, 1).unbind(2)
    return end - start


def _search(pixels: np.ndarray, seed: int) -> np.ndarray:
    """[n, 4] corners, best first."""
    try:
        import cv2

        search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    except (ImportError, AttributeError) as error:
        raise UserError(
            "--method selective-search: needs OpenCV contrib; pip install 'aptdet[selective-search]'"
        ) from error
    if (pixels == pixels[0, 0]).all():
        return np.zeros((0, 4))
    cv2.setNumThreads(1)
    ctypes.CDLL(None).srand(seed + 1)  # OpenCV shuffles its ranks with C's rand(), for which 0 means 1
    height, width = pixels.shape[:2]
    small = cv2.resize(pixels[..., ::-1], (width // SHRINK, height // SHRINK), interpolation=cv2.INTER_AREA)
    search.setBaseImage(small)
    search.switchToSelectiveSearchFast()
    xywh = np.reshape(search.process(), (-1, 4)) * float(SHRINK)
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
