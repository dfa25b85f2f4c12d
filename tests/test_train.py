import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from program import aptdet
from pycocotools.coco import COCO
from safetensors.torch import load_file
from shapes import write_shapes
from torchvision.ops import box_convert, box_iou

from aptdet_cli.boxes import Masks, Ragged
from aptdet_cli.data.labels import read_labels
from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.files.provenance import PSEUDO_LABELS
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.runs import open_run

TINY = ("--recipe", "tiny.toml")
TRAINABLE = ("--set", "schedule.freeze_backbone=false", "--set", "schedule.backbone_lr_factor=1")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_shapes(tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


def edit_labels(name, change):
    coco = json.loads(Path("labels.json").read_text())
    change(coco)
    Path(name).write_text(json.dumps(coco))


def as_pseudo_labels(name, clustering):
    boxes = read_boxes(Path("labels.json"))
    write_boxes(replace(boxes, classes=replace(boxes.classes, clustering=clustering)), Path(name))


def test_the_default_detector_fits_a_few_images_and_answers_in_the_users_ids():
    sizes = ("--set", "model.options.width=32", "--set", "augment.scale=[1, 1]", "--set", "augment.crop=0")
    aptdet(
        "train",
        "labels.json",
        *TINY,
        *TRAINABLE,
        *sizes,
        "--set",
        "augment.mosaic=0",
        "--steps",
        150,
        "-o",
        "run",
    )
    aptdet("predict", "run", "labels.json", "-o", "found.json")
    assert (
        json.loads(aptdet("evaluate", "found.json", "--truth", "labels.json", "--json").stdout)["AP50"] > 0.9
    )
    assert COCO("found.json").cats.keys() == {7, 3, 90}
    aptdet("predict", "run", "labels.json", "--results", "-o", "results.json")
    assert len(COCO("labels.json").loadRes("results.json").anns) == len(COCO("found.json").anns)
    assert "needs a boxes file" in aptdet("predict", "run", "images", "--results", status=2).stderr


def test_one_seed_gives_one_result_whatever_is_cached():
    for run, options in {
        "a": (),
        "b": ("--cache", "c"),
        "warm": ("--cache", "c"),
        "other": ("--seed", 1),
    }.items():
        aptdet("train", "labels.json", *TINY, *options, "-o", run)
    assert weights("a") == weights("b") == weights("warm") != weights("other")
    assert aptdet("predict", "a", "images").stdout == aptdet("predict", "a", "images", "--cache", "c").stdout
    assert not Path("a/cache").exists()


def test_a_changed_image_is_not_served_from_the_cache():
    aptdet("train", "labels.json", *TINY, "--cache", "c", "-o", "run")
    shutil.copy("images/0-1.png", "images/0-0.png")
    assert (
        aptdet("predict", "run", "images", "--cache", "c").stdout == aptdet("predict", "run", "images").stdout
    )


def test_accumulation_does_not_change_the_step():
    for size in (1, 4):
        options = ("--set", f"schedule.device_batch={size}", "--set", "schedule.optimizer=sgd")
        aptdet("train", "labels.json", *TINY, *options, "-o", size)
    torch.testing.assert_close(load_file("1/model.safetensors"), load_file("4/model.safetensors"))


def test_a_run_is_left_alone_refused_or_moved_aside():
    aptdet("train", "labels.json", *TINY, "-o", "run")
    before = weights("run")
    assert "already trained" in aptdet("train", "labels.json", *TINY, "-o", "run").stderr
    edit_labels("fewer.json", lambda coco: coco["annotations"].pop())
    assert "its labels" in aptdet("train", "fewer.json", *TINY, "-o", "run", status=1).stderr
    assert "its recipe" in aptdet("train", "labels.json", *TINY, "--steps", 5, "-o", "run", status=1).stderr
    original = Path("images/0-0.png").read_bytes()
    shutil.copy("images/0-1.png", "images/0-0.png")
    assert "its images" in aptdet("train", "labels.json", *TINY, "-o", "run", status=1).stderr
    Path("images/0-0.png").write_bytes(original)
    assert "already trained" in aptdet("train", "labels.json", *TINY, "-o", "run").stderr
    assert "not a run" in aptdet("train", "labels.json", *TINY, "-o", "images", status=1).stderr
    aptdet("train", "fewer.json", *TINY, "-o", "run", "--move-outdated")
    assert weights("run.old1") == before != weights("run")


def test_class_layers_carry_over_only_within_one_clustering():
    as_pseudo_labels("first.json", "one")
    as_pseudo_labels("second.json", "another")
    aptdet("train", "first.json", *TINY, "-o", "stage1")
    aptdet("relabel", "stage1", "images", "-o", "stage1.h5")
    still = (*TINY, "--init", "stage1", "--set", "schedule.lr=0")
    assert "every layer" in aptdet("train", "stage1.h5", *still, "-o", "same").stderr
    assert "afresh: classify" in aptdet("train", "second.json", *still, "-o", "other").stderr
    start, same, other = (load_file(f"{run}/model.safetensors") for run in ("stage1", "same", "other"))
    torch.testing.assert_close(same, start)
    assert {name for name in start if not torch.equal(start[name], other[name])} == {
        "classify.weight",
        "classify.bias",
    }


def test_init_brings_its_architecture_and_refuses_another():
    aptdet("train", "labels.json", *TINY, "-o", "first")
    aptdet("train", "labels.json", "--init", "first", "--steps", 1, "--class-agnostic", "-o", "second")
    assert open_run(Path("second")).recipe["model"] == open_run(Path("first")).recipe["model"]
    Path("wider.toml").write_text('extends = "quick-finetune"\n[model.options]\nwidth = 32')
    Path("longer.toml").write_text('extends = "quick-finetune"\n[schedule]\nsteps = 1')
    aptdet("train", "labels.json", "--init", "first", "--recipe", "longer.toml", "-o", "third")
    for option in (("--detector", "fcos"), ("--backbone", "resnet18"), ("--recipe", "wider.toml")):
        assert (
            "drop" in aptdet("train", "labels.json", "--init", "first", *option, "-o", "x", status=1).stderr
        )
    assert not Path("x").exists()


def test_relabelling_has_no_floor_ignores_class_and_shards_exactly():
    aptdet("train", "labels.json", *TINY, "-o", "run")
    aptdet("relabel", "run", "images", "-o", "whole.h5")
    whole = read_boxes(Path("whole.h5"))
    assert whole.scores.max() < 0.2
    for image in range(len(whole.images)):
        boxes = box_convert(torch.tensor(whole.xywh[whole.rows(image)]), "xywh", "xyxy")
        assert 0 < len(boxes) <= 100
        assert box_iou(boxes, boxes).fill_diagonal_(0).max() <= 0.551
    for index in range(7):  # one of them is empty
        aptdet("relabel", "run", "images", "--shard", f"{index}/7", "-o", f"{index}.h5")
    aptdet("convert", *(f"{index}.h5" for index in reversed(range(7))), "-o", "joined.h5")
    joined = read_boxes(Path("joined.h5"))
    assert (joined.xywh == whole.xywh).all() and (joined.offsets == whole.offsets).all()


@pytest.mark.parametrize("keep_best", [False, True])
def test_the_weights_kept_are_the_final_ones_unless_the_best_are_asked_for(keep_best, monkeypatch):
    scores, seen = iter([0.1, 0.9, 0.5]), []

    def validate(predictor, *_):
        seen.append(weights_of(predictor.detector))
        return dict.fromkeys(("AP", "AP50"), next(scores))

    monkeypatch.setattr("aptdet_cli.training.job._validate", validate)
    options = ("--val", write_shapes(Path("val"), 1, seed=1), *["--keep-best"] * keep_best)
    done = aptdet("train", "labels.json", *TINY, "--steps", 3, *options, "-o", "run")
    torch.testing.assert_close(
        load_file("run/model.safetensors"), seen[1 if keep_best else 2], rtol=0, atol=0
    )
    assert ("AP 90.0, which is optimistic" in done.stderr) == keep_best


def test_validation_photos_and_their_copies_are_not_trained_on():
    val = write_shapes(Path("val"), 2, seed=1)
    Image.open("images/0-5.png").save("val/images/1-0.png", compress_level=0)
    done = aptdet("train", "labels.json", *TINY, "--val", val, "-o", "run")
    assert "holds 1 of the training photos, which are left out" in done.stderr
    aptdet("predict", "run", val, "-o", "found.json")
    final = json.loads(aptdet("evaluate", "found.json", "--truth", val, "--json").stdout)["AP"]
    assert open_run(Path("run")).metrics()[-1]["AP"] == pytest.approx(final)
    edit_labels(
        "five.json", lambda coco: coco.update(images=coco["images"][:5], annotations=coco["annotations"][:10])
    )
    aptdet("train", "five.json", *TINY, "-o", "five")
    assert weights("run") == weights("five")


def test_validation_on_chosen_classes_is_evaluates_on_them():
    val = write_shapes(Path("val"), 4, seed=1)
    train = ("train", "labels.json", *TINY, "--steps", 12, "-o", "run", "--val", val, "--val-classes")
    assert "--val-classes: there is no class 'pink'" in aptdet(*train, "pink", status=1).stderr
    aptdet(*train, "red,90")
    aptdet("predict", "run", val, "-o", "found.json")
    novel, every = (
        json.loads(aptdet("evaluate", "found.json", "--truth", val, "--json", *chosen).stdout)["AP"]
        for chosen in (("--classes", "red,blue"), ())
    )
    assert open_run(Path("run")).metrics()[-1]["AP"] == pytest.approx(novel) != every


def test_crowds_and_empty_images_train():
    def thin_out(coco):
        del coco["annotations"][2:]
        coco["annotations"][0]["iscrowd"] = 1

    edit_labels("sparse.json", thin_out)
    said = aptdet("train", "sparse.json", *TINY, "-o", "run").stderr
    assert "not finite" not in said and "5 of the 6 images have no boxes" in said
    edit_labels("crowds.json", lambda coco: [box.update(iscrowd=1) for box in coco["annotations"]])
    assert "all its boxes have iscrowd 1" in aptdet("train", "crowds.json", "-o", "x", status=1).stderr


def test_a_layer_that_the_backbone_lacks_is_refused_before_a_run_is_made():
    done = aptdet("train", "labels.json", *TINY, "--set", "model.options.layers=[20]", "-o", "run", status=1)
    assert "has no layers [20]" in done.stderr and not Path("run").exists()


def test_empty_mask_columns_are_not_masks():
    real = read_boxes(Path("labels.json"))
    write_boxes(replace(real, masks=Masks(Ragged.of([b""] * len(real)), real.masks.grids)), Path("empty.h5"))
    assert read_labels(Path("empty.h5"), None, False).masks is None
    assert read_labels(Path("labels.json"), None, False).masks is not None


def test_a_damaged_run_is_refused():
    aptdet("train", "labels.json", *TINY, "-o", "run")
    Path("run/model.safetensors").write_bytes(weights("run")[:-4] + b"oops")
    assert "damaged" in aptdet("predict", "run", "images", status=1).stderr


def test_the_probe_tells_colours_apart():
    aptdet("train", "labels.json", *TINY, "--steps", 1, "-o", "run")
    for channel, name in enumerate(("red", "green")):
        Path("classes", name).mkdir(parents=True)
        for shade in range(200, 250, 5):
            Image.new("RGB", (40, 50), tuple(shade * (c == channel) for c in range(3))).save(
                f"classes/{name}/{shade}.png"
            )
    result = json.loads(aptdet("probe", "run", "classes", "--size", 32, "--json").stdout)
    assert result == {"accuracy": 1.0, "classes": 2, "fitted": 16, "scored": 4}
    assert "class folders" in aptdet("probe", "run", "images", status=1).stderr


def test_only_pseudo_labels_keep_their_scores():
    real = read_boxes(Path("labels.json"))
    for origin, kept in [({}, False), (PSEUDO_LABELS, True)]:
        scored = replace(real, scores=real.xywh[:, 0] / 1000, origin=origin)
        write_boxes(scored, Path("scored.json"))
        assert (read_labels(Path("scored.json"), None, False).scores is not None) == kept


def test_validation_labels_are_checked_before_training():
    real = read_boxes(Path("labels.json"))
    renamed = replace(real.classes, names=tuple(f"not {name}" for name in real.classes.names))
    write_boxes(replace(real, classes=renamed), Path("val.json"))
    train = ("train", "labels.json", *TINY, "--steps", 1, "-o", "run", "--val")
    assert "val.json: has no class" in aptdet(*train, "val.json", status=1).stderr
    assert not Path("run").exists()
    assert "holds every labelled training photo" in aptdet(*train, "labels.json", status=1).stderr
