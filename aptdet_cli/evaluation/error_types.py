"""Why each false box is false and each object missed, and how much AP each type of error costs.

The types and their two IoU bounds are TIDE's (Bolya et al., 2020). The costs are ours: TIDE mends one type
at a time, so its costs do not add up, whereas these divide the area above the precision-recall curve.
"""

from dataclasses import dataclass

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.evaluation.matching import (
    AREA_RANGES,
    THRESHOLDS,
    Matches,
    best_in_group,
    crowds_and_difficult,
    overlapping_pairs,
)
from aptdet_cli.evaluation.metrics import RECALL_LEVELS, interpolate

ERROR_TYPES = ("wrong_class", "loose_box", "duplicate", "background", "missed")
WRONG_CLASS, LOOSE_BOX, DUPLICATE, BACKGROUND, MISSED = range(len(ERROR_TYPES))
BACKGROUND_IOU = 0.1


@dataclass(frozen=True)
class Errors:
    """What is right at IoU 0.5 can fail only at a higher one, so its type is LOOSE_BOX."""

    of_found: np.ndarray  # [D] the type of each detection, wherever it is false
    targets: np.ndarray  # [D] the true row that a false detection was aimed at, or -1
    of_truth: np.ndarray  # [G] the type of each true box, wherever it is not recalled


def classify_errors(found: Boxes, truth: Boxes, matches: Matches) -> Errors:
    false = np.flatnonzero(matches.false[:, 0, 0])
    detections, targets, ious = overlapping_pairs(
        found.class_agnostic(), truth.class_agnostic(), matches.rows[false], BACKGROUND_IOU
    )
    detections = false[detections]
    same, close = matches.labels[detections] == truth.labels[targets], ious >= THRESHOLDS[0]
    about = np.flatnonzero((same | close) & ~crowds_and_difficult(truth)[0][targets])
    best = about[best_in_group(detections[about], close[about], same[about], ious[about])]
    detections, targets = detections[best], targets[best]
    types = np.select([~same[best], close[best]], [WRONG_CLASS, DUPLICATE], LOOSE_BOX)

    of_found = np.where(matches.false[:, 0, 0], BACKGROUND, LOOSE_BOX)
    aimed_at, of_truth = np.full(len(of_found), -1), np.full(len(truth), MISSED)
    of_found[detections], aimed_at[detections] = types, targets
    surest = best_in_group(targets, matches.scores[detections])
    of_truth[targets[surest]] = types[surest]
    of_truth[matches.recalled[:, 0, 0]] = LOOSE_BOX
    return Errors(of_found, aimed_at, of_truth)


def lost_ap(matches: Matches, errors: Errors) -> np.ndarray:
    """[classes that have true boxes, A, types], which add up to 1 - AP. NaN where no true box counts."""
    losses = []
    for _, ours, theirs in matches.by_class():
        lost = np.full((len(AREA_RANGES), len(THRESHOLDS), len(ERROR_TYPES)), np.nan)
        found_types = errors.of_found[ours]
        for area in np.flatnonzero(matches.counted[theirs].any(axis=0)):
            wanted = theirs[matches.counted[theirs, area]]
            columns = matches.hit[ours, area].T, matches.false[ours, area].T, matches.recalled[wanted, area].T
            lost[area] = [
                _area_above_curve(hit, false, found_types, errors.of_truth[wanted[~recalled]])
                for hit, false, recalled in zip(*columns, strict=True)
            ]
        losses.append(lost.mean(axis=1))
    return np.array(losses)


def _area_above_curve(
    hit: np.ndarray, false: np.ndarray, found_types: np.ndarray, unrecalled_types: np.ndarray
) -> np.ndarray:
    """[types]: recall levels that are reached lose to false boxes, and the others to unfound objects."""
    hits, count = np.flatnonzero(hit), len(ERROR_TYPES)
    _, best = interpolate(hit, false, len(hits) + len(unrecalled_types))
    cells = hit.cumsum()[false] * count + found_types[false]
    before = np.bincount(cells, minlength=(len(hits) + 1) * count).reshape(-1, count).cumsum(axis=0)[best]
    imprecise = (before / (before.sum(axis=1) + best + 1)[:, None]).sum(axis=0)
    shares = np.bincount(unrecalled_types, minlength=count) / max(1, len(unrecalled_types))
    return (imprecise + (len(RECALL_LEVELS) - len(best)) * shares) / len(RECALL_LEVELS)
