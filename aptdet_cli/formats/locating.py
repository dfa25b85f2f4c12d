"""Finding the images that a boxes file names, and checking them against it."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.pairing import is_renamed, pair_images
from aptdet_cli.errors import UserError
from aptdet_cli.files.drawn import drawn_in
from aptdet_cli.files.frames import file_of
from aptdet_cli.files.images import IMAGE_SUFFIXES, BrokenImage, Skips, image_size

SAMPLE = 100  # images that stand for all, where looking at each would take too long
# In the origin of labels from a tool that shows photos upright, but states their size as stored.
DRAWN_UPRIGHT = {"drawn_upright": True}
OVERHANG = 1.05  # a box that ends past this share of an image's side was not drawn on it
CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")  # where systems keep thumbnails and deleted files
DRAWINGS_MARK = ".aptdet-drawings"  # in a folder that `show` made, so that its pictures are never learnt

log = logging.getLogger(__name__)


def files_under(root: Path) -> list[str]:
    """Every file that is not hidden, as sorted names from `root`. A linked folder is entered once."""
    names, entered = [], set()
    folders = [""]
    links: list[str] = []
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)  # links last, so that real names win
        real = (root / folder).resolve()
        if real in entered or real in root.resolve().parents:
            continue
        entered.add(real)
        drawn = drawn_in(root / folder)
        with os.scandir(root / folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in (*CLUTTER, "lost+found"):
                    continue
                if entry.is_dir():
                    if _exists(Path(entry.path, DRAWINGS_MARK)):
                        continue
                    (links if entry.is_symlink() else folders).append(f"{folder}{entry.name}/")
                elif entry.is_symlink() and "." not in entry.name and not entry.is_file():
                    log.warning("%s: the link leads nowhere; is its disk mounted?", entry.path)
                elif entry.name not in drawn:
                    names.append(folder + entry.name)
    return sorted(names)


def usual_folders(path: Path) -> list[Path]:
    """Where the images of someone else's COCO file tend to be."""
    path = path.absolute()
    folders = [path.parent, path.parent / "images"]
    if path.parent.name.lower() == "annotations":  # annotations/instances_val.json: COCO, CVAT, Datumaro
        top, split = path.parent.parent, path.stem.partition("_")[2]
        folders += [top / "images" / split, top / split, top / "images"]
    return folders


def choose_root(images: ImageSet, images_dir: Path | None, candidates: list[Path]) -> ImageSet:
    """The images under `images_dir`, or else under the first candidate that holds most of them."""
    if images_dir:  # it overrides absolute names too
        return replace(images, root=images_dir.resolve(), names=np.strings.lstrip(images.names, "/"))
    names = images.names[_sample(images)].tolist()
    root = max(candidates, key=lambda folder: sum(_exists(folder / name) for name in names), default=None)
    return replace(images, root=root and root.resolve())


def checked_images(boxes: Boxes) -> ImageSet:
    """The images with their true paths and sizes. A few broken ones stay, for the caller to skip."""
    images = boxes.images
    if boxes.origin.get("sizes_measured"):
        sample = _sample(images)
        if all(_exists(images.path(image)) for image in sample):
            return with_true_sizes(images, sample)
    return with_true_sizes(_found_by_name(images), labels=boxes)


def found_where_possible(images: ImageSet, other_roots: Sequence[Path] = ()) -> ImageSet:
    """The images with their true paths, under their own root or another. If they are absent, as they are."""
    is_at_home = any(_exists(images.path(image)) for image in _sample(images))
    for root in dict.fromkeys([images.root] if is_at_home else [*other_roots, images.root]):
        with contextlib.suppress(UserError, OSError):
            return _found_by_name(replace(images, root=root))
    return images


def _exists(path: Path) -> bool:
    return os.path.isfile(file_of(path))  # noqa: PTH113, as Path.is_file raises on another user's folder


def _sample(images: ImageSet) -> np.ndarray:
    return np.linspace(0, len(images) - 1, min(SAMPLE, len(images))).astype(int)


def _folders(names: np.ndarray) -> Iterator[str]:
    return (name.rpartition("/")[0] for name in names.tolist())


