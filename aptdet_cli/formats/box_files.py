"""Reading boxes in any format, and writing them in the one that a name asks for."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.joining import join_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, open_input
from aptdet_cli.formats.coco import first_character, write_coco
from aptdet_cli.formats.csv_table import write_csv
from aptdet_cli.formats.folders import read_folder, read_image_files
from aptdet_cli.formats.hdf5.box_columns import boxes_in, write_box_table
from aptdet_cli.formats.hdf5.tables import open_table
from aptdet_cli.formats.json_lines import write_json_lines
from aptdet_cli.formats.label_files import only_images
from aptdet_cli.formats.locating import found_where_possible, with_true_sizes
from aptdet_cli.formats.table import COCO, FORMAT_NAMES, format_of
from aptdet_cli.formats.yolo import read_yolo
from aptdet_cli.formats.yolo.settings import YAML_SUFFIXES

__all__ = ["boxes_from", "holds_boxes", "join_boxes", "read_boxes", "streaming_writer", "write_boxes"]

StreamingWriter = Callable[[Iterable[Boxes], Path | None], None]

JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[]{])')  # a path may start with a bracket too
HDF5_SUFFIXES = (".h5", ".hdf5")
STREAMING_WRITERS: dict[str, StreamingWriter] = {"csv": write_csv, "jsonl": write_json_lines}

log = logging.getLogger(__name__)


def read_boxes(
    source: str | Path | None, images_dir: str | Path | None = None, split: str | None = None
) -> Boxes:
    """Boxes, proposals or any tool's labels, from a file, a pipe or a folder. The contents tell which."""
    source, images_dir = (None if path is None else Path(path) for path in (source, images_dir))
    if source and source.is_dir():
        return _in_pixels(read_folder(source, images_dir, split), source)
    if source and source.suffix in YAML_SUFFIXES and source.is_file():
        return read_yolo(source, images_dir, split)
    if split:
        raise UserError(f"{source}: one file has no splits; leave out --split, or give its folder")
    with open_input(source) as opened:
        return boxes_from(opened, images_dir)


def holds_boxes(opened: Input) -> bool:
    """Any JSON counts, as the head of a pipe may be too short to tell which."""
    return opened.is_table or bool(JSON_START.match(opened.head)) or format_of(opened) is not None


def boxes_from(opened: Input, images_dir: Path | None = None) -> Boxes:
    if opened.is_table:
        with open_table(opened, "boxes", "proposals") as table:
            return boxes_in(table.header, table.reader.columns(("descriptors",)), opened.path, images_dir)
    format_ = format_of(opened)
    if format_ is None and first_character(opened.head) not in (b"{", b"[", b""):
        raise UserError(
            f"{opened.name}: is in no format of boxes; give HDF5, {FORMAT_NAMES} with a header such as "
            "filename,class,xmin,ymin,xmax,ymax, or a folder of labels"
        )
    if format_ and format_.file_per_image and opened.path:
        folder = opened.path.parent.resolve()
        pictures = only_images(path.name for path in folder.iterdir())
        boxes = read_image_files(format_, folder, [opened.path.name], images_dir, pictures)
    else:
        boxes = (format_ or COCO).read(opened, images_dir)  # COCO's reader says what other JSON lacks
    return _in_pixels(boxes, opened.name)


def _in_pixels(boxes: Boxes, source: object) -> Boxes:
    """Boxes that all lie within the first pixel are shares of their images' sizes."""
    if (
        "command" in boxes.origin
        or not len(boxes)
        or boxes.xywh.max() > 1
        or not (boxes.xywh[:, 2:] % 1).any()
    ):
        return boxes
    images = boxes.images if boxes.images.sizes.all() else with_true_sizes(found_where_possible(boxes.images))
    sizes = images.sizes[boxes.image_of_rows()]
    # Past the edge, they may be centres or corners.
    if not sizes.all() or (boxes.xywh[:, :2] + boxes.xywh[:, 2:]).max() > 1.01:
        raise UserError(f"{source}: every box is under a pixel; write x, y, width and height in pixels")
    log.warning("%s: every box is under a pixel, so they are read as shares of their images' sizes", source)
    xywh = (boxes.xywh.reshape(-1, 2, 2) * sizes[:, None]).reshape(-1, 4).round(3)
    return replace(boxes, images=images, xywh=xywh, areas=None, masks=None)


def streaming_writer(output: Path | None) -> StreamingWriter | None:
    suffix = output.suffix.lower().replace("ndjson", "jsonl") if output else ""
    return STREAMING_WRITERS.get(suffix.removeprefix("."))


def write_boxes(boxes: Boxes, output: str | Path | None) -> None:
    """HDF5, CSV or JSON lines under a name that ends in .h5, .csv or .jsonl, and COCO JSON anywhere else."""
    output = None if output is None else Path(output)
    if writer := streaming_writer(output):
        writer([boxes], output)
        return
    # Without the empty entries, joined shards and an unsharded job write the same bytes.
    lists = {key: boxes.origin[key] for key in ("shard", "skipped") if boxes.origin.get(key)}
    origin = {key: value for key, value in boxes.origin.items() if key not in ("shard", "skipped")} | lists
    is_hdf5 = output is not None and output.suffix.lower() in HDF5_SUFFIXES
    (write_box_table if is_hdf5 else write_coco)(replace(boxes, origin=origin), output)
