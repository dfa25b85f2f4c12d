"""Writing a list of images, less those that are held out."""

import logging
import os
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import ImageSet
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.errors import UserError
from aptdet_cli.files.frames import file_of
from aptdet_cli.files.identity import content_digests, fingerprint
from aptdet_cli.files.output import open_output
from aptdet_cli.formats.sources import common_folder

log = logging.getLogger(__name__)


def without_copies(images: ImageSet, held_out: ImageSet) -> ImageSet:
    kept = np.flatnonzero(~is_copy(images, held_out))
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
            status = file_of(path).stat() if with_status and file_of(path).exists() else None
            suffix = f"\t{status.st_size}\t{status.st_mtime_ns}" if status else ""
            file.write(os.fsencode(f"{path}{suffix}") + end)


def write_fingerprint(images: ImageSet, output: Path | None) -> None:
    """Of the names under the images' root and of their content, so that moving the root changes nothing."""
    names = [str(images.path(image)) for image in range(len(images))]
    root = common_folder(names)
    parts = [*(name.removeprefix(root).lstrip("/") for name in names), *content_digests(map(Path, names))]
    with open_output(output, binary_data=False) as file:
        file.write(f"{fingerprint(parts)}\n".encode())
