"""Reading the inputs of `convert` as one set of boxes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.builder import tidy_boxes
from aptdet_cli.boxes.rounds import join_rounds
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.locating import checked_images, found_where_possible, with_true_sizes


def import_boxes(sources: Sequence[Path], images_dir: Path | None = None, split: str | None = None) -> Boxes:
    """Our own files as they are. Other people's are checked against what images there are, and tidied."""
    parts = [read_boxes(source, images_dir, split) for source in sources]
    for position, boxes in enumerate(parts):
        if "command" not in boxes.origin:
            # A tool's export comes without its photos, which an earlier round knows where to find.
            roots = [other.images.root for other in parts if other is not boxes and other.images.root]
            boxes = replace(boxes, images=found_where_possible(boxes.images, roots))
            images = checked_images(boxes) if images_dir else with_true_sizes(boxes.images, labels=boxes)
            boxes = replace(boxes, images=images, origin=made_by("convert", split=split) | boxes.origin)
            # Clipping detections would change their AP.
            parts[position] = tidy_boxes(boxes) if boxes.scores is None else boxes
    return join_rounds(list(zip(map(str, sources), parts, strict=True)))
