"""Which pseudo-labelled boxes may be objects, and which are sure enough to show and to learn from.

Detectors differ in the scale of their scores, so every threshold is a share of the usual photo's best score.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from pycocotools import mask as rle

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.ranking import best_rows
from aptdet_cli.progress import progress

LEAST_SCORE = 0.2  # a box under this is background
SURE_SCORE = 0.4  # in a class whose best boxes score as the usual photo's best does
CLASS_POWER = 0.5  # how far that threshold follows the class's best, so that faint things get a tile too
BEST_OF_CLASS = 8
NMS_IOU = 0.55  # as in relabel
SAME_OBJECT_IOU = 0.4  # of two boxes of one name
INSIDE = 0.8  # of a box's area, within another box
EDGE = 0.02  # of the photo's side: a box this near to its edge is cut by it
MOST_BOXES = 1000  # of an image, which bounds its matrix of overlaps


@dataclass(frozen=True)
class Scale:
    usual: float  # the median of the photos' best scores
    class_best: np.ndarray  # [K] the mean of each class's best scores, as a share of that

    def is_sure(self, candidates: Boxes) -> np.ndarray:
        """[B] bool, of boxes from `find_candidates`."""
        return candidates.scores >= (SURE_SCORE * self.class_best**CLASS_POWER)[candidates.labels]


def scores_of(boxes: Boxes) -> np.ndarray:
    return np.ones(len(boxes)) if boxes.scores is None else boxes.scores


def usual_best_score(boxes: Boxes) -> float:
    starts = boxes.offsets[:-1][np.diff(boxes.offsets) > 0]
    return max(float(np.median(np.maximum.reduceat(scores_of(boxes), starts))), 1e-9)


def find_candidates(boxes: Boxes, usual: float) -> Boxes:
    """The boxes that pass the floor and NMS across classes, with their scores as shares of `usual`."""
    scores = scores_of(boxes) / usual
    boxes = replace(boxes, scores=scores, crowd=None, difficult=None, areas=None)
    wanted = (scores >= LEAST_SCORE) & (boxes.xywh[:, 2:] > 0).all(axis=1)
    kept = np.zeros(len(boxes), bool)
    for image in progress(range(len(boxes.images)), len(boxes.images), "images"):
        rows = best_rows(boxes, image, MOST_BOXES)
        rows = rows[wanted[rows]]
        kept[rows] = survivors(iou(boxes.xywh[rows], boxes.xywh[rows]) > NMS_IOU)
    return boxes.keep(kept)


def best_of_classes(candidates: Boxes) -> np.ndarray:
    """[K] the mean of each class's best scores. Missing boxes count as the floor."""
    scores, count = scores_of(candidates), len(candidates.classes)
    order = np.lexsort((-scores, candidates.labels))
    labels = candidates.labels[order]
    best = order[np.arange(len(order)) - np.searchsorted(labels, labels) < BEST_OF_CLASS]
    return (
        LEAST_SCORE + np.bincount(candidates.labels[best], scores[best] - LEAST_SCORE, count) / BEST_OF_CLASS
    )


def one_per_object(boxes: Boxes, kinds: np.ndarray) -> np.ndarray:
    """[B] bool: of boxes of one of `kinds` [B] that overlap or nest, the best. No kind under 0 stays.

    A person in a car is of another kind, so both stay.
    """
    kept = np.zeros(len(boxes), bool)
    for rows in ranked_rows(boxes):
        rows = rows[kinds[rows] >= 0]
        xywh = boxes.xywh[rows]
        inside, overlapping = is_inside(xywh, xywh), iou(xywh, xywh) > SAME_OBJECT_IOU
        kept[rows] = survivors((inside | inside.T | overlapping) & (kinds[rows, None] == kinds[rows]))
    return kept


def sides_cut(boxes: Boxes) -> np.ndarray:
    """[B] how many of the photo's edges each box touches. Background mostly has two or more."""
    sizes = boxes.images.sizes[boxes.image_of_rows()]
    gaps = np.hstack([boxes.xywh[:, :2], sizes - boxes.xywh[:, :2] - boxes.xywh[:, 2:]])
    return (gaps < EDGE * np.tile(sizes, 2)).sum(axis=1)


def ranked_rows(boxes: Boxes) -> Iterator[np.ndarray]:
    """The rows of each image that has any, best first."""
    for image in np.flatnonzero(np.diff(boxes.offsets)).tolist():
        yield best_rows(boxes, image, MOST_BOXES)


def survivors(conflicts: np.ndarray) -> np.ndarray:
    """[n] greedy NMS, from [n, n] whether two boxes conflict. The boxes are in falling order."""
    conflicts = np.triu(conflicts, 1)
    kept = np.ones(len(conflicts), bool)
    for box in np.flatnonzero(conflicts.any(axis=1)).tolist():
        if kept[box]:
            kept &= ~conflicts[box]
    return kept


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[n, 4] and [m, 4] xywh -> [n, m]."""
    return np.reshape(rle.iou(a, b, np.zeros(len(b), np.uint8)), (len(a), len(b)))


def is_inside(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[n, m] whether each of `a` lies within each of `b`."""
    return np.reshape(rle.iou(a, b, np.ones(len(b), np.uint8)), (len(a), len(b))) >= INSIDE
