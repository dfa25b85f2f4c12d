"""What `info` says about a file or a run: a list of labelled lines."""

from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.files.inputs import Input, open_input
from aptdet_cli.files.provenance import Origin, find_root, history
from aptdet_cli.formats.box_files import boxes_from
from aptdet_cli.formats.hdf5.box_columns import boxes_in
from aptdet_cli.formats.hdf5.file import Columns, join_blocks, unpack_json
from aptdet_cli.formats.hdf5.tables import VERSION, Table, open_table
from aptdet_cli.formats.runs import check_run, open_run

Lines = list[tuple[str, str]]

BULKY = ("map", "pixels", "descriptors")  # how the names of the columns that may not fit in memory start
MOST_NAMED = 10


def summarise(source: Path | None, check: bool) -> Lines:
    """With `check`, read every byte that carries data, and so test every checksum."""
    if source is not None and source.is_dir():
        return _run_lines(source, check)
    with open_input(source) as opened:
        if not opened.is_table:
            boxes = boxes_from(opened)
            return [("kind", "boxes, COCO JSON"), *_box_lines(boxes), *_origin_lines(boxes.origin)]
        with open_table(opened, "boxes", "proposals", "features") as table:
            return _table_lines(opened, table, check)


def _table_lines(opened: Input, table: Table, check: bool) -> Lines:
    blocks = table.reader.blocks()
    first = next(blocks)
    widths = {name: values.shape[1] for name, values in first.items() if name.startswith(BULKY)}
    if check or opened.is_stream or table.kind == "boxes":
        columns = join_blocks([_without_bulk(first), *map(_without_bulk, blocks)])
    else:
        columns = table.reader.columns(without=tuple(widths))
    form = "stream of HDF5 files" if opened.is_stream else "HDF5"
    lines = [("kind", f"{table.kind}, {form}, format {VERSION}")]
    if table.kind == "features":
        root = find_root(table.header["root"], opened.path, None, *unpack_json(columns["names"])[:1])
        channels = ", ".join(str(width) for name, width in widths.items() if name != "pixels")
        lines += [_images_line(len(columns["sizes"]), root), ("channels", channels or "none")]
        return lines + _origin_lines(table.header["origin"] | {"skipped": unpack_json(columns["skipped"])})
    boxes = boxes_in(table.header, columns, opened.path, None)
    lines += _box_lines(boxes) + [(name, f"{width} wide") for name, width in widths.items()]
    return lines + _origin_lines(boxes.origin)


def _without_bulk(block: Columns) -> Columns:
    return {name: values for name, values in block.items() if not name.startswith(BULKY)}


def _images_line(count: int, root: Path | None) -> tuple[str, str]:
    return "images", f"{count} in {root}" if root else str(count)


def _box_lines(boxes: Boxes) -> Lines:
    text = f"{len(boxes)}, {len(boxes) / max(len(boxes.images), 1):.1f} an image"
    if boxes.scores is not None:
        text += ", with scores"
    if boxes.masks is not None:
        text += f", {np.count_nonzero(np.diff(boxes.masks.runs.offsets))} with masks"
    return [_images_line(len(boxes.images), boxes.images.root), ("boxes", text), _classes_line(boxes.classes)]


def _classes_line(classes: Classes) -> tuple[str, str]:
    if classes.clustering:
        return "classes", f"{len(classes)} pseudo-classes of clustering {classes.clustering}"
    return "classes", _listed(list(classes.names))


def _listed(names: list[str]) -> str:
    shown = names[:MOST_NAMED] + ["..."] * (len(names) > MOST_NAMED)
    return f"{len(names)}: {', '.join(shown)}" if names else "0"


def _origin_lines(origin: Origin) -> Lines:
    lines = []
    if mark := origin.get("shard"):
        whole = f"a list of {mark['images']} images with digest {mark['digest']}"
        lines.append(("shard", f"{mark['index']}/{mark['count']} of {whole}"))
    if skipped := origin.get("skipped"):
        lines.append(("skipped", _listed([entry["name"] for entry in skipped])))
    steps = [step for step in history(origin) if "command" in step]
    for number, step in enumerate(steps):
        settings = (f"{key}={value}" for key, value in step.get("settings", {}).items() if value is not None)
        lines.append(("after" if number else "made by", " ".join(["aptdet", step["command"], *settings])))
    return lines


def _run_lines(folder: Path, check: bool) -> Lines:
    run = open_run(folder)
    if check:
        check_run(run)
    model, records = run.recipe["model"], run.metrics()
    lines = [
        ("kind", "run, finished" if run.finished else "run, unfinished: the same command resumes it"),
        ("detector", f"{model['detector']} on {model['backbone']}"),
        _classes_line(run.classes),
        ("steps", str(max((record["step"] for record in records), default=0))),
    ]
    latest = {name: value for record in records for name, value in record.items()}
    lines += [(f"last {name}", f"{latest[name]:.4g}") for name in ("loss", "AP", "AP50") if name in latest]
    notes = {key: value for key, value in run.origin.items() if key not in ("command", "settings")}
    lines += [(key, str(value)) for key, value in (notes | {"model sha256": run.digest}).items() if value]
    return lines + _origin_lines(run.origin)
