"""COCO's greedy matching of detections to true boxes, for all images and classes at once."""

from dataclasses import dataclass

import numpy as np
from pycocotools import mask as rle

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import full_size_mask

THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, small, medium, large
MAX_DETECTIONS = 100  # of one class on one image


@dataclass(frozen=True)
class Matches:
    """D detections, by image, class and falling score, at A area ranges and T thresholds."""

    rows: np.ndarray  # [D] rows of the found boxes
    ranks: np.ndarray  # [D] place among the detections of its image and class
    hit: np.ndarray  # [D, A, T] matched to a true box that counts
    false: np.ndarray  # [D, A, T] matched to nothing; a detection that is neither is ignored
    partners: np.ndarray  # [D] the true row that it hits at IoU 0.5, or -1
    counted: np.ndarray  # [G, A] true boxes that are in the area range, and no crowd


def ranked(boxes: Boxes, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by group and falling score, and the place of each in its group."""
    rows = np.argsort(groups, kind="stable") if boxes.scores is None else np.lexsort((-boxes.scores, groups))
    return rows, np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])


def match(found: Boxes, truth: Boxes, masks: bool = False) -> Matches:
    """Both have the same images in the same order, and the same classes."""
    rows, ranks = ranked(found, _groups(found))
    rows, ranks = rows[ranks < MAX_DETECTIONS], ranks[ranks < MAX_DETECTIONS]
    crowd = np.zeros(len(truth), bool) if truth.crowd is None else truth.crowd
    counted = (
        _in_ranges(truth.xywh[:, 2:].prod(axis=1) if truth.areas is None else truth.areas) & ~crowd[:, None]
    )
    detections, targets, ious = _overlaps(found, truth, rows, crowd, masks)

    shape = len(AREA_RANGES), len(THRESHOLDS)
    taken = np.zeros((len(truth), *shape), bool)
    hit, matched = np.zeros((2, len(rows), *shape), bool)
    partners = np.full(len(rows), -1)
    # Detections of one rank belong to different groups, so they never compete and can all choose at once.
    order = np.lexsort((targets, ious, detections, ranks[detections]))
    for pairs in np.split(order, np.flatnonzero(np.diff(ranks[detections[order]])) + 1) if len(order) else []:
        choosers, starts = np.unique(detections[pairs], return_index=True)
        target = targets[pairs]
        free = (ious[pairs, None, None] >= THRESHOLDS) & (
            ~taken[target] | crowd[target, None, None]
        )  # [P, A, T]
        # A later pair overlaps more, and a box that counts beats any that does not.
        merit = np.arange(len(pairs))[:, None] + len(pairs) * counted[target]  # [P, A]
        best = np.maximum.reduceat(np.where(free, merit[:, :, None], -1), starts)  # [choosers, A, T]
        chosen = target[best % len(pairs)]
        matched[choosers], hit[choosers] = best >= 0, best >= len(pairs)
        taken[chosen[best >= 0], *np.nonzero(best >= 0)[1:]] = True
        partners[choosers] = np.where(hit[choosers, 0, 0], chosen[:, 0, 0], -1)
    false = ~matched & _in_ranges(found.xywh[rows, 2:].prod(axis=1))[:, :, None]
    return Matches(rows, ranks, hit, false, partners, counted)


def _groups(boxes: Boxes) -> np.ndarray:
    return boxes.image_of_rows() * len(boxes.classes) + boxes.labels


def _in_ranges(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _overlaps(
    found: Boxes, truth: Boxes, rows: np.ndarray, crowd: np.ndarray, masks: bool
) -> list[np.ndarray]:
    """The pairs that could match: [P] positions in `rows`, [P] true rows, and [P] their IoU."""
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
        if masks:
            size = truth.images.sizes[group // len(truth.classes)].tolist()
            ious = rle.iou(
                _shapes(found, rows[first:last], size), _shapes(truth, targets, size), crowd[targets]
            )
        else:
            ious = rle.iou(found.xywh[rows[first:last]], truth.xywh[targets], crowd[targets])
        detection, target = np.nonzero(ious >= THRESHOLDS[0])
        pairs.append((first + detection, targets[target], ious[detection, target]))
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


def _shapes(boxes: Boxes, rows: np.ndarray, size: list[int]) -> list[dict]:
    """The masks of these rows. A box that has none is filled."""
    width, height = size
    return [
        full_size_mask(boxes, row, width, height)
        or rle.frPyObjects(boxes.xywh[[row]].clip(-max(size), 2 * max(size)), height, width)[0]
        for row in rows
    ]
