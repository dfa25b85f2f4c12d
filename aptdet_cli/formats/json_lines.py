"""JSON lines: an object for each image, so that a pipe can work on one while the next is detected."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from aptdet_cli.boxes import Boxes
from aptdet_cli.files.output import open_output
from aptdet_cli.formats.records import Record, Shape, stated_size


def recognises(head: bytes) -> bool:
    first_line = head.lstrip().partition(b"\n")[0]
    return bool(re.search(rb'"boxes"\s*:', first_line)) and b'"file_name"' in first_line


def parse(file: IO[bytes]) -> Iterator[Record]:
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                image = json.loads(line)
                size = stated_size(image.get("width"), image.get("height"))
                shapes = [_shape(box) for box in image["boxes"]]
                yield Record(image["file_name"], size, shapes, folder=image.get("image_folder", ""))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is cut short, or not JSON") from error


def _shape(box: dict[str, Any]) -> Shape:
    x, y, width, height = map(float, box["bbox"])
    score = None if box.get("score") is None else float(box["score"])
    return Shape(
        str(box["class"]), [x, y, width, height], score, bool(box.get("iscrowd")), bool(box.get("difficult"))
    )


def write_json_lines(parts: Iterable[Boxes], output: Path | None) -> None:
    """Each part is written and flushed before the next is asked for."""
    with open_output(output, binary_data=False) as file:
        for boxes in parts:
            for image, name in enumerate(boxes.images.names.tolist()):
                width, height = boxes.images.sizes[image].tolist()
                entries = [_entry(boxes, row) for row in range(*boxes.offsets[image : image + 2])]
                line = {"file_name": name, "width": width, "height": height, "boxes": entries}
                line["image_folder"] = str(boxes.images.root or "")
                file.write(f"{json.dumps(line, separators=(',', ':'))}\n".encode())
            file.flush()


def _entry(boxes: Boxes, row: int) -> dict[str, Any]:
    entry = {"class": boxes.classes.names[boxes.labels[row]], "bbox": boxes.xywh[row].tolist()}
    if boxes.scores is not None:
        entry["score"] = boxes.scores.item(row)
    marks = {"iscrowd": boxes.crowd, "difficult": boxes.difficult}
    return entry | {key: 1 for key, column in marks.items() if column is not None and column[row]}
