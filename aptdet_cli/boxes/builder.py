"""Gathering people's boxes into flat arrays, whatever their format, and tidying them."""

import logging
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes, Classes, ImageSet, Masks, Ragged, offsets_of
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import MAX_PIXELS

MAX_BOXES_PER_IMAGE = 50_000  # the densest crowd-counting sets have about half as many
EDGE_SLACK = 0.1  # pixels: coordinates are often rounded
OBJECT, CROWD, DIFFICULT = range(3)

log = logging.getLogger(__name__)


def image_set(
    root: Path | None, names: list[str], ids: list | None = None, sizes: list | None = None
) -> ImageSet:
    """Without `ids` the images are numbered from 1, and without `sizes` these are not yet known."""
    text = np.dtypes.StringDType()
    if ids is None:
        id_array = np.arange(1, len(names) + 1)
    elif all(isinstance(id_, int) and abs(id_) < 2**63 for id_ in ids):
        id_array = np.array(ids, np.int64)
    else:
        id_array = np.array([str(id_) for id_ in ids], text)
    for name, (width, height) in zip(names, sizes or [], strict=False):
        if min(width, height) < 0 or max(width, height, width * height) > MAX_PIXELS:
            raise UserError(
                f"{name}: its stated size, {width} x {height}, is not within the limit of {MAX_PIXELS:,} "
                "pixels; correct the size, or cut the image into tiles"
            )
    size_array = np.array(sizes, np.int32) if sizes else np.zeros((len(names), 2), np.int32)
    return ImageSet(root, np.array(names, text), id_array, size_array)


class Collector:
    """Takes boxes one at a time, in any order of images, and keeps no Python object for them."""

    def __init__(self, source: object, images: ImageSet | None = None) -> None:
        """Without `images`, call `add_image` for each as it comes up, and set `images` before the end."""
        self.source, self.images = source, image_set(None, []) if images is None else images
        self.counts = [0] * len(self.images)
        self.names: Any = [] if images is None else images.names
        self.numbers = array("d")  # six a box: x, y, width, height, score, area
        self.integers = array("i")  # six a box: image, label, kind, mask length, grid width, grid height
        self.runs = bytearray()

    def add_image(self, name: str) -> None:
        self.names.append(name)
        self.counts.append(0)

    def add(
        self,
        image: int,
        xywh: list[float],
        label: int,
        *,
        score: float | None = None,
        area: float | None = None,
        crowd: bool = False,
        difficult: bool = False,
        mask: tuple[bytes, int, int] = (b"", 0, 0),
    ) -> None:
        self.counts[image] += 1
        if self.counts[image] > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{self.source}: {self.names[image]} is over the limit of {MAX_BOXES_PER_IMAGE:,} "
                "boxes on one image; cut it into tiles"
            )
        x, y, width, height = map(float, xywh)
        score, area = np.nan if score is None else float(score), np.nan if area is None else float(area)
        self.numbers.fromlist([x, y, width, height, score, area])
        kind = DIFFICULT if difficult else CROWD if crowd else OBJECT
        self.integers.fromlist([image, label, kind, len(mask[0]), mask[1], mask[2]])
        self.runs += mask[0]

    def finish(self, classes: Classes) -> Boxes:
        numbers = np.frombuffer(self.numbers, np.float64).reshape(-1, 6)
        integers = np.frombuffer(self.integers, np.int32).reshape(-1, 6)
        if len(broken := integers[~np.isfinite(numbers[:, :4]).all(axis=1), 0]):
            name = self.images.names[broken[0]]
            raise UserError(f"{self.source}: a box of {name} is not four finite numbers; correct it")
        order = np.argsort(integers[:, 0], kind="stable")
        xywh, scores, areas = numbers[order, :4], numbers[order, 4], numbers[order, 5]
        kinds, masks = integers[order, 2], None
        if self.runs:
            runs = Ragged(np.frombuffer(self.runs, np.uint8), offsets_of(integers[:, 3]))
            masks = Masks(runs, integers[:, 4:].copy())
            if (np.diff(order) < 0).any():
                masks = masks.take(order)
        return Boxes(
            self.images,
            classes,
            offsets_of(self.counts),
            xywh,
            labels=integers[order, 1],
            scores=None if np.isnan(scores).all() else np.nan_to_num(scores, nan=1),
            crowd=kinds != OBJECT if kinds.any() else None,
            difficult=kinds == DIFFICULT if DIFFICULT in kinds else None,
            areas=None
            if np.isnan(areas).all()
            else np.where(np.isnan(areas), xywh[:, 2] * xywh[:, 3], areas),
            masks=masks,
        )


def odd_boxes(boxes: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """[B] which boxes cover nothing of their image, and [B] which others reach over its edge."""
    empty, over = np.zeros((2, len(boxes)), bool)
    for axis, sides in enumerate(_bounds(boxes.images).T):
        side = np.repeat(sides, np.diff(boxes.offsets))
        start, end = boxes.xywh[:, axis], boxes.xywh[:, axis] + boxes.xywh[:, axis + 2]
        empty |= (end <= start) | (end <= 0) | (start >= side)
        over |= (start < -EDGE_SLACK) | (end > side + EDGE_SLACK)
    return empty, over & ~empty


def tidy_boxes(boxes: Boxes) -> Boxes:
    """Without the boxes of zero size, and with the others inside their images. Both are counted."""
    empty, over = odd_boxes(boxes)
    if not (empty.any() or over.any()):
        return boxes
    log.warning(
        "of %d boxes, dropped %d of zero size and clipped %d over the edge",
        len(boxes),
        empty.sum(),
        over.sum(),
    )
    xywh = boxes.xywh.copy()
    start = xywh[over, :2].clip(0)
    end = np.minimum(xywh[over, :2] + xywh[over, 2:], _bounds(boxes.images)[boxes.image_of_rows()[over]])
    xywh[over] = np.hstack([start, end - start])
    return replace(boxes, xywh=xywh).keep(~empty)


def _bounds(images: ImageSet) -> np.ndarray:
    return np.where(images.sizes > 0, images.sizes, np.inf).astype(np.float32)
