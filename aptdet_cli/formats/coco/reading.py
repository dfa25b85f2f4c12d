"""Reading COCO JSON as a stream, ours and that of the labelling tools."""

import codecs
import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO

import ijson

from aptdet_cli.boxes import Boxes, Classes, ImageSet
from aptdet_cli.boxes.builder import Collector, image_set
from aptdet_cli.boxes.rle import box_around, read_segmentation
from aptdet_cli.boxes.shapes import rotated_box
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, seekable_file
from aptdet_cli.files.provenance import find_root, migrate_origin
from aptdet_cli.formats.locating import DRAWN_UPRIGHT, choose_root, usual_folders

VERSION = 1


def first_character(start: bytes) -> bytes:
    """`{` for a COCO dataset and `[` for a results list, given a file's first bytes."""
    return start.removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def recognises(head: bytes) -> bool:
    return first_character(head) == b"{" and bool(re.search(rb'"(images|annotations)"\s*:\s*\[\s*[]{]', head))


def is_ours(head: bytes) -> bool:
    return bool(re.match(rb'\s*\{\s*"info":\s*\{[^{]*"aptdet":', head))


def is_results_list(head: bytes) -> bool:
    """Unlike Label Studio's list of tasks."""
    return first_character(head) == b"[" and bool(
        re.search(rb'^\W*\]|"(image_id|category_id|bbox|segmentation)"\s*:', head)
    )


def read_input(opened: Input, images_dir: Path | None) -> Boxes:
    return read_coco(opened.file, opened.path, images_dir)


def read_coco(stream: BinaryIO, path: Path | None, images_dir: Path | None = None) -> Boxes:
    """A whole dataset. `path` is where the stream comes from, or None for standard input."""
    source = path or "standard input"
    with _document(stream, source) as document:
        if document.is_list:
            raise UserError(f"{source}: a bare list names no images; give a whole COCO dataset")
        info, categories, entries = (
            next(document.items(key), None) for key in ("info", "categories", "images")
        )
        ours = info.get("aptdet", {}) if isinstance(info, dict) else {}
        if ours.get("version", VERSION) > VERSION:
            raise UserError(f"{source}: written by a newer aptdet; upgrade this one")
        if not isinstance(entries, list):
            raise UserError(f'{source}: has no "images" list, so it is not COCO JSON; export it as COCO')
        images = _images(entries, source)
        del entries
        classes = _classes(categories or [], ours, source)
        boxes = _annotations(document.items("annotations.item"), images, classes, source, ours=bool(ours))
    root = find_root(ours.get("root", {}), path, images_dir, *images.names[:1].tolist())
    candidates = [folder for folder in (root, *(usual_folders(path) if path else ())) if folder]
    origin = migrate_origin(ours.get("origin", {}))
    if isinstance(info, dict) and info.get("contributor") == "Label Studio":
        origin |= DRAWN_UPRIGHT
    return replace(boxes, images=choose_root(images, images_dir, candidates), origin=origin)


def read_coco_results(stream: BinaryIO, path: Path | None, truth: Boxes) -> Boxes:
    """A bare results list, whose ids are those of `truth`."""
    source = path or "standard input"
    with _document(stream, source) as document:
        return _annotations(document.items("item"), truth.images, truth.classes, source, owner="the truth")


class _Document:
    """A JSON file whose keys come in any order. Each is found by a new pass, which ends at its value."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.start = file, file.tell()
        head = file.read(4096)
        self.is_list = first_character(head) == b"["
        self.start += len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)

    def items(self, prefix: str) -> Iterator[Any]:
        self.file.seek(self.start)
        return ijson.items(self.file, prefix, use_float=True)


@contextlib.contextmanager
def _document(stream: BinaryIO, source: object) -> Iterator[_Document]:
    with seekable_file(Input(str(source), None, stream, b"")) as file:
        try:
            yield _Document(file)
        except (ijson.JSONError, UnicodeError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise UserError(
                f"{source}: cut short, or not valid JSON ({cause.splitlines()[0]}); write it again"
            ) from error


def _id(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes them
        return int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"{value!r} is no id")
    return value


def _positions(ids: Iterable[int | str], what: str, source: object) -> dict[Any, int]:
    """Where each id stands, under both spellings: 7 and "7" are one id."""
    positions: dict[Any, int] = {}
    for position, id_ in enumerate(ids):
        if str(id_) in positions:
            raise UserError(f"{source}: {what} id {id_} is used twice; give each its own")
        positions[str(id_)] = positions[id_] = position
        if isinstance(id_, str) and id_.isdecimal():
            positions.setdefault(int(id_), position)
    return positions


def _malformed(source: object, what: str, error: Exception) -> UserError:
    cause = f"has no {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
    return UserError(f"{source}: {what} {cause}; correct it, or export the file again")


def _images(entries: list[dict], source: object) -> ImageSet:
    names, ids, sizes = [], [], []
    for number, entry in enumerate(entries, 1):
        try:
            # LVIS has only the address of each image.
            name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]
            names.append(name.replace("\\", "/").removeprefix("./"))
            ids.append(_id(entry["id"]))
            sizes.append((round(float(entry.get("width") or 0)), round(float(entry.get("height") or 0))))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise _malformed(source, f"image number {number}", error) from error
    return image_set(None, names, ids, sizes)


def _classes(entries: list[dict], ours: dict, source: object) -> Classes:
    try:
        ids = tuple(_id(entry["id"]) for entry in entries)
        names = tuple(str(entry["name"]) for entry in entries)
        return Classes(ids, names, ours.get("clustering"), ours.get("centroids", ""))
    except (KeyError, TypeError, ValueError) as error:
        raise _malformed(source, "a category", error) from error


def _annotations(
    entries: Iterator[dict],
    images: ImageSet,
    classes: Classes,
    source: object,
    owner: str = "the file",
    ours: bool = False,
) -> Boxes:
    image_positions = _positions(images.ids.tolist(), "image", source)
    class_positions = _positions(classes.ids, "category", source)
    collector = Collector(source, images)
    for number, entry in enumerate(entries, 1):
        try:
            image, label = image_positions.get(entry["image_id"]), class_positions.get(entry["category_id"])
            if image is None or label is None:
                key = "image_id" if image is None else "category_id"
                raise UserError(
                    f"{source}: annotation number {number} has {key} {entry[key]!r}, which is unknown to "
                    f"{owner}; use ids that it lists"
                )
            mask = (b"", 0, 0)
            if segmentation := entry.get("segmentation"):
                width, height = images.sizes[image].tolist()
                mask = read_segmentation(segmentation, width, height, ours)
            xywh = box_around(*mask) if mask[0] and not entry.get("bbox") else entry["bbox"]
            if not isinstance(xywh, list) or len(xywh) != 4:
                raise ValueError("its bbox is not [x, y, width, height]")
            attributes = entry.get("attributes")
            if (
                isinstance(attributes, dict)
                and isinstance(attributes.get("rotation"), int | float)
                and attributes["rotation"]
                and not mask[0]
            ):
                xywh = rotated_box(xywh, attributes["rotation"])  # CVAT states the box before it was turned
            crowd = bool(int(entry.get("iscrowd") or 0))
            collector.add(
                image,
                xywh,
                label,
                score=entry.get("score"),
                area=entry.get("area"),
                crowd=crowd,
                difficult=crowd and bool(entry.get("difficult")),
                mask=mask,
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise _malformed(source, f"annotation number {number}", error) from error
    return collector.finish(classes)
