"""Running a trained detector over images."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.ops import clip_boxes_to_image, nms

from aptdet_cli.amp import mixed_precision
from aptdet_cli.boxes import Boxes, Classes, ImageSet, Masks, Ragged, offsets_of
from aptdet_cli.boxes.rle import encode_mask
from aptdet_cli.boxes.shards import take_shard
from aptdet_cli.data.dataset import data_loader, to_device
from aptdet_cli.data.feature_cache import ImageCache, Photo
from aptdet_cli.detectors.factory import load_detector, recipe_of
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.files.images import BrokenImage, Skips
from aptdet_cli.formats.runs import Run
from aptdet_cli.hardware import choose_device, usable_cores
from aptdet_cli.progress import progress

GPU_BATCH = 16


@dataclass(frozen=True)
class Selection:
    """Which of a detector's boxes are kept."""

    max_boxes: int = 100
    min_score: float = 0.0
    overlap: float | None = None  # if given, NMS at this IoU across classes


@dataclass
class _Chunks(Dataset):
    photos: ImageCache

    def __getitem__(self, indices: range) -> dict[int, Photo | BrokenImage]:
        loaded: dict[int, Photo | BrokenImage] = {}
        for index in indices:
            try:
                loaded[index] = self.photos[index]
            except BrokenImage as error:
                loaded[index] = error
        return loaded


def apply_run(
    run: Run,
    images: ImageSet,
    selection: Selection,
    origin: dict,
    *,
    shard: tuple[int, int] | None,
    device: str | None,
    cache: Path | None,
) -> Boxes:
    images, part = take_shard(images, shard)
    torch.set_num_threads(usable_cores())
    recipe, detector = recipe_of(run), load_detector(run).to(choose_device(device))
    photos = ImageCache(images, recipe.input, detector.pad_multiple)
    if cache and recipe.schedule.freeze_backbone:
        photos = photos.stored_in(cache, detector)
    found = detect_all(detector, run.classes, photos, selection, masks=run.origin["masks"])
    return replace(found, origin=origin | {"shard": part} | found.origin)


def detect_all(
    detector: Detector,
    classes: Classes,
    photos: ImageCache,
    selection: Selection | None = None,
    *,
    masks: bool,
) -> Boxes:
    selection = selection or Selection()
    # A box is one object, however many pseudo-classes it resembles.
    across_classes = selection.overlap is not None or classes.clustering is not None
    skips = Skips(len(photos))
    sizes, read = photos.images.sizes.copy(), []
    xywh, scores, labels = [np.zeros((0, 4))], [np.zeros(0)], [np.zeros(0, np.int32)]
    runs: list[bytes] = []
    grids = [np.zeros((0, 2), np.int32)]
    results = _detect_each(detector.eval(), photos, selection.max_boxes, across_classes, skips)
    for index, photo, found in progress(results, len(photos), "images"):
        height, width = photo.pixels.shape[1:]
        found = _select(found, (height, width), selection)
        read.append(index)
        sizes[index] = photo.size
        corners = (
            found.boxes.double().numpy() * np.tile(photo.size, 2) / [width, height, width, height]
        ).round(2)
        xywh.append(np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2))
        scores.append(found.scores.double().numpy().round(6))
        labels.append(found.labels.int().numpy())
        if masks and found.masks is not None:
            pairs = zip(found.masks, found.boxes, strict=True)
            runs += [encode_mask(_paste(mask, box, height, width)) for mask, box in pairs]
            grids.append(np.tile(np.array([width, height], np.int32), (len(found.boxes), 1)))
    return Boxes(
        replace(photos.images, sizes=sizes).take(np.array(read, np.int64)),
        classes,
        offsets_of([len(boxes) for boxes in xywh[1:]]),
        np.concatenate(xywh),
        np.concatenate(labels),
        np.concatenate(scores),
        masks=Masks(Ragged.of(runs), np.concatenate(grids)) if masks else None,
        origin={"skipped": skips.finish()},
    )


def _detect_each(
    detector: Detector, photos: ImageCache, limit: int, across_classes: bool, skips: Skips
) -> Iterator[tuple[int, Photo, Detections]]:
    """In order. Only images of one shape share a batch, so padding never changes a result."""
    device = next(detector.parameters()).device
    step = 1 if device.type == "cpu" else GPU_BATCH
    chunks = (range(start, min(start + step, len(photos))) for start in range(0, len(photos), step))
    with closing(data_loader(_Chunks(photos), chunks, device)) as loaded:
        for chunk in loaded:
            by_shape: dict[tuple[int, int], list[int]] = {}
            for index, photo in chunk.items():
                if isinstance(photo, BrokenImage):
                    skips.add(str(photos.images.names[index]), str(photo))
                else:
                    by_shape.setdefault(tuple(photo.pixels.shape[1:]), []).append(index)
            found: dict[int, Detections] = {}
            for shape, indices in by_shape.items():
                batch = Batch(torch.stack([chunk[index].pixels for index in indices]), [shape] * len(indices))
                if all(chunk[index].maps is not None for index in indices):
                    batch.maps = torch.stack([chunk[index].maps for index in indices])
                with torch.no_grad(), mixed_precision(device):
                    detections = detector.detect(to_device(batch, device), limit, across_classes)
                found.update(zip(indices, detections, strict=True))
            yield from ((index, chunk[index], found[index]) for index in sorted(found))


def _select(found: Detections, shape: tuple[int, int], selection: Selection) -> Detections:
    boxes, scores = clip_boxes_to_image(found.boxes.float().cpu(), shape), found.scores.float().cpu()
    kept = ((boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1) & (scores >= selection.min_score)).nonzero()[:, 0]
    if selection.overlap is not None:
        kept = kept[nms(boxes[kept], scores[kept], selection.overlap)]
    masks = None if found.masks is None else found.masks.float().cpu()[kept]
    return Detections(boxes[kept], scores[kept], found.labels.cpu()[kept], masks)


def _paste(mask: Tensor, box: Tensor, height: int, width: int) -> np.ndarray:
    """[m, m] probabilities over the box -> [height, width] bool."""
    x1, y1, x2, y2 = (box + 0.5).int().tolist()
    whole = np.zeros((height, width), bool)
    whole[y1:y2, x1:x2] = interpolate(mask[None, None], (y2 - y1, x2 - x1), mode="bilinear")[0, 0] > 0.5
    return whole
