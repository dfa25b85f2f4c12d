"""What the labelling tools' formats share: images by path, classes by name, and shapes.

Such a format is a module with `recognises(head)` and `parse(file)`, and a row in `table.FORMATS`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson
import numpy as np
from lxml import etree

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.boxes.builder import Collector, image_set
from aptdet_cli.boxes.pairing import class_key
from aptdet_cli.boxes.rle import read_segmentation
from aptdet_cli.boxes.shapes import box_around_points
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, seekable_file
from aptdet_cli.formats.locating import choose_root, usual_folders

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, SyntaxError, ijson.JSONError)

log = logging.getLogger(__name__)


class Shape(NamedTuple):
    class_name: str
    xywh: list[float]
    score: float | None = None
    crowd: bool = False
    difficult: bool = False
    mask: tuple[bytes, int, int] = (b"", 0, 0)


@dataclass
class Record:
    """Labels of one image. Records of one name add up."""

    name: str
    size: tuple[int, int] = (0, 0)  # where the file states it
    shapes: list[Shape] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # the kind of each shape that has no box
    folder: str = ""  # where `name` starts from, in files that aptdet wrote


Parser = Callable[[IO[bytes]], Iterable[Record]]


def polygon_shape(class_name: str, polygons: list[np.ndarray], size: tuple[int, int]) -> Shape:
    """One object from the [n, 2] outlines of its parts."""
    mask = read_segmentation([points.ravel().tolist() for points in polygons], *size)
    return Shape(class_name, box_around_points(np.vstack(polygons)), mask=mask)


def stated_size(width: Any, height: Any) -> tuple[int, int]:
    return round(float(width or 0)), round(float(height or 0))


def parse_xml(file: IO[bytes]) -> Any:
    """The root element. Unlike Python's own parser, lxml knows every encoding that a file may declare."""
    return etree.fromstring(file.read(), etree.XMLParser(resolve_entities=False, remove_comments=True))


def parse_records(opened: Input, parse: Parser, format_name: str) -> Iterator[Record]:
    with seekable_file(opened) as file:
        try:
            yield from parse(file)
        except UnicodeError as error:
            raise UserError(f"{opened.name}: is not UTF-8; save it as {format_name} in UTF-8") from error
        except MALFORMED as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
            raise UserError(f"{opened.name}: not valid {format_name} ({cause}); correct it") from error


def read_records(records: Iterable[Record], opened: Input, images_dir: Path | None) -> Boxes:
    """The boxes of one file, whose images are looked for as those of a COCO file are."""
    boxes = collect_records(records, opened.name)
    candidates = [boxes.images.root] if boxes.images.root else []
    candidates += usual_folders(opened.path) if opened.path else []
    return replace(boxes, images=choose_root(boxes.images, images_dir, candidates))


def collect_records(records: Iterable[Record], source: object) -> Boxes:
    """Classes are sorted by name, with ids from 1. Of `dog` and `Dog `, the first spelling is kept."""
    images: dict[tuple[str, str], int] = {}
    sizes: dict[int, tuple[int, int]] = {}
    classes: dict[str, tuple[int, str]] = {}
    passed_over: Counter[str] = Counter()
    collector = Collector(source)
    for record in records:
        name = record.name.replace("\\", "/").removeprefix("./")
        if (image := images.setdefault((record.folder, name), len(images))) not in sizes:
            collector.add_image(name)
        sizes[image] = max(sizes.get(image, record.size), record.size)
        passed_over.update(record.passed_over)
        for shape in record.shapes:
            details = shape._asdict()
            class_name = details.pop("class_name").strip()
            label, _ = classes.setdefault(class_key(class_name), (len(classes), class_name))
            collector.add(image, label=label, **details)
    if passed_over:
        kinds = ", ".join(f"{count} {kind}" for kind, count in passed_over.most_common())
        log.warning("%s: left out shapes that give no box: %s", source, kinds)
    folders = {folder for folder, _ in images}
    root = folders.pop() if len(folders) == 1 else ""
    names = [f"{folder}/{name}" if folder != root and folder else name for folder, name in images]
    collector.images = image_set(Path(root) if root else None, names, sizes=list(sizes.values()))
    spellings = [name for _, name in classes.values()]
    boxes = collector.finish(Classes(tuple(range(1, len(classes) + 1)), tuple(sorted(spellings))))
    positions = np.array([boxes.classes.names.index(name) for name in spellings], np.int32)
    return replace(boxes, labels=positions[boxes.labels])
