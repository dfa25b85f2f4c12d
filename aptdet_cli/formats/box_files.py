"""Reading and writing boxes in either spelling: COCO JSON or HDF5."""

from dataclasses import replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.joining import join_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, open_input
from aptdet_cli.formats.coco.reading import first_character, read_coco
from aptdet_cli.formats.coco.writing import write_coco
from aptdet_cli.formats.hdf5.box_columns import boxes_in, write_box_table
from aptdet_cli.formats.hdf5.tables import open_table

__all__ = ["boxes_from", "join_boxes", "read_boxes", "write_boxes"]

HDF5_SUFFIXES = (".h5", ".hdf5")


def read_boxes(source: Path | None, images_dir: Path | None = None) -> Boxes:
    """COCO JSON, HDF5 boxes or proposals, from a file or a pipe. The contents tell which, not the name."""
    with open_input(source) as opened:
        return boxes_from(opened, images_dir)


def boxes_from(opened: Input, images_dir: Path | None = None) -> Boxes:
    if opened.is_table:
        with open_table(opened, "boxes", "proposals") as table:
            return boxes_in(table.header, table.reader.columns(("descriptors",)), opened.path, images_dir)
    if first_character(opened.head) not in (b"{", b"[", b""):
        raise UserError(f"{opened.name}: is neither COCO JSON in UTF-8 nor HDF5; give a file of boxes")
    return read_coco(opened.file, opened.path, images_dir)


def write_boxes(boxes: Boxes, output: Path | None) -> None:
    """HDF5 under a name that ends in .h5, and COCO JSON anywhere else."""
    # Without the empty entries, joined shards and an unsharded job write the same bytes.
    lists = {key: boxes.origin[key] for key in ("shard", "skipped") if boxes.origin.get(key)}
    origin = {key: value for key, value in boxes.origin.items() if key not in ("shard", "skipped")} | lists
    is_hdf5 = output is not None and output.suffix.lower() in HDF5_SUFFIXES
    (write_box_table if is_hdf5 else write_coco)(replace(boxes, origin=origin), output)
