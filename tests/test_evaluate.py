import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from labelled import coco, save
from PIL import Image
from program import aptdet
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aptdet_cli.boxes import Masks, Ragged
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.boxes.rle import encode_mask, full_size_mask
from aptdet_cli.errors import UserError
from aptdet_cli.formats.box_files import read_boxes

STATS = "AP AP50 AP75 AP_small AP_medium AP_large AR1 AR10 AR100 AR_small AR_medium AR_large".split()  # noqa: SIM905


def evaluate(folder, found, truth, *options):
    paths = save(folder / "found.json", found), "--truth", save(folder / "truth.json", truth)
    return json.loads(aptdet("evaluate", *paths, "--json", *options).stdout)


def reference(results, truth, kind="bbox", classes=None):
    real = COCO()
    real.dataset = copy.deepcopy(truth) | {"info": {}}
    real.createIndex()
    scorer = COCOeval(real, real.loadRes(copy.deepcopy(results)), kind)
    scorer.params.catIds = classes or scorer.params.catIds
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return pytest.approx([None if value < 0 else value for value in scorer.stats], abs=1e-12)


def random_case(seed):
    """Coarse coordinates and scores make ties, and a few places make boxes compete."""
    random = np.random.default_rng(seed)
    places = np.hstack([random.integers(0, 4, (5, 2)), random.integers(2, 17, (5, 2))]) * 8

    def entry(image):
        x, y, w, h = (places[random.integers(5)] + 4 * random.integers(-1, 2, 4)).tolist()
        mask = rle.frPyObjects([[x, y, x + w, y, x + w, y + h, x + w / 4, y + h]], 160, 160)[0]
        shape = {"bbox": [x, y, w, h], "segmentation": mask | {"counts": mask["counts"].decode()}}
        return {"image_id": image, "category_id": int(random.integers(1, 4))} | shape

    ids = random.permutation(20)[:6].tolist()
    truth = coco(classes="abcd")
    truth["images"] = [{"id": n, "file_name": f"{n}.jpg", "width": 160, "height": 160} for n in ids]
    truth["annotations"] = [entry(int(image)) for image in random.choice(ids[1:], 40)]
    for number, box in enumerate(truth["annotations"], 1):
        box.update(
            id=number, area=box["bbox"][2] * box["bbox"][3] * 0.875, iscrowd=int(random.random() < 0.15)
        )
    images = [*random.choice(ids[:-1], 60).tolist(), *[ids[1]] * (350 if seed % 3 == 0 else 0)]
    return [entry(image) | {"score": round(random.random(), 1)} for image in images], truth


@pytest.mark.parametrize("seed", range(9))
def test_equal_to_pycocotools(tmp_path, seed):
    results, truth = random_case(seed)
    card = evaluate(tmp_path, results, truth)
    assert [card[name] for name in STATS] == reference(results, truth)
    assert [card[f"mask_{name}"] for name in STATS] == reference(results, truth, "segm")
    chosen = evaluate(tmp_path, results, truth, "--classes", "b", "--no-masks")
    assert [chosen[name] for name in STATS] == reference(results, truth, classes=[2])
    assert card["per_class"][1]["AP"] == pytest.approx(chosen["AP"])
    agnostic = evaluate(tmp_path, results, truth, "--class-agnostic", "--no-masks")
    for entry in results + truth["annotations"]:
        entry["category_id"] = 1
    assert [agnostic[name] for name in STATS] == reference(results, truth)


def test_real_labels_equal_pycocotools(tmp_path, real_data):
    truth, random = json.loads((real_data / "coco-val/instances.json").read_bytes()), np.random.default_rng(0)
    results = [
        {key: entry[key] for key in ("image_id", "category_id")}
        | {"bbox": (entry["bbox"] * random.normal(1, 0.04, 4)).tolist(), "score": random.random()}
        for entry in truth["annotations"] * 2
    ]
    card = evaluate(tmp_path, results, truth)
    assert [card[name] for name in STATS] == reference(results, truth)


def test_images_and_classes_go_by_name(tmp_path):
    found = coco(["x/b.jpg", "x/a.jpg"], [(1, 1, [10, 8, 20, 16]), (0, 0, [4, 4, 30, 20])], ["dog", "cat"])
    assert evaluate(tmp_path, found, coco())["AP"] == 1


