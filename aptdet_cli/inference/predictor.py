"""From pictures to their detections."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image, nms

from aptdet_cli.amp import mixed_precision
from aptdet_cli.boxes import Classes, offsets_of
from aptdet_cli.data.dataset import stack_padded
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.data.loading import rows_of, to_device
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import Scale
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.discovery.encoder import common_shape
from aptdet_cli.discovery.workers import batches_of_one_shape
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage
from aptdet_cli.inference.found import Found
from aptdet_cli.inference.tiling import Tiler, to_picture

GPU_BATCH = 32
USUAL_BOXES = 100  # COCO's limit
MOST_BOXES = 1600  # in one tile or whole image
WORTH_KEEPING = 0.1  # past USUAL_BOXES, a box needs this score
ONE_CLASS_FROM = 0.2  # with such a floor, boxes are wanted for use, and each must be one object
SAME_BOX = 0.95  # IoU
CROWDED = 0.25  # where half the boxes asked for have this score, there may be more

Prepared = tuple[Picture, Tensor | None]  # and its `whole_pixels`


@dataclass(frozen=True)
class Selection:
    """Which of a detector's boxes are kept."""

    max_boxes: int | None = None  # None follows the data: the best 100, and all others worth keeping
    min_score: float = 0.0
    overlap: float | None = None  # if given, NMS at this IoU across classes
    masks: bool = False


@dataclass(frozen=True)
class Predictor:
    detector: Detector
    classes: Classes
    scale: Scale
    selection: Selection = Selection()
    cache: FeatureCache | None = None

    @property
    def device(self) -> torch.device:
        return next(self.detector.parameters()).device

    @property
    def batch_size(self) -> int:
        return 1 if self.device.type == "cpu" else GPU_BATCH

    @property
    def few_shapes(self) -> bool:
        return self.batch_size > 1

    @property
    def across_classes(self) -> bool:
        """A box is one object, however many pseudo-classes it resembles."""
        return self.selection.overlap is not None or self.classes.clustering is not None

    def tiler(self) -> Tiler:
        detect = partial(replace(self, cache=None).detect_pixels, limit=USUAL_BOXES)
        cache = FeatureCache(self.detector, None)  # tiles are too many to store
        return Tiler(detect, cache, self.scale, self.batch_size, self.across_classes)

    def each(self, items: Iterable[Prepared | BrokenImage]) -> Iterator[Found | BrokenImage]:
        """In order, though a picture waits a bounded while for others of its shape to fill a batch."""
        early: dict[int, Found | BrokenImage] = {}
        position = 0
        for batch in batches_of_one_shape(items, _shape_of, self.batch_size):
            some = list(batch.values())
            if _shape_of(some[0]) is None:
                early.update(zip(batch, map(self._alone, some), strict=True))
            else:
                early.update(zip(batch, self(*map(list, zip(*some, strict=True))), strict=True))
            while position in early:
                yield early.pop(position)
                position += 1

    def _alone(self, item: Prepared | BrokenImage) -> Found | BrokenImage:
        try:  # a picture that needs tiles is decoded only now
            return item if isinstance(item, BrokenImage) else self([item[0]], [None])[0]
        except BrokenImage as error:
            return error

    def __call__(self, pictures: list[Picture], whole: list[Tensor | None]) -> list[Found]:
        """`whole` holds each picture's `whole_pixels`, which loader workers can prepare."""
        plain = [pixels for pixels in whole if pixels is not None]
        results, tiler = (
            iter(self.detect_pixels(plain, self.selection.max_boxes or USUAL_BOXES)),
            self.tiler(),
        )
        found = []
        for picture, pixels in zip(pictures, whole, strict=True):
            if pixels is not None:
                detections = to_picture(next(results), (pixels.shape[2], pixels.shape[1]), picture)
            elif trial := self.scale.trial_zoom(picture.size):
                detections = tiler.detect_at_best_zoom(picture, trial)
            else:
                detections = tiler.detect_at(picture, self.scale.zoom(picture.size))
            found.append(self._select(detections, picture))
            picture.forget_pixels()
        return found

    @torch.no_grad()
    def detect_pixels(
        self, images: list[Tensor], limit: int, maps: list[Tensor | None] | None = None
    ) -> list[Detections]:
        """[3, H, W] uint8 each. Only images of one shape share a batch, so padding never changes a result."""
        by_shape = defaultdict(list)
        for index, pixels in enumerate(images):
            by_shape[pixels.shape[1:]].append(index)
        found: dict[int, Detections] = {}
        for (height, width), group in by_shape.items():
            for start in range(0, len(group), self.batch_size):
                indices = group[start : start + self.batch_size]
                pixels = stack_padded([images[index] for index in indices])
                batch = Batch(pixels, [(height, width)] * len(indices), wants_masks=self.selection.masks)
                known = [
                    maps[i] if maps else self.cache.maps(images[i]) if self.cache else None for i in indices
                ]
                if stored := [planes for planes in known if planes is not None]:
                    batch.maps = stack_padded(stored)
                results = self._detect_batch(to_device(batch, self.device), limit)
                found.update(
                    (i, _clipped(result, (height, width))) for i, result in zip(indices, results, strict=True)
                )
        return [found[index] for index in range(len(images))]

    def _detect_batch(self, batch: Batch, limit: int) -> list[Detections]:
        """On the CPU. Where scenes are crowded, ask again for more. The backbone still runs once."""
        try:
            if batch.maps is None:
                batch.maps = self.detector.storable_maps(batch.pixels)
            with mixed_precision(self.device):
                results = _on_cpu(self.detector.detect(batch, min(limit, MOST_BOXES), self.across_classes))
        except torch.OutOfMemoryError as error:
            if len(batch.sizes) == 1:
                raise UserError(
                    "the GPU has too little memory for one image; lower --scale, or give --device cpu"
                ) from error
            results = []
        if not results:  # only here is the memory free, which the error's frames held
            half = len(batch.sizes) // 2
            halves = rows_of(batch, slice(half)), rows_of(batch, slice(half, None))
            return [found for part in halves for found in self._detect_batch(part, limit)]
        if limit >= MOST_BOXES or (self.selection.max_boxes or MOST_BOXES) <= limit:
            return results
        if rows := [
            row for row, found in enumerate(results) if (found.scores >= CROWDED).sum() >= limit // 2
        ]:
            maps = None if batch.maps is None else batch.maps[rows]
            crowded = replace(batch, pixels=batch.pixels[rows], sizes=batch.sizes[: len(rows)], maps=maps)
            for row, found in zip(rows, self._detect_batch(crowded, 2 * limit), strict=True):
                results[row] = found
        return results

    def _select(self, found: Detections, picture: Picture) -> Found:
        selection = self.selection
        found = found[found.scores >= selection.min_score]
        if self.detector.repeats_boxes and selection.min_score >= ONE_CLASS_FROM:
            found = found[nms(found.boxes, found.scores, SAME_BOX)]
        worthy = int((found.scores >= (selection.min_score or WORTH_KEEPING)).sum())
        found = found[: selection.max_boxes or max(USUAL_BOXES, worthy)]
        if selection.overlap is not None:
            found = found[nms(found.boxes, found.scores, selection.overlap)]
        labels = found.labels.int().numpy()
        return Found(
            found.boxes.double().numpy().round(2),
            found.scores.double().numpy().round(6),
            labels,
            np.array(self.classes.ids)[labels],
            np.array(self.classes.names)[labels],
            picture.size,
            found.masks.numpy() if selection.masks and found.masks is not None else None,
        )


