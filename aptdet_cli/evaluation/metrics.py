"""COCO's AP and AR, equal to pycocotools; VOC2007's AP; and how well pseudo-classes follow real ones."""

from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.evaluation.aligning import align_classes, align_images
from aptdet_cli.evaluation.matching import (
    AREA_RANGES,
    THRESHOLDS,
    Matches,
    best_in_group,
    crowds_and_difficult,
    match,
)

COCO_MAX_DETECTIONS = 100  # of one class on one image
RECALL_LEVELS = np.linspace(0, 1, 101)
VOC07_RECALL_LEVELS = np.linspace(0, 1, 11)
RECALL_LIMITS = {"AR1": 1, "AR10": 10, "AR100": 100, "AR": np.inf}
SIZES = ("small", "medium", "large")


def score_boxes(found: Boxes, truth: Boxes, class_agnostic: bool = False) -> dict[str, Any]:
    """AP, AP50, AP75, AR100 and the rest of COCO's figures, for two files as they come."""
    found, truth = align_images(found, truth)
    if class_agnostic:
        found, truth = found.class_agnostic(), truth.class_agnostic()
    matches = match(align_classes(found, truth.classes), truth, detection_limit(truth))
    return coco_figures(matches, truth.classes)


def detection_limit(truth: Boxes) -> int | None:
    """COCO's, unless an image has more objects than that: a perfect detector would then lose AP."""
    return COCO_MAX_DETECTIONS if np.diff(truth.offsets).max(initial=0) <= COCO_MAX_DETECTIONS else None


def coco_figures(matches: Matches, classes: Classes) -> dict[str, Any]:
    """As fractions. A figure that no true box counts for is None."""
    precision, recall = _per_class(matches, len(classes))  # [K, A, T] and [K, A, T, limits]
    figures: dict[str, Any] = _headline(precision[:, 0], recall[:, 0])
    figures |= {f"AP_{size}": mean(precision[:, area]) for area, size in enumerate(SIZES, 1)}
    figures |= {f"AR_{size}": mean(recall[:, area, :, -1]) for area, size in enumerate(SIZES, 1)}
    counts = np.bincount(matches.true_labels[matches.counted[:, 0]])
    figures["per_class"] = [
        {"id": classes.ids[label], "name": classes.names[label], "true_boxes": int(counts[label])}
        | _headline(precision[[label], 0], recall[[label], 0])
        for label in np.flatnonzero(counts)
    ]
    return figures


def voc07_ap50(matches: Matches, truth: Boxes) -> list[float]:
    """The 11-point AP of each class that has true boxes, matched as VOC's devkit does.

    A detection has only one candidate, the true box that it overlaps most, even if that is taken.
    """
    detections, targets, ious = matches.pairs
    crowd, _ = crowds_and_difficult(truth)
    nearest = best_in_group(detections, ~crowd[targets], ious)
    detections, targets = detections[nearest], targets[nearest]  # within an image, by falling score
    hit, false = np.zeros(len(matches.rows), bool), np.ones(len(matches.rows), bool)
    false[detections] = matches.counted[targets, 0]
    first = detections[np.unique(targets, return_index=True)[1]]
    hit[first], false[first] = false[first], False
    return [
        _average_precision(hit[ours], false[ours], matches.counted[theirs, 0].sum(), VOC07_RECALL_LEVELS)
        for _, ours, theirs in matches.by_class()
    ]


def class_agreement(found: Boxes, truth: Boxes, limit: int | None) -> dict[str, Any]:
    """Purity and NMI of the found classes against the real classes of the boxes they hit at IoU 0.5."""
    from sklearn.metrics import cluster  # slow to import, and needed only here

    matches = match(found.class_agnostic(), truth.class_agnostic(), limit)
    hits = matches.partners >= 0
    pseudo, real = found.labels[matches.rows[hits]], truth.labels[matches.partners[hits]]
    if not hits.any():
        return {"purity": None, "NMI": None, "matched_boxes": 0}
    return {
        "purity": float(cluster.contingency_matrix(real, pseudo).max(axis=0).sum() / len(real)),
        "NMI": float(cluster.normalized_mutual_info_score(real, pseudo)),
        "matched_boxes": len(real),
    }


def interpolate(
    hit: np.ndarray, false: np.ndarray, num_true: int, levels: np.ndarray = RECALL_LEVELS
) -> tuple[np.ndarray, np.ndarray]:
    """For each recall level that is reached: the best precision from there on, and at which hit that is."""
    places = np.flatnonzero(hit[hit | false]) + 1
    so_far = np.arange(1, len(places) + 1)
    precision = so_far / places
    peaks = np.flatnonzero(precision == np.maximum.accumulate(precision[::-1])[::-1])
    reached = np.searchsorted(so_far / num_true, levels)
    best = peaks[np.searchsorted(peaks, reached[reached < len(places)])]
    return precision[best], best


def mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _per_class(matches: Matches, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Average precision, and recall at each limit; NaN where no true box counts."""
    shape = num_classes, len(AREA_RANGES), len(THRESHOLDS)
    precision, recall = np.full(shape, np.nan), np.full((*shape, len(RECALL_LIMITS)), np.nan)
    for label, ours, theirs in matches.by_class():
        within = matches.ranks[ours, None] < list(RECALL_LIMITS.values())
        for area, num_true in enumerate(matches.counted[theirs].sum(axis=0)):
            if num_true:
                hit, false = matches.hit[ours, area].T, matches.false[ours, area].T  # [T, detections]
                recall[label, area] = hit.astype(float) @ within / num_true
                precision[label, area] = [
                    _average_precision(*row, num_true) for row in zip(hit, false, strict=True)
                ]
    return precision, recall


def _average_precision(
    hit: np.ndarray, false: np.ndarray, num_true: int, levels: np.ndarray = RECALL_LEVELS
) -> float:
    return float(interpolate(hit, false, num_true, levels)[0].sum() / len(levels))


def _headline(precision: np.ndarray, recall: np.ndarray) -> dict[str, Any]:
    figures = {"AP": mean(precision), "AP50": mean(precision[:, 0]), "AP75": mean(precision[:, 5])}
    return figures | {name: mean(recall[..., index]) for index, name in enumerate(RECALL_LIMITS)}
