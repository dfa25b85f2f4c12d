"""COCO's AP and AR, equal to pycocotools, and how well pseudo-classes follow real ones."""

from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.evaluation.aligning import align_classes, align_images
from aptdet_cli.evaluation.matching import AREA_RANGES, THRESHOLDS, Matches, match, ranked

RECALL_LEVELS = np.linspace(0, 1, 101)
SIZES = ("small", "medium", "large")


def score_boxes(found: Boxes, truth: Boxes, class_agnostic: bool = False) -> dict[str, Any]:
    """AP, AP50, AP75, AR100 and the rest of COCO's figures, for two files as they come."""
    found, truth = align_images(found, truth)
    if class_agnostic:
        return coco_figures(found.class_agnostic(), truth.class_agnostic())
    return coco_figures(align_classes(found, truth.classes), truth)


def coco_figures(found: Boxes, truth: Boxes, masks: bool = False) -> dict[str, Any]:
    """The figures of aligned boxes, as fractions. One that no true box counts for is None."""
    matches = match(found, truth, masks)
    precision, recall = _per_class(found, truth, matches)  # [K, A, T] and [K, A, T, 3]
    figures: dict[str, Any] = _headline(precision[:, 0])
    figures |= {f"AP_{size}": _mean(precision[:, area]) for area, size in enumerate(SIZES, 1)}
    figures |= {f"AR{limit}": _mean(recall[:, 0, :, index]) for index, limit in enumerate((1, 10, 100))}
    figures |= {f"AR_{size}": _mean(recall[:, area, :, 2]) for area, size in enumerate(SIZES, 1)}
    counts = np.bincount(truth.labels[matches.counted[:, 0]], minlength=len(truth.classes))
    figures["per_class"] = [
        {"id": truth.classes.ids[label], "name": truth.classes.names[label], "true_boxes": int(counts[label])}
        | _headline(precision[[label], 0])
        | {"AR100": _mean(recall[label, 0, :, 2])}
        for label in np.flatnonzero(counts)
    ]
    return figures


def class_agreement(found: Boxes, truth: Boxes) -> dict[str, Any]:
    """Purity and NMI of the found classes against the real classes of the boxes they hit at IoU 0.5."""
    from sklearn.metrics import cluster  # slow to import, and needed only here

    matches = match(found.class_agnostic(), truth.class_agnostic())
    hits = matches.partners >= 0
    pseudo, real = found.labels[matches.rows[hits]], truth.labels[matches.partners[hits]]
    if not hits.any():
        return {"purity": None, "NMI": None, "matched_boxes": 0}
    return {
        "purity": float(cluster.contingency_matrix(real, pseudo).max(axis=0).sum() / len(real)),
        "NMI": float(cluster.normalized_mutual_info_score(real, pseudo)),
        "matched_boxes": len(real),
    }


def best_boxes(boxes: Boxes, count: int) -> Boxes:
    """Each image's `count` best-scored boxes."""
    rows, ranks = ranked(boxes, boxes.image_of_rows())
    wanted = np.zeros(len(boxes), bool)
    wanted[rows[ranks < count]] = True
    return boxes.keep(wanted)


def _per_class(found: Boxes, truth: Boxes, matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """Average precision, and recall at 1, 10 and 100 detections; NaN where no true box counts."""
    shape = len(truth.classes), len(AREA_RANGES), len(THRESHOLDS)
    precision, recall = np.full(shape, np.nan), np.full((*shape, 3), np.nan)
    labels = found.labels[matches.rows]
    scores = np.ones(len(labels)) if found.scores is None else found.scores[matches.rows]
    for label in np.unique(truth.labels):
        ours = np.flatnonzero(labels == label)
        ours = ours[np.argsort(-scores[ours], kind="stable")]
        within = matches.ranks[ours, None] < (1, 10, 100)
        for area, wanted in enumerate(matches.counted[truth.labels == label].sum(axis=0)):
            if wanted:
                hit, false = matches.hit[ours, area].T, matches.false[ours, area].T  # [T, detections]
                recall[label, area] = hit.astype(float) @ within / wanted
                precision[label, area] = [
                    _average_precision(*row, wanted) for row in zip(hit, false, strict=True)
                ]
    return precision, recall


def _average_precision(hit: np.ndarray, false: np.ndarray, wanted: int) -> float:
    places = np.flatnonzero(hit[hit | false]) + 1
    so_far = np.arange(1, len(places) + 1)
    best_from_here = np.maximum.accumulate((so_far / places)[::-1])[::-1]
    return np.append(best_from_here, 0)[np.searchsorted(so_far / wanted, RECALL_LEVELS)].mean()


def _headline(precision: np.ndarray) -> dict[str, float | None]:
    return {"AP": _mean(precision), "AP50": _mean(precision[:, 0]), "AP75": _mean(precision[:, 5])}


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
