"""Reading the labels of a run, before torch is imported, so that a mistake is reported at once."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import LABELLED_IMAGES
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.sources import locate_images

log = logging.getLogger(__name__)


def read_labels(source: Path | None, images_dir: Path | None, class_agnostic: bool) -> Boxes:
    labels = read_boxes(source, images_dir)
    _check_has_objects(labels, str(source or "standard input"))
    labels = locate_images(labels)
    if labels.classes.clustering is None and not labels.origin.get("pseudo_labels"):
        labels = replace(labels, scores=None)  # real labels may keep the scores of boxes that were corrected
    if labels.masks and not len(labels.masks.runs.data):
        labels = replace(labels, masks=None)  # Selective Search leaves the columns empty
    return labels.class_agnostic() if class_agnostic else labels


def is_named(labels: Boxes) -> np.ndarray:
    """[N] which images have their boxes from `aptdet name`. Those miss about half of the objects."""
    drawn = labels.origin.get(LABELLED_IMAGES)
    return np.zeros(len(labels.images), bool) if drawn is None else ~np.isin(labels.images.names, drawn)


def hold_out(labels: Boxes, validation: Boxes, source: Path) -> Boxes:
    """The labels without the validation photos and their copies."""
    if labels.classes.clustering is None and (match_classes(labels.classes, validation.classes) < 0).all():
        raise UserError(f"{source}: has no class of the training labels; give both files the same names")
    shared = is_copy(labels.images, validation.images)
    if not shared.any():
        return labels
    labels = labels.take_images(np.flatnonzero(~shared))
    if not len(labels):
        raise UserError(f"{source}: holds every labelled training photo; validate on others, or drop --val")
    log.warning("%s: holds %d of the training photos, which are left out of training", source, shared.sum())
    return labels


def _check_has_objects(labels: Boxes, name: str) -> None:
    if not len(labels):
        raise UserError(f"{name}: there are no boxes in it; give a file that has some")
    if labels.crowd is not None and labels.crowd.all():
        raise UserError(
            f"{name}: all its boxes have iscrowd 1 or are difficult, so none is learnt; "
            "set iscrowd to 0 for single objects"
        )
