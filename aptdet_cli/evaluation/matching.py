"""COCO's greedy matching of detections to true boxes, for all images and classes at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import full_size_mask

THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, small, medium, large
MAX_IOU_CELLS = 4_000_000  # of one IoU matrix: a whole dense scene could take gigabytes


class Pairs(NamedTuple):
    """P detections and true boxes that overlap."""

    detections: np.ndarray  # [P] positions among the rows that were compared
    targets: np.ndarray  # [P] true rows
    ious: np.ndarray  # [P]


@dataclass(frozen=True)
class Matches:
    """D detections, by image, class and falling score, and G true boxes, at A area ranges and T IoUs."""

    rows: np.ndarray  # [D] rows of the found boxes
    labels: np.ndarray  # [D]
    scores: np.ndarray  # [D] 1 where there is none
    ranks: np.ndarray  # [D] place among the detections of its image and class
    hit: np.ndarray  # [D, A, T] true positives: matched to a true box that counts
    false: np.ndarray  # [D, A, T] false positives; a detection that is neither is ignored
    partners: np.ndarray  # [D] the true row that it hits at IoU 0.5, or -1
    true_labels: np.ndarray  # [G]
    counted: np.ndarray  # [G, A] true boxes that are in the area range, and neither crowd nor difficult
    recalled: np.ndarray  # [G, A, T] true boxes that a detection is matched to
    pairs: Pairs  # of one class, from IoU 0.5

    def by_class(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each class that has true boxes: its label, its detections by falling score, and its true rows."""
        order = np.lexsort((-self.scores, self.labels))
        labels = np.unique(self.true_labels[self.counted[:, 0]])
        bounds = np.searchsorted(self.labels[order], [labels, labels + 1])
        for label, first, last in zip(labels.tolist(), *bounds, strict=True):
            yield label, order[first:last], np.flatnonzero(self.true_labels == label)


def ranked(boxes: Boxes, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by group and falling score, and the place of each in its group."""
    rows = np.argsort(groups, kind="stable") if boxes.scores is None else np.lexsort((-boxes.scores, groups))
    return rows, np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])


def best_in_group(groups: np.ndarray, *priorities: np.ndarray) -> np.ndarray:
    """The position of each group's highest priority. Later priorities break ties, and then the first wins."""
    order = np.lexsort((*(-priority.astype(float) for priority in reversed(priorities)), groups))
    return order[np.unique(groups[order], return_index=True)[1]]


def crowds_and_difficult(truth: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """[G] COCO's crowds, which forgive any box inside them, and [G] VOC's difficult objects, which do not."""
    neither = np.zeros(len(truth), bool)
    difficult = neither if truth.difficult is None else truth.difficult
    return neither if truth.crowd is None else truth.crowd & ~difficult, difficult


def match(found: Boxes, truth: Boxes, limit: int | None = None, masks: bool = False) -> Matches:
    """Both have the same images and classes. `limit` is COCO's maxDets: boxes of one class on one image."""
    rows, ranks = ranked(found, _groups(found))
    if limit:
        rows, ranks = rows[ranks < limit], ranks[ranks < limit]
    crowd, difficult = crowds_and_difficult(truth)
    ignored = crowd | difficult
    areas = truth.xywh[:, 2:].prod(axis=1) if truth.areas is None else truth.areas
    counted = _in_ranges(areas) & ~ignored[:, None]
    preferred = counted | difficult[:, None]  # as in VOC's devkit, a difficult box competes by its overlap
    detections, targets, ious = all_pairs = overlapping_pairs(found, truth, rows, THRESHOLDS[0], masks)

    shape = len(AREA_RANGES), len(THRESHOLDS)
    taken = np.zeros((len(truth), *shape), bool)
    hit, matched = np.zeros((2, len(rows), *shape), bool)
    partners = np.full(len(rows), -1)
    # Detections of one rank belong to different groups, so they never compete and can all choose at once.
    order = np.lexsort((targets, ious, detections, ranks[detections]))
    for pairs in np.split(order, np.flatnonzero(np.diff(ranks[detections[order]])) + 1) if len(order) else []:
        choosers, starts = np.unique(detections[pairs], return_index=True)
        target = targets[pairs]
        free = (ious[pairs, None, None] >= THRESHOLDS) & (~taken[target] | ignored[target, None, None])
        # A later pair overlaps more, and a preferred box beats any other.
        priority = np.arange(len(pairs))[:, None] + len(pairs) * preferred[target]  # [P, A]
        best = np.maximum.reduceat(np.where(free, priority[:, :, None], -1), starts)  # [choosers, A, T]
        chosen = target[best % len(pairs)]
        matched[choosers], hit[choosers] = best >= 0, (best >= len(pairs)) & ~difficult[chosen]
        taken[chosen[best >= 0], *np.nonzero(best >= 0)[1:]] = True
        partners[choosers] = np.where(hit[choosers, 0, 0], chosen[:, 0, 0], -1)
    false = ~matched & _in_ranges(found.xywh[rows, 2:].prod(axis=1))[:, :, None]
    scores = np.ones(len(rows)) if found.scores is None else found.scores[rows]
    return Matches(
        rows, found.labels[rows], scores, ranks, hit, false, partners, truth.labels, counted, taken, all_pairs
    )


def overlapping_pairs(
    found: Boxes, truth: Boxes, rows: np.ndarray, min_iou: float, masks: bool = False
) -> Pairs:
    """Those of one image and class. `rows` of the found boxes are sorted by image and class."""
    crowd, _ = crowds_and_difficult(truth)
    found_groups, true_groups = _groups(found)[rows], _groups(truth)
    true_rows = np.argsort(true_groups, kind="stable")
    groups, starts = np.unique(true_groups[true_rows], return_index=True)
    firsts, lasts = np.searchsorted(found_groups, [groups, groups + 1])
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for group, first, last, targets in zip(
        groups, firsts, lasts, np.split(true_rows, starts[1:]), strict=False
    ):
        if first == last:
            continue
        size = truth.images.sizes[group // len(truth.classes)].tolist()
        theirs = _masks(truth, targets, size) if masks else truth.xywh[targets]
        step = MAX_IOU_CELLS // len(targets) + 1
        for start in range(first, last, step):
            part = rows[start : min(start + step, last)]
            ious = rle.iou(_masks(found, part, size) if masks else found.xywh[part], theirs, crowd[targets])
            detection, target = np.nonzero(ious >= min_iou)
            pairs.append((start + detection, targets[target], ious[detection, target]))
    return Pairs(*(np.concatenate(column) for column in zip(*pairs, strict=True)))


def _groups(boxes: Boxes) -> np.ndarray:
    return boxes.image_of_rows() * len(boxes.classes) + boxes.labels


def _in_ranges(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _masks(boxes: Boxes, rows: np.ndarray, size: list[int]) -> list[dict]:
    """The masks of these rows. A box that has none is filled."""
    width, height = size
    return [
        full_size_mask(boxes, row, width, height)
        or rle.frPyObjects(boxes.xywh[[row]].clip(-max(size), 2 * max(size)), height, width)[0]
        for row in rows
    ]
