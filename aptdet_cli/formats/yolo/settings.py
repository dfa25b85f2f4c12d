"""data.yaml and the plain class lists: the classes of a YOLO data set, and the images of its splits."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from aptdet_cli.boxes import Classes
from aptdet_cli.errors import UserError
from aptdet_cli.formats.label_files import SPLITS, dataset_files, splits_of

YAML_SUFFIXES = (".yaml", ".yml")
PLAIN_LISTS = ("classes.txt", "_darknet.labels", "labels.txt")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    file: Path
    classes: Classes
    keypoint_numbers: int  # after each box of a pose data set
    path: str  # where the splits start from
    splits: dict[str, list[str]]  # folders, and files that list images


def recognises(head: bytes) -> bool:
    return bool(re.search(rb"(?m)^(\xef\xbb\xbf)?(names|nc)\s*:", head))


def is_class_list(path: Path) -> bool:
    if path.suffix in YAML_SUFFIXES:
        return path.is_file() and recognises(path.read_bytes())
    return path.name.lower() in PLAIN_LISTS or path.suffix == ".names"


def class_list_in(folder: Path) -> Path | None:
    paths = sorted(folder.iterdir()) if os.access(folder, os.R_OK) and folder.is_dir() else []
    lists = [path for path in paths if not path.name.startswith(".") and is_class_list(path)]
    return min(
        lists,
        key=lambda path: (path.suffix not in YAML_SUFFIXES, path.stem not in ("data", "classes")),
        default=None,
    )


def read_settings(path: Path) -> Settings:
    try:
        text = path.read_text("utf-8-sig")
        data: dict[str, Any] = {"names": text.rstrip().splitlines()}
        if path.suffix in YAML_SUFFIXES:
            data = yaml.load(text, yaml.BaseLoader)  # text only: a class called "no" stays that
        names = data.get("names") or [f"class_{number}" for number in range(min(int(data["nc"]), 100_000))]
        numbered = (
            dict(enumerate(names)) if isinstance(names, list) else {int(k): v for k, v in names.items()}
        )
        classes = Classes(tuple(numbered), tuple(name.strip() for name in numbered.values()))
        points, numbers = map(int, data.get("kpt_shape") or (0, 0))
        entries = {
            SPLITS[key]: value for key, value in data.items() if key in SPLITS and value not in ("", "null")
        }
        splits = {
            key: [value] if isinstance(value, str) else list(map(str, value))
            for key, value in entries.items()
        }
        return Settings(path, classes, points * numbers, str(data.get("path") or ""), splits)
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: holds no list of class names in UTF-8; write names: [cat, dog]") from error


def base_folders(settings: Settings) -> list[Path]:
    """Where its paths may start. `path` is often that of another computer, or of ultralytics' own folder."""
    home, path = settings.file.parent, Path(settings.path.replace("\\", "/"))
    stated = [home / path, path.absolute(), home.parent / path] if settings.path else []
    return [Path(os.path.normpath(folder)) for folder in (*stated, home, home / path.name) if folder.is_dir()]


def split_files(settings: Settings, split: str, bases: list[Path]) -> list[Path] | None:
    """The files in a split's folders and lists, or None if one of those is not there."""
    files: list[Path] = []
    for entry in settings.splits[split]:
        if (found := next(_existing(entry, bases), None)) is None:
            return None
        if found.is_dir():
            files += [found / name for name in dataset_files(found)]
        else:
            lines = filter(None, map(str.strip, found.read_text("utf-8-sig", "replace").splitlines()))
            places = [found.parent, *bases, Path.cwd()]
            files += [next(_existing(line, places), found.parent / line) for line in lines]
    return files


def _existing(entry: str, bases: list[Path]) -> Iterator[Path]:
    """The path as it stands, and then its endings: Roboflow writes ../train/images for train/images."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts or (".",)
    for start in range(len(parts)):
        ending = "/".join(parts[start:]).replace("//", "/")
        if splits_of(entry) and not splits_of(ending) and "." not in parts[-1]:
            return  # `images` alone is not the folder valid/images
        paths = (Path(os.path.normpath(base / ending)) for base in bases)
        yield from (path for path in paths if os.access(path, os.F_OK))
