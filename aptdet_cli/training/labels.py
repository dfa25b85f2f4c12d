"""Reading the labels of a run, before torch is imported, so that a mistake is reported at once."""

from pathlib import Path

from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.boxes import Boxes
from aptdet_cli.formats.errors import UserError
from aptdet_cli.formats.sources import locate_images


def read_labels(source: Path | None, images_dir: Path | None, class_agnostic: bool) -> Boxes:
    labels = read_boxes(source, images_dir)
    if len(labels) == 0 or (labels.crowd is not None and labels.crowd.all()):
        raise UserError(f"{source or 'standard input'}: there are no boxes in it; give a file that has some")
    labels = locate_images(labels)
    return labels.class_agnostic() if class_agnostic else labels
