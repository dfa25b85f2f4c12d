"""Which images need a closer look than the whole of them gives, and the tiles of that look."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from aptdet_cli.boxes.tiles import tile_grid
from aptdet_cli.files.images import MAX_PIXELS
from aptdet_cli.formats.hdf5.features import ImageFeatures, Tile

TILE_ASPECT, TILE_OVERLAP = 1.5, 1 / 7  # of a tile's height
LEAST_ZOOM = 2.0  # an image that holds less than this is not worth its tiles
LARGEST_STEP = 3.0  # between two scales, so that what a seam cuts at one is large enough at the other
FINE_GRAINED = 0.62  # a coherence below that of nearly every ordinary photo, under DINOv2-S
SHARP = 0.5  # an enlarged image's finest octave is weaker than this, against the next


def is_fine_grained(view: ImageFeatures) -> bool:
    return coherence(view.maps[-1]) < FINE_GRAINED


def coherence(maps: np.ndarray) -> float:
    """The correlation of neighbouring cells in an [h, w, C] map. It is low where things are cell-sized."""
    cells = maps.astype(np.float32)
    cells /= np.linalg.norm(cells, axis=2, keepdims=True).clip(min=1e-12)
    cells -= cells.mean(axis=(0, 1))
    products = np.vdot(cells[1:], cells[:-1]) + np.vdot(cells[:, 1:], cells[:, :-1])
    pairs = cells[1:].size + cells[:, 1:].size
    return float(products / pairs / np.square(cells).mean()) if cells.any() else 1.0


def has_finer_detail(image: Image.Image, scale: float) -> bool:
    """Whether twice `scale` shows more than a blur of what `scale` does."""

    def finest_octave(grey: Image.Image) -> float:
        blurred = grey.reduce(2).resize(grey.size, Image.Resampling.BICUBIC)
        return float(np.std(np.asarray(grey) - np.asarray(blurred)))

    width, height = (4 * math.ceil(side * scale / 2) for side in image.size)
    grey = image.resize((width, height), Image.Resampling.BICUBIC).convert("F")
    return finest_octave(grey) > SHARP * finest_octave(grey.reduce(2))


def scale_of(whole: ImageFeatures) -> float:
    """The encoder's pixels for each of the image's own. Rounding only ever distorts the short side much."""
    return max(whole.arrays["pixels"].shape[:2]) / max(whole.size)


def closer_scales(whole: ImageFeatures, finest: float) -> list[float]:
    """Even steps from the whole view's scale up to `finest`, and none if that is no closer."""
    finest = min(finest, math.sqrt(MAX_PIXELS / math.prod(whole.size)))
    zoom = finest / scale_of(whole)
    steps = math.ceil(math.log(zoom, LARGEST_STEP)) if zoom > 1.05 else 0
    return [finest / zoom ** (step / steps) for step in reversed(range(steps))]


def cut_tiles(
    whole: ImageFeatures, image: Image.Image, scale: float, size: int, stride: int
) -> Iterator[ImageFeatures]:
    """The image at `scale`, in tiles `size` high. Each is resized by itself, as it is needed."""

    def in_cells(pixels: float) -> int:
        return max(1, round(pixels / stride)) * stride

    grid = in_cells(image.width * scale), in_cells(image.height * scale)
    shape = in_cells(TILE_ASPECT * size), in_cells(size)
    for left, top, right, bottom in tile_grid(grid, shape, round(TILE_OVERLAP * size)).tolist():
        x1, x2 = (x * image.width / grid[0] for x in (left, right))
        y1, y2 = (y * image.height / grid[1] for y in (top, bottom))
        pixels = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC, (x1, y1, x2, y2))
        yield replace(whole, maps=[], pixels=np.array(pixels), tile=Tile(left, top, *grid))