def whole_pixels(picture: Picture, scale: Scale, multiple: int, few_shapes: bool = False) -> Tensor | None:
    """The picture as the detector takes it, or None if it takes more than one look."""
    zoom, settings = scale.zoom(picture.size), scale.settings
    if scale.needs_tiles(picture.size, zoom) or scale.trial_zoom(picture.size):
        return None
    size = picture.zoomed_size(zoom, multiple)
    if few_shapes and not settings.scale:
        short, long = (
            round(scale.magnification * side) for side in (settings.short_side, settings.long_side)
        )
        size = common_shape(picture.size, short, multiple, long)
    pixels = picture.pixels(size)
    picture.forget_pixels()
    return pixels


def _shape_of(item: Prepared | BrokenImage) -> torch.Size | None:
    return None if isinstance(item, BrokenImage) or item[1] is None else item[1].shape


def _on_cpu(results: list[Detections]) -> list[Detections]:
    """Each column moves in one copy, whatever the batch's size."""
    every = Detections.join(results)
    masks = None if every.masks is None else every.masks.float().cpu()
    every = Detections(every.boxes.float().cpu(), every.scores.float().cpu(), every.labels.cpu(), masks)
    offsets = offsets_of([len(found.scores) for found in results]).tolist()
    return [every[start:stop] for start, stop in pairwise(offsets)]


def _clipped(found: Detections, shape: tuple[int, int]) -> Detections:
    boxes = clip_boxes_to_image(found.boxes, shape)
    return replace(found, boxes=boxes)[(boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1)]
