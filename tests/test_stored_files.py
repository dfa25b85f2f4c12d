"""What earlier releases stored still opens, and means the same. stored/make.py made these files."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import tiny_vit  # noqa: F401
import torch
from program import aptdet
from pycocotools import mask as coco_mask
from safetensors.torch import load_file

from aptdet_cli.data.labels import read_labels
from aptdet_cli.detectors import with_all_options
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.runs import dotted, open_run
from aptdet_cli.recipes import recipe_of

STORED = Path(__file__).parent / "stored"
TRAIN = ("train", "labels.json", "--recipe")


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "moved"))


def assert_finds_the_same(new, old):
    """Each confident box of either file is in the other, to within what bfloat16 changes."""
    new, old = read_boxes(Path(new)), read_boxes(Path(old))
    assert new.classes == old.classes and (old.scores > 0.5).sum() == 6
    for ours, theirs in ((new, old), (old, new)):
        same = coco_mask.iou(ours.xywh, theirs.xywh, [0] * len(theirs)) > 0.9
        same &= ours.image_of_rows()[:, None] == theirs.image_of_rows()
        same &= (ours.labels[:, None] == theirs.labels) & (abs(ours.scores[:, None] - theirs.scores) < 0.04)
        assert same.any(axis=1)[ours.scores > 0.5].all()


def test_every_file_passes_its_checks():
    files = [*Path().glob("*.h5"), "stage0.json", "predicted.json", "finished", "interrupted"]
    assert aptdet("info", "--check", *files).stdout.count("passed") == 8


@pytest.mark.parametrize("name", ["proposals.h5", "stage0.h5", "relabelled.h5"])
def test_tables_hold_what_h5py_reads_and_are_pseudo_labels(name):
    boxes = read_labels(Path(name), None, False)
    with h5py.File(name) as file:
        np.testing.assert_allclose(boxes.xywh, file["xywh"][:], atol=1e-6)
        np.testing.assert_array_equal(boxes.scores, file["scores"][:])
    assert boxes.images.root == Path("images").resolve()


def test_json_holds_what_its_table_does():
    text, table = (read_labels(Path(name), None, False) for name in ("stage0.json", "stage0.h5"))
    assert text.classes == table.classes and text.classes.clustering
    np.testing.assert_allclose(text.xywh, table.xywh, atol=0.01)
    np.testing.assert_allclose(text.scores, table.scores, atol=1e-5)
    assert read_labels(Path("predicted.json"), None, False).scores is None


def test_features_and_proposals_feed_the_next_stage():
    aptdet("propose", "features.h5", "-o", "again.h5")
    again, before = read_boxes(Path("again.h5")), read_boxes(Path("proposals.h5"))
    assert again.images.names.tolist() == before.images.names.tolist()
    assert coco_mask.iou(before.xywh[before.offsets[:-1]], again.xywh, [0] * len(again)).max(1).min() > 0.7
    aptdet("cluster", "proposals.h5", "-k", 3, "-o", "classes.h5")
    np.testing.assert_array_equal(read_boxes(Path("classes.h5")).xywh, read_boxes(Path("stage0.h5")).xywh)


@pytest.mark.parametrize("bfloat16", ["as this CPU has it", "off"])
def test_a_finished_run_predicts_what_its_release_did(bfloat16, monkeypatch):
    if bfloat16 == "off":
        monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    for command, before in (("predict", "predicted.json"), ("relabel", "relabelled.h5")):
        aptdet(command, "finished", "images", "--max-boxes", 10, "-o", "now.json")
        assert_finds_the_same("now.json", before)


@pytest.mark.parametrize("recipe", ["tiny.toml", "finished/recipe.toml"])
def test_a_finished_run_is_already_trained(recipe):
    before = Path("finished/run.json").read_bytes()
    assert "already trained" in aptdet(*TRAIN, recipe, "-o", "finished").stderr
    assert Path("finished/run.json").read_bytes() == before


def test_the_migration_gives_a_run_every_key_of_today():
    run = open_run(Path("finished"))
    recipe = recipe_of(run)
    assert dotted(run.recipe) == dotted(asdict(replace(recipe, model=with_all_options(recipe.model))))
    assert recipe.input.tone == "high-byte"


def test_asking_for_what_a_release_lacked_is_asking_for_another_run():
    done = aptdet(*TRAIN, "tiny.toml", "--set", "input.tone=auto", "-o", "finished", status=1)
    assert "differs in its recipe" in done.stderr


def test_a_finished_run_starts_another():
    aptdet("train", "labels.json", "--init", "finished", "--steps", 1, "--set", "schedule.lr=0", "-o", "next")
    torch.testing.assert_close(load_file("next/model.safetensors"), load_file("finished/model.safetensors"))


def test_an_interrupted_run_ends_where_its_release_did():
    saved = load_file("interrupted/resume.safetensors")
    assert "resuming at step 180 of 200" in aptdet(*TRAIN, "tiny.toml", "-o", "interrupted").stderr
    ours, theirs = (load_file(f"{run}/model.safetensors") for run in ("interrupted", "finished"))
    missed = sum((ours[name] - theirs[name]).square().sum() for name in theirs)
    moved = sum((saved[f"model/{name}"] - theirs[name]).square().sum() for name in theirs)
    assert missed < moved / 4
    aptdet("predict", "interrupted", "images", "--max-boxes", 10, "-o", "now.json")
    assert_finds_the_same("now.json", "predicted.json")
    assert json.loads(Path("interrupted/metrics.jsonl").read_text().splitlines()[-1])["step"] == 200
