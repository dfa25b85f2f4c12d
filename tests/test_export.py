"""Every export, loaded in a process without aptdet, against the run that it came from."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from program import aptdet
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import clip_boxes_to_image
from torchvision.transforms.functional import to_tensor

import aptdet_cli
from aptdet_cli.backbones import backbone_name_in, load_backbone
from aptdet_cli.detectors.factory import load_model
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.detectors.options import RcnnOptions
from aptdet_cli.formats.runs import open_run

SIZE = (64, 96)
CLASSES = {7: "sea 'lion'", 30: "海星"}
FEW_QUERIES = ["model.options.queries=8", "model.options.width=64"]
FEW_REGIONS = ["model.options.regions=8", "model.options.proposals=20", "model.options.test_proposals=10"]
SHARED_HEADS = [*FEW_QUERIES, "model.options.refine_boxes=false"]
# The export's file name: detector, backbone, recipe values, target.
CASES = {
    "detr-cnn.hf": ("deformable-detr", "test_resnet", SHARED_HEADS, "transformers"),
    "detr-vit.hf": ("deformable-detr", "test_vit", FEW_QUERIES, "transformers"),
    "rf.hf": ("rf-detr", "test_vit", FEW_QUERIES, "transformers"),
    "rcnn-cnn.pth": ("mask-rcnn", "resnet18", FEW_REGIONS, "torchvision"),
    "rcnn-vit.pth": ("mask-rcnn", "test_vit", FEW_REGIONS, "torchvision"),
    "lite.onnx": ("lite", "test_vit", ["model.options.layers=[0]"], "onnx"),
    "nano.onnx": ("nano", "test_resnet", ["model.options.width=16"], "onnx"),
}


def train(folder, name, detector, backbone, values):
    """A few large steps, which leave no layer at its starting values."""
    values = [*values, "input.short_side=64", "input.long_side=96", "augment.crop=0", "augment.mosaic=0"]
    values += ["schedule.batch=2", "schedule.lr=3e-3", "schedule.freeze_backbone=false"]
    model = ["--detector", detector, "--backbone", backbone, "--weights", "none"]
    settings = [f"--set={value}" for value in values]
    aptdet(
        "train", folder / "labels.json", *model, *settings, "--steps=3", "--device=cpu", "-o", folder / name
    )
    return folder / name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    noise = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(noise).resize(SIZE[::-1]).save(folder / "0.png")
    labels = {
        "images": [{"id": 1, "file_name": "0.png"}],
        "annotations": [
            {
                "id": n,
                "image_id": 1,
                "category_id": n,
                "bbox": [n, n, 40, 30],
                "segmentation": [[n, n, 40, n, 40, 35]],
            }
            for n in CLASSES
        ],
        "categories": [{"id": number, "name": name} for number, name in CLASSES.items()],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture(scope="module")
def outputs(folder):
    pytest.importorskip("onnxruntime")
    for name, (*model, target) in CASES.items():
        run = train(folder, Path(name).stem, *model)
        # The check must not see how the two resize, or it refuses a trained nano.
        with mock.patch("aptdet_cli.exporting.to_onnx.SCORE_TOLERANCE", 1e-5):
            done = aptdet("export", run, "--to", target, "-o", folder / name)
        assert done.stderr.count("\n") == (2 if target == "onnx" else 0)  # it says why it is slow
        run.with_suffix(".py").write_text(done.stdout)
    aptdet("export", folder / "detr-cnn", "--to", "timm", "-o", folder / "backbone.safetensors")
    subprocess.run([sys.executable, Path(__file__).with_name("without_aptdet.py"), folder], check=True)
    return torch.load(folder / "outputs")


@pytest.fixture
def pixels(folder):
    return to_tensor(Image.open(folder / "0.png"))[None]


def detector_of(run):
    return load_model(open_run(run)).requires_grad_(False)


@pytest.mark.parametrize("name", ["detr-cnn", "detr-vit", "rf", "rcnn-cnn", "rcnn-vit"])
def test_the_other_tool_finds_our_best_detections(folder, outputs, pixels, name):
    [ours] = detector_of(folder / name).detect(Batch(pixels, [SIZE]), 3, across_classes=False)
    theirs = outputs[name]
    assert theirs["labels"][:3].tolist() == ours.labels.tolist()
    torch.testing.assert_close(theirs["scores"][:3], ours.scores, atol=0, rtol=1e-3)
    torch.testing.assert_close(clip_boxes_to_image(theirs["boxes"][:3], SIZE), ours.boxes, atol=0.01, rtol=0)
    if ours.masks is not None:
        pasted = paste_masks_in_image(ours.masks[:, None], theirs["boxes"][:3], SIZE)
        torch.testing.assert_close(theirs["masks"][:3], pasted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["lite", "nano"])
def test_onnxruntime_gives_what_predict_does(folder, outputs, monkeypatch, name):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)  # float32, like the file
    image, theirs = Image.open(folder / "0.png").resize((333, 250)), outputs[name]
    ours = aptdet_cli.load_detector(folder / name)(image, max_boxes=100, scale=SIZE[0] / 250)[:10]
    distances = torch.cdist(torch.tensor(ours.xyxy).float(), theirs["boxes"], p=1)
    distances, partners = (distances + 99 * (torch.tensor(ours.labels)[:, None] != theirs["labels"])).min(1)
    assert distances.median() < 1  # the two resize a little differently, and near ties change places
    assert (theirs["scores"][partners] - torch.tensor(ours.scores)).abs().median() < 0.005
    assert (theirs["scores"].diff() <= 0).all() and len(theirs["scores"]) <= 100


def test_classes_and_input_size_travel_with_every_detector(outputs):
    for name in CASES:
        about = outputs[Path(name).stem]["about"]
        assert dict(zip(about["class_ids"], about["class_names"], strict=True)) == CLASSES
        assert (about["short_side"], about["long_side"]) == SIZE


def test_timm_and_aptdet_both_load_an_exported_backbone(folder, outputs, pixels):
    file = folder / "backbone.safetensors"
    [ours] = detector_of(folder / "detr-cnn").backbone(pixels, [4])
    [again] = load_backbone(backbone_name_in(file), str(file)).eval()(pixels, [4])
    torch.testing.assert_close(outputs["backbone"], ours)
    torch.testing.assert_close(again, ours)


def test_the_papers_mask_rcnn_has_the_keys_and_shapes_of_torchvisions():
    from aptdet_cli.detectors.rcnn.model import MaskRcnn
    from aptdet_cli.exporting.to_torchvision import _with_torchvision_names

    with torch.device("meta"):
        ours = MaskRcnn(load_backbone("resnet50", "none"), 5, RcnnOptions())
        theirs = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=6)
    exported = _with_torchvision_names(ours.state_dict(), 6)
    assert {k: v.shape for k, v in exported.items()} == {k: v.shape for k, v in theirs.state_dict().items()}


@pytest.mark.parametrize(
    ("run", "target", "path", "status", "words"),
    [
        ("lite", "transformers", "new", 1, "use --to onnx or --to timm"),
        ("rf", "torchvision", "new.pth", 1, "use --to transformers"),
        ("rcnn-cnn", "onnx", "new.onnx", 1, "rebuilds only lite"),
        ("rf", "transformers", "rf.hf", 1, "already there"),
        ("rf", "timm", "rf/model.safetensors", 1, "part of a run"),
        ("rf", "timm", "new.pth", 2, ".safetensors"),
        ("rf.hf", "timm", "new.safetensors", 1, "not a run"),
    ],
)
def test_a_wrong_pairing_or_output_is_refused(folder, outputs, run, target, path, status, words):
    before = set(folder.iterdir())
    done = aptdet("export", folder / run, "--to", target, "-o", folder / path, status=status)
    assert words in done.stderr and done.stderr.count("\n") == 1
    assert set(folder.iterdir()) == before


def test_a_backbone_that_transformers_would_change_is_refused(folder):
    # Its norms hold the activations, which transformers loses when it freezes them. Every key still fits.
    run = train(folder, "efficient", "deformable-detr", "test_efficientnet", FEW_QUERIES)
    done = aptdet("export", run, "--to", "transformers", "-o", folder / "efficient-out", status=1)
    assert "cannot rebuild its backbone" in done.stderr
    assert not (folder / "efficient-out").exists()
