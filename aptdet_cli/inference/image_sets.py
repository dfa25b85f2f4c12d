"""A predictor over a whole set of images, as `predict`, `relabel` and validation run it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from aptdet_cli.boxes import Boxes, Classes, ImageSet, Masks, Ragged, offsets_of
from aptdet_cli.boxes.rle import encode_patch
from aptdet_cli.boxes.shards import take_shard
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.data.loading import data_loader
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import Scale
from aptdet_cli.files.images import BrokenImage, Skips
from aptdet_cli.files.provenance import MEASURED
from aptdet_cli.formats.runs import Run
from aptdet_cli.hardware import usable_cores
from aptdet_cli.inference.api import RunDetector
from aptdet_cli.inference.found import Found
from aptdet_cli.inference.predictor import USUAL_BOXES, Predictor, Prepared, whole_pixels
from aptdet_cli.progress import progress
from aptdet_cli.recipes import recipe_of

CHUNK = 8  # pictures that a loader worker sends at once

log = logging.getLogger(__name__)


@dataclass
class _Chunks(Dataset):
    images: ImageSet
    scale: Scale
    multiple: int
    few_shapes: bool

    def __getitem__(self, indices: range) -> list[Prepared | BrokenImage]:
        return [self._prepared(index) for index in indices]

    def _prepared(self, index: int) -> Prepared | BrokenImage:
        try:
            picture = Picture.open(self.images.path(index), self.scale.settings.tone)
            return picture, whole_pixels(picture, self.scale, self.multiple, self.few_shapes)
        except BrokenImage as error:
            return error


@dataclass
class Job:
    predictor: Predictor
    images: ImageSet
    origin: dict

    def each(self) -> Iterator[Boxes]:
        """Each readable image's boxes, in order, as soon as they are found."""
        for index, found in self._results():
            yield self._boxes([(index, found)])

    def all(self) -> Boxes:
        return self._boxes(self._results())

    def _results(self) -> Iterator[tuple[int, Found]]:
        skips, crowded = Skips(len(self.images)), 0
        for index, found in progress(self._detect(), len(self.images), "images"):
            if isinstance(found, BrokenImage):
                skips.add(str(self.images.names[index]), str(found))
            else:
                crowded += len(found) > USUAL_BOXES
                yield index, found
        self.origin["skipped"] = skips.finish()
        if crowded and not self.predictor.selection.max_boxes:
            log.info("%d crowded images keep over %d boxes; --max-boxes sets a limit", crowded, USUAL_BOXES)

    def _detect(self) -> Iterator[tuple[int, Found | BrokenImage]]:
        predictor, count = self.predictor, len(self.images)
        step = min(predictor.batch_size, CHUNK)
        chunks = (range(start, min(start + step, count)) for start in range(0, count, step))
        dataset = _Chunks(self.images, predictor.scale, predictor.detector.pad_multiple, predictor.few_shapes)
        with closing(data_loader(dataset, chunks, predictor.device)) as loaded:
            yield from enumerate(predictor.each(chain.from_iterable(loaded)))

    def _boxes(self, results: Iterable[tuple[int, Found]]) -> Boxes:
        read, sizes, runs = [], [], []
        xywh, scores, labels = [np.zeros((0, 4))], [np.zeros(0)], [np.zeros(0, np.int32)]
        for index, found in results:
            read.append(index)
            sizes.append(found.size)
            xywh.append(np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]]).round(2))
            scores.append(found.scores)
            labels.append(found.labels)
            if found.box_masks is not None:
                runs += [encode_patch(*found.mask_patch(row), found.size) for row in range(len(found))]
        images = replace(
            self.images.take(np.array(read, np.int64)), sizes=np.array(sizes, np.int32).reshape(-1, 2)
        )
        counts = [len(boxes) for boxes in xywh[1:]]
        masks = (
            Masks(Ragged.of(runs), images.sizes.repeat(counts, axis=0))
            if self.predictor.selection.masks
            else None
        )
        boxes = Boxes(images, self.predictor.classes, offsets_of(counts), np.vstack(xywh), np.hstack(labels))
        return replace(boxes, scores=np.hstack(scores), masks=masks, origin=self.origin)


def plan_job(
    run: Run,
    images: ImageSet,
    origin: dict,
    *,
    shard: tuple[int, int] | None,
    device: str | None,
    cache: Path | None,
    classes: Classes | None = None,
    **choices: Any,
) -> Job:
    """`choices` are those of `RunDetector.predictor`."""
    images, part = take_shard(images, shard)
    torch.set_num_threads(usable_cores())
    recipe, predictor = recipe_of(run), RunDetector(run, device).predictor(**choices)
    stored = recipe.schedule.freeze_backbone and len(images) <= recipe.input.stored_images
    if cache and stored and predictor.batch_size == 1:  # the cache runs the backbone image by image
        predictor = replace(predictor, cache=FeatureCache(predictor.detector, cache))
    return Job(
        replace(predictor, classes=classes or run.classes), images, origin | MEASURED | {"shard": part}
    )
