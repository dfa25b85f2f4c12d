"""Folders for other tools: a data set to train on, or photos to label with boxes already drawn."""

import logging
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.errors import UserError
from aptdet_cli.files.drawn import mark_drawn
from aptdet_cli.files.output import atomic_path, check_output
from aptdet_cli.files.provenance import history
from aptdet_cli.formats.cvat import write_cvat
from aptdet_cli.formats.label_studio import write_label_studio
from aptdet_cli.formats.sources import locate_images
from aptdet_cli.formats.yolo import write_yolo

MIN_SCORE = 0.3

log = logging.getLogger(__name__)


def check_new_folder(output: Path) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output}: is already there; remove it, or give -o a new folder")
    if not output.exists():
        check_output(output, binary_data=False)


def above_score(boxes: Boxes, min_score: float) -> Boxes:
    if boxes.scores is None or not (low := boxes.scores < min_score).any():
        return boxes
    log.warning(
        "left out %d of %d boxes, which score under %g; see --min-score", low.sum(), len(boxes), min_score
    )
    return boxes.keep(~low)


def export_yolo(train: Boxes, val: Boxes | None, output: Path, min_score: float | None, link: bool) -> None:
    train = _as_labels(train, min_score)
    if val is not None:
        val = _as_labels(val, min_score)
        if (held_out := is_copy(train.images, val.images)).all():
            raise UserError("--val: it has every training image too; give a file of other images")
        if held_out.any():
            log.warning("left out %d training images that --val has too", held_out.sum())
            train = train.take_images(np.flatnonzero(~held_out))
    if not len(train):
        raise UserError("no box is left to train on; lower --min-score, or give labels")
    with atomic_path(output) as folder:
        write_yolo(train, val, folder, link)


def export_for_labelling(boxes: Boxes, tool: str, output: Path, min_score: float | None) -> None:
    if boxes.classes.clustering:
        log.warning("pseudo-classes have no names, so every box is an 'object'; add your classes in the tool")
        boxes = boxes.class_agnostic()
    boxes, final = _as_labels(boxes, min_score), output.resolve()
    with atomic_path(output) as folder:
        if tool == "cvat":
            write_cvat(boxes, folder)
            steps = (
                f"make a task from {final}/images and labels.json, then upload annotations.xml as CVAT 1.1"
            )
        else:
            write_label_studio(boxes, folder, final.name)
            steps = (
                f"start Label Studio with LOCAL_FILES_SERVING_ENABLED=true "
                f"LOCAL_FILES_DOCUMENT_ROOT={final.parent}, make a project from config.xml, "
                f"add the local storage {final}/images without syncing it, and import tasks.json"
            )
        # The folder may lie among the photos, where its copies must not pass for more of them.
        mark_drawn([path for path in (folder / "images").rglob("*") if path.is_file()])
    log.info("next, %s", steps)


def _as_labels(boxes: Boxes, min_score: float | None) -> Boxes:
    """Located, and without what the other tools would take for a certain object."""
    if min_score is None:  # the scores of stage 0 only rank the regions that it has already chosen
        min_score = 0 if history(boxes.origin)[-1].get("command") in ("propose", "cluster") else MIN_SCORE
    boxes = above_score(boxes, min_score)
    if boxes.crowd is not None and boxes.crowd.any():
        log.warning("left out %d crowd or difficult boxes, which the format cannot mark", boxes.crowd.sum())
        boxes = boxes.keep(~boxes.crowd)
    return locate_images(boxes)
