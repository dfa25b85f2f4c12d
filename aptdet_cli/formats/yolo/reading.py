"""Reading a YOLO data set's classes and boxes."""

import functools
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.builder import Collector, image_set
from aptdet_cli.boxes.joining import merge_classes
from aptdet_cli.boxes.shapes import DECIMALS
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, image_size
from aptdet_cli.files.inputs import Input
from aptdet_cli.formats.records import polygon_shape
from aptdet_cli.formats.yolo.layout import find_layout
from aptdet_cli.formats.yolo.settings import Settings, class_list_in, read_settings


def read_input(opened: Input, images_dir: Path | None) -> Boxes:
    if opened.path is None:
        raise UserError(f"{opened.name}: the paths in a data.yaml start from its folder; name the file")
    return read_yolo(opened.path, images_dir)


def read_yolo(source: Path, images_dir: Path | None = None, split: str | None = None) -> Boxes:
    """A folder, or the data.yaml in one."""
    folder = (source if source.is_dir() else source.parent).resolve()
    own_list = class_list_in(folder) if source.is_dir() else folder / source.name
    settings = read_settings(own_list) if own_list else None
    root, label_files = find_layout(folder, settings, images_dir and images_dir.resolve(), split)
    if not any(label_files.values()):
        raise UserError(f"{source}: no image has a label file; give the folder of the images as --images")
    sizes, skips = {}, Skips(len(label_files))
    for path in label_files:
        try:
            sizes[path] = image_size(path)
        except BrokenImage as error:
            skips.add(path.relative_to(root).as_posix(), str(error))
    files = {file: path for path, file in label_files.items() if file}
    lists = (
        dict.fromkeys(files, settings) if settings and not source.is_dir() else _nearest_lists(files, folder)
    )
    distinct = {found.file: found.classes for found in lists.values()}
    classes, positions = merge_classes([(str(file), listed) for file, listed in distinct.items()])
    labels = {
        file: dict(zip(distinct[file].ids, p.tolist(), strict=True))
        for file, p in zip(distinct, positions, strict=True)
    }
    names = [path.relative_to(root).as_posix() for path in sizes]
    collector = Collector(source, image_set(root, names, sizes=list(sizes.values())))
    for image, path in enumerate(sizes):
        if file := label_files[path]:  # an image without one shows no object
            keypoints = lists[file].keypoint_numbers or (settings.keypoint_numbers if settings else 0)
            _read_labels(file, collector, image, labels[lists[file].file], keypoints)
    boxes = collector.finish(classes)
    boxes.origin["skipped"] = skips.finish()
    return boxes


def _nearest_lists(files: dict[Path, Path], folder: Path) -> dict[Path, Settings]:
    """Each label file's class list: beside it, beside its image, or in the nearest folder above."""
    listed_in, read = functools.cache(class_list_in), functools.cache(read_settings)
    lists = {}
    for file, image in files.items():
        above = [place for place in file.parents if place.is_relative_to(folder)]
        # The folder may be one split, as train or images/train.
        outside = [folder, *folder.parents[: 2 if folder.parent.name in ("images", "labels") else 1]]
        siblings = (other.parent for other in files)  # labelImg writes one only where it last saved
        places = (
            place for group in ([file.parent, image.parent], above, outside, siblings) for place in group
        )
        if (found := next(filter(None, map(listed_in, places)), None)) is None:
            raise UserError(f"{folder}: has YOLO's label files, but no data.yaml or classes.txt; add one")
        lists[file] = read(found)
    return lists


def _read_labels(path: Path, collector: Collector, image: int, labels: dict, keypoint_numbers: int) -> None:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if values := [float(word) for word in line.split()]:
                    if values[0] not in labels:
                        raise ValueError(f"class {values[0]:g} is not among the {len(labels)} named ones")
                    if keypoint_numbers and len(values) - keypoint_numbers in (5, 6):
                        del values[5 : 5 + keypoint_numbers]
                    _add_shape(np.array(values[1:]), collector, image, labels[values[0]])
            except ValueError as error:
                remedy = "write class x y width height, or give kpt_shape in data.yaml for keypoints"
                raise UserError(f"{path}: line {number}: {error}; {remedy}") from error


def _add_shape(shares: np.ndarray, collector: Collector, image: int, label: int) -> None:
    """Four numbers are a box, five a box and its score, and six or more a polygon or a rotated box."""
    if len(shares) < 4 or (len(shares) > 5 and len(shares) % 2):
        raise ValueError(f"{len(shares) + 1} numbers are neither a box nor a polygon")
    if not (np.abs(shares) < 2).all():
        raise ValueError("the numbers are not shares of the image's size, from 0 to 1")
    width, height = collector.images.sizes[image].tolist()
    points = shares[: len(shares) // 2 * 2].reshape(-1, 2) * (width, height)
    if len(points) == 2:
        centre, extent = points
        xywh = np.r_[centre - extent / 2, extent].round(DECIMALS).tolist()
        collector.add(image, xywh, label, score=shares[4] if len(shares) == 5 else None)
    else:
        shape = polygon_shape("", [points], (width, height))
        collector.add(image, shape.xywh, label, mask=shape.mask)
