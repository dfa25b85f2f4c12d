import resource
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from program import aptdet
from shapes import write_shapes

from aptdet_cli.data.loading import data_loader
from aptdet_cli.detectors.interface import Detections
from aptdet_cli.files.provenance import LABELLED_IMAGES
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.runs import open_run
from aptdet_cli.training import feeding
from aptdet_cli.training.self_training import LEAST_SCORE, class_thresholds
from aptdet_cli.training.stepping import Stepper

TRAIN = ("train", "labels.json", "--recipe", "tiny.toml", "--set", "schedule.rounds=2")


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_shapes(tmp_path, count=3)
    write_shapes(tmp_path / "more", count=8, seed=1)
    monkeypatch.chdir(tmp_path)


def test_thresholds_follow_the_expected_counts_and_have_a_floor():
    scores = torch.cat([torch.linspace(0.9, 0.4, 101), torch.linspace(0.8, 0.3, 101)])
    found = Detections(torch.zeros(202, 4), scores, torch.arange(202) // 101)
    thresholds = class_thresholds(found, torch.tensor([45.0, 9.0]))
    assert [int((scores[found.labels == k] >= thresholds[k]).sum()) for k in (0, 1)] == [46, 10]
    found.scores = scores / 10
    assert class_thresholds(found, torch.tensor([45.0, 9.0])).tolist() == [LEAST_SCORE] * 2


def test_rounds_follow_the_labels_and_resume_exactly(project, monkeypatch):
    command = (*TRAIN, "--steps", 30, "--set", "schedule.round_steps=4", "--unlabelled", "more/images")
    aptdet(*command, "-o", "straight")
    assert open_run(Path("straight")).metrics()[-1]["step"] == 38
    step, calls = Stepper.step, []

    def stopping_step(*arguments):
        calls.append(None)
        if len(calls) == 32:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Stepper, "step", stopping_step)
    aptdet(*command, "-o", "stopped", status=1)
    with monkeypatch.context() as patch:  # a stop does not wait for the next round's labels
        patch.setattr(feeding, "write_pseudo_labels", lambda *_: signal.raise_signal(signal.SIGTERM))
        said = aptdet(*command, "-o", "stopped", status=1).stderr
    assert "resuming at step 32 of 38" in said and "stopped at step 34" in said
    assert "resuming at step 34 of 38" in aptdet(*command, "-o", "stopped").stderr
    assert open_run(Path("stopped")).digest == open_run(Path("straight")).digest


@pytest.mark.parametrize(
    "options", [("--unlabelled", "images"), ("--unlabelled", "more/images", "--val", "more/labels.json")]
)
def test_labelled_and_validation_photos_are_not_self_trained_on(project, options):
    assert "too few of its images lack labels" in aptdet(*TRAIN, *options, "-o", "run").stderr
    assert open_run(Path("run")).origin["steps"] == 4


@pytest.mark.parametrize(("drawn", "steps"), [(0, 8 + 2), (2, 16 + 1 + 2)])
def test_named_photos_are_learnt_briefly_and_then_labelled_afresh(project, drawn, steps):
    labels = read_boxes(Path("more/labels.json"))
    origin = {LABELLED_IMAGES: labels.images.names[:drawn].tolist()}
    write_boxes(replace(labels, origin=origin), Path("named.h5"))
    lengths = "--epochs", 4, "--set", "schedule.batch=1", "--set", "schedule.round_steps=1"
    aptdet("train", "named.h5", *TRAIN[2:], *lengths, "--unlabelled", "more/images", "-o", "run")
    assert open_run(Path("run")).metrics()[-1]["step"] == steps


def test_workers_send_a_large_batch_through_few_descriptors(monkeypatch):
    items = [[torch.full((2, 3, 4), n + k).permute(2, 0, 1) for n in range(2000)] for k in range(3)]
    monkeypatch.setattr("aptdet_cli.data.loading.count_workers", lambda *_: 2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    try:
        loaded = list(data_loader(items, range(3), torch.device("cpu")))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.testing.assert_close(loaded, items, check_stride=True)


def test_unlabelled_images_do_not_excuse_broken_labelled_ones(project):
    for name in ("0-0.png", "0-1.png"):
        path = Path("images", name)
        path.write_bytes(path.read_bytes()[:60])
    assert "unreadable" in aptdet(*TRAIN, "--unlabelled", "more/images", "-o", "run", status=1).stderr
