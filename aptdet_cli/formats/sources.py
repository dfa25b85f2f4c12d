"""The IMAGES arguments: folders, images, videos, boxes files, or lists of paths."""

import functools
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.builder import image_set, tidy_boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.drawn import drawn_in
from aptdet_cli.files.frames import VIDEO_SUFFIXES, file_of, split_frame
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.files.inputs import HEAD_BYTES, Input, open_input
from aptdet_cli.formats.box_files import boxes_from, holds_boxes, read_boxes
from aptdet_cli.formats.locating import CLUTTER, SAMPLE, checked_images, files_under
from aptdet_cli.formats.video_frames import with_frames
from aptdet_cli.formats.yolo.settings import YAML_SUFFIXES

# Pictures that we cannot read. They are counted, where other files are passed over in silence.
OTHER_PICTURES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".avif", ".dcm", ".exr", ".gif", ".jp2", ".jxl", ".pgm", ".ppm", ".psd", ".svg", ".tga"),
}

log = logging.getLogger(__name__)


def is_boxes_file(source: Path | None) -> bool:
    """Whether IMAGES is a boxes file. It reads nothing away, so ask before `find_images` uses up a pipe."""
    if source is None or str(source) == "-":
        head = b"" if sys.stdin.isatty() else sys.stdin.buffer.peek(HEAD_BYTES)  # type: ignore[union-attr]
        return holds_boxes(Input("standard input", None, sys.stdin.buffer, head))
    if not source.is_file():
        return False
    with open_input(source) as opened:
        return holds_boxes(opened)


def find_images(
    sources: Path | Sequence[Path] | None,
    images_dir: Path | None = None,
    every: float | None = None,
    distinct: bool = False,
) -> ImageSet:
    """The images of one boxes file, with its ids. Those of anything else are sorted and numbered from 1.

    A video gives a frame `every` so many seconds, and with `distinct` only those that show something new.
    """
    named = [sources] if isinstance(sources, Path) else list(sources or [Path("-")])
    parts = [_images_of(source, images_dir) for source in dict.fromkeys(named)]
    if len(parts) > 1:
        parts = [_under_one_root(str(part.path(row)) for part in parts for row in range(len(part)))]
    return with_frames(parts[0], every, distinct)


def _images_of(source: Path, images_dir: Path | None) -> ImageSet:
    name = "standard input" if str(source) == "-" else source
    if source.is_dir():
        files = readable_images(files_under(source), source, videos=True)
        images = image_set((images_dir or source).resolve(), files)
    elif _suffix(source.name) in IMAGE_SUFFIXES | VIDEO_SUFFIXES and file_of(source).is_file():
        images = image_set((images_dir or source.parent).resolve(), [source.name])
    elif source.suffix in YAML_SUFFIXES:
        images = checked_images(read_boxes(source, images_dir))
    else:
        with open_input(source) as opened:
            if holds_boxes(opened):
                images = checked_images(boxes_from(opened, images_dir))
            else:
                images = _listed(opened, images_dir)
    if not len(images):
        raise UserError(
            f"{name}: no images; give a folder, a video, a boxes file or a UTF-8 list of paths "
            "with JPEG, PNG, WebP, TIFF, BMP or HEIC files"
        )
    return images


def locate_images(boxes: Boxes) -> Boxes:
    """Boxes whose images are about to be opened: found, of the stated sizes, and with their boxes inside."""
    return tidy_boxes(replace(boxes, images=checked_images(boxes)))


def _suffix(name: str) -> str:
    """In lower case. A frame has its video's."""
    frame = split_frame(name)
    return (frame[0].suffix if frame else name[name.rfind(".") :]).lower()


def readable_images(files: list[str], source: object, videos: bool = False) -> list[str]:
    """Those of the files that are images of a type that we read. Other pictures are counted."""
    suffixes = list(map(_suffix, files))
    wanted = IMAGE_SUFFIXES | VIDEO_SUFFIXES if videos else IMAGE_SUFFIXES
    names = [name for name, suffix in zip(files, suffixes, strict=True) if suffix in wanted]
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


def _listed(opened: Input, images_dir: Path | None) -> ImageSet:
    """Relative paths start from --images, or else from the working folder or the list's, whichever fits."""
    text = opened.file.read().decode("utf-8-sig", "surrogateescape")
    lines = text.split("\0") if "\0" in text else [line.strip().strip('"') for line in text.splitlines()]
    lines = [
        line
        for line in lines
        if not PurePath(line).name.startswith(".") and not any(map(line.__contains__, CLUTTER))
    ]
    if not (lines := readable_images(lines, opened.name, videos=True)):
        return image_set(None, [])
    bases = [images_dir] if images_dir else [Path(), (opened.path or Path()).parent]
    base = next((base for base in bases if file_of(base / lines[0]).exists()), bases[0]).resolve()
    paths = [os.path.normpath(base / line) for line in lines]
    drawn = functools.cache(lambda folder: drawn_in(Path(folder)))
    paths = [path for path in paths if (parts := os.path.split(path))[1] not in drawn(parts[0])]
    if not paths:
        return image_set(None, [])
    if images_dir and all(line.startswith("/") for line in lines):
        paths = _moved_to(base, paths)
    return _under_one_root(paths)


def _moved_to(folder: Path, paths: list[str]) -> list[str]:
    """The paths under another folder, with the longest ending that finds the most files there."""
    root = Path(common_folder(paths))
    names = [path.removeprefix(str(root)).lstrip("/") for path in paths]
    sample = names[:: 1 + len(names) // SAMPLE]
    places = [folder.joinpath(*root.parts[start:]) for start in range(1, len(root.parts) + 1)]
    found = {place: sum(file_of(place / name).is_file() for name in sample) for place in places}
    place = max(places, key=found.__getitem__)
    if not found[place]:
        raise UserError(f"{folder}: holds none of the listed images, such as {names[0]}; check --images")
    return [f"{place}/{name}" for name in names]


def common_folder(paths: Iterable[str]) -> str:
    return os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths})


def _under_one_root(paths: Iterable[str]) -> ImageSet:
    unique = sorted(set(paths))
    root = common_folder(unique)
    return image_set(Path(root).resolve(), [path.removeprefix(root).lstrip("/") for path in unique])
