"""The one test of "the same photo": copied, renamed, recompressed, resized, turned or mirrored.

A perceptual hash would take two frames of a fixed camera for one. Here thumbnails only find the
candidates, and the pictures must then agree everywhere, so one small object that has moved tells them apart.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from aptdet_cli.boxes import ImageSet
from aptdet_cli.files.frames import split_frame
from aptdet_cli.files.identity import UNREADABLE, content_digests
from aptdet_cli.files.images import TURNS, BrokenImage, open_image
from aptdet_cli.hardware import usable_cores
from aptdet_cli.progress import progress

THUMBNAIL = 32  # pixels a side
OUTLINE_TOLERANCE = 6  # grey levels, on a grid of 4 x 4
THUMBNAIL_TOLERANCE = 40  # levels, in any pixel and colour
CANDIDATES = 3  # the most like thumbnails, whose pictures are compared
LONGEST_SIDE = 1024  # at which pictures are compared
CELL = 4  # pixels: means over this many each way even out the noise of compression
NOISE = 4.0  # grey levels by which a cell of a copy may differ
EDGE_NOISE = 0.25  # and this share of the contrast around the cell, as compression blurs edges
RESIZED_EDGE_NOISE = 0.7  # resampling also moves them
NOISE_PER_STEP = 0.08  # the cells' root mean square difference, for each step of JPEG quantization
FINEST_STEP = 7.0  # that of quality 75, through which any copy may have gone
IMAGES_PER_ROUND = 256


def is_copy(images: ImageSet, of: ImageSet) -> np.ndarray:
    """[len(images)] bool: which of `images` are the same photo as one in `of`."""
    paths, originals = ([side.path(row) for row in range(len(side))] for side in (images, of))
    known = {*originals, *content_digests(originals)} - {UNREADABLE}
    pairs = zip(paths, content_digests(paths), strict=True)
    found = np.array([path in known or digest in known for path, digest in pairs], bool)
    if originals and not found.all():
        with ThreadPoolExecutor(usable_cores()) as pool:
            index = _Index(originals, list(pool.map(_thumbnail, originals)))
            rest = np.flatnonzero(~found)

            def answers() -> Iterator[bool]:
                for start in range(0, len(rest), IMAGES_PER_ROUND):
                    yield from pool.map(
                        index.holds, (paths[i] for i in rest[start : start + IMAGES_PER_ROUND])
                    )

            found[rest] = list(progress(answers(), len(rest), "images compared"))
    return found


class _Index:
    """The thumbnails of the originals, searchable in each of their eight orientations."""

    def __init__(self, paths: list[Path], thumbnails: list[Image.Image | None]) -> None:
        from scipy.spatial import KDTree

        self.paths = [path for path, small in zip(paths, thumbnails, strict=True) if small]
        readable = [small for small in thumbnails if small]
        self.thumbnails = np.array([np.asarray(small) for small in readable], np.uint8)  # [N, 32, 32, 3]
        self.tree = KDTree(np.reshape([_outline(small) for small in readable], (-1, 16)))
        self.detail = functools.lru_cache(16)(_detail)

    def holds(self, path: Path) -> bool:
        small = _thumbnail(path)
        if small is None or not self.paths:
            return False
        candidates = []
        for turn in (None, *TURNS.values()):
            turned = small if turn is None else small.transpose(turn)
            if rows := self.tree.query_ball_point(_outline(turned), OUTLINE_TOLERANCE, p=np.inf):
                errors = np.abs(self.thumbnails[rows] - np.asarray(turned, np.int16)).reshape(len(rows), -1)
                for near in np.flatnonzero(errors.max(axis=1) <= THUMBNAIL_TOLERANCE):
                    candidates.append((np.square(errors[near]).sum(), self.paths[rows[near]], turn))
        for _, original, turn in sorted(candidates, key=lambda candidate: candidate[0])[:CANDIDATES]:
            if not _of_one_video(path, original):
                with contextlib.suppress(BrokenImage):
                    ours, theirs = self.detail(path), self.detail(original)
                    ours = ours if turn is None else ours.transpose(turn)
                    if difference(ours, theirs) <= 1 and _has_same_grain(ours, theirs, path, original):
                        return True
        return False


def difference(a: Image.Image, b: Image.Image) -> float:
    """The largest local difference of two grey pictures, where 1 is the most that re-saving explains."""
    from scipy.ndimage import maximum_filter, minimum_filter

    ours, theirs = _cells(a, b)
    contrast = np.minimum(*(maximum_filter(x, 3) - minimum_filter(x, 3) for x in (ours, theirs)))
    share = EDGE_NOISE if a.size == b.size else RESIZED_EDGE_NOISE
    return float((np.abs(ours - theirs) / (NOISE + share * contrast)).max())


def _has_same_grain(a: Image.Image, b: Image.Image, *paths: Path) -> bool:
    """Two frames of an empty scene differ only in noise, but by more than fine compression adds."""
    if a.size != b.size:
        return True
    step = max(FINEST_STEP, *map(_quantization_step, paths))
    return bool(np.sqrt(np.square(np.subtract(*_cells(a, b))).mean()) <= NOISE_PER_STEP * step)


def _quantization_step(path: Path) -> float:
    """Of a JPEG's lowest frequencies. 0 for lossless files and for frames, and infinite if unknown."""
    with contextlib.suppress(OSError), Image.open(path, formats=["JPEG", "PNG", "BMP"]) as image:
        tables = getattr(image, "quantization", None)
        return float(np.reshape(tables[min(tables)], (8, 8))[:2, :2].mean()) if tables else 0
    return 0 if split_frame(path) else np.inf


def _cells(a: Image.Image, b: Image.Image) -> list[np.ndarray]:
    size = np.minimum(a.size, b.size)
    width, height = np.maximum(1, size * min(1, LONGEST_SIDE / size.max()) / CELL).astype(int).tolist()
    return [np.asarray(x.convert("F").resize((width, height), Image.Resampling.BILINEAR)) for x in (a, b)]


def _of_one_video(a: Path, b: Path) -> bool:
    ours, theirs = split_frame(a), split_frame(b)
    return bool(ours and theirs and ours[0] == theirs[0])


def _thumbnail(path: Path) -> Image.Image | None:
    try:
        return open_image(path, (4 * THUMBNAIL,) * 2).resize((THUMBNAIL,) * 2, Image.Resampling.BILINEAR)
    except BrokenImage:
        return None


def _outline(thumbnail: Image.Image) -> np.ndarray:
    return np.asarray(thumbnail.convert("L").reduce(THUMBNAIL // 4)).ravel()


def _detail(path: Path) -> Image.Image:
    return open_image(path, (LONGEST_SIDE,) * 2).convert("L")
