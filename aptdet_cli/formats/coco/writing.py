"""Writing COCO JSON as a stream, one image's boxes at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import full_size_mask
from aptdet_cli.files.output import open_output
from aptdet_cli.files.provenance import describe_root
from aptdet_cli.formats.coco.reading import VERSION

# Escaping all but ASCII lets pycocotools, which opens files in the locale's encoding, read any name.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def write_coco(boxes: Boxes, output: Path | None) -> None:
    """A whole dataset. The annotations come last, so that a reader finds the rest at once."""
    classes = zip(boxes.classes.ids, boxes.classes.names, strict=True)
    categories = [{"id": id_, "name": name} for id_, name in classes]
    with open_output(output, binary_data=False) as file:
        file.write(f'{{"info":{_encode(_info(boxes, output))},\n"categories":'.encode())
        _write_list(file, ([category] for category in categories))
        file.write(b',\n"images":')
        _write_list(file, _images(boxes))
        file.write(b',\n"annotations":')
        _write_list(file, _annotations(boxes, bare=False))
        file.write(b"}\n")


def write_coco_results(boxes: Boxes, output: Path | None) -> None:
    """The bare list that COCO's evaluation server and `loadRes` take."""
    with open_output(output, binary_data=False) as file:
        _write_list(file, _annotations(boxes, bare=True))
        file.write(b"\n")


def _write_list(file: IO[bytes], groups: Iterable[list[dict]]) -> None:
    """One list of all the groups' entries, with a line for each group."""
    separator = "\n"
    file.write(b"[")
    for group in filter(None, groups):
        file.write((separator + _encode(group)[1:-1]).encode())
        separator = ",\n"
    file.write(b"\n]")


def _info(boxes: Boxes, output: Path | None) -> dict[str, Any]:
    ours = {
        "kind": "boxes",
        "version": VERSION,
        "root": describe_root(boxes.images.root, output),
        "clustering": boxes.classes.clustering,
        "origin": boxes.origin,
    }
    if boxes.classes.centroids:
        ours["centroids"] = boxes.classes.centroids
    return {"description": "Written by aptdet", "aptdet": ours}


def _images(boxes: Boxes) -> Iterator[list[dict]]:
    images = boxes.images
    for id_, name, size in zip(images.ids.tolist(), images.names, images.sizes, strict=True):
        yield [{"id": id_, "file_name": name, "width": int(size[0]), "height": int(size[1])}]


def _annotations(boxes: Boxes, bare: bool) -> Iterator[list[dict]]:
    for image, image_id in enumerate(boxes.images.ids.tolist()):
        rows = boxes.rows(image)
        width, height = boxes.images.sizes[image].tolist()
        entries = []
        columns = boxes.xywh[rows].tolist(), boxes.labels[rows].tolist()
        for row, (xywh, label) in enumerate(zip(*columns, strict=True), rows.start):
            entry = {"image_id": image_id, "category_id": boxes.classes.ids[label], "bbox": xywh}
            if not bare:
                entry["id"] = row + 1
                entry["area"] = xywh[2] * xywh[3] if boxes.areas is None else boxes.areas.item(row)
                entry["iscrowd"] = 0 if boxes.crowd is None else int(boxes.crowd.item(row))
                if boxes.difficult is not None and boxes.difficult[row]:
                    entry["difficult"] = 1
            if bare or boxes.scores is not None:
                entry["score"] = 1.0 if boxes.scores is None else boxes.scores.item(row)
            if mask := full_size_mask(boxes, row, width, height):
                entry["segmentation"] = {"size": mask["size"], "counts": mask["counts"].decode()}
            entries.append(entry)
        yield entries
