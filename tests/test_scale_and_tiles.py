"""Images of any size: the choice of a scale, tiles, and crowded scenes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from program import aptdet
from scipy import ndimage
from torchvision.ops import box_iou

from aptdet_cli.boxes import ONE_CLASS, Boxes
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import Scale, choose_scale
from aptdet_cli.detectors.interface import Detections
from aptdet_cli.formats.runs import open_run
from aptdet_cli.inference.predictor import Predictor, Selection, whole_pixels
from aptdet_cli.recipes import load_recipe

SETTINGS = load_recipe("quick-finetune").input
TRAINED = Scale(SETTINGS, 1.0, zooms=(1.0, 1.0), object_sides=(20, 900))


class Blobs(torch.nn.Linear):
    """Finds white rectangles exactly, if they are large enough to be seen."""

    pad_multiple, repeats_boxes = 14, False

    def storable_maps(self, pixels):
        return None

    def detect(self, batch, limit, across_classes):
        regions = ndimage.find_objects(ndimage.label(batch.pixels[0, 0] > 0.5)[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in regions]).float().view(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).amin(dim=1) >= 12][:limit]
        return [Detections(boxes, torch.full((len(boxes),), 0.9), torch.zeros(len(boxes), dtype=torch.long))]


def scene(size, boxes):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255
    return Image.fromarray(pixels)


def lattice(columns, rows, step, side):
    return [
        (x * step + 5, y * step + 5, x * step + 5 + side, y * step + 5 + side)
        for x in range(columns)
        for y in range(rows)
    ]


def detect(image, scale=TRAINED, **selection):
    picture = Picture(image.size, image)
    predictor = Predictor(Blobs(1, 1), ONE_CLASS, scale, Selection(**selection))
    return predictor([picture], [whole_pixels(picture, scale, 14)])[0]


def assert_found_once(found, boxes):
    assert len(found) == len(boxes)
    assert box_iou(torch.tensor(boxes).float(), torch.tensor(found.xyxy).float()).amax(dim=1).min() > 0.8


def labels_of(size, boxes, root=None):
    xywh = np.array(boxes, float)
    xywh[:, 2:] -= xywh[:, :2]
    images = image_set(root, ["a.png"], sizes=[size])
    return Boxes(images, ONE_CLASS, np.array([0, len(xywh)]), xywh, np.zeros(len(xywh), np.int32))


def test_a_mosaic_is_tiled_and_its_objects_are_found_once_and_whole():
    boxes = [*lattice(30, 8, 73, 20), (300, 700, 1100, 1500), (1400, 900, 1560, 1040)]
    assert_found_once(detect(scene((2240, 1792), boxes)), boxes)


def test_an_enlarged_photo_is_seen_whole():
    boxes = lattice(6, 5, 292, 80)
    picture, calls = scene((2240, 1792), boxes), []
    with pytest.MonkeyPatch.context() as patch:
        plain = Blobs.detect
        patch.setattr(Blobs, "detect", lambda *arguments: calls.append(1) or plain(*arguments))
        assert_found_once(detect(picture), boxes)
    assert len(calls) < 10  # tiling it takes over 25


def test_a_fixed_scale_overrides_the_choice():
    boxes = lattice(10, 8, 200, 20)
    fixed = replace(TRAINED, settings=replace(SETTINGS, scale=0.25))
    assert len(detect(scene((2240, 1792), boxes), fixed)) == 0


def test_a_crowded_scene_keeps_every_object_unless_a_limit_is_given():
    boxes = lattice(16, 12, 35, 20)
    image = scene((560, 448), boxes)
    assert_found_once(detect(image, min_score=0.3), boxes)
    assert_found_once(detect(image), boxes)
    assert [len(detect(image, max_boxes=limit)) for limit in (50, 150)] == [50, 150]


@pytest.mark.parametrize(
    ("size", "side", "zoom"), [((640, 448), 40, 1), ((3840, 3072), 20, 0.8), ((4000, 3000), 5, 2)]
)
def test_the_scale_follows_the_objects(size, side, zoom):
    scale = choose_scale(labels_of(size, lattice(3, 3, 100, side)), SETTINGS)
    assert scale.zoom(size) == pytest.approx(zoom, rel=0.01)


def test_windows_of_a_large_image_show_its_one_tiny_object(tmp_path):
    size, boxes = (4000, 3000), [(2500, 700, 2505, 705)]
    scene(size, boxes).save(tmp_path / "a.png")
    labels = labels_of(size, boxes, tmp_path)
    images = LabelledImages(labels, choose_scale(labels, SETTINGS), 14, False)
    samples = [images.load(0, np.random.default_rng(seed)) for seed in range(20)]
    shown = [sample for sample in samples if len(sample.objects.boxes)]
    assert len(shown) >= 12 and {sample.pixels.shape for sample in samples} == {(3, 504, 504)}
    for sample in shown:
        x1, y1, x2, y2 = sample.objects.boxes[0].round().int().tolist()
        assert x2 - x1 == 10 and sample.pixels[:, y1:y2, x1:x2].float().mean() > 200


def test_train_says_what_scale_it_chose_and_learns_a_tiny_box(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene((1200, 900), [(500, 700, 504, 704)]).save("a.png")
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [500, 700, 4, 4]}
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "dot"}]}
    Path("labels.json").write_text(json.dumps(coco | {"annotations": [box]}))
    model = ("--backbone", "test_resnet", "--weights", "none", "--set", "model.options.width=16")
    assert "scale 2 (" in aptdet("train", "labels.json", *model, "--steps", 2, "-o", "run").stderr
    assert max(record["loss/box"] for record in open_run(Path("run")).metrics()) > 0.1
