from dataclasses import replace

import numpy as np
import pytest
import torch
from shapes import COLOURS, write_shapes
from torch.nn.functional import avg_pool2d

from aptdet_cli.data.dataset import TrainDataset
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.data.labels import read_labels
from aptdet_cli.data.scale import Scale
from aptdet_cli.detectors.box_ops import paste_masks
from aptdet_cli.recipes.schema import Augment, InputSettings

SETTINGS = {
    "whole": Augment(scale=(0.5, 1.5)),
    "crop": Augment(scale=(0.5, 2.0), crop=96),
    "mosaic": Augment(scale=(0.8, 1.5), crop=160, mosaic=1.0),
    "mosaic without a crop": Augment(mosaic=1.0),
    "stitch": Augment(crop=192, stitch=1.0),
    "DETR's crop": Augment(scale=(0.6, 0.8), random_crop=0.5),
}


class ImagesWithMaps(LabelledImages):
    """The maps are the pixels at a stride of 4, so the two can be compared after augmentation."""

    def load(self, index, rng):
        sample = super().load(index, rng)
        return replace(sample, maps=avg_pool2d(sample.pixels.float(), 4))


def dataset_of(labels, sizes, settings):
    return TrainDataset(ImagesWithMaps(labels, Scale(sizes), 16, True), settings, 16, seed=0)


def draw_samples(tmp_path, settings, sizes=InputSettings(128, 192)):  # noqa: B008
    labels = read_labels(write_shapes(tmp_path), None, False)
    channels = [np.argmax(COLOURS[name]) for name in labels.classes.names]
    return [dataset_of(labels, sizes, settings).sample(number) for number in range(30)], channels


def masks_of(sample):
    return paste_masks(sample.objects.masks, sample.objects.boxes, sample.pixels.shape[1:])


def paint(boxes, shape, margin):
    painted = torch.zeros(shape, dtype=torch.bool)
    for x1, y1, x2, y2 in (boxes + torch.tensor([-margin, -margin, margin, margin])).round().int().clamp(0):
        painted[y1:y2, x1:x2] = True
    return painted


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("tile", [0, 96], ids=["whole", "windows"])
def test_boxes_drawn_back_cover_their_shapes_and_nothing_else(tmp_path, settings, tile):
    samples, channels = draw_samples(tmp_path, settings, InputSettings(128, 192, tile=tile))
    assert sum(len(sample.objects.boxes) for sample in samples) > len(samples) * (0.7 if tile else 1)
    for sample in samples:
        for label, channel in enumerate(channels):
            shown = sample.pixels[channel] > 180
            boxes = sample.objects.boxes[sample.objects.labels == label]
            assert shown[paint(boxes, shown.shape, -2 if tile else -1)].all()
            stray = shown & ~paint(boxes, shown.shape, 1)
            assert avg_pool2d(stray[None].float(), 2, 1).max() < 1  # a sliver under a pixel wide has no box


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_masks_and_maps_move_with_the_pixels(tmp_path, settings):
    for sample in draw_samples(tmp_path, settings)[0]:
        for box, mask in zip(sample.objects.boxes, masks_of(sample), strict=True):
            assert mask[paint(box[None], mask.shape, -1)].all()
            assert not mask[~paint(box[None], mask.shape, 1)].any()
        pooled = avg_pool2d(sample.pixels.float(), 4)
        assert (sample.maps[pooled > 250] > 127).all()
        assert (sample.maps[pooled < 5] < 127).all()


def test_pasted_objects_hide_the_masks_beneath_them(tmp_path):
    samples, channels = draw_samples(tmp_path, Augment(copy_paste=1.0))
    assert all(len(sample.objects.boxes) == 4 for sample in samples)
    for sample in samples:
        covers = masks_of(sample).sum(dim=0)
        assert (covers > 1).sum() < 0.02 * (covers > 0).sum()  # masks lie on their boxes' own grids
        for label, mask in zip(sample.objects.labels, masks_of(sample), strict=True):
            assert (sample.pixels[channels[label]][mask] > 100).sum() >= 0.9 * mask.sum()


def test_an_epoch_shows_every_image_once(tmp_path):
    labels = read_labels(write_shapes(tmp_path), None, False)
    load = dataset_of(labels, InputSettings(64, 96), Augment())[[list(range(12))]]
    assert sorted(load.names[:6]) == sorted(load.names[6:]) == labels.images.names.tolist()
    assert load.names[:6] != load.names[6:]


@pytest.mark.parametrize(("sure_score", "best"), [(0.0, 1.0), (0.5, 1.0), (1.6, 0.25)])
def test_weights_follow_scores_and_stay_with_their_boxes(tmp_path, sure_score, best):
    labels = read_labels(write_shapes(tmp_path), None, False)
    first = np.arange(len(labels)) == labels.offsets[labels.image_of_rows()]
    labels = replace(labels, labels=first.astype(np.int32), scores=np.where(first, 0.8, 0.4))
    samples = dataset_of(
        labels,
        InputSettings(128, 192, score_power=2, sure_score=sure_score),
        Augment(crop=160, mosaic=1.0, copy_paste=1.0),
    )
    [batch] = samples[[list(range(10))]].batches
    pairs = {pair for t in batch.targets for pair in zip(t.labels.tolist(), t.weights.tolist(), strict=True)}
    assert pairs == {(1, best), (0, best / 4)}


def test_detrs_crop_keeps_the_short_side_and_enlarges_by_up_to_600_over_384(tmp_path):
    samples = draw_samples(tmp_path, Augment(random_crop=1.0), InputSettings(256, 384))[0]
    shapes = {tuple(sample.pixels.shape[1:]) for sample in samples}
    assert {min(shape) for shape in shapes} == {256} and max(map(max, shapes)) <= 400
    assert any(height > width for height, width in shapes) and len(shapes) > 5
    whole = dataset_of(read_labels(tmp_path / "labels.json", None, False), InputSettings(256, 384), Augment())
    zooms = []
    for number, sample in enumerate(samples):
        before = whole.sample(number).objects
        for box, label in zip(sample.objects.boxes, sample.objects.labels, strict=True):
            if box[0] > 0 and box[2] < sample.pixels.shape[2]:
                [original] = before.boxes[before.labels == label]
                zooms.append(float((box[2] - box[0]) / (original[2] - original[0])))
    assert 1 <= round(min(zooms), 3) < 1.2 < max(zooms) < 1.6
