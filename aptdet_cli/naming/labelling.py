"""From a verdict on each pseudo-class to labels: objects, ignored regions, and the rest as background."""

from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.naming import candidates
from aptdet_cli.naming.candidates import SAME_OBJECT_IOU, Scale, iou, is_inside
from aptdet_cli.naming.names_file import BACKGROUND, UNNAMED, UNSURE, Names

SPREAD_WEIGHT = 0.5  # of the scores of boxes that nobody has seen, so that they give way to named ones


def label_boxes(boxes: Boxes, names: Names, verdicts: np.ndarray, scale: Scale) -> tuple[Boxes, np.ndarray]:
    """Every image's labels, with what is uncertain as crowds, and [N] which images teach anything.

    An image with nothing sure in it, wanted or not, more likely holds objects that were missed.
    """
    found = candidates.find_candidates(boxes, scale.usual)
    verdict, sure = verdicts[found.labels], scale.is_sure(found)
    weights = np.where(names.given == UNNAMED, SPREAD_WEIGHT, 1)[found.labels]
    found = replace(found, scores=found.scores * weights)
    objects = candidates.one_per_object(found, np.where(sure, verdict, UNSURE))
    ignored = (verdict >= 0) | ((verdict == UNSURE) & (candidates.sides_cut(found) < 2))
    for rows in candidates.ranked_rows(found):
        # An object's parts, its looser boxes and the groups that it is in are there to be unlearnt.
        xywh, wholes = found.xywh[rows], found.xywh[rows[objects[rows]]]
        rivals = is_inside(xywh, wholes) | is_inside(wholes, xywh).T | (iou(xywh, wholes) > SAME_OBJECT_IOU)
        ignored[rows] &= ~rivals.any(axis=1)
    telling = np.zeros(len(boxes.images), bool)
    telling[found.image_of_rows()[objects | (sure & (verdict == BACKGROUND))]] = True
    classes = Classes(tuple(range(1, len(names.names) + 1)), names.names)
    named = replace(found, classes=classes, labels=verdict.clip(min=0).astype(np.int32), crowd=~objects)
    return named.keep(objects | ignored), telling


def objects_of(labels: Boxes) -> Boxes:
    return labels if labels.crowd is None else labels.keep(~labels.crowd)
