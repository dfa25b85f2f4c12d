"""From a verdict on each pseudo-class to labels: objects, ignored regions, and the rest as background."""

from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.naming.candidates import Scale, find_candidates, is_inside, ranked_rows, sides_cut, survivors
from aptdet_cli.naming.names_file import BACKGROUND, UNSURE


def label_boxes(
    boxes: Boxes, names: tuple[str, ...], verdicts: np.ndarray, scale: Scale
) -> tuple[Boxes, np.ndarray]:
    """Every image's labels, with what is uncertain as crowds, and [N] which images teach anything.

    An image with nothing sure in it, wanted or not, more likely holds objects that were missed.
    """
    found = find_candidates(boxes, scale.usual)
    verdict, sure = verdicts[found.labels], scale.is_sure(found)
    objects = sure & (verdict >= 0)
    ignored = (verdict >= 0) | ((verdict == UNSURE) & (sides_cut(found) < 2))
    for rows in ranked_rows(found):
        inside = is_inside(found.xywh[rows], found.xywh[rows])
        nested, wanted = inside | inside.T, np.flatnonzero(objects[rows])
        # Of a thing and its part under one name, the better stays. A person in a car has another name.
        one_name = verdict[rows[wanted], None] == verdict[rows[wanted]]
        kept = wanted[survivors(nested[np.ix_(wanted, wanted)] & one_name)]
        objects[rows] = np.isin(np.arange(len(rows)), kept)
        ignored[rows] &= ~nested[:, kept].any(axis=1)  # parts and groups are there to be unlearnt
    telling = np.zeros(len(boxes.images), bool)
    telling[found.image_of_rows()[objects | (sure & (verdict == BACKGROUND))]] = True
    classes = Classes(tuple(range(1, len(names) + 1)), names)
    named = replace(found, classes=classes, labels=verdict.clip(min=0).astype(np.int32), crowd=~objects)
    return named.keep(objects | ignored), telling


def objects_of(labels: Boxes) -> Boxes:
    return labels if labels.crowd is None else labels.keep(~labels.crowd)
