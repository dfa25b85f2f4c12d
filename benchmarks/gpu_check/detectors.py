"""Each detector at its full size, with random weights: against the CPU on one batch, and then timed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aptdet_cli.amp import mixed_precision
from aptdet_cli.boxes import Boxes
from aptdet_cli.data.labels import read_labels
from aptdet_cli.data.loading import to_device
from aptdet_cli.detectors import default_recipe
from aptdet_cli.detectors.factory import build_detector
from aptdet_cli.detectors.interface import Batch, Detector
from aptdet_cli.hardware import usable_cores
from aptdet_cli.recipes import load_recipe
from benchmarks.gpu_check.results import Agreement, Speed, relative_error, total
from benchmarks.gpu_check.workspace import SMALL_INPUT, Workspace
from benchmarks.loading import RECIPES, Meter, dataset_for, time_steps

LARGE_RECIPES = {
    load_recipe(name).model.detector: name for name in (*RECIPES, "quick-large", "cassl-labeller")
}
# Near ties in matching and NMS fall either way, so these limits catch a broken kernel, not a rounding.
MOST_ERROR, MOST_GRADIENT_ERROR = 0.05, 0.7  # a gradient of zeros has an error of 1
COMPARED_SCORES = 10


class Outcome(NamedTuple):
    losses: Tensor
    gradient: Tensor
    scores: Tensor


def check_detector(name: str, space: Workspace) -> Iterator[Agreement | Speed]:
    recipe_name = LARGE_RECIPES.get(name) or default_recipe(name, real_labels=False)
    labels = _labels(space)
    torch.set_num_threads(usable_cores())
    torch.manual_seed(0)
    small = load_recipe(recipe_name, (*SMALL_INPUT, *space.sizes.overrides))
    detector = build_detector(replace(small.model, weights="none"), len(labels.classes))
    [batch] = dataset_for(detector, small, labels)[[[0, 1]]].batches
    wanted = _outcome(detector, batch, torch.device("cpu"), nullcontext())
    found = _outcome(detector, batch, space.device, mixed_precision(space.device))
    del detector
    limits = MOST_ERROR, MOST_GRADIENT_ERROR, MOST_ERROR
    for part, ours, theirs, limit in zip(Outcome._fields, found, wanted, limits, strict=True):
        yield Agreement(f"error of the {part}", relative_error(ours, theirs), limit)

    recipe = load_recipe(recipe_name, space.sizes.overrides)
    loading, loop, bare = zip(
        *time_steps(recipe, labels, space.sizes.steps, Meter(space.device)), strict=True
    )
    images = len(loop) * recipe.schedule.device_batch
    yield Speed(f"steps of {recipe_name}", images, total([*loading, *loop]), total(list(bare)))


def _labels(space: Workspace) -> Boxes:
    """Stage 0's where it has run, as they have masks and as many boxes as pretraining sees."""
    stage0 = space / "0.h5"
    return read_labels(stage0 if stage0.exists() else space / "sample/train.json", None, class_agnostic=False)


def _outcome(
    detector: Detector, batch: Batch, device: torch.device, precision: AbstractContextManager
) -> Outcome:
    detector.zero_grad()
    detector.to(device).eval()  # dropout draws differently on each device
    batch = to_device(batch, device)
    with precision:
        losses = torch.stack(list(detector.losses(batch).values()))
        with torch.no_grad():
            found = detector.detect(batch, COMPARED_SCORES, across_classes=True)
    losses.sum().backward()
    gradient = torch.cat(
        [weight.grad.flatten() for weight in detector.parameters() if weight.grad is not None]
    )
    scores = torch.stack([image.scores.mean() for image in found])
    return Outcome(losses.detach().cpu(), gradient.cpu(), scores.cpu())
