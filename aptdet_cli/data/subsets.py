"""Smaller labelled sets, for low-label and few-shot experiments."""

import csv
import hashlib
import logging
from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, Classes, ImageSet
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.errors import UserError
from aptdet_cli.formats.locating import checked_images

log = logging.getLogger(__name__)


def choose_classes(classes: Classes, text: str, option: str = "--classes") -> np.ndarray:
    """The positions of the classes that a comma-separated list names, by name or else by id."""
    chosen = set()
    for word in (
        [text] if text in classes.names else map(str.strip, next(csv.reader([text], skipinitialspace=True)))
    ):
        named = [position for position, name in enumerate(classes.names) if name == word]
        numbered = [position for position, id_ in enumerate(classes.ids) if str(id_) == word]
        if not (named or numbered):
            known = ", ".join(classes.names[:10]) + (", ..." if len(classes) > 10 else "")
            raise UserError(f"{option}: there is no class {word!r}; choose from {known}")
        chosen.update(named or numbered)
    return np.array(sorted(chosen), np.int64)


def only_classes(boxes: Boxes, chosen: np.ndarray) -> Boxes:
    """Every image, with only the chosen classes, which keep their ids."""
    boxes = boxes.keep(np.isin(boxes.labels, chosen))
    ids = tuple(boxes.classes.ids[label] for label in chosen)
    names = tuple(boxes.classes.names[label] for label in chosen)
    labels = np.searchsorted(chosen, boxes.labels).astype(np.int32)
    return replace(boxes, classes=replace(boxes.classes, ids=ids, names=names), labels=labels)


def without_photos(boxes: Boxes, held_out: list[ImageSet]) -> Boxes:
    """Without the images that are the same photo as a held-out one."""
    boxes = replace(boxes, images=checked_images(boxes))
    for images in held_out:
        boxes = boxes.take_images(np.flatnonzero(~is_copy(boxes.images, images)))
    return boxes


def shuffled_images(boxes: Boxes, seed: int) -> np.ndarray:
    """The images in an order that depends on the seed and their names, but not on NumPy's version."""
    keys = [hashlib.sha256(f"{seed}/{name}".encode()).digest() for name in boxes.images.names.tolist()]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)


def fraction_of_images(boxes: Boxes, fraction: float, seed: int) -> np.ndarray:
    """At least one image. With one seed, a smaller fraction is part of every larger one."""
    return np.sort(shuffled_images(boxes, seed)[: max(1, round(fraction * len(boxes.images)))])


def shots_per_class(boxes: Boxes, shots: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The images that give `shots` boxes of each class, and [B] which boxes those are.

    An object without its box would be learnt as background. So images are taken whole while they fit, and
    boxes are left out only where no whole image can complete a class.
    """
    real = boxes.xywh[:, 2:].min(axis=1) > 0
    if boxes.crowd is not None:
        real &= ~boxes.crowd
    available = np.bincount(boxes.labels[real], minlength=len(boxes.classes))
    if len(rare := np.flatnonzero((available > 0) & (available < shots))):
        names = ", ".join(boxes.classes.names[label] for label in rare[:5])
        log.warning("%d classes have fewer than %d boxes and keep all, such as %s", len(rare), shots, names)
    needed, wanted = np.minimum(available, shots), np.zeros(len(boxes), bool)
    order = shuffled_images(boxes, seed)
    for whole in (True, False):
        for image in order:
            if not needed.any():
                break
            rows = boxes.offsets[image] + np.flatnonzero(real[boxes.rows(image)] & ~wanted[boxes.rows(image)])
            if whole and (np.bincount(boxes.labels[rows], minlength=len(needed)) > needed).any():
                continue
            for row in rows[needed[boxes.labels[rows]] > 0]:
                if needed[boxes.labels[row]]:
                    needed[boxes.labels[row]] -= 1
                    wanted[row] = True
    image_of_rows = boxes.image_of_rows()
    images = np.unique(image_of_rows[wanted])
    if surplus := int((np.isin(image_of_rows, images) & real & ~wanted).sum()):
        log.info("left out %d further boxes on the chosen images, to keep to %d shots", surplus, shots)
    return images, wanted
