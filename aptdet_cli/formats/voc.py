"""PASCAL VOC: one XML file for each image."""

import math
import re
from collections.abc import Iterator
from typing import IO, Any

from aptdet_cli.boxes.shapes import rotated_box, voc_box
from aptdet_cli.formats.records import Record, Shape, parse_xml, stated_size


def recognises(head: bytes) -> bool:
    return bool(re.search(rb"<annotation[\s>/]", head))


def parse(file: IO[bytes]) -> Iterator[Record]:
    tree = parse_xml(file)
    name = (tree.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]
    size = stated_size(*(_text(tree, f"size/{side}", "0") for side in ("width", "height")))
    yield Record(name, size, [_shape(element) for element in tree.iterfind("object")])


def _shape(element: Any) -> Shape:
    if element.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = _numbers(element, "robndbox", "cx", "cy", "w", "h", "angle")
        xywh = rotated_box([x - width / 2, y - height / 2, width, height], math.degrees(angle))
    else:
        xywh = voc_box(*_numbers(element, "bndbox", "xmin", "ymin", "xmax", "ymax"))
        if degrees := float(_text(element, "attributes/attribute[name='rotation']/value", "0")):  # CVAT's
            xywh = rotated_box(xywh, degrees)
    difficult = _text(element, "difficult", "0").lower() in ("1", "true")
    return Shape(_text(element, "name"), xywh, difficult=difficult)


def _numbers(element: Any, parent: str, *tags: str) -> list[float]:
    return [float(_text(element, f"{parent}/{tag}")) for tag in tags]


def _text(element: Any, tag: str, default: str = "") -> str:
    if not (text := (element.findtext(tag) or "").strip() or default):
        raise ValueError(f"an object has no {tag}")
    return text
