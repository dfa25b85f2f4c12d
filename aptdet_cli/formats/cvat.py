"""CVAT for images 1.1: one XML file for a task or a project."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from lxml import etree

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import encode_mask
from aptdet_cli.boxes.shapes import box_around_ellipse, box_around_points, rotated_box
from aptdet_cli.files.images import MAX_PIXELS
from aptdet_cli.formats.image_copies import copy_images
from aptdet_cli.formats.records import Record, Shape, parse_xml, polygon_shape, stated_size

CORNERS = ("xtl", "ytl", "xbr", "ybr")


def recognises(head: bytes) -> bool:
    return bool(re.search(rb"<annotations[\s>/]", head))


def parse(file: IO[bytes]) -> Iterator[Record]:
    tree = parse_xml(file)
    if tree.find("track") is not None:
        raise ValueError('it has the tracks of "CVAT for video", where "CVAT for images" is needed')
    # A project's images lie in a folder for each subset.
    has_folders = len({image.get("subset") for image in tree.iterfind("image")}) > 1
    for image in tree.iterfind("image"):
        name = f"{image.get('subset')}/" * has_folders + image.attrib["name"]
        record = Record(name, stated_size(image.get("width"), image.get("height")))
        for element in image.iterchildren("*"):
            if shape := _shape(element, record.size):
                record.shapes.append(shape)
            elif element.tag != "tag":  # a class of the whole image
                record.passed_over.append(element.tag)
        yield record


def _shape(element: Any, size: tuple[int, int]) -> Shape | None:
    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    name, degrees = element.get("label", "object"), float(element.get("rotation", 0))
    match element.tag:
        case "box":
            return Shape(name, rotated_box(box_around_points(numbers(*CORNERS)), degrees))
        case "ellipse":
            return Shape(name, box_around_ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees))
        case "polygon":
            points = [point.split(",") for point in element.attrib["points"].split(";")]
            return polygon_shape(name, [np.array(points, float)], size)
        case "mask":
            xywh = numbers("left", "top", "width", "height")
            return Shape(name, xywh, mask=(_mask_runs(element.attrib["rle"], xywh, size), *size))
    return None


def _mask_runs(text: str, xywh: list[float], size: tuple[int, int]) -> bytes:
    """CVAT's runs go along the rows of the box, and start with the background."""
    left, top, width, height = map(int, xywh)
    lengths = [int(word) for word in text.split(",")]
    if not sum(lengths) == width * height <= size[0] * size[1] <= MAX_PIXELS:
        raise ValueError("a mask's run lengths do not fit its box and image")
    mask = np.zeros(size[::-1], bool)
    inside = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    mask[top : top + height, left : left + width] = inside.reshape(height, width)
    return encode_mask(mask)


def write_cvat(boxes: Boxes, folder: Path) -> None:
    """images/ for a new task, labels.json for its "Raw" label editor, and annotations.xml to upload to it."""
    tree = etree.Element("annotations")
    etree.SubElement(tree, "version").text = "1.1"
    labels = etree.SubElement(etree.SubElement(etree.SubElement(tree, "meta"), "task"), "labels")
    names = list(dict.fromkeys(boxes.classes.names))
    for name in names:
        etree.SubElement(etree.SubElement(labels, "label"), "name").text = name
    for number, (image, name) in enumerate(copy_images(boxes.images, folder / "images")):
        width, height = map(str, boxes.images.sizes[image])
        element = etree.SubElement(tree, "image", id=str(number), name=name, width=width, height=height)
        rows = boxes.rows(image)
        for (x, y, w, h), label in zip(boxes.xywh[rows], boxes.labels[rows], strict=True):
            corners = {key: f"{value:.2f}" for key, value in zip(CORNERS, (x, y, x + w, y + h), strict=True)}
            etree.SubElement(element, "box", label=boxes.classes.names[label], occluded="0", **corners)
    xml = etree.tostring(tree, encoding="utf-8", xml_declaration=True, pretty_print=True)
    (folder / "annotations.xml").write_bytes(xml)
    (folder / "labels.json").write_text(json.dumps([{"name": name, "attributes": []} for name in names]))
