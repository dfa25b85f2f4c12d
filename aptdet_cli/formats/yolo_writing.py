"""Writing a data set in ultralytics' layout, with links in place of copies of the images."""

import logging
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import count_shared, match_classes
from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path, check_output

log = logging.getLogger(__name__)


def write_yolo(train: Boxes, val: Boxes | None, output: Path) -> None:
    """Classes are numbered from 0, in the order of `train`. The images must have been located."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output}: is already there; remove it, or give -o a new folder")
    if not output.exists():
        check_output(output, binary_data=False)
    if val and (shared := count_shared(train.images, val.images)):
        raise UserError(
            f"--val: {shared} of its images are training images too; give a file of other images,"
            " as `aptdet convert --split val` writes"
        )
    with atomic_path(output) as folder:
        _write_split(train, train.labels, folder, "train")
        if val is None:
            log.warning("without --val, data.yaml validates on the training images")
        else:
            labels = match_classes(val.classes, train.classes)[val.labels]
            if (labels < 0).any():
                name = val.classes.names[val.labels[labels.argmin()]]
                raise UserError(f"--val: its class {name!r} is not a class of the input; use one class list")
            _write_split(val, labels, folder, "val")
        settings = {
            "train": "images/train",
            "val": "images/train" if val is None else "images/val",
            "names": dict(enumerate(train.classes.names)),
        }
        (folder / "data.yaml").write_text(
            yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), "utf-8"
        )


def _write_split(boxes: Boxes, labels: np.ndarray, folder: Path, split: str) -> None:
    crowd = np.zeros(len(boxes), bool) if boxes.crowd is None else boxes.crowd
    if crowd.any():
        log.warning("left out %d crowd boxes, which YOLO cannot mark", crowd.sum())
    for image, name in enumerate(boxes.images.names.tolist()):
        source, size = boxes.images.path(image), boxes.images.sizes[image]
        if not (source.is_file() and size.all()):
            log.warning("skipped %s, which cannot be read", source)
            continue
        # ultralytics finds a label by replacing the last folder called "images", so none may lie inside.
        *folders, file = PurePosixPath(name).parts
        inside = Path(split, *(part for part in folders if part not in ("/", "..", "images")), file)
        link, label_file = folder / "images" / inside, (folder / "labels" / inside).with_suffix(".txt")
        if label_file.exists():
            raise UserError(f"{source}: would share its label file with another image; rename one of them")
        for path in (link, label_file):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.absolute())
        rows = boxes.offsets[image] + np.flatnonzero(~crowd[boxes.rows(image)])
        corner, extent = boxes.xywh[rows, :2] / size, boxes.xywh[rows, 2:] / size
        shares = np.hstack([corner + extent / 2, extent]).clip(0, 1)
        np.savetxt(label_file, np.column_stack([labels[rows], shares]), "%d %.6f %.6f %.6f %.6f")
