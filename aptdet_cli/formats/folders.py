"""Finding the labels in a folder, whichever formats they are in."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.joining import join_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, open_input
from aptdet_cli.formats import label_files, yolo
from aptdet_cli.formats.label_files import ImagesByStem, dataset_files, in_split, only_images, splits_of
from aptdet_cli.formats.locating import found_where_possible
from aptdet_cli.formats.records import Record, collect_records, parse_records
from aptdet_cli.formats.table import FORMAT_NAMES, FORMATS, YOLO, Format, format_of

SAME_BOX = 1.5  # pixels: converters round, and disagree on VOC's first pixel
Part = tuple[Format, str, Boxes]  # with its name, for messages

log = logging.getLogger(__name__)


def read_folder(source: Path, images_dir: Path | None = None, split: str | None = None) -> Boxes:
    folder = source.resolve()
    files = dataset_files(folder)
    by_format = _label_files(folder, files)
    parts: list[Part] = []
    for format_ in FORMATS:
        names = by_format.get(format_, [])
        if format_ is YOLO:
            parts += _yolo_parts(source, files, images_dir, split, alone=not by_format)
        elif not format_.file_per_image:
            parts += _file_parts(format_, source, names, images_dir, split)
        elif names := _of_split(names, folder, split):
            boxes = read_image_files(format_, folder, names, images_dir, only_images(files))
            parts.append((format_, f"the {format_.name} files", boxes))
    if not parts:
        if split and by_format:
            raise UserError(f"{source}: no labels belong to a split called {split}; check --split")
        raise UserError(f"{source}: holds no labels; give a folder or file with one of {FORMAT_NAMES}")
    # What aptdet or a detector wrote into the folder is no second set of labels.
    if given := [part for part in parts if "command" not in part[2].origin and part[2].scores is None]:
        derived = [name for _, name, _ in parts if name not in {part[1] for part in given}]
        label_files.warn_of_files(derived, source, "files of predictions or of aptdet's own")
        parts = given
    if len(parts) > 1:  # to YOLO, any picture without a text file is background
        parts = [(f, name, _with_boxes(boxes) if f is YOLO else boxes) for f, name, boxes in parts]
    if not split:
        named = (_split_words(name) for f, name, _ in parts if not f.file_per_image and f is not YOLO)
        per_image = (name for f, names in by_format.items() if f.file_per_image for name in names)
        label_files.warn_of_joined_splits(
            {s for name in (*named, *per_image) for s in splits_of(name)}, source
        )
    return join_boxes(_each_image_once(parts, source))


def read_image_files(
    format_: Format, folder: Path, names: list[str], images_dir: Path | None, pictures: list[str]
) -> Boxes:
    """Label files of one image each. Their `names` and the `pictures` start from `folder`."""
    root = folder
    if images_dir or (not pictures and folder.name.lower() in label_files.LAYOUT_FOLDERS):
        beside = (path for path in folder.parent.iterdir() if path.name.lower() in label_files.IMAGE_FOLDERS)
        root = (images_dir or next(beside, folder)).resolve()
        pictures = only_images(dataset_files(root))
    boxes = collect_records(_records(format_, folder, names, ImagesByStem(pictures), root), folder)
    images = replace(boxes.images, root=root)
    tops = {name.partition("/")[0] for name in set(images.names.tolist()).intersection(pictures)}
    if len(tops) == 1 and (top := tops.pop()).lower() in label_files.IMAGE_FOLDERS and not images_dir:
        inside = [name.removeprefix(f"{top}/") for name in images.names.tolist()]
        images = replace(images, root=(root / top).resolve(), names=np.array(inside, images.names.dtype))
    return format_.marked(replace(boxes, images=images))


def _records(
    format_: Format, folder: Path, names: list[str], pictures: ImagesByStem, root: Path
) -> Iterator[Record]:
    assert format_.parse
    owners: dict[str, str] = {}
    for name in names:
        with open_input(folder / name) as opened:
            (record,) = parse_records(opened, format_.parse, format_.name)
        stated = record.name.replace("\\", "/") or f"{PurePosixPath(name).stem}.jpg"
        found = pictures.find(name, stated)
        followed = os.path.relpath((folder / name).parent / stated, root)  # as labelme's ../photos/a.jpg
        if followed in found or (not found and "/" in stated and (root / followed).is_file()):
            found = [followed]
        if len({Path(image).parent for image in found}) > 1:
            raise UserError(
                f"{folder / name}: ambiguous, its image could be {found[0]} or {found[-1]}; give --images"
            )
        image = found[0] if found else "/".join([*label_files.place_of(name), PurePosixPath(stated).name])
        if owners.setdefault(image, name) != name:
            raise UserError(f"{folder / name}: labels {image}, as {owners[image]} does; remove one of them")
        yield replace(record, name=image)


def _label_files(folder: Path, files: list[str]) -> dict[Format, list[str]]:
    suffixes = tuple({suffix for format_ in FORMATS for suffix in format_.suffixes})
    by_format: dict[Format, list[str]] = defaultdict(list)
    others: list[str] = []
    for name in (name for name in files if name.lower().endswith(suffixes) and (folder / name).is_file()):
        with (folder / name).open("rb") as file:
            format_ = format_of(Input(name, folder / name, file, b""))
        (by_format[format_] if format_ and format_.suffixes else others).append(name)
    # Among label files, one that is not recognised is likely damaged.
    homes = {
        (Path(name).parent, Path(name).suffix) for f in by_format if f.file_per_image for name in by_format[f]
    }
    damaged = [name for name in others if (Path(name).parent, Path(name).suffix) in homes]
    label_files.warn_of_files(damaged, folder, "files that are in no label format")
    return dict(by_format)


def _split_words(name: str) -> str:
    """annotations/instances_val.json as a path in which `val` is a folder."""
    return f"{name.rpartition('.')[0]}/{re.sub('[-_. ]', '/', PurePosixPath(name).stem)}"


def _of_split(names: list[str], folder: Path, split: str | None) -> list[str]:
    listing = folder / "ImageSets" / "Main" / f"{split}.txt"
    if not (split and names and listing.is_file()):
        return [name for name in names if not split or in_split(name, split)]
    stems = {line.strip() for line in listing.read_text("utf-8-sig", "replace").splitlines()} - {""}
    by_stem = {"/".join([*label_files.place_of(name), PurePosixPath(name).stem]): name for name in names}
    if absent := stems - by_stem.keys():
        raise UserError(f"{listing}: lists {min(absent)!r}, which has no label file; add it, or take it out")
    return sorted(by_stem[stem] for stem in stems)


def _file_parts(
    format_: Format, source: Path, names: list[str], images_dir: Path | None, split: str | None
) -> Iterator[Part]:
    for name in names:
        whole = not split or in_split(_split_words(name), split)
        if whole or not splits_of(_split_words(name)):
            with open_input(source / name) as opened:
                boxes = format_.read(opened, images_dir)
            if split and not whole:
                boxes = boxes.take_images(
                    np.flatnonzero([in_split(n, split) for n in boxes.images.names.tolist()])
                )
            if len(boxes.images):
                yield format_, name, replace(boxes, images=found_where_possible(boxes.images))


def _yolo_parts(
    source: Path, files: list[str], images_dir: Path | None, split: str | None, alone: bool
) -> list[Part]:
    texts = [name for name in files if yolo.is_label_file(source / name)]
    if not (texts or (alone and any(yolo.is_class_list(source / name) for name in files))):
        return []
    try:
        return [(YOLO, "the YOLO files", yolo.read_yolo(source, images_dir, split))]
    except UserError as error:
        if alone:
            raise
        log.warning("passed over %d YOLO files: %s", len(texts), error)
        return []


def _with_boxes(boxes: Boxes) -> Boxes:
    return boxes.take_images(np.flatnonzero(np.diff(boxes.offsets)))


def _each_image_once(parts: list[Part], source: Path) -> list[tuple[str, Boxes]]:
    """An image has the boxes of the first part that gives it any. Two files of one format must agree."""
    owners: dict[Path, tuple[int, int]] = {}
    for position, (format_, name, boxes) in enumerate(parts if len(parts) > 1 else []):
        overruled = []
        for image in range(len(boxes.images)):
            path = boxes.images.path(image)
            first, first_image = owners.setdefault(path, (position, image))
            first_format, first_name, first_boxes = parts[first]
            ours, theirs = boxes.xywh[boxes.rows(image)], first_boxes.xywh[first_boxes.rows(first_image)]
            if len(ours) and not len(theirs):
                owners[path] = position, image
            elif len(ours) and not _agree(ours, theirs):
                if first_format is format_:
                    raise UserError(
                        f"{source}: {first_name} and {name} label {path.name} differently; name one of them"
                    )
                overruled.append(path.name)
        label_files.warn_of_files(
            overruled, source, f"images in {name} that another format labels differently"
        )
    if not owners:
        return [parts[0][1:]]
    kept = (
        (name, boxes, [i for p, i in owners.values() if p == n]) for n, (_, name, boxes) in enumerate(parts)
    )
    return [(name, boxes.take_images(np.sort(images))) for name, boxes, images in kept if images]


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return len(a) == len(b) and np.allclose(np.sort(a, axis=0), np.sort(b, axis=0), atol=SAME_BOX)
