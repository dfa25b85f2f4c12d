"""`evaluate`: every figure of found boxes against the truth."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from aptdet_cli.boxes import ONE_CLASS, Boxes
from aptdet_cli.boxes.builder import odd_boxes
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.boxes.ranking import among_best
from aptdet_cli.data.subsets import choose_classes
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation import metrics
from aptdet_cli.evaluation.aligning import align_classes, align_images
from aptdet_cli.evaluation.error_types import ERROR_TYPES, classify_errors, lost_ap
from aptdet_cli.evaluation.matching import Matches, crowds_and_difficult, match
from aptdet_cli.evaluation.thresholds import class_curves, pooled_curve

MISSING = ("refuse", "skip", "miss")

log = logging.getLogger(__name__)


def evaluate(
    found: Boxes,
    truth: Boxes,
    *,
    class_agnostic: bool = False,
    classes: str | Sequence[str | int] | None = None,
    max_boxes: int | None = None,
    min_score: float | None = None,
    masks: bool = True,
    missing: str = "refuse",
) -> dict[str, Any]:
    """What `aptdet evaluate --json` prints, with that command's options. No image is opened.

    `classes` are names or ids of the truth's. `min_score` adds precision, recall and F1, and leaves AP as it
    is. `missing` says what becomes of true images that `found` lacks: "refuse", "skip" or "miss".
    """
    scoring = prepare_scoring(found, truth, class_agnostic, classes, max_boxes, missing)
    return scorecard(scoring, min_score, masks)


@dataclass(frozen=True)
class Scoring:
    """Found and true boxes on the same images and classes."""

    found: Boxes
    truth: Boxes
    chosen: np.ndarray  # [K] the classes to score. Boxes of the others stay, as they explain wrong classes.
    limit: int | None  # COCO's maxDets, for AP and AR
    facts: dict[str, Any]  # what is scored

    @cached_property
    def matches(self) -> Matches:
        """Of every box."""
        return self.match(None)

    def match(self, limit: int | None, masks: bool = False) -> Matches:
        matches = match(self.found, self.truth, limit, masks)
        return replace(matches, counted=matches.counted & self.chosen[self.truth.labels, None])


def is_pseudo_labels(boxes: Boxes) -> bool:
    return boxes.classes.clustering is not None or bool(boxes.origin.get("pseudo_labels"))


def has_real_classes(found: Boxes, truth: Boxes) -> bool:
    """Whether the classes of `found` can mean anything to `truth`. Those of proposals and clusters cannot."""
    made_up = found.classes.clustering or truth.classes.clustering or found.classes == ONE_CLASS
    return not made_up or bool((match_classes(found.classes, truth.classes) >= 0).any())


def prepare_scoring(
    found: Boxes,
    truth: Boxes,
    class_agnostic: bool = False,
    classes: str | Sequence[str | int] | None = None,
    max_boxes: int | None = None,
    missing: str = "refuse",
) -> Scoring:
    if missing not in MISSING or (max_boxes is not None and max_boxes < 1):
        raise ValueError(f"missing must be one of {MISSING}, and max_boxes at least 1")
    found, truth = align_images(found, truth, missing)
    pseudo_labels = is_pseudo_labels(found) or not has_real_classes(found, truth)
    if not class_agnostic and not has_real_classes(found, truth):
        log.warning(
            "proposals and pseudo-classes are not the truth's classes: scoring as with --class-agnostic"
        )
        class_agnostic = True
    if any(counts := [int(odd.sum()) for odd in odd_boxes(truth)]):
        log.warning(
            "the truth has %d boxes of zero size and %d over the edge; they count as they stand", *counts
        )
    limit = None if max_boxes else metrics.detection_limit(truth)
    if max_boxes:
        found = found.keep(among_best(found, max_boxes))
    elif limit is None:
        log.info(
            "the truth has up to %d objects on an image, so every box is scored, and not COCO's best %d",
            np.diff(truth.offsets).max(),
            metrics.COCO_MAX_DETECTIONS,
        )
    chosen = _chosen_classes(truth, classes)
    wanted = truth if chosen.all() else truth.keep(chosen[truth.labels])
    if np.logical_or(*crowds_and_difficult(wanted)).all():
        raise UserError("--classes: the truth has no box of these classes; choose others")
    facts = {
        "class_agnostic": class_agnostic,
        "pseudo_labels": pseudo_labels,
        "images": len(truth.images),
        "boxes": len(found),
        "boxes_per_image": len(found) / len(truth.images),
        "true_boxes": len(wanted),
        "max_boxes": max_boxes or limit,
    }
    if found.classes.clustering:
        facts |= metrics.class_agreement(found, wanted, limit)
    if class_agnostic:
        found, truth = found.class_agnostic(), wanted.class_agnostic()
    else:
        found = align_classes(found, truth.classes)
    return Scoring(found, truth, np.ones(1, bool) if class_agnostic else chosen, limit, facts)


def scorecard(scoring: Scoring, min_score: float | None = None, masks: bool = False) -> dict[str, Any]:
    found, truth, matches, limit = scoring.found, scoring.truth, scoring.matches, scoring.limit
    limited = scoring.match(limit) if limit and (matches.ranks >= limit).any() else matches
    card = metrics.coco_figures(limited, truth.classes) | scoring.facts
    entries = [card, *card["per_class"]]

    voc = metrics.voc07_ap50(matches, truth)
    lost = lost_ap(limited, classify_errors(found, truth, limited))  # [classes, A, types]
    curves = [pooled_curve(matches, scoring.chosen), *class_curves(matches)]
    for entry, ap, loss, curve in zip(
        entries, [fmean(voc), *voc], [lost, *lost[:, None]], curves, strict=True
    ):
        entry |= {"AP50_VOC07": ap, "lost_AP": _by_type(loss[:, 0])} | curve.best()
        if min_score is not None:
            entry |= {"min_score": min_score} | curve.at(min_score)
    card |= {f"lost_AP_{size}": _by_type(lost[:, area]) for area, size in enumerate(metrics.SIZES, 1)}
    if masks and found.masks and truth.masks and truth.images.sizes.all():
        figures = metrics.coco_figures(scoring.match(limit, masks=True), truth.classes)
        card |= {f"mask_{name}": value for name, value in figures.items()}
    return card


def _chosen_classes(truth: Boxes, classes: str | Sequence[str | int] | None) -> np.ndarray:
    """[K] bool. A string is the command's comma-separated list."""
    chosen = np.full(len(truth.classes), classes is None)
    for text in [classes] if isinstance(classes, str) else classes or []:
        chosen[choose_classes(truth.classes, str(text))] = True
    return chosen


def _by_type(lost: np.ndarray) -> dict[str, float] | None:
    """[classes, types] -> the mean over the classes that have a figure."""
    return None if np.isnan(lost).all() else dict(zip(ERROR_TYPES, np.nanmean(lost, 0).tolist(), strict=True))
