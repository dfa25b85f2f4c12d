"""Bringing found boxes and the truth onto the same images and classes."""

import logging
from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, Classes, ImageSet, offsets_of
from aptdet_cli.boxes.pairing import match_classes, pair_images
from aptdet_cli.errors import UserError

log = logging.getLogger(__name__)


def align_images(found: Boxes, truth: Boxes, missing: str = "refuse") -> tuple[Boxes, Boxes]:
    """Both on the truth's images, in the order of its ids, by which pycocotools breaks ties.

    True images that `found` lacks are refused, left out (`skip`), or taken to have no detections (`miss`).
    """
    partners = pair_images(truth.images, found.images)
    _check_pairs(found, truth, partners, missing)
    order = np.argsort(truth.images.ids, kind="stable")
    if missing == "skip":
        order = order[partners[order] >= 0]
    truth, partners = truth.take_images(order), partners[order]
    if truth.crowd.all() if truth.crowd is not None else not len(truth):
        raise UserError("the truth has no boxes on these images; give a labelled file")
    paired = partners >= 0
    found = found.take_images(partners[paired])
    counts, sizes = np.zeros(len(partners), np.int64), truth.images.sizes.copy()
    counts[paired], sizes[paired] = np.diff(found.offsets), np.maximum(sizes[paired], found.images.sizes)
    images = replace(truth.images, sizes=sizes)
    return replace(found, images=images, offsets=offsets_of(counts)), replace(truth, images=images)


def check_sizes(a: ImageSet, b: ImageSet, partners: np.ndarray) -> None:
    """Refuse pairs of different sizes: they are other pictures, or their boxes are in other pixels."""
    paired = np.flatnonzero(partners >= 0)
    ours, theirs = a.sizes[paired], b.sizes[partners[paired]]
    if len(wrong := np.flatnonzero(((ours != theirs) & (ours > 0) & (theirs > 0)).any(axis=1))):
        one, other = (" x ".join(map(str, sizes[wrong[0]])) for sizes in (ours, theirs))
        raise UserError(
            f"{a.names[paired[wrong[0]]]}: its size is {one} in one file and {other} in the other "
            f"({len(wrong)} images disagree); use the images that were labelled"
        )


def _check_pairs(found: Boxes, truth: Boxes, partners: np.ndarray, missing: str) -> None:
    paired = np.flatnonzero(partners >= 0)
    if not len(paired):
        examples = " and ".join(str(name) for boxes in (found, truth) for name in boxes.images.names[:1])
        raise UserError(
            f"no image pairs with one of the truth by file name (compare {examples}); check both files"
        )
    check_sizes(truth.images, found.images, partners)
    absent = truth.images.names[partners < 0].tolist()
    broken = {entry["name"].rpartition("/")[2] for entry in found.origin.get("skipped", [])}
    unexplained = [name for name in absent if name.rpartition("/")[2] not in broken]
    if unexplained and missing == "refuse":
        raise UserError(
            f"{unexplained[0]}: in the truth but not among the boxes' images ({len(unexplained)} of "
            f"{len(partners)} do not pair); run on all of them, or see evaluate --missing"
        )
    if absent:
        fate = "are left out" if missing == "skip" else "count as missed"
        log.warning(
            "%d of the truth's %d images are not among the boxes' and %s", len(absent), len(partners), fate
        )
    if extra := len(found.images) - len(paired):
        log.warning(
            "%d of the boxes' %d images are not in the truth and are left out", extra, len(found.images)
        )


def align_classes(found: Boxes, classes: Classes) -> Boxes:
    """The boxes with `classes` in place of their own, matched by name. Those of other classes are dropped."""
    positions = match_classes(found.classes, classes)
    if len(found.classes) and (positions < 0).all():
        raise UserError("the boxes and the truth have no class in common; score them with --class-agnostic")
    labels = positions[found.labels].astype(np.int32)
    if (labels < 0).any():
        names = ", ".join(found.classes.names[label] for label in np.unique(found.labels[labels < 0])[:5])
        log.warning(
            "left out %d boxes of classes that the truth lacks, such as %s", (labels < 0).sum(), names
        )
    return replace(found, classes=classes, labels=labels).keep(labels >= 0)
