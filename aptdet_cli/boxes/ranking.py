"""Top-k by image."""

import numpy as np

from aptdet_cli.boxes import Boxes


def best_rows(boxes: Boxes, image: int, count: int) -> np.ndarray:
    """The rows of an image's `count` best boxes, best first. Ties go to the earlier box."""
    rows = np.arange(boxes.offsets[image], boxes.offsets[image + 1])
    return (rows if boxes.scores is None else rows[np.argsort(-boxes.scores[rows], kind="stable")])[:count]


def among_best(boxes: Boxes, count: int) -> np.ndarray:
    """[B] whether each box is one of its image's `count` best."""
    kept = np.zeros(len(boxes), bool)
    for image in range(len(boxes.images)):
        kept[best_rows(boxes, image, count)] = True
    return kept
