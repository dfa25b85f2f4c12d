"""Writing a list of images, less those that are held out."""

import functools
import logging
import os
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import ImageSet
from aptdet_cli.errors import UserError
from aptdet_cli.files.output import open_output
from aptdet_cli.formats.runs import file_digest

log = logging.getLogger(__name__)


def without_copies(images: ImageSet, held_out: ImageSet) -> ImageSet:
    """The images whose bytes differ from every held-out one's. Only files of equal length are read."""
    by_length: dict[int, list[Path]] = {}
    for path in filter(Path.is_file, map(held_out.path, range(len(held_out)))):
        by_length.setdefault(path.stat().st_size, []).append(path)
    digest = functools.cache(file_digest)

    def is_held_out(path: Path) -> bool:
        alike = by_length.get(path.stat().st_size, []) if path.is_file() else []
        return any(path.samefile(other) or digest(path) == digest(other) for other in alike)

    kept = np.flatnonzero([not is_held_out(images.path(index)) for index in range(len(images))])
    if len(kept) == 0:
        raise UserError(f"{images.root}: every image is held out; validate on other photos, or on a part")
    if len(kept) < len(images):
        log.info("left out %d of %d images", len(images) - len(kept), len(images))
    return images.take(kept)


def write_image_list(images: ImageSet, output: Path | None, with_status: bool) -> None:
    # As with `find -print0`, a name that holds a line break needs another separator.
    end = b"\0" if any("\n" in name for name in images.names.tolist()) else b"\n"
    with open_output(output, binary_data=False) as file:
        for path in map(images.path, range(len(images))):
            status = path.stat() if with_status and path.exists() else None
            suffix = f"\t{status.st_size}\t{status.st_mtime_ns}" if status else ""
            file.write(os.fsencode(f"{path}{suffix}") + end)
