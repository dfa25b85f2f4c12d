"""What a run learns from in each of its phases: its labels, then rounds of self-training."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save

from aptdet_cli.boxes import Boxes
from aptdet_cli.data.dataset import TrainDataset
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.data.labels import is_named
from aptdet_cli.data.scale import scale_of
from aptdet_cli.data.views import StoredViews, echo_settings
from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.formats.runs import write_atomically
from aptdet_cli.inference.predictor import Predictor
from aptdet_cli.recipes import recipe_of
from aptdet_cli.recipes.schema import Augment
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.planning import Plan
from aptdet_cli.training.self_training import (
    TRUSTED_OF_NAMED,
    TRUSTED_SHARE,
    UNLABELLED_SHARE,
    blend_weights,
    with_pseudo_labels,
    write_pseudo_labels,
)

DRAWN_SHARE = 1 / 3  # of the samples, for images with drawn boxes among images with named ones
CALIBRATION_IMAGES = 32
SUPERVISED = "supervised"  # the weights before self-training
VIEWS_OF_DRAWN = 2  # at least, for each image or tile with drawn boxes
LEAST_USES = 2  # of a view, on average; a short run needs no more views than that

log = logging.getLogger(__name__)


@dataclass
class Feed:
    plan: Plan
    detector: Detector
    ranks: Ranks
    seed: int
    scratch: Path  # deleted when the run finishes
    shared_cache: Path | None

    def __post_init__(self) -> None:
        self.recipe = recipe = recipe_of(self.plan.run)
        self.scale = scale_of(self.plan.run)
        self.detector.eval()
        self.cache = FeatureCache(self.detector, self.shared_cache) if self._can_store_maps() else None
        count = len(self.plan.labels.images)
        # Without maps to store, plain images are still worth storing decoded, but views would only repeat.
        worthwhile = (self.cache or not recipe.input.views) and count <= recipe.input.stored_images
        stored = bool(self.plan.unlabelled or worthwhile)
        if not stored and self.cache and recipe.input.stored_images and self.ranks.device.type == "cpu":
            log.warning(
                "%d images are over input.stored_images, so the backbone runs at every step, and steps "
                "take about five times as long; raise it, at 2 MB of disk an image",
                count,
            )
        source, *drawn = (
            self._views(part, f"views{number}") if stored else self._images(part)
            for number, part in enumerate(self._parts(self.plan.labels))
        )
        others = tuple((other, DRAWN_SHARE) for other in drawn)
        self.dataset = TrainDataset(
            source, recipe.augment, self.detector.pad_multiple, self.seed, others=others
        )
        if stored and recipe.input.views:
            self.dataset = replace(self.dataset, settings=echo_settings(recipe.augment), mosaic_zoom=1.0)

    def phase(self, number: int) -> TrainDataset:
        """Rounds have the labels that the detector gave the unlabelled views as the round began.

        Named boxes fit worse than drawn ones. Where there are both, the drawn ones go on alone after phase 0.
        """
        dataset = self.dataset
        trusted = TRUSTED_OF_NAMED if is_named(self.plan.labels).all() else TRUSTED_SHARE
        if number and dataset.others:
            dataset, number = replace(dataset, source=dataset.others[0][0], others=()), number - 1
        if not number:
            return dataset
        assert self.plan.unlabelled and isinstance(dataset.source, StoredViews)
        labels, images = self.plan.labels, self.plan.unlabelled
        no_boxes = Boxes(
            images, labels.classes, np.zeros(len(images) + 1, int), labels.xywh[:0], labels.labels[:0]
        )
        views, path = self._views(no_boxes, "unlabelled"), self.scratch / f"round{number}"
        if self.ranks.first and not path.exists():
            if not (self.scratch / SUPERVISED).exists():
                write_atomically(self.scratch / SUPERVISED, save(weights_of(self.detector)))
            if number == 1:
                views.report_broken(len(images))
            predictor = Predictor(self.detector, self.plan.run.classes, self.scale)
            write_pseudo_labels(predictor, dataset.source, views, trusted, path)
        self.ranks.barrier()
        views = with_pseudo_labels(views, path, dataset.source.load(0).objects.masks is not None)
        return replace(dataset, others=((views, UNLABELLED_SHARE),))

    def finish(self) -> None:
        if self.plan.unlabelled and (self.scratch / SUPERVISED).exists():  # unless the cache was deleted
            blend_weights(self.detector, load_file(self.scratch / SUPERVISED))

    def calibrate(self) -> None:
        """Every rank shows the detector the same few images."""
        source, plain = self.dataset.source, FeatureCache(self.detector, None)
        indices = np.unique(np.linspace(0, len(source) - 1, CALIBRATION_IMAGES).astype(int)).tolist()
        samples = (source.load(index, np.random.default_rng(self.seed)) for index in indices)
        maps = (plain.maps(sample.pixels) if sample.maps is None else sample.maps for sample in samples)
        self.detector.calibrate(planes for planes in maps if planes is not None)

    def _can_store_maps(self) -> bool:
        side = self.detector.pad_multiple
        pixels = torch.zeros(3, side, side, dtype=torch.uint8)
        return (
            self.recipe.schedule.freeze_backbone
            and FeatureCache(self.detector, None).maps(pixels) is not None
        )

    def _parts(self, labels: Boxes) -> list[Boxes]:
        """All the images, and where `aptdet name` mixed in some with drawn boxes, those again."""
        drawn = np.flatnonzero(~is_named(labels))
        return [labels, labels.take_images(drawn)] if 0 < len(drawn) < len(labels.images) else [labels]

    def _images(self, labels: Boxes) -> LabelledImages:
        with_masks = self.detector.learns_masks or self.recipe.augment.copy_paste > 0
        return LabelledImages(labels, self.scale, self.detector.pad_multiple, with_masks)

    def _views(self, labels: Boxes, name: str) -> StoredViews:
        recipe, ranks, images = self.recipe, self.ranks, len(labels.images)
        wanted = sum(map(self.scale.tile_count, labels.images.sizes.tolist())) if len(labels) else images
        if recipe.input.views and len(labels) and labels.scores is None and not is_named(labels).any():
            wanted *= VIEWS_OF_DRAWN
        wanted = max(recipe.input.views, min(round(wanted), recipe.input.stored_images))
        samples = self.plan.run.origin["steps"] * recipe.schedule.batch
        count = max(images, min(wanted, samples // LEAST_USES))
        views = StoredViews(self.scratch / name, count)
        settings = recipe.augment if recipe.input.views else Augment(flip=0)
        views.fill(
            self._images(labels), settings, self.cache, self.seed, slice(ranks.rank, None, ranks.world_size)
        )
        ranks.barrier()
        return views
