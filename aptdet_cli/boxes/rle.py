"""Masks as COCO's run lengths, which count down the columns and start with the background."""

from typing import Any

import numpy as np
from pycocotools import mask as rle

from aptdet_cli.boxes import Boxes, Masks
from aptdet_cli.files.images import MAX_PIXELS


def encode_mask(mask: np.ndarray) -> bytes:
    """[h, w] bool -> compressed run lengths."""
    return rle.encode(np.asfortranarray(mask, np.uint8))["counts"]


def encode_patch(patch: np.ndarray, left: int, top: int, size: tuple[int, int]) -> bytes:
    """The run lengths of a mask that is empty but for this [h, w] patch, without drawing the rest."""
    x, y = np.nonzero(np.diff(patch.T, axis=1, prepend=False, append=False))
    return encode_ends((x + left) * size[1] + y + top, *size)


def encode_ends(ends: np.ndarray, width: int, height: int) -> bytes:
    """Run lengths from the positions, down the columns, at which a mask changes."""
    ends, repeats = np.unique(ends, return_counts=True)
    ends = ends[(repeats % 2 == 1) & (ends < width * height)]  # two ends in one place cancel
    counts = np.diff(ends, prepend=0, append=width * height).tolist()
    return rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)["counts"]


def decode_mask(masks: Masks, row: int) -> np.ndarray | None:
    """[h, w] bool on the mask's own grid, or None where the box has no mask."""
    if not (runs := masks.runs[row]):
        return None
    width, height = masks.grids[row].tolist()
    return rle.decode({"size": [height, width], "counts": runs}).view(bool)


def full_size_mask(boxes: Boxes, row: int, width: int, height: int) -> dict[str, Any] | None:
    """A box's mask in the image's own pixels, as pycocotools takes it."""
    if boxes.masks is None or not (runs := boxes.masks.runs[row]):
        return None
    if boxes.masks.grids[row].tolist() == [width, height]:
        return {"size": [height, width], "counts": runs}
    mask = decode_mask(boxes.masks, row)
    assert mask is not None
    return _resized(mask, width, height)


def _resized(mask: np.ndarray, width: int, height: int) -> dict[str, Any]:
    """Nearest-neighbour resizing that moves only the ends of the runs, and so suits huge images."""
    grid_height, grid_width = mask.shape
    rows = (2 * np.arange(height) + 1) * grid_height // (2 * height)  # the grid cell of each pixel
    columns = (2 * np.arange(width) + 1) * grid_width // (2 * width)
    used = np.flatnonzero(mask.max(axis=0)[columns])
    x, grid_y = np.nonzero(np.diff(mask.T[columns[used]], axis=1, prepend=False, append=False))
    return {
        "size": [height, width],
        "counts": encode_ends(used[x] * height + np.searchsorted(rows, grid_y), width, height),
    }


def read_segmentation(
    segmentation: Any, width: int, height: int, ours: bool = False
) -> tuple[bytes, int, int]:
    """Any of COCO's three spellings -> run lengths, and their grid's width and height."""
    if isinstance(segmentation, dict):
        grid_height, grid_width = (int(side) for side in segmentation["size"])
        counts = segmentation["counts"]
        if not ours:  # pycocotools loops for ever on runs that do not fill their grid
            if width and height and (grid_width, grid_height) != (width, height):
                raise ValueError(
                    f"its mask is {grid_width} x {grid_height}, and its image {width} x {height}"
                )
            lengths = _run_lengths(counts) if isinstance(counts, str) else counts
            if min(lengths) < 0 or not sum(lengths) == grid_width * grid_height <= MAX_PIXELS:
                raise ValueError("its run lengths do not add up to their size")
        if isinstance(counts, str):
            return counts.encode("ascii"), grid_width, grid_height
        return rle.frPyObjects(segmentation, grid_height, grid_width)["counts"], grid_width, grid_height
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [np.array(points, float) for points in polygons if len(points) >= 6]
    if not (polygons and width and height):
        return b"", 0, 0
    if not all((np.abs(points) < 10 * max(width, height)).all() for points in polygons):
        raise ValueError(
            "a point of its polygon is no number, or far outside"
        )  # drawing could take gigabytes
    return rle.merge(rle.frPyObjects(polygons, height, width))["counts"], width, height


def _run_lengths(text: str) -> list[int]:
    """Compressed runs: five bits a letter, signed, and from the fourth on relative to the last but one."""
    lengths: list[int] = []
    value = shift = 0
    for letter in text.encode("ascii"):
        bits = letter - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:  # the last letter of this number
            value -= 1 << shift if bits & 16 else 0
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return [-1] if shift else lengths


def box_around(runs: bytes, width: int, height: int) -> list[float]:
    return rle.toBbox({"size": [height, width], "counts": runs}).tolist()
