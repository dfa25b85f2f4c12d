"""Folders with a label file for each image: which file is whose, and which split each is in."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from aptdet_cli.boxes.pairing import is_renamed, upload_key
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.formats.locating import files_under

IMAGE_FOLDERS = ("jpegimages", "images")
LAYOUT_FOLDERS = {*IMAGE_FOLDERS, "annotations", "labels"}
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
TRAINER_OUTPUT = re.compile(
    r"(^|/)runs/(detect|segment|pose|obb|classify|train|val)/"
)  # plots and predictions

log = logging.getLogger(__name__)


def dataset_files(folder: Path) -> list[str]:
    return [name for name in files_under(folder) if not TRAINER_OUTPUT.search(name)]


def only_images(names: Iterable[str]) -> list[str]:
    return [name for name in names if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES]


def place_of(name: str) -> tuple[str, ...]:
    """A file's folders, less those that only say whether it is an image or a label."""
    return tuple(part for part in name.split("/")[:-1] if part.lower() not in LAYOUT_FOLDERS)


def splits_of(name: str) -> set[str]:
    """The usual splits that a path names, as in valid/a.xml and instances_val2017.json."""
    words = (re.sub(r"(19|20)\d\d$", "", part.lower()) for part in name.split("/"))
    return {SPLITS[word] for word in words if word in SPLITS}


def in_split(name: str, split: str) -> bool:
    return split in name.split("/") or SPLITS.get(split.lower()) in splits_of(name)


def warn_of_joined_splits(splits: set[str], source: object) -> None:
    if len(splits) > 1:
        log.warning("%s: reading %s together; --split NAME takes one", source, " and ".join(sorted(splits)))


def warn_of_files(names: list[str], source: object, what: str) -> None:
    if names:
        log.warning("%s: passed over %d %s, such as %s", source, len(names), what, ", ".join(names[:3]))


class ImagesByStem:
    """Finds the image of a label file by its name."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact: dict[str, list[str]] = defaultdict(list)
        self.as_uploaded: dict[str, list[str]] = defaultdict(list)
        self.places = set()
        for name in sorted(names):
            stem = PurePosixPath(name).stem
            self.exact[stem].append(name)
            self.as_uploaded[upload_key(stem).casefold()].append(name)
            self.places.add(place_of(name))

    def find(self, label_file: str, stated: str = "") -> list[str]:
        """The images that the file could be about. `stated` is the name in it."""
        stem, stated_name = PurePosixPath(label_file).stem, PurePosixPath(stated).name
        # Files are often renamed after labelling, so the file's own name counts for more than the name in it.
        uploaded = self.as_uploaded.get(upload_key(stem).casefold(), [])
        for names in (
            self.exact.get(stem, []),
            self.exact.get(stem.rpartition(".")[0], []) if only_images([stem]) else [],  # a.jpg.xml
            [name for name in uploaded if not (is_renamed(stem) and is_renamed(name))],
            self.exact.get(PurePosixPath(stated).stem, []),
        ):
            if names := self._nearest(names, label_file):
                return [name for name in names if PurePosixPath(name).name == stated_name] or names
        return []

    def _nearest(self, names: list[str], label_file: str) -> list[str]:
        place, splits = place_of(label_file), splits_of(label_file)
        if place in self.places:  # then a namesake elsewhere is another picture
            names = [name for name in names if place_of(name) == place]
            return [name for name in names if Path(name).parent == Path(label_file).parent] or names
        names = [name for name in names if not (splits and splits_of(name)) or splits & splits_of(name)]
        return [name for name in names if place and place_of(name)[-1:] == place[-1:]] or names
