"""The pipeline's own commands, each against the CPU on the same input, and then timed."""

import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from aptdet_cli.amp import frozen_precision, mixed_precision
from aptdet_cli.backbones import load_backbone
from aptdet_cli.boxes.ranking import among_best
from aptdet_cli.data.loading import to_device
from aptdet_cli.data.pictures import Picture
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.discovery.workers import choose_batch_size
from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.features import read_features
from aptdet_cli.formats.runs import open_finished_run
from aptdet_cli.inference.api import load_detector
from aptdet_cli.inference.predictor import USUAL_BOXES, whole_pixels
from aptdet_cli.recipes import recipe_of
from benchmarks.gpu_check.results import Agreement, Speed, relative_error, total
from benchmarks.gpu_check.workspace import Workspace
from benchmarks.loading import Cost, Meter, time_steps

BEST_BOXES = 10  # of an image, on the CPU, that the device should find too
MOST_MISSED = 0.25
MOST_MAP_ERROR = 0.1  # a CPU with bfloat16 is itself a few percent from float32
BARE_PASSES = 5


def check_featurize(space: Workspace) -> Iterator[Agreement | Speed]:
    maps = []
    for name, device in (("cpu", "cpu"), ("device", space.device)):
        space.aptdet(*_featurize(space, "compared"), "--device", device, "-o", space / f"features-{name}.h5")
        with read_features(space / f"features-{name}.h5") as (_, images):
            maps.append(torch.from_numpy(np.concatenate([m.ravel() for one in images for m in one.maps])))
    yield Agreement("error of the maps", relative_error(maps[1], maps[0]), MOST_MAP_ERROR)
    cost = space.aptdet(*_featurize(space, "timed"), "--device", space.device, "-o", os.devnull)
    yield Speed("featurize", space.sizes.timed, cost, _bare_encoder(space))


def check_propose(space: Workspace) -> Iterator[Agreement | Speed]:
    for method in ("trees", "spectral"):
        yield _same_boxes(space, method, "propose", space / "features-cpu.h5", "--method", method)
    command = [
        sys.executable,
        "-m",
        "aptdet_cli",
        *_featurize(space, "timed"),
        "--device",
        space.device,
        "-q",
    ]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as featurize:
        select.select([featurize.stdout], [], [])  # until it has started up
        pipe = f"/dev/fd/{featurize.stdout.fileno()}"
        cost = space.aptdet("propose", pipe, "--device", space.device, "-o", space / "proposals.h5")
    yield Speed("featurize | propose", space.sizes.timed, cost, _bare_encoder(space))


def check_train(space: Workspace) -> Iterator[Speed]:
    """The detectors' own checks hold a step against the CPU's."""
    # Without faiss, the proposals are learnt as one class.
    space.aptdet("cluster" if find_spec("faiss") else "convert", space / "proposals.h5", "-o", space / "0.h5")
    sizes = space.sizes
    start = ("--recipe", "quick-large", "--backbone", sizes.encoder, "--weights", space.weights)
    cost = _train(space, "stage1", space / "0.h5", *start, "--steps", sizes.train_steps)
    recipe = recipe_of(open_finished_run(space / "stage1"))
    steps = time_steps(recipe, read_boxes(space / "0.h5"), sizes.steps, Meter(space.device))
    bare = _scaled(total([step[2] for step in steps]), sizes.train_steps / sizes.steps)
    yield Speed("train --recipe quick-large", sizes.train_steps * recipe.schedule.batch, cost, bare)


def check_relabel(space: Workspace) -> Iterator[Agreement | Speed]:
    run = space / "stage1"
    yield _same_boxes(space, "relabelled", "relabel", run, space / "compared", "--masks")
    cost = space.aptdet("relabel", run, space / "timed", "--device", space.device, "-o", space / "1.h5")
    predictor = load_detector(run, str(space.device)).predictor()
    detector, scale = predictor.detector, replace(predictor.scale, magnification=1.0, zooms=None)
    pixels = whole_pixels(Picture.open(space / "compared/000.png", "auto"), scale, detector.pad_multiple)
    count = predictor.batch_size
    batch = Batch(pixels.repeat(count, 1, 1, 1), [pixels.shape[1:]] * count, wants_masks=False)
    batch = to_device(batch, space.device)
    with mixed_precision(space.device):
        bare = _bare(space, lambda: detector.detect(batch, USUAL_BOXES, across_classes=True), count)
    yield Speed("relabel", space.sizes.timed, cost, bare)


def check_finetune(space: Workspace) -> Iterator[Agreement]:
    """The default recipe takes other paths: stored views, self-training and validation."""
    data = ("--val", space / "sample/val.json", "--init", space / "stage1", "--unlabelled", space / "more")
    space.aptdet("sample", space / "more", "--count", 2 * space.sizes.compared, "--seed", 1)
    length = ("--steps", max(2, space.sizes.train_steps // 3), "--set", "schedule.rounds=1")
    _train(space, "finetune", space / "sample/train.json", *data, *length)
    yield _same_boxes(space, "predicted", "predict", space / "finetune", space / "sample/val.json")


STAGES = {
    "featurize": check_featurize,
    "propose": check_propose,
    "train": check_train,
    "relabel": check_relabel,
    "finetune": check_finetune,
}


def _featurize(space: Workspace, images: str) -> tuple[object, ...]:
    encoder = ("--encoder", space.sizes.encoder, "--weights", space.weights)
    return "featurize", space / images, *encoder, "--size", space.sizes.side, "--scale", 0


def _train(space: Workspace, run: str, labels: Path, *options: object) -> Cost:
    overrides = (f"--set={override}" for override in space.sizes.overrides)
    return space.aptdet("train", labels, *options, *overrides, "--device", space.device, "-o", space / run)


def _same_boxes(space: Workspace, name: str, *command: object) -> Agreement:
    for place, device in (("cpu", "cpu"), ("device", space.device)):
        space.aptdet(*command, "--device", device, "-o", space / f"{name}-{place}.h5")
    wanted, found = (read_boxes(space / f"{name}-{place}.h5") for place in ("cpu", "device"))
    recall = score_boxes(found, wanted.keep(among_best(wanted, BEST_BOXES)), class_agnostic=True)["AR100"]
    return Agreement(f"the CPU's best {name} boxes that are missed", 1 - recall, MOST_MISSED)


def _bare_encoder(space: Workspace) -> Cost:
    backbone = load_backbone(space.sizes.encoder, "none").eval().to(space.device)
    with read_features(space / "features-device.h5") as (_, images):
        shape = next(images).pixels.shape[:2]
    pixels = torch.rand(choose_batch_size(None, space.device), 3, *shape, device=space.device)
    with frozen_precision(space.device):
        return _bare(space, lambda: backbone(pixels, backbone.usual_layers()), len(pixels))


@torch.no_grad()
def _bare(space: Workspace, forward: Callable[[], object], batch_size: int) -> Cost:
    """What the timed images would cost, if they were ready on the device."""
    forward()  # the first call chooses kernels
    with Meter(space.device).measure() as cost:
        for _ in range(BARE_PASSES):
            forward()
    return _scaled(cost, space.sizes.timed / (BARE_PASSES * batch_size))


def _scaled(cost: Cost, factor: float) -> Cost:
    return replace(cost, seconds=factor * cost.seconds)
