from dataclasses import replace

import numpy as np
import pytest
import torch
from shapes import COLOURS, write_shapes
from torch.nn.functional import avg_pool2d

from aptdet_cli.data.dataset import Load, TrainDataset
from aptdet_cli.data.feature_cache import ImageCache
from aptdet_cli.data.labels import read_labels
from aptdet_cli.recipes.schema import Augment, Input

SETTINGS = {
    "whole": Augment(scale=(0.5, 1.5)),
    "crop": Augment(scale=(0.5, 2.0), crop=96),
    "mosaic": Augment(scale=(0.8, 1.5), crop=160, mosaic=1.0),
    "mosaic without a crop": Augment(mosaic=1.0),
}


class PhotosWithMaps(ImageCache):
    """The maps are the pixels at a stride of 4, so the two can be compared after augmentation."""

    def __getitem__(self, index):
        photo = super().__getitem__(index)
        return replace(photo, maps=avg_pool2d(photo.pixels.float(), 4))


def draw_samples(tmp_path, settings, count=30):
    labels = read_labels(write_shapes(tmp_path), None, False)
    samples = TrainDataset(labels, PhotosWithMaps(labels.images, Input(128, 192), 16), settings, True, seed=0)
    channels = [np.argmax(COLOURS[name]) for name in labels.classes.names]
    return [samples.sample(number, Load()) for number in range(count)], channels


def paint(boxes, shape, margin):
    painted = torch.zeros(shape, dtype=torch.bool)
    for x1, y1, x2, y2 in (boxes + torch.tensor([-margin, -margin, margin, margin])).round().int().clamp(0):
        painted[y1:y2, x1:x2] = True
    return painted


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_boxes_drawn_back_cover_their_shapes_and_nothing_else(tmp_path, settings):
    samples, channels = draw_samples(tmp_path, settings)
    assert sum(len(sample.boxes) for sample in samples) > len(samples)
    for sample in samples:
        for label, channel in enumerate(channels):
            shown = sample.pixels[channel] > 180
            boxes = sample.boxes[sample.labels == label]
            assert shown[paint(boxes, shown.shape, -1)].all()
            assert not shown[~paint(boxes, shown.shape, 1)].any()


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_masks_and_maps_move_with_the_pixels(tmp_path, settings):
    for sample in draw_samples(tmp_path, settings)[0]:
        for box, mask in zip(sample.boxes, sample.masks, strict=True):
            assert mask[paint(box[None], mask.shape, -1)].all()
            assert not mask[~paint(box[None], mask.shape, 1)].any()
        pooled = avg_pool2d(sample.pixels.float(), 4)
        assert (sample.maps[pooled > 250] > 127).all()
        assert (sample.maps[pooled < 5] < 127).all()


def test_pasted_objects_hide_the_masks_beneath_them(tmp_path):
    samples, channels = draw_samples(tmp_path, Augment(copy_paste=1.0))
    assert all(len(sample.boxes) == 4 for sample in samples)
    for sample in samples:
        assert sample.masks.sum(dim=0).max() == 1
        for label, mask in zip(sample.labels, sample.masks, strict=True):
            assert (sample.pixels[channels[label]][mask] > 100).sum() >= 0.9 * mask.sum()


def test_an_epoch_shows_every_image_once(tmp_path):
    labels = read_labels(write_shapes(tmp_path), None, False)
    samples, load = (
        TrainDataset(labels, ImageCache(labels.images, Input(64, 96), 16), Augment(), False, 0),
        Load(),
    )
    for number in range(12):
        samples.sample(number, load)
    assert sorted(load.names[:6]) == sorted(load.names[6:]) == labels.images.names.tolist()
    assert load.names[:6] != load.names[6:]


def test_weights_follow_scores_and_stay_with_their_boxes(tmp_path):
    labels = read_labels(write_shapes(tmp_path), None, False)
    first = np.arange(len(labels)) == labels.offsets[labels.image_of_rows()]
    labels = replace(labels, labels=first.astype(np.int32), scores=np.where(first, 0.8, 0.4))
    photos = ImageCache(labels.images, Input(128, 192, score_power=2), 16)
    samples = TrainDataset(labels, photos, Augment(crop=160, mosaic=1.0, copy_paste=1.0), False, seed=0)
    [batch] = samples[[list(range(10))]].batches
    pairs = {pair for t in batch.targets for pair in zip(t.labels.tolist(), t.weights.tolist(), strict=True)}
    assert pairs == {(1, 1.0), (0, 0.25)}
