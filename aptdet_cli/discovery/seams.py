"""Joining the proposals of an image's tiles with those of its whole view."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from pycocotools.mask import iou

from aptdet_cli.boxes import Masks, Ragged, offsets_of
from aptdet_cli.formats.hdf5.features import Tile
from aptdet_cli.formats.hdf5.proposals import ImageProposals
from aptdet_cli.formats.hdf5.records import Skipped

View = tuple[Tile | None, ImageProposals]

DEFAULT_BOXES = 100  # of an image, or of each tile at its finest scale
SAME_OBJECT = 0.6  # IoU from which two views' boxes are one


def join_views(views: Iterable[View | Skipped], max_boxes: int | None) -> Iterator[ImageProposals | Skipped]:
    """One record for each image. Its tiles follow its whole view."""
    waiting: list[View] = []
    for view in views:
        if isinstance(view, Skipped):
            yield view
            continue
        if waiting and view[0] is None:
            yield _joined(waiting, max_boxes)
            waiting = []
        waiting.append(view)
    if waiting:
        yield _joined(waiting, max_boxes)


def _joined(views: list[View], max_boxes: int | None) -> ImageProposals:
    parts = [proposals for _, proposals in views]
    if len(parts) == 1:
        return parts[0]
    xywh, scores = (np.concatenate([getattr(part, name) for part in parts]) for name in ("xywh", "scores"))
    kept = np.flatnonzero(~_repeats(xywh, scores, offsets_of([len(part.xywh) for part in parts])))
    grids = [tile.grid for tile, _ in views if tile]
    kept = kept[np.argsort(-scores[kept], kind="stable")][
        : max_boxes or DEFAULT_BOXES * grids.count(grids[-1])
    ]
    runs = Ragged.of(part.masks.runs[row] for part in parts for row in range(len(part.xywh)))
    masks = Masks(runs, np.concatenate([part.masks.grids for part in parts]))
    descriptors = np.concatenate([part.descriptors for part in parts])
    return replace(
        parts[0], xywh=xywh[kept], scores=scores[kept], masks=masks.take(kept), descriptors=descriptors[kept]
    )


def _repeats(xywh: np.ndarray, scores: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """[n] bool: whether another view has a better box of the same thing. Each view has had its own NMS."""
    starts, ends = xywh[:, :2], xywh[:, :2] + xywh[:, 2:]
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    repeats = np.zeros(len(xywh), bool)
    for first, last in pairwise(np.unique(offsets)):
        own = slice(first, last)
        near = ((starts < ends[own].max(axis=0)) & (ends > starts[own].min(axis=0))).all(axis=1)
        near[own] = False
        if near.any():
            same = iou(xywh[own], xywh[near], np.zeros(near.sum(), np.uint8)) >= SAME_OBJECT
            repeats[own] = (same & (ranks[near] < ranks[own, None])).any(axis=1)
    return repeats
