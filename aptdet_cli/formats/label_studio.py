"""Label Studio's JSON: a list of tasks, with shapes in percent of their image."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

import numpy as np
from lxml import etree

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.shapes import box_around_ellipse, rotated_box
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.formats.image_copies import copy_images
from aptdet_cli.formats.records import Record, Shape, polygon_shape, stated_size

LOCAL_FILES = "/data/local-files/?d="
CLASS_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")

log = logging.getLogger(__name__)


def recognises(head: bytes) -> bool:
    keys = rb'"(annotations|completions|data|annotation_id|original_width)"\s*:'
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\[", head) and re.search(keys, head))


def parse(file: IO[bytes]) -> Iterator[Record]:
    tasks = json.load(file)
    records = {}  # a photo that was imported twice has the labels of its later task
    done = [(task, regions) for task in tasks if (regions := _regions(task)) is not None]
    if not done:
        raise ValueError("none of its tasks has been submitted")
    if len(done) < len(tasks):
        log.warning(
            "left out %d of %d tasks, which were skipped or not submitted", len(tasks) - len(done), len(tasks)
        )
    for task, regions in done:
        record = _image(task.get("data", task))
        for region in regions:
            record.size = max(
                record.size, stated_size(region.get("original_width"), region.get("original_height"))
            )
            if shape := _shape(region, record.size):
                record.shapes.append(shape)
            elif "original_width" in region:  # others are about the whole image, or relate two regions
                record.passed_over.append(region.get("type", "other"))
        records[record.folder, record.name] = record
    yield from records.values()


def _image(data: dict[str, Any]) -> Record:
    if "image_folder" in data:  # a task that we wrote knows its original
        return Record(data["file_name"], folder=data["image_folder"])
    paths = {key: _path(value) for key, value in data.items() if isinstance(value, str)}
    images = (path for path in paths.values() if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES)
    return Record(paths.get("image") or next(images, None) or paths["image"])


def _path(address: str) -> str:
    if LOCAL_FILES in address:
        return unquote(address.partition(LOCAL_FILES)[2])
    if "/upload/" in address:  # the folder is only the project's number
        return unquote(address.rpartition("/")[2])
    return unquote(urlsplit(address).path).lstrip("/") if "://" in address else address


def _regions(task: dict[str, Any]) -> list[dict] | None:
    """Each region's values in one dictionary, or None for a task that nobody has done."""
    if "data" not in task:  # JSON-MIN
        lists = (value for value in task.values() if isinstance(value, list))
        regions = [entry for entries in lists for entry in entries if isinstance(entry, dict)]
        return regions if regions or task.get("annotation_id") else None
    # An export always has annotations, if only an empty list, so its predictions never pass for labels.
    answers = task.get("annotations", task.get("completions", task.get("predictions", [])))
    if not (answers := [answer for answer in answers if not answer.get("was_cancelled")]):
        return None
    best = max(reversed(answers), key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or ""))
    by_id: dict[object, dict] = defaultdict(dict)  # a shape and its class may be two results
    for number, result in enumerate(best["result"]):
        by_id[result.get("id", number)] |= result | result.get("value", {})
    checked = "annotations" in task or "completions" in task  # an accepted prediction keeps its score
    return [region | {"score": None} if checked else region for region in by_id.values()]


def _shape(region: dict[str, Any], size: tuple[int, int]) -> Shape | None:
    def pixels(*keys: str) -> np.ndarray:
        if not all(size):
            raise KeyError("original_width")
        return np.array([region[key] for key in keys], float).reshape(-1, 2) * size / 100

    name = str(next((region[key][0] for key in CLASS_KEYS if region.get(key)), "object"))
    degrees = float(region.get("rotation") or 0)
    if "points" in region:
        return polygon_shape(name, [pixels("points")], size)
    if "radiusX" in region:
        return Shape(name, box_around_ellipse(pixels("x", "y")[0], pixels("radiusX", "radiusY")[0], degrees))
    if "height" in region:
        xywh = pixels("x", "y", "width", "height").ravel().tolist()
        return Shape(name, rotated_box(xywh, degrees, pivot=(0, 0)), region.get("score"))
    return None


def write_label_studio(boxes: Boxes, folder: Path, served_as: str) -> None:
    """tasks.json, config.xml and images/. `served_as` is the folder's path from the document root."""
    tasks = []
    for image, name in copy_images(boxes.images, folder / "images"):
        data = {
            "image": LOCAL_FILES + quote(f"{served_as}/images/{name}"),
            "file_name": str(boxes.images.names[image]),
            "image_folder": str(boxes.images.root or ""),
        }
        results = [_result(boxes, image, row) for row in range(*boxes.offsets[image : image + 2])]
        tasks.append({"data": data, "predictions": [{"model_version": "aptdet", "result": results}]})
    (folder / "tasks.json").write_text("[\n" + ",\n".join(map(json.dumps, tasks)) + "\n]\n")
    view = etree.Element("View")
    etree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    labels = etree.SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false")
    for name in dict.fromkeys(boxes.classes.names):
        etree.SubElement(labels, "Label", value=name)
    (folder / "config.xml").write_bytes(etree.tostring(view, encoding="utf-8", pretty_print=True))


def _result(boxes: Boxes, image: int, row: int) -> dict[str, Any]:
    width, height = boxes.images.sizes[image].tolist()
    percent = (100 * boxes.xywh[row] / [width, height, width, height]).tolist()
    value = dict(zip(("x", "y", "width", "height"), percent, strict=True))
    return {
        "id": f"box{row}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "value": value | {"rotation": 0, "rectanglelabels": [boxes.classes.names[boxes.labels[row]]]},
    } | ({} if boxes.scores is None else {"score": boxes.scores.item(row)})
