"""The IMAGES argument: a folder, a boxes file, or a list of paths."""

import logging
import os
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePath

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.builder import image_set, tidy_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.files.inputs import HEAD_BYTES, Input, open_input
from aptdet_cli.formats.box_files import boxes_from
from aptdet_cli.formats.locating import CLUTTER, checked_images, files_under

# Pictures that we cannot read. They are counted, where other files are passed over in silence.
OTHER_PICTURES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".avif", ".dcm", ".exr", ".gif", ".jp2", ".jxl", ".pgm", ".ppm", ".psd", ".svg", ".tga"),
}
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[]{])')  # a path may start with a bracket too

log = logging.getLogger(__name__)


def is_boxes_file(source: Path | None) -> bool:
    """Whether IMAGES is a boxes file. It reads nothing away, so ask before `find_images` uses up a pipe."""
    if source is None or str(source) == "-":
        head = b"" if sys.stdin.isatty() else sys.stdin.buffer.peek(HEAD_BYTES)  # type: ignore[union-attr]
        return _holds_boxes(Input("standard input", None, sys.stdin.buffer, head))
    if not source.is_file():
        return False
    with open_input(source) as opened:
        return _holds_boxes(opened)


def find_images(source: Path | None, images_dir: Path | None = None) -> ImageSet:
    """The images of a boxes file, with its ids, or those of a folder or list, sorted and numbered from 1."""
    if source and source.is_dir():
        images = image_set((images_dir or source).resolve(), readable_images(files_under(source), source))
    elif source and source.suffix.lower() in IMAGE_SUFFIXES and source.is_file():
        images = image_set((images_dir or source.parent).resolve(), [source.name])
    else:
        with open_input(source) as opened:
            if _holds_boxes(opened):
                images = checked_images(boxes_from(opened, images_dir))
            else:
                bases = [images_dir] if images_dir else [Path(), (opened.path or Path()).parent]
                images = _listed(opened.file.read(), opened.name, bases)
    if not len(images):
        raise UserError(
            f"{source or 'standard input'}: no images; give a folder, a boxes file or a UTF-8 list of paths "
            "with JPEG, PNG, WebP, TIFF, BMP or HEIC files"
        )
    return images


def locate_images(boxes: Boxes) -> Boxes:
    """Boxes whose images are about to be opened: found, of the stated sizes, and with their boxes inside."""
    return tidy_boxes(replace(boxes, images=checked_images(boxes)))


def _holds_boxes(opened: Input) -> bool:
    return opened.is_table or bool(JSON_START.match(opened.head))


def readable_images(files: list[str], source: object) -> list[str]:
    """Those of the files that are images of a type that we read. Other pictures are counted."""
    suffixes = [name[name.rfind(".") :].lower() for name in files]
    names = [name for name, suffix in zip(files, suffixes, strict=True) if suffix in IMAGE_SUFFIXES]
    if garbled := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise UserError(
            f"{source}: the name {garbled[0]!a} is not UTF-8; rename it, for instance with convmv"
        )
    if others := Counter(suffix for suffix in suffixes if suffix in OTHER_PICTURES):
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common())
        if others.total() > 2 * len(names):  # a camera that saves raw and JPEG side by side stays below this
            raise UserError(
                f"{source}: most images are of types that aptdet cannot read ({kinds}); convert them"
            )
        log.warning("%s: left out images of types that aptdet cannot read: %s", source, kinds)
    return names


def _listed(data: bytes, source: object, bases: list[Path]) -> ImageSet:
    """Relative paths start from the first of `bases` that fits. The root is the folder common to all."""
    text = data.decode("utf-8-sig", "surrogateescape")
    lines = text.split("\0") if "\0" in text else [line.strip().strip('"') for line in text.splitlines()]
    lines = [
        line
        for line in lines
        if not PurePath(line).name.startswith(".") and not any(map(line.__contains__, CLUTTER))
    ]
    if not (lines := readable_images(lines, source)):
        return image_set(None, [])
    base = next((base for base in bases if (base / lines[0]).exists()), bases[0]).resolve()
    paths = sorted({os.path.normpath(base / line) for line in lines})
    root = os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths})
    return image_set(Path(root).resolve(), [path.removeprefix(root).lstrip("/") for path in paths])
