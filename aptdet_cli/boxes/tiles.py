"""Overlapping tiles that cover a large image."""

import math

import numpy as np


def tile_grid(size: tuple[int, int], tile: tuple[int, int], overlap: int) -> np.ndarray:
    """[n, 4] corners x1 y1 x2 y2, row by row, of the fewest tiles that share at least `overlap` pixels.

    `size` and `tile` are a width and a height. All tiles have one shape, so they make a batch: `tile`, cut
    down to the image where that is smaller. A box whose sides are at most `overlap` lies whole in some tile.
    """
    columns, rows = (_spans(side, length, overlap) for side, length in zip(size, tile, strict=True))
    return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])


def cut_by_seam(corners: np.ndarray, tile: np.ndarray, size: tuple[int, int], margin: float) -> np.ndarray:
    """[n] bool: which of a tile's [n, 4] boxes come within `margin` of a side that is not the image's own.

    The boxes and the tile are both corners in the image's pixels.
    """
    is_seam = tile != (0, 0, *size)
    return np.asarray((((corners - tile) * (1, 1, -1, -1) <= margin) & is_seam).any(axis=1))


def _spans(side: int, length: int, overlap: int) -> list[tuple[int, int]]:
    if side <= length:
        return [(0, side)]
    if overlap >= length:
        raise ValueError(f"tiles of {length} pixels cannot overlap by {overlap}")
    steps = math.ceil((side - length) / (length - overlap))
    starts = (step * (side - length) // steps for step in range(steps + 1))
    return [(start, start + length) for start in starts]