def test_no_detections_score_zero(tmp_path):
    assert evaluate(tmp_path, [], coco())["AP"] == evaluate(tmp_path, coco(boxes=[]), coco())["AR100"] == 0


def test_max_boxes_keeps_the_best(tmp_path):
    results = [
        {"image_id": 1, "category_id": 1, "bbox": [10, 8, 20, 16], "score": 0.1},
        {"image_id": 1, "category_id": 2, "bbox": [40, 30, 9, 9], "score": 0.9},
    ]
    assert [evaluate(tmp_path, results, coco(), "--max-boxes", n)["AR100"] for n in (1, 2)] == [0, 0.5]


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (coco(["c.jpg", "d.jpg"]), "no image pairs"),
        (coco(["a.jpg", "c.jpg"]), "b.jpg: in the truth"),
        (coco(classes="xy"), "--class-agnostic"),
        (coco() | {"images": [image | {"width": 32} for image in coco()["images"]]}, "32 x 48"),
        ([{"image_id": 7, "category_id": 1, "bbox": [1, 1, 2, 2]}], "image_id 7"),
    ],
)
def test_what_does_not_pair_is_refused(tmp_path, found, cause):
    paths = save(tmp_path / "f.json", found), "--truth", save(tmp_path / "t.json", coco())
    assert cause in aptdet("evaluate", *paths, status=1).stderr


def test_missing_images_on_request(tmp_path):
    found = coco(["a.jpg", "c.jpg"])
    assert [evaluate(tmp_path, found, coco(), "--missing", how)["AR100"] for how in ("skip", "miss")] == [
        1,
        0.5,
    ]


def test_pseudo_classes_are_scored_by_purity_and_never_by_id(tmp_path):
    places = [[15 * n, 0, 10, 10] for n in range(4)]
    truth = coco(boxes=[(0, label, bbox) for label, bbox in zip([0, 0, 1, 1], places, strict=True)])
    found = coco(boxes=[(0, label, bbox) for label, bbox in zip([1, 1, 1, 0], places, strict=True)])
    card = evaluate(tmp_path, found | {"info": {"aptdet": {"clustering": "abc"}}}, truth)
    assert (card["class_agnostic"], card["AP"], card["purity"]) == (True, 1, 0.75)
    assert card["NMI"] == pytest.approx(0.2158 / ((0.6931 + 0.5623) / 2), abs=1e-3)
    result = aptdet("evaluate", tmp_path / "found.json", "--truth", tmp_path / "truth.json")
    assert "purity 75.0" in result.stdout
    assert "--class-agnostic" in result.stderr


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("/p: cam1/x cam2/x", "/q: all/cam2/x all/cam1/x", [1, 0]),
        ("/p/cam2: x", "/q: cam1/x cam2/x", [1]),
        ("/p: x sub/x", "/q: sub/x x y", [1, 0]),
        ("/p: cam1/x cam3/x", "/q: cam1/x cam2/x", [0, -1]),
        ("/p: cam1/x cam2/y", "/q: cam2/x cam1/y", [-1, -1]),
        ("/p: e\u0301", "/q: images/\xe9", [0]),
        ("/p: x", "/q: cam1/x cam2/x", None),
    ],
)
def test_pairing(ours, theirs, expected):
    a, b = (image_set(Path(text.split(":")[0]), text.split()[1:]) for text in (ours, theirs))
    if expected is None:
        with pytest.raises(UserError, match="ambiguous"):
            pair_images(a, b)
    else:
        assert pair_images(a, b).tolist() == expected


def test_masks_resize_as_pillow_does(tmp_path):
    random, boxes = np.random.default_rng(0), read_boxes(save(tmp_path / "x.json", coco()))
    for _ in range(100):
        mask = random.random(2 * random.integers(0, 6, 2) + 1) < random.choice([0, 0.5, 0.9, 1])
        size = random.integers(1, 30, 2).tolist()
        masks = Masks(Ragged.of([encode_mask(mask)]), np.array([mask.shape[::-1]]))
        expected = np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
        assert full_size_mask(replace(boxes, masks=masks), 0, *size)["counts"] == encode_mask(expected)
