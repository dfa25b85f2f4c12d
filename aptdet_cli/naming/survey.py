"""What is known of each pseudo-class, from a bounded sample of the photos."""

from dataclasses import dataclass, replace

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.centroids import centroid_similarity
from aptdet_cli.errors import UserError
from aptdet_cli.naming import candidates
from aptdet_cli.naming.candidates import Scale, iou, is_inside, ranked_rows, scores_of

MOST_IMAGES = 10_000
RIVAL = 0.7  # of a box's score, from which another is as good
PER_SIDE, PART, GROUP = 0.5, 0.4, 0.4  # what is left of a box's wholeness


@dataclass(frozen=True)
class Survey:
    images: np.ndarray  # the sample, as positions among all images
    scale: Scale
    sure: Boxes  # the sample's boxes that a name would turn into labels
    wholeness: np.ndarray  # [len(sure)] up to 1, and lower for parts, groups and background
    similarity: np.ndarray  # [K, K] up to 1


def survey_classes(boxes: Boxes, source: object) -> Survey:
    if boxes.classes.clustering is None:
        raise UserError(f"{source}: has no pseudo-classes to name; give the output of cluster or relabel")
    filled = np.flatnonzero(np.diff(boxes.offsets))
    if not len(filled):
        raise UserError(f"{source}: there are no boxes in it; give a file that has some")
    count = min(len(filled), MOST_IMAGES)
    images = filled[np.arange(count) * len(filled) // count]
    sample = replace(boxes, masks=None).take_images(images)
    usual = candidates.usual_best_score(sample)
    found = candidates.find_candidates(sample, usual)
    scale = Scale(usual, candidates.best_of_classes(found))
    sure = found.keep(scale.is_sure(found))
    if not len(sure):
        raise UserError(f"{source}: no box has both a size and a score over 0; check the run that made it")
    similarity = centroid_similarity(boxes.classes)
    if similarity is None:
        similarity = _overlap_similarity(sample)
    return Survey(images, scale, sure, _wholeness(sure), similarity)


def _wholeness(boxes: Boxes) -> np.ndarray:
    """Background runs out of the photo, a part lies in a box as good as itself, and a group holds several."""
    sides, scores = candidates.sides_cut(boxes), scores_of(boxes)
    wholeness = np.array([1, *np.cumprod([PER_SIDE] * 4)])[sides]
    for rows in ranked_rows(boxes):
        inside = is_inside(boxes.xywh[rows], boxes.xywh[rows]) & ~np.eye(len(rows), dtype=bool)
        rivals = (scores[rows] >= RIVAL * scores[rows, None]) & (sides[rows] < 2)
        wholeness[rows] *= np.where((inside & rivals).any(axis=1), PART, 1)
        wholeness[rows] *= np.where((inside.T & rivals).sum(axis=1) > 1, GROUP, 1)
    return wholeness


def _overlap_similarity(boxes: Boxes) -> np.ndarray:
    """For files without centroids: classes are alike if their boxes overlap those of the same classes."""
    shared = np.zeros((len(boxes.classes),) * 2)
    for rows in ranked_rows(boxes):
        first, second = np.nonzero(iou(boxes.xywh[rows], boxes.xywh[rows]) > 0.3)
        pairs = rows[first[first != second]], rows[second[first != second]]
        np.add.at(shared, (boxes.labels[pairs[0]], boxes.labels[pairs[1]]), 1)
    np.fill_diagonal(shared, np.maximum(shared.max(axis=1), 4))  # a few chance overlaps make no likeness
    lengths = np.sqrt(np.square(shared).sum(axis=1))
    return shared @ shared.T / np.outer(lengths, lengths)
