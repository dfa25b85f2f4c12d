"""What `info` says about a file or a run: facts as plain JSON values, and the same as labelled lines."""

from pathlib import Path
from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.files.inputs import Input, open_input
from aptdet_cli.files.provenance import Origin, find_root, history
from aptdet_cli.formats.box_files import boxes_from, read_boxes
from aptdet_cli.formats.hdf5.box_columns import boxes_in
from aptdet_cli.formats.hdf5.file import Columns, join_blocks, unpack_json
from aptdet_cli.formats.hdf5.tables import VERSION, Table, open_table
from aptdet_cli.formats.runs import CARD, check_run, open_run
from aptdet_cli.formats.table import format_of
from aptdet_cli.formats.yolo.settings import YAML_SUFFIXES

Facts = dict[str, Any]
Lines = list[tuple[str, str]]

BULKY = ("map", "pixels", "descriptors")  # how the names of the columns that may not fit in memory start
MOST_NAMED = 10


def summarise(source: Path | None, check: bool) -> Facts:
    """With `check`, read every byte that carries data, and so test every checksum."""
    if source is not None and (source / CARD).is_file():
        return _run_facts(source, check)
    if source is not None and (source.is_dir() or source.suffix in YAML_SUFFIXES):
        return {"kind": "boxes", "format": "a folder of labels"} | _box_facts(read_boxes(source))
    with open_input(source) as opened:
        if not opened.is_table:
            known = format_of(opened)
            return {"kind": "boxes", "format": known.name if known else "COCO JSON"} | _box_facts(
                boxes_from(opened)
            )
        with open_table(opened, "boxes", "proposals", "features") as table:
            form = "stream of HDF5 files" if opened.is_stream else "HDF5"
            return {"kind": table.kind, "format": f"{form}, format {VERSION}"} | _table_facts(
                opened, table, check
            )


def _table_facts(opened: Input, table: Table, check: bool) -> Facts:
    blocks = table.reader.blocks()
    first = next(blocks)
    widths = {name: values.shape[1] for name, values in first.items() if name.startswith(BULKY)}
    if check or opened.is_stream or table.kind == "boxes":
        columns = join_blocks([_without_bulk(first), *map(_without_bulk, blocks)])
    else:
        columns = table.reader.columns(without=tuple(widths))
    if table.kind != "features":
        return _box_facts(boxes_in(table.header, columns, opened.path, None)) | widths
    root = find_root(table.header["root"], opened.path, None, *unpack_json(columns["names"])[:1])
    tiles = int(columns["tiles"].any(axis=1).sum()) if "tiles" in columns else 0
    return {
        "images": len(columns["sizes"]) - tiles,
        "tiles": tiles,
        "root": root and str(root),
        "channels": [width for name, width in widths.items() if name != "pixels"],
        "origin": table.header["origin"] | {"skipped": unpack_json(columns["skipped"])},
    }


def _without_bulk(block: Columns) -> Columns:
    return {name: values for name, values in block.items() if not name.startswith(BULKY)}


def _box_facts(boxes: Boxes) -> Facts:
    facts = {"images": len(boxes.images), "root": boxes.images.root and str(boxes.images.root)}
    masks = int(np.count_nonzero(np.diff(boxes.masks.runs.offsets))) if boxes.masks else 0
    facts |= {"boxes": len(boxes), "scores": boxes.scores is not None, "masks": masks}
    return facts | _class_facts(boxes.classes) | {"origin": boxes.origin}


def _class_facts(classes: Classes) -> Facts:
    return {"classes": len(classes), "class_names": list(classes.names), "clustering": classes.clustering}


def _run_facts(folder: Path, check: bool) -> Facts:
    run = open_run(folder)
    if check:
        check_run(run)
    latest = {name: value for record in run.metrics() for name, value in record.items()}
    return {
        "kind": "run",
        "finished": run.finished,
        **{key: run.recipe["model"][key] for key in ("detector", "backbone")},
        **{key: run.origin.get(key) for key in ("images", "steps")},
        "steps_done": latest.get("step", 0),
        "last": {name: latest[name] for name in ("loss", "AP", "AP50") if name in latest},
        "sha256": run.digest,
        **_class_facts(run.classes),
        "origin": run.origin,
    }


def as_lines(facts: Facts) -> Lines:
    lines = _run_lines(facts) if facts["kind"] == "run" else _file_lines(facts)
    return lines + _origin_lines(facts["origin"])


def _file_lines(facts: Facts) -> Lines:
    images, root = facts["images"], facts["root"]
    lines = [
        ("kind", "{kind}, {format}".format(**facts)),
        ("images", f"{images} in {root}" if root else str(images)),
    ]
    if facts["kind"] == "features":
        lines += [("tiles", str(facts["tiles"]))] * bool(facts["tiles"])
        return [*lines, ("channels", ", ".join(map(str, facts["channels"])) or "none")]
    parts = [facts["boxes"], f"{facts['boxes'] / max(images, 1):.1f} an image"]
    parts += ["with scores"] * facts["scores"] + [f"{facts['masks']} with masks"] * bool(facts["masks"])
    lines += [("boxes", ", ".join(map(str, parts))), _classes_line(facts)]
    return lines + [(name, f"{facts[name]} wide") for name in facts if name.startswith(BULKY)]


def _run_lines(facts: Facts) -> Lines:
    lines = [
        ("kind", "run, finished" if facts["finished"] else "run, unfinished: the same command resumes it"),
        ("detector", "{detector} on {backbone}".format(**facts)),
        _classes_line(facts),
        ("steps done", str(facts["steps_done"])),
        *((f"last {name}", f"{value:.4g}") for name, value in facts["last"].items()),
    ]
    notes = {key: value for key, value in facts["origin"].items() if key not in ("command", "settings")}
    return lines + [
        (key, str(value)) for key, value in (notes | {"model sha256": facts["sha256"]}).items() if value
    ]


def _classes_line(facts: Facts) -> tuple[str, str]:
    if facts["clustering"]:
        return "classes", "{classes} pseudo-classes of clustering {clustering}".format(**facts)
    return "classes", _listed(facts["class_names"])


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
