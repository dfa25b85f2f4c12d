"""Reading the labels of a run, before torch is imported, so that a mistake is reported at once."""

import logging
from dataclasses import replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import count_shared, match_classes
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import history
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.sources import locate_images

PSEUDO_LABELLERS = ("propose", "relabel")

log = logging.getLogger(__name__)


def read_labels(source: Path | None, images_dir: Path | None, class_agnostic: bool) -> Boxes:
    labels = read_boxes(source, images_dir)
    if len(labels) == 0 or (labels.crowd is not None and labels.crowd.all()):
        raise UserError(f"{source or 'standard input'}: there are no boxes in it; give a file that has some")
    labels = locate_images(labels)
    commands = {step.get("command") for step in history(labels.origin)}
    if labels.classes.clustering is None and commands.isdisjoint(PSEUDO_LABELLERS):
        labels = replace(labels, scores=None)  # real labels may keep the scores of boxes that were corrected
    return labels.class_agnostic() if class_agnostic else labels


def check_validation(validation: Boxes, labels: Boxes, source: Path) -> None:
    if labels.classes.clustering is None and (match_classes(labels.classes, validation.classes) < 0).all():
        raise UserError(f"{source}: has no class of the training labels; give both files the same names")
    if shared := count_shared(labels.images, validation.images):
        log.warning("%s: %d of its images are trained on too, so its AP will be too high", source, shared)
