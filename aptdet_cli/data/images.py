"""Labelled images at the detector's scale: whole, or as a window where one is too large for that."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.ranking import best_rows
from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.data.augment import Objects, Sample, clip_objects
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import LEVEL_STEP, Scale
from aptdet_cli.detectors.box_ops import crop_masks
from aptdet_cli.detectors.interface import MASK_SIDE
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage

MOST_BROKEN_IN_A_ROW = 20
ON_AN_OBJECT = 0.8  # the share of windows that are put on one; in a sparse image, few would be by chance
LARGEST_SHARE = 0.5  # of a window. A larger object is learnt at a coarser level, as `predict` finds it
LEAST_COARSE_SIDE = 8  # pixels; objects that such a level makes smaller are ignored


@dataclass
class LabelledImages:
    labels: Boxes
    scale: Scale
    multiple: int  # of the sides
    with_masks: bool
    _last: tuple[int, Picture] | None = field(default=None, repr=False)  # a large one is slow to decode

    def __len__(self) -> int:
        return len(self.labels.images)

    def load(self, index: int, rng: np.random.Generator) -> Sample:
        """That image, or if it is broken, a random other one."""
        broken: dict[str, str] = {}
        for _ in range(MOST_BROKEN_IN_A_ROW):
            name, path = str(self.labels.images.names[index]), self.labels.images.path(index)
            try:
                return replace(self._load(index, rng), names=[name], broken=broken)
            except BrokenImage as error:
                if not path.parent.is_dir():
                    raise UserError(f"{path.parent}: the folder is gone; restore it, then resume") from error
                broken[name], index = str(error), int(rng.integers(len(self)))
        raise UserError(f"{path}: the last of many unreadable images in a row; restore them, then resume")

    def _load(self, index: int, rng: np.random.Generator) -> Sample:
        if self._last is None or self._last[0] != index:
            self._last = index, Picture.open(self.labels.images.path(index), self.scale.settings.tone)
        picture = self._last[1]
        zoom = self.scale.zoom(picture.size)
        rows, objects = self._objects(index, picture.size)
        size = picture.zoomed_size(zoom, self.multiple)
        window = (0, 0, *size)
        if self.scale.needs_tiles(picture.size, zoom):
            size, window = self._choose_window(picture, zoom, objects, rng)

        corners = objects.boxes * torch.tensor(size * 2)
        boxes = corners - torch.tensor(window[:2] * 2)
        extent = window[2] - window[0], window[3] - window[1]
        shown = ((boxes[:, 2:] > 0) & (boxes[:, :2] < torch.tensor(extent))).all(dim=1)
        if size != picture.zoomed_size(zoom, self.multiple):
            objects.crowd = objects.crowd | ((boxes[:, 2:] - boxes[:, :2]).amax(dim=1) < LEAST_COARSE_SIDE)
        masks = self._masks(rows[shown.numpy()], objects.boxes[shown]) if self.with_masks else None
        objects = replace(objects[shown], boxes=boxes[shown], masks=masks)
        return Sample(picture.pixels(size, window), None, clip_objects(objects, *extent))

    def _objects(self, index: int, size: tuple[int, int]) -> tuple[np.ndarray, Objects]:
        """The rows that are learnt, and their objects, with boxes as shares of the image's sides."""
        labels, settings = self.labels, self.scale.settings
        rows = np.arange(labels.offsets[index], labels.offsets[index + 1])
        weights = np.ones(len(rows))
        if labels.scores is not None:
            rows = best_rows(
                labels, index, round(settings.max_boxes * self.scale.tile_count(size)) or len(rows)
            )
            scores = labels.scores[rows].clip(min=1e-9)
            weights = (scores / scores.max(initial=settings.sure_score or 1e-9)) ** settings.score_power
        corner, extent = np.hsplit(labels.xywh[rows], 2)
        boxes = torch.from_numpy(np.hstack([corner, corner + extent]) / np.tile(size, 2)).float().clamp(0, 1)
        crowd = np.zeros(len(rows), bool) if labels.crowd is None else labels.crowd[rows]
        classes = torch.from_numpy(labels.labels[rows]).long()
        return rows, Objects(boxes, classes, torch.from_numpy(weights).float(), torch.from_numpy(crowd))

    def _choose_window(
        self, picture: Picture, zoom: float, objects: Objects, rng: np.random.Generator
    ) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The size to which the picture is zoomed, and a tile of that."""
        tile, centre = max(1, round(self.scale.settings.tile / self.multiple)) * self.multiple, rng.random(2)
        chances = (objects.weights * ~objects.crowd).double().numpy()
        if chances.any() and rng.random() < ON_AN_OBJECT:
            low, high = objects.boxes[rng.choice(len(chances), p=chances / chances.sum())].view(2, 2).numpy()
            excess = ((high - low) * picture.size).max() * zoom / (LARGEST_SHARE * tile)
            zoom /= LEVEL_STEP ** math.ceil(math.log(max(excess, 1), LEVEL_STEP))
            centre = (low + high) / 2 + rng.uniform(-0.3, 0.3, 2) * tile / zoom / np.array(picture.size)
        size = picture.zoomed_size(zoom, self.multiple)
        extent = np.minimum(size, tile)
        x, y = (centre * size - extent / 2).clip(0, size - extent).astype(int).tolist()
        return size, (x, y, x + int(extent[0]), y + int(extent[1]))

    def _masks(self, rows: np.ndarray, shares: torch.Tensor) -> torch.Tensor | None:
        if self.labels.masks is None:
            return None
        masks = torch.zeros(len(rows), MASK_SIDE, MASK_SIDE, dtype=torch.bool)
        whole = torch.tensor([[0.0, 0, 1, 1]])
        for mask, row, box in zip(masks, rows.tolist(), shares, strict=True):
            if (grid := decode_mask(self.labels.masks, row)) is not None:
                mask[:] = crop_masks(torch.from_numpy(grid)[None], whole, box[None], mask.shape)[0]
        return masks
