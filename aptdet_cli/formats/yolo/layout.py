"""Which images a YOLO data set has, and which label file is whose."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from aptdet_cli.errors import UserError
from aptdet_cli.formats import label_files
from aptdet_cli.formats.label_files import (
    SPLITS,
    ImagesByStem,
    dataset_files,
    in_split,
    only_images,
    splits_of,
)
from aptdet_cli.formats.yolo.settings import Settings, base_folders, split_files

LABEL_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+\d.,e]+){4}")

log = logging.getLogger(__name__)


def is_label_file(path: Path) -> bool:
    """Whether it has boxes, unlike a list or a README."""
    if path.suffix != ".txt" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(LABEL_LINE.match(file.read(512).replace(b"\0", b"").removeprefix(b"\xff\xfe")))


def find_layout(
    folder: Path, settings: Settings | None, images_dir: Path | None, split: str | None
) -> tuple[Path, dict[Path, Path | None]]:
    """The folder that names start from, and each image's label file, if it has one."""
    bases = [*([images_dir] if images_dir else []), *(base_folders(settings) if settings else [folder])]
    chosen = _stated_images(settings, bases, split) if settings else None
    if chosen and images_dir and not all(path.is_relative_to(images_dir) for path in chosen):
        chosen = None
    root = images_dir or folder
    if chosen:
        root = next((base for base in bases if all(path.is_relative_to(base) for path in chosen)), Path())
    searched = {root, *([folder] if images_dir else [])}
    if chosen and root == Path():  # the splits lie apart, and what holds them all may be the whole disk
        root = Path(os.path.commonpath([path.parent for path in chosen]))
        searched = {
            place for path in chosen for place in (path.parent, _apart(path).parent) if place.is_dir()
        }
    files = sorted({top / name for top in searched for name in dataset_files(top)})
    inside = [path for path in files if path.is_relative_to(root)]
    labels = {path: _own_label(path) for path in _images([*inside, *(chosen or [])])}
    elsewhere = images_dir is not None and not any(labels.values())
    _adopt_orphans(labels, files, root, folder)
    if not chosen:
        chosen = _by_folder_name(inside, labels, root, folder, split)
    elif not split:
        unlisted = sorted(str(label) for path in labels.keys() - set(chosen) if (label := labels[path]))
        label_files.warn_of_files(unlisted, folder, "label files whose images are in no split")
    # A folder of photos that is not the export's also holds those that nobody has labelled.
    return root, {path: labels[path] for path in _readable(chosen, folder) if labels[path] or not elsewhere}


def _images(paths: Iterable[Path]) -> list[Path]:
    return list(map(Path, only_images(map(str, paths))))


def _readable(paths: list[Path], source: Path) -> list[Path]:
    from aptdet_cli.formats.sources import readable_images  # which reads boxes, and so imports this module

    return list(map(Path, readable_images(sorted(set(map(str, paths))), source)))


def _stated_images(settings: Settings, bases: list[Path], split: str | None) -> list[Path] | None:
    """The files of the splits that data.yaml gives, or None where it does not tell."""
    wanted = [key for key in settings.splits if not split or key == SPLITS.get(split.lower())]
    found = {key: files for key in wanted if _images(files := split_files(settings, key, bases) or [])}
    if not found:
        return None
    if absent := sorted(set(wanted) - {*found, "test"}):  # Roboflow names a test split that it may not have
        log.warning("%s: found no images of %s", settings.file, " and ".join(absent))
    if len({frozenset(files) for files in found.values()}) > 1:
        label_files.warn_of_joined_splits(set(found), settings.file)
    return [path for files in found.values() for path in files]


def _by_folder_name(
    files: list[Path], labels: dict[Path, Path | None], root: Path, folder: Path, split: str | None
) -> list[Path]:
    def places(path: Path) -> str:
        label = labels.get(path)
        inside = label.relative_to(folder) if label and label.is_relative_to(folder) else ""
        return f"{path.relative_to(root)}/{inside}"

    if not split:
        label_files.warn_of_joined_splits(
            {name for path in _images(files) for name in splits_of(places(path))}, folder
        )
        return files
    if not _images(files := [path for path in files if in_split(places(path), split)]):
        raise UserError(
            f"{folder}: found no images of a split called {split}; check --split and data.yaml's paths"
        )
    return files


def _apart(image: Path) -> Path:
    return Path("/labels/".join(str(image.with_suffix(".txt")).rsplit("/images/", 1)))


def _own_label(image: Path) -> Path | None:
    """Labels lie in `labels` as images do in `images`, or beside them."""
    found = next((path for path in (_apart(image), image.with_suffix(".txt")) if path.is_file()), None)
    return found or (linked if (linked := _apart(image.parent.resolve() / image.name)).is_file() else None)


def _adopt_orphans(labels: dict[Path, Path | None], files: list[Path], root: Path, folder: Path) -> None:
    """Give each other label file to its one possible image. Tools change names, and export without images."""
    claimed = set(labels.values())
    orphans = [path for path in files if path not in claimed and path.suffix == ".txt"]
    if not any(map(is_label_file, orphans)):
        return
    images, lost = ImagesByStem(os.path.relpath(path, root) for path in labels), []
    for path in orphans:
        if not (has_boxes := is_label_file(path)) and path.stat().st_size > len("\ufeff\r\n".encode()):
            continue
        name = os.path.relpath(path, root if path.is_relative_to(root) else folder)
        found = [root / image for image in images.find(name)]
        if len(found) == 1 and labels[found[0]] is None:
            labels[found[0]] = path
        elif has_boxes:
            lost.append(name)
    label_files.warn_of_files(lost, folder, "label files that have no image of their own")
