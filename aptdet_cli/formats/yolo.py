"""YOLO folders: a text file for each image, with `class x y width height` as shares of its size."""

import logging
from pathlib import Path

import numpy as np
import yaml

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.boxes.builder import Collector, image_set
from aptdet_cli.boxes.rle import read_segmentation
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, image_size
from aptdet_cli.formats.locating import files_under
from aptdet_cli.formats.sources import readable_images

SPLITS = {"train": "train", "val": "val", "valid": "val", "test": "test"}  # by folder name
NAME_FILES = ("*.yaml", "*.yml", "classes.txt", "labels/classes.txt", "labels/*/classes.txt", "*.names")

log = logging.getLogger(__name__)


def read_yolo(source: Path, images_dir: Path | None = None, split: str | None = None) -> Boxes:
    """A folder, or the data.yaml in one. Labels lie in `labels` as images do in `images`, or beside them."""
    classes = _read_classes(_names_file(source.resolve()) if source.is_dir() else source)
    folder = (images_dir or (source if source.is_dir() else source.parent)).resolve()
    pictures = _of_split(readable_images(files_under(folder), source), split, source)
    if not any(_label_file(folder / name) for name in pictures):
        raise UserError(
            f"{source}: no image has a label file; give the folder of images/ and labels/ as --images"
        )
    sizes, skips = {}, Skips(len(pictures))
    for name in pictures:
        try:
            sizes[name] = image_size(folder / name)
        except BrokenImage as error:
            skips.add(name, str(error))
    collector = Collector(source, image_set(folder, list(sizes), sizes=list(sizes.values())))
    for image, (name, size) in enumerate(sizes.items()):
        if path := _label_file(folder / name):  # an image without one shows no object
            _read_labels(path, collector, image, size, classes)
    boxes = collector.finish(classes)
    boxes.origin["skipped"] = skips.finish()
    return boxes


def _names_file(folder: Path) -> Path:
    for place in (folder, folder.parent):  # the folder may be one split
        for pattern in NAME_FILES:
            for path in sorted(place.glob(pattern), key=lambda path: (path.stem != "data", path)):
                if not path.name.startswith(".") and (path.suffix[1] != "y" or b"names" in path.read_bytes()):
                    return path
    raise UserError(f"{folder}: has neither VOC's XML files nor YOLO's data.yaml or classes.txt; add one")


def _read_classes(path: Path) -> Classes:
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix in (".yaml", ".yml"):
            names = yaml.load(text, yaml.BaseLoader)["names"]  # text only: a class called "no" stays that
        else:
            names = [line.strip() for line in text.rstrip().splitlines()]
        numbered = (
            dict(enumerate(names)) if isinstance(names, list) else {int(k): v for k, v in names.items()}
        )
        return Classes(tuple(numbered), tuple(name.strip() for name in numbered.values()))
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: holds no list of class names in UTF-8; write names: [cat, dog]") from error


def _of_split(names: list[str], split: str | None, source: Path) -> list[str]:
    if split:
        wanted = SPLITS.get(split, split)
        names = [name for name in names if wanted in (SPLITS.get(part, part) for part in name.split("/"))]
        if not names:
            raise UserError(f"{source}: no images lie in a folder called {split}; check --split")
    elif len(splits := {SPLITS[part] for name in names for part in name.split("/") if part in SPLITS}) > 1:
        log.warning("%s: reading %s together; --split NAME takes one", source, " and ".join(sorted(splits)))
    return names


def _label_file(image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    apart = Path("/labels/".join(str(beside).rsplit("/images/", 1)))
    return next((path for path in (apart, beside) if path.is_file()), None)


def _read_labels(
    path: Path, collector: Collector, image: int, size: tuple[int, int], classes: Classes
) -> None:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if values := [float(word) for word in line.split()]:
                    _add_line(values[0], np.array(values[1:]), collector, image, size, classes)
            except ValueError as error:
                raise UserError(f"{path}: line {number}: {error}; write class x y width height") from error


def _add_line(
    class_id: float,
    shares: np.ndarray,
    collector: Collector,
    image: int,
    size: tuple[int, int],
    classes: Classes,
) -> None:
    """Four numbers are a box, five a box and its score, and six or more a polygon."""
    if class_id not in classes.ids:
        raise ValueError(f"class {class_id:g} is not among the {len(classes)} named ones")
    if len(shares) < 4 or (len(shares) > 5 and len(shares) % 2):
        raise ValueError(f"{len(shares) + 1} numbers are neither a box nor a polygon")
    if not (np.abs(shares) < 2).all():
        raise ValueError("the numbers are not shares of the image's size, from 0 to 1")
    label, points = classes.ids.index(class_id), shares[: len(shares) // 2 * 2].reshape(-1, 2) * size
    if len(points) == 2:
        centre, extent = points
        score = shares[4] if len(shares) == 5 else None
        collector.add(image, np.r_[centre - extent / 2, extent].round(3).tolist(), label, score=score)
    else:
        mask = read_segmentation([points.ravel().tolist()], *size)
        collector.add(
            image, np.r_[points.min(axis=0), np.ptp(points, axis=0)].round(3).tolist(), label, mask=mask
        )
