"""Detection in overlapping tiles, as in SAHI, and the choice of a zoom for images of an unfamiliar size.

Boxes here are in the picture's own pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from aptdet_cli.boxes.tiles import cut_by_seam, tile_grid
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import LEVEL_STEP, Scale
from aptdet_cli.detectors.interface import Detections
from aptdet_cli.discovery.zooming import coherence

OVERLAP_SHARE = 0.2  # of a tile
SEAM_MARGIN = 3  # pixels at the detector's scale; a box as near as this to a seam is taken to be cut
SAME_OBJECT = 0.5  # the IoU from which the boxes of two tiles are one
LARGER_THAN_SEEN = 1.5  # how much longer than any labelled one an object may be
FEW_TRIAL_TILES, MANY_TRIAL_TILES = 4, 10  # where the lower zoom finds something, and where it does not
COHERENT = 0.65  # of DINOv2's last layer; mosaics of small objects stay under this
CONFIDENT = 0.3
CLEARLY_MORE = 2.0  # the higher zoom wins if it finds so many times as much,
CHANCE_MASS = 0.1  # beyond the false boxes that any tile gives


class Detect(Protocol):
    """The detections in each of some [3, H, W] tiles, in its pixels. Known maps save the backbone's pass."""

    def __call__(
        self, images: list[Tensor], *, maps: list[Tensor | None] | None = None
    ) -> list[Detections]: ...


class Tiler:
    def __init__(
        self, detect: Detect, cache: FeatureCache, scale: Scale, batch: int, across_classes: bool
    ) -> None:
        self.detect, self.cache, self.scale = detect, cache, scale
        self.multiple, self.batch, self.across_classes = cache.detector.pad_multiple, batch, across_classes
        self.tile = max(2, round(scale.settings.tile / self.multiple)) * self.multiple
        self.overlap = round(OVERLAP_SHARE * self.tile)

    def detect_at(self, picture: Picture, zoom: float) -> Detections:
        """Objects that a seam may cut are looked for again at coarser levels, where they fit a tile."""
        longest = LARGER_THAN_SEEN * self.scale.object_sides[1] if self.scale.object_sides else math.inf
        parts = []
        for level in count():
            shrink = LEVEL_STEP**level
            for found in self._detect_tiles(picture, zoom / shrink, self._grid(picture, zoom / shrink)):
                if level:
                    sides = (found.boxes[:, 2:] - found.boxes[:, :2]).amax(dim=1) * zoom
                    found = found[(sides > self.overlap * shrink / LEVEL_STEP) & (sides < longest)]
                parts.append(found)
            if not self.scale.needs_tiles(picture.size, zoom / shrink) or self.overlap * shrink > longest:
                break
        if len(parts) == 1:
            return parts[0]
        found = Detections.join(parts)
        groups = found.labels * (not self.across_classes)
        return found[batched_nms(found.boxes, found.scores, groups, SAME_OBJECT)]

    def detect_at_best_zoom(self, picture: Picture, trial: float) -> Detections:
        """At the lower of the usual zoom and the trial, unless a few tiles find far more at the higher."""
        low, high = sorted([self.scale.zoom(picture.size), trial])
        coarse, coherent = self._first_look(picture, low)
        if coherent and trial == high and _mass(coarse).any():
            return coarse
        grid, size = self._grid(picture, high), picture.zoomed_size(high, self.multiple)
        tries = FEW_TRIAL_TILES if _mass(coarse).sum() >= 1 else MANY_TRIAL_TILES
        tiles = grid[np.random.default_rng(0).permutation(len(grid))[:tries]]
        fine = list(self._detect_tiles(picture, high, tiles))
        centres = (coarse.boxes[:, None, :2] + coarse.boxes[:, None, 2:]).numpy() / 2 * high
        within = ((centres >= tiles[:, :2]) & (centres < tiles[:, 2:])).all(axis=2).sum(axis=1)  # [n] tiles
        covered = (tiles[:, 2:] - tiles[:, :2]).prod(axis=1).sum() / math.prod(size)
        expected = max(_mass(coarse) @ within, _mass(coarse).sum() * covered)
        if sum(_mass(found).sum() for found in fine) <= CLEARLY_MORE * expected + CHANCE_MASS * len(tiles):
            return coarse
        return fine[0] if len(grid) == 1 else self.detect_at(picture, high)

    def _first_look(self, picture: Picture, zoom: float) -> tuple[Detections, bool]:
        """The detections, and whether the view is an ordinary photo's, whose things span many cells."""
        if self.scale.needs_tiles(picture.size, zoom):
            return self.detect_at(picture, zoom), False
        size = picture.zoomed_size(zoom, self.multiple)
        maps = self.cache.maps(pixels := picture.pixels(size))
        found = to_picture(self.detect([pixels], maps=[maps])[0], size, picture)
        return found, maps is not None and coherence(
            maps[len(maps) // 2 :].permute(1, 2, 0).numpy()
        ) > COHERENT

    def _grid(self, picture: Picture, zoom: float) -> np.ndarray:
        size = picture.zoomed_size(zoom, self.multiple)
        tile = (self.tile, self.tile) if self.scale.needs_tiles(picture.size, zoom) else size
        return tile_grid(size, tile, self.overlap)

    def _detect_tiles(self, picture: Picture, zoom: float, tiles: np.ndarray) -> Iterator[Detections]:
        size = picture.zoomed_size(zoom, self.multiple)
        for start in range(0, len(tiles), self.batch):
            windows = tiles[start : start + self.batch]
            results = self.detect([picture.pixels(size, tuple(window.tolist())) for window in windows])
            for window, found in zip(windows, results, strict=True):
                found = replace(found, boxes=found.boxes + torch.from_numpy(window[:2]).repeat(2))
                whole = ~cut_by_seam(found.boxes.numpy(), window, size, SEAM_MARGIN)
                yield to_picture(found[torch.from_numpy(whole)], size, picture)


def to_picture(found: Detections, size: tuple[int, int], picture: Picture) -> Detections:
    """From the pixels of the picture as resized to `size`, to its own."""
    return replace(
        found,
        boxes=found.boxes.double().mul(torch.tensor(picture.size * 2)).div(torch.tensor(size * 2)).float(),
    )


def _mass(found: Detections) -> np.ndarray:
    """[n]: about how many real objects each box stands for, with doubtful ones left out."""
    return (found.scores.square() * (found.scores > CONFIDENT)).numpy()
