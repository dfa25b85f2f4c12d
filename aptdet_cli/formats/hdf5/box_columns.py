"""Boxes as the columns of a table. Proposals have the same ones, and descriptors in place of labels."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from aptdet_cli.boxes import ONE_CLASS, OPTIONAL_COLUMNS, Boxes, Classes, ImageSet, Masks, Ragged, offsets_of
from aptdet_cli.files.provenance import describe_root, find_root, migrate_origin
from aptdet_cli.formats.hdf5.file import Columns, pack_json, unpack_json
from aptdet_cli.formats.hdf5.tables import write_table


def mask_columns(masks: Masks) -> Columns:
    lengths = np.diff(masks.runs.offsets).astype(np.int32)
    return {"mask_runs": masks.runs.data, "mask_lengths": lengths, "mask_grids": masks.grids.astype(np.int32)}


def masks_in(columns: Columns) -> Masks:
    return Masks(Ragged(columns["mask_runs"], offsets_of(columns["mask_lengths"])), columns["mask_grids"])


def write_box_table(boxes: Boxes, output: Path | None) -> None:
    header = {
        "root": describe_root(boxes.images.root, output),
        "origin": boxes.origin,
        "count": len(boxes.images),
        "classes": asdict(boxes.classes),
    }
    columns = {
        "names": pack_json(boxes.images.names.tolist()),
        "ids": pack_json(boxes.images.ids.tolist()),
        "sizes": np.asarray(boxes.images.sizes, np.int32),
        "box_counts": np.diff(boxes.offsets).astype(np.int32),
        "xywh": np.asarray(boxes.xywh, np.float64),
        "labels": np.asarray(boxes.labels, np.int32),
    }
    columns |= {name: getattr(boxes, name) for name in OPTIONAL_COLUMNS if getattr(boxes, name) is not None}
    if boxes.masks is not None:
        columns |= mask_columns(boxes.masks)
    write_table("boxes", header, [columns], output)


def boxes_in(header: dict[str, Any], columns: Columns, source: Path | None, images_dir: Path | None) -> Boxes:
    names, ids = unpack_json(columns["names"]), unpack_json(columns["ids"])
    text = np.dtypes.StringDType()
    images = ImageSet(
        find_root(header["root"], source, images_dir, *names[:1]),
        np.array(names, text),
        np.array(ids, text if ids and isinstance(ids[0], str) else np.int64),
        columns["sizes"],
    )
    classes, origin = ONE_CLASS, migrate_origin(header["origin"])
    if stated := header.get("classes"):
        classes = Classes.from_stored(stated)
    if len(columns.get("skipped", ())):
        origin = origin | {"skipped": unpack_json(columns["skipped"])}
    xywh = columns.get("xywh", np.zeros((0, 4)))  # proposals of no image have no box columns
    return Boxes(
        images,
        classes,
        offsets_of(columns.get("box_counts", np.zeros(0, np.int32))),
        xywh,
        columns["labels"] if "labels" in columns else np.zeros(len(xywh), np.int32),
        **{name: columns.get(name) for name in OPTIONAL_COLUMNS},
        masks=masks_in(columns) if "mask_runs" in columns else None,
        origin=origin,
    )
