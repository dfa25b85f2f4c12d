"""Reading any input of `convert`, whichever format it is in."""

from dataclasses import replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.builder import tidy_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.locating import checked_images, files_under, with_true_sizes
from aptdet_cli.formats.voc import read_voc
from aptdet_cli.formats.yolo import read_yolo


def import_boxes(source: Path, images_dir: Path | None = None, split: str | None = None) -> Boxes:
    """Our own files as they are. Other people's are checked against what images there are, and tidied."""
    if source.is_dir() and any(name.lower().endswith(".xml") for name in files_under(source)):
        boxes = read_voc(source, images_dir, split)
    elif source.is_dir() or source.suffix in (".yaml", ".yml"):
        boxes = read_yolo(source, images_dir, split)
    elif split:
        raise UserError(f"{source}: a boxes file has no splits; leave out --split")
    else:
        boxes = read_boxes(source, images_dir)
    if "command" in boxes.origin:
        return boxes
    images = checked_images(boxes) if images_dir else with_true_sizes(boxes.images)
    boxes = replace(boxes, images=images, origin=made_by("convert", split=split) | boxes.origin)
    return tidy_boxes(boxes) if boxes.scores is None else boxes  # clipping detections would change their AP
