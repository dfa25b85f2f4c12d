"""The Python API, and the outputs of `predict` that share its code."""

import csv
import http.client
import io
import json
import logging
import re
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from program import aptdet
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from shapes import write_shapes

import aptdet_cli
from aptdet_cli.boxes.rle import encode_mask, encode_patch


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    labels = write_shapes(folder)
    plain = [
        "augment.scale=[1,1]",
        "augment.crop=0",
        "augment.mosaic=0",
        "augment.colour=0",
        "augment.flip=0",
    ]
    changes = [
        f"--set={change}" for change in [*plain, "schedule.batch=2", "schedule.lr=4e-3", "input.views=0"]
    ]
    aptdet("train", labels, "--recipe", folder / "tiny.toml", *changes, "--steps", 120, "-o", folder / "run")
    return folder


@pytest.fixture(autouse=True)
def inside(trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_importing_the_package_loads_nothing():
    code = "import sys, aptdet_cli; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_paths_images_and_arrays_give_what_predict_writes():
    written = json.loads(aptdet("predict", "run", "images/0-0.png", "--min-score", 0.3, "--masks").stdout)
    detector, image = aptdet_cli.load_detector("run"), Image.open("images/0-0.png")
    results = detector(["images/0-0.png", image, np.asarray(image)], min_score=0.3, masks=True)
    boxes = written["annotations"]
    assert len(boxes) >= 2
    for found in results:
        xywh = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]])
        np.testing.assert_allclose(xywh, [box["bbox"] for box in boxes], atol=1e-6)
        assert found.scores.tolist() == [box["score"] for box in boxes]
        assert found.class_ids.tolist() == [box["category_id"] for box in boxes]
        np.testing.assert_array_equal(found.masks, [coco_mask.decode(box["segmentation"]) for box in boxes])
    assert detector(image).masks is None


def test_threads_share_a_detector_and_the_caller_is_left_alone():
    def state():
        handlers = signal.getsignal(signal.SIGTERM), list(logging.root.handlers), logging.root.level
        return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(), handlers

    before, paths = state(), sorted(Path("images").iterdir()) * 2
    detector = aptdet_cli.load_detector("run")
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(detector, paths))
    for ours, alone in zip(together, detector(paths), strict=True):
        np.testing.assert_allclose(ours.xyxy[:2], alone.xyxy[:2], atol=0.5)
    assert state() == before


def test_the_manuals_examples_run():
    pytest.importorskip("supervision")
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    for theirs, ours in (
        ("out/finetune", "run"),
        ("photo.jpg", "images/0-0.png"),
        ("val.json", "labels.json"),
    ):
        code = code.replace(theirs, ours)
    aptdet("predict", "run", "labels.json", "-o", "found.json")
    names = {}
    exec(code, names)
    assert len(names["detections"]) >= 2 and names["scores"]["AP50"] > 0.8


def test_the_example_service_answers_with_the_detectors_boxes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["serve.py", "run", "0"])
    service = runpy.run_path(str(Path(__file__).parents[1] / "examples/serve.py"))

    def post(content):
        connection = http.client.HTTPConnection(*server.server_address)
        answered = pool.submit(server.handle_request)
        connection.request("POST", "/", content)
        answered.result()
        return connection.getresponse()

    photo, gif = Path("images/0-0.png"), io.BytesIO()
    Image.open(photo).save(gif, "GIF")  # stands for the types that Pillow must not be let to read
    with service["server"] as server, ThreadPoolExecutor(1) as pool:
        rows, found = json.load(post(photo.read_bytes())), service["detector"](photo, min_score=0.3)
        assert len(rows) >= 2 and [row["name"] for row in rows] == found.class_names.tolist()
        np.testing.assert_allclose([row["xyxy"] for row in rows], found.xyxy, atol=0.5)
        for content in (b"", b"text", photo.read_bytes()[:200], gif.getvalue()):
            assert post(content).status == 400
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        assert post(photo.read_bytes()).status == 400


def test_results_take_the_truths_category_ids():
    coco = json.loads(Path("labels.json").read_text())
    other_ids = {7: 90, 3: 7, 90: 3}
    for category in coco["categories"]:
        category["id"] = other_ids[category["id"]]
    for box in coco["annotations"]:
        box |= {"category_id": other_ids[box["category_id"]], "iscrowd": 0, "area": 1}
    Path("renumbered.json").write_text(json.dumps(coco | {"info": {}}))
    truth = COCO("renumbered.json")
    results = json.loads(aptdet("predict", "run", "renumbered.json", "--results").stdout)
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert scorer.stats[1] > 0.8


def test_csv_and_json_lines_hold_the_same_boxes():
    command = ("predict", "run", "images/0-0.png", "images/0-1.png", "--min-score", 0.3)
    scores = [box["score"] for box in json.loads(aptdet(*command).stdout)["annotations"]]
    lines = [json.loads(line) for line in aptdet(*command, "--to", "jsonl").stdout.splitlines()]
    rows = csv.DictReader(io.StringIO(aptdet(*command, "--to", "csv").stdout))
    assert len(lines) == 2 and [box["score"] for line in lines for box in line["boxes"]] == scores
    assert [float(row["score"]) for row in rows] == scores


def test_fine_tuning_on_boxes_alone_keeps_the_masks():
    coco = json.loads(Path("labels.json").read_text())
    for box in coco["annotations"]:
        del box["segmentation"]
    Path("boxes.json").write_text(json.dumps(coco))
    aptdet("train", "boxes.json", "--init", "run", "--recipe", "tiny.toml", "-o", "tuned")
    before, after = (load_file(f"{run}/model.safetensors") for run in ("run", "tuned"))
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("masks."))
    found = aptdet("predict", "tuned", "labels.json", "--masks", "-o", "masked.json")
    card = json.loads(aptdet("evaluate", "masked.json", "--truth", "labels.json", "--json").stdout)
    assert card["mask_AP50"] > 0.7, found.stderr
    aptdet("train", "boxes.json", "--recipe", "tiny.toml", "-o", "scratch")
    assert "learnt no masks" in aptdet("predict", "scratch", "images", "--masks", status=1).stderr


@pytest.mark.parametrize("seed", range(5))
def test_a_patch_encodes_as_its_whole_mask_does(seed):
    rng = np.random.default_rng(seed)
    patch, (left, top) = rng.random((6 + seed, 7)) > 0.3, (seed, 0 if seed == 4 else 1)
    whole = np.zeros((10, 11), bool)
    whole[top : top + len(patch), left : left + 7] = patch
    assert encode_patch(patch, left, top, (11, 10)) == encode_mask(whole)


def test_predictions_do_not_replace_labels_that_lie_beside_the_photos():
    Path("images/mine.json").write_bytes(labels := Path("labels.json").read_bytes())
    assert "label files" in aptdet("predict", "run", "images", "-o", "images/mine.json", status=1).stderr
    assert Path("images/mine.json").read_bytes() == labels
    for name in ("found.json", "found.csv", "found.jsonl") * 2:
        aptdet("predict", "run", "images", "-o", f"images/{name}")
    for path in [*Path("images").glob("found.*"), Path("images/mine.json")]:
        path.unlink()


def test_a_box_for_use_has_one_class():
    detector = aptdet_cli.load_detector("run")
    torch.nn.init.zeros_(detector.model.classify.weight)  # so that every class is about as likely
    every, for_use = (detector("images/0-0.png", min_score=score) for score in (0.19, 0.2))
    assert len(np.unique(every.xyxy, axis=0)) < len(every)
    assert 0 < len(np.unique(for_use.xyxy, axis=0)) == len(for_use)
