"""Writing a data set in ultralytics' layout."""

import logging
from pathlib import Path

import numpy as np
import yaml

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.errors import UserError
from aptdet_cli.formats.image_copies import copy_images

log = logging.getLogger(__name__)


def write_yolo(train: Boxes, val: Boxes | None, folder: Path, link: bool = False) -> None:
    """Classes are numbered from 0, in the order of `train`. The images must have been located."""
    if val is None:
        log.warning("without --val, data.yaml validates on the training images")
    else:
        labels = match_classes(val.classes, train.classes)[val.labels]
        if (labels < 0).any():
            name = val.classes.names[val.labels[labels.argmin()]]
            raise UserError(f"--val: its class {name!r} is not a class of the input; use one class list")
        _write_split(val, labels, folder, "val", link)
    _write_split(train, train.labels, folder, "train", link)
    settings = {
        "train": "images/train",
        "val": "images/train" if val is None else "images/val",
        "names": dict(enumerate(train.classes.names)),
    }
    (folder / "data.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), "utf-8")


def _write_split(boxes: Boxes, labels: np.ndarray, folder: Path, split: str, link: bool) -> None:
    for image, name in copy_images(boxes.images, folder / "images" / split, link=link, add_suffix=False):
        label_file = (folder / "labels" / split / name).with_suffix(".txt")
        if label_file.exists():
            source = boxes.images.path(image)
            raise UserError(f"{source}: would share its label file with another image; rename one of them")
        label_file.parent.mkdir(parents=True, exist_ok=True)
        rows, size = boxes.rows(image), boxes.images.sizes[image]
        corner, extent = boxes.xywh[rows, :2] / size, boxes.xywh[rows, 2:] / size
        shares = np.hstack([corner + extent / 2, extent]).clip(0, 1)
        np.savetxt(label_file, np.column_stack([labels[rows], shares]), "%d %.6f %.6f %.6f %.6f")