def _found_by_name(images: ImageSet) -> ImageSet:
    """Paths from another computer, replaced by the files under the root that end in the same way."""
    present = np.array([_exists(images.path(image)) for image in range(len(images))], bool)
    # An image whose neighbours are in place is simply gone: a namesake elsewhere is another picture.
    in_place = set(_folders(images.names[present]))
    moved = np.array([folder not in in_place for folder in _folders(images.names)], bool)
    moved[~present] |= np.array(list(map(is_renamed, images.names[~present].tolist())), bool)
    lost = np.flatnonzero(moved)
    names = images.names.copy()
    if len(lost) and images.root and images.root.is_dir():
        wanted = {Path(name).suffix for name in names[lost].tolist()}
        files = {
            name
            for name in files_under(images.root)
            if (Path(name).suffix in wanted or Path(name).suffix.lower() in IMAGE_SUFFIXES)
            and name.isprintable()
        }
        on_disk = image_set(images.root, sorted(files - set(names[present].tolist())))
        stems = np.array([name.rpartition(".")[0] for name in on_disk.names.tolist()], names.dtype)
        like_ours = replace(on_disk, names=stems) if wanted == {""} else on_disk  # as in tables of image ids
        partners = pair_images(replace(images.take(lost), root=None), like_ours)
        found = lost[partners >= 0]
        names[found], present[found] = on_disk.names[partners[partners >= 0]], True
        if len(found):
            log.info("found %d images by their file names under %s", len(found), images.root)
    if (missing := int((~present).sum())) > Skips(len(images)).allowed:
        raise UserError(
            f"{images.path(int(present.argmin()))}: not found ({missing} of {len(images)} images are "
            "missing); put the labels beside them, or give --images DIR"
        )
    return replace(images, names=names)


def with_true_sizes(
    images: ImageSet, chosen: np.ndarray | None = None, labels: Boxes | None = None
) -> ImageSet:
    """Unknown sizes filled in from the images that can be read. A stated size that is wrong is refused.

    One that is only swapped is put right, if the `labels` show that they were drawn on the upright images.
    """
    chosen = np.arange(len(images)) if chosen is None else chosen
    sizes = images.sizes.copy()
    for image in chosen.tolist():
        with contextlib.suppress(BrokenImage):
            sizes[image] = image_size(images.path(image))
    wrong = ((images.sizes > 0) & (images.sizes != sizes)).any(axis=1)
    swapped = wrong & (images.sizes == sizes[:, ::-1]).all(axis=1)
    if labels is not None and swapped.any() and _drawn_upright(labels, swapped):
        log.info("swapped the stated width and height of %d rotated photos", swapped.sum())
        wrong &= ~swapped
    if wrong.any():
        first = int(wrong.argmax())
        stated, true = images.sizes[first].tolist(), sizes[first].tolist()
        remedy = "use the images that were labelled (--images DIR), or correct the file"
        if swapped[first]:
            remedy = (
                "if the boxes were drawn on the upright photo, as in Label Studio, swap width and height in "
                "the labels; if it lay on its side, remove its EXIF rotation"
            )
        raise UserError(
            f"{images.path(first)}: its size is {true[0]} x {true[1]}, but the labels state {stated[0]} x "
            f"{stated[1]} ({wrong.sum()} of {len(chosen)} checked images disagree); {remedy}"
        )
    return replace(images, sizes=sizes)


def _drawn_upright(labels: Boxes, swapped: np.ndarray) -> bool:
    """Whether the boxes on the `swapped` [N] images are known to be in the upright pixels."""
    rows = swapped[labels.image_of_rows()]
    ends, stated = (
        labels.xywh[rows, :2] + labels.xywh[rows, 2:],
        labels.images.sizes[labels.image_of_rows()[rows]],
    )
    if (ends > OVERHANG * stated[:, ::-1]).any() or (
        labels.masks and np.diff(labels.masks.runs.offsets)[rows].any()
    ):
        return False  # masks have been drawn at the stated size
    return bool(not rows.any() or labels.origin.keys() & DRAWN_UPRIGHT or (ends > OVERHANG * stated).any())
