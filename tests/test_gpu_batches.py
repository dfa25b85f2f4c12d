"""How full a GPU's batches are in `predict` and `relabel`, and how often they wait. See emulated_gpu.py."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from emulated_gpu import GPU, emulated_gpu
from PIL import Image

from aptdet_cli.boxes import ONE_CLASS
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import Scale
from aptdet_cli.detectors.interface import Detections
from aptdet_cli.formats.sources import find_images
from aptdet_cli.inference.image_sets import Job
from aptdet_cli.inference.predictor import GPU_BATCH, Predictor, Selection, whole_pixels
from aptdet_cli.recipes import load_recipe
from aptdet_cli.recipes.schema import InputSettings

SMALL = Scale(InputSettings(short_side=32, long_side=56))


class Brightness(torch.nn.Linear):
    """Every box is the whole image, and scores its brightness. So bright images are crowded."""

    pad_multiple, repeats_boxes = 1, False

    def __init__(self, fits=GPU_BATCH):
        super().__init__(1, 1)
        self.fits, self.batches = fits, []

    def storable_maps(self, pixels):
        return None

    def detect(self, batch, limit, across_classes):
        if len(batch.sizes) > self.fits:
            raise torch.OutOfMemoryError
        self.batches.append(len(batch.sizes))
        ones = batch.pixels.new_ones(limit)
        boxes = torch.stack([0 * ones, 0 * ones, batch.sizes[0][1] * ones, batch.sizes[0][0] * ones], dim=1)
        masks = ones.view(-1, 1, 1) if batch.wants_masks else None
        return [Detections(boxes, pixels[0, 0, 0] * ones, 0 * ones.long(), masks) for pixels in batch.pixels]


def prepared(size, level):
    picture = Picture(size, Image.new("RGB", (4, 4), (level,) * 3))
    return picture, whole_pixels(picture, SMALL, 1, few_shapes=True)


@pytest.mark.parametrize("recipe", ["quick", "deformable-detr-coco"])
def test_coco_photos_fill_batches_in_order_and_in_bounded_memory(real_data, monkeypatch, recipe):
    sets = [find_images(real_data / name / "instances.json", None) for name in ("coco-train", "coco-val")]
    sizes = np.random.default_rng(0).choice(np.concatenate([images.sizes for images in sets]), 5000).tolist()
    scale, batches, results, held = Scale(load_recipe(recipe).input), [], [], []
    monkeypatch.setattr(Picture, "pixels", lambda _, size: torch.zeros(()).expand(3, size[1], size[0]))
    monkeypatch.setattr(Predictor, "batch_size", GPU_BATCH)
    monkeypatch.setattr(Predictor, "__call__", lambda _, some, pixels: batches.append(pixels) or some)

    def stream():
        for count, size in enumerate(sizes):
            held.append(count - len(results))
            picture = Picture(tuple(size), None)
            yield picture, whole_pixels(picture, scale, 14, few_shapes=True)

    for picture in Predictor(Brightness(), ONE_CLASS, scale).each(stream()):
        results.append(list(picture.size))
    assert results == sizes and max(held) <= 10 * GPU_BATCH
    assert all(len({pixels.shape for pixels in batch}) == 1 for batch in batches)
    assert len(sizes) / len(batches) >= 24


def test_a_folder_of_like_shapes_is_two_batches_and_only_the_cpu_keeps_each_shape(tmp_path):
    sizes = [(62 + n, 48) if n % 2 else (48, 68 + n % 5) for n in range(6)] * 3
    for number, size in enumerate(sizes):
        Image.new("RGB", size, (number + 1,) * 3).save(tmp_path / f"{number:02}.png")
    (tmp_path / "03-broken.png").write_bytes(b"no image")
    images, detector = find_images(tmp_path, None), Brightness()
    predictor = Predictor(detector, ONE_CLASS, SMALL, Selection(max_boxes=1))
    on_cpu = Job(predictor, images, {}).all()
    assert not predictor.few_shapes and detector.batches == [1] * 18
    with emulated_gpu():
        on_gpu = Job(replace(predictor, detector=(detector := Brightness().to(GPU))), images, {}).all()
    assert detector.batches == [9, 9]
    assert on_gpu.xywh.tolist() == on_cpu.xywh.tolist() == [[0, 0, *size] for size in sizes]
    assert on_gpu.scores.tolist() == on_cpu.scores.tolist() == pytest.approx(np.arange(1, 19) / 255, abs=1e-6)


@pytest.mark.parametrize("bright", [10, 200])
def test_waits_do_not_grow_with_the_batch(bright):
    waits = []
    with emulated_gpu() as counts:
        predictor = Predictor(Brightness().to(GPU), ONE_CLASS, SMALL, Selection(masks=True))
        for pairs in (1, 8):
            counts.clear()
            found = list(predictor.each([prepared((64, 48), 10), prepared((66, 48), bright)] * pairs))
            waits.append(counts.waits.total())
    assert [len(boxes) for boxes in found] == [100, 100 if bright == 10 else 1600] * 8
    assert waits[0] == waits[1] <= (4 if bright == 10 else 25)  # a crowd is asked five times


def test_a_batch_that_does_not_fit_is_halved():
    with emulated_gpu():
        predictor = Predictor(detector := Brightness(fits=3).to(GPU), ONE_CLASS, SMALL)
        found = list(predictor.each([prepared((64, 48), level) for level in range(10)]))
    assert detector.batches == [2, 3, 2, 3]
    assert [round(255 * boxes.scores[0]) for boxes in found] == list(range(10))
