"""Every built-in recipe builds and steps, and the papers' recipes hold the papers' numbers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from detector_cases import small_detector
from PIL import Image

from aptdet_cli.boxes import Boxes, Classes, ImageSet, Masks, Ragged
from aptdet_cli.boxes.rle import encode_mask
from aptdet_cli.data.dataset import TrainDataset
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.data.scale import Scale
from aptdet_cli.detectors.factory import build_detector
from aptdet_cli.recipes import load_recipe, recipe_names
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.scheduler import count_steps, learning_rate
from aptdet_cli.training.stepping import Stepper

SIDE = 64
shared_detector = cache(small_detector)


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    """One image with two boxes and their masks."""
    folder = tmp_path_factory.mktemp("photo")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save(
        folder / "a.png"
    )
    names = np.array(["a.png"], np.dtypes.StringDType())
    images = ImageSet(folder, names, np.array([1]), np.array([[SIDE, SIDE]], np.int32))
    left = np.array([[True, False]])
    masks = Masks(Ragged.of([encode_mask(left), encode_mask(~left)]), np.array([[2, 1]] * 2, np.int32))
    xywh = np.array([[0.0, 0, SIDE / 2, SIDE], [SIDE / 2, 0, SIDE / 2, SIDE]])
    classes = Classes((1, 2), ("left", "right"))
    return Boxes(images, classes, np.array([0, 2]), xywh, np.array([0, 1], np.int32), masks=masks)


def one_recipe_for_each(trait):
    """Recipes that agree in a trait need it tested only once."""
    return list({repr(trait(load_recipe(name))): name for name in recipe_names()}.values())


def model_of(recipe):
    return replace(recipe.model, weights="none")


def step_of(recipe):
    """All that a step depends on, but for its sizes and rates."""
    schedule = recipe.schedule
    augment = replace(recipe.augment, crop=SIDE, scale=(1, 1))
    return recipe.model.detector, augment, schedule.optimizer, schedule.freeze_backbone, schedule.decay


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_has_a_description_and_a_length(name):
    recipe = load_recipe(name)
    assert recipe.about and count_steps(recipe.schedule, 1000) > 0


@pytest.mark.parametrize("name", one_recipe_for_each(model_of))
def test_a_recipes_model_builds_at_full_size(name):
    detector = build_detector(model_of(load_recipe(name)), 2048)
    assert all(detector.get_submodule(layer) is not None for layer in detector.class_layers())


@pytest.mark.parametrize("name", one_recipe_for_each(step_of))
def test_a_recipe_steps_at_a_reduced_size(name, labels):
    recipe = load_recipe(name)
    detector = shared_detector(recipe.model.detector, 2).requires_grad_(True)
    images = LabelledImages(
        labels, Scale(replace(recipe.input, short_side=SIDE)), detector.pad_multiple, True
    )
    augment = replace(recipe.augment, crop=SIDE)
    load = TrainDataset(images, augment, detector.pad_multiple, seed=0)[[[0, 1]]]
    stepper = Stepper(detector, replace(recipe.schedule, batch=2), Ranks(torch.device("cpu")))
    head = detector.get_submodule(detector.class_layers()[0])
    before = torch.nn.utils.parameters_to_vector(head.parameters())
    assert stepper.step(load.batches, learning_rate(recipe.schedule, 0, 1000)) is not None
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(head.parameters()))


@pytest.mark.parametrize(
    ("name", "batch", "epochs", "rate", "drop_epochs", "frozen"),
    [
        ("deformable-detr-pretrain", 192, 5, 2e-4, [], False),
        ("deformable-detr-coco", 32, 50, 2e-4, [40], False),
        ("deformable-detr-coco-1pct", 32, 2000, 2e-4, [], False),
        ("deformable-detr-30shot", 32, 50, 4e-5, [], True),
        ("deformable-detr-extreme-shot", 32, 400, 2e-4, [320], True),
        ("vidt-scratch-open-images", 128, 70, 1e-4, [], False),
        ("mask-rcnn-pretrain", 16, 12, 0.01, [6], True),
        ("cassl-finetune", 16, 36, 1e-4, [33, 35], False),
    ],
)
def test_extending_keeps_the_papers_schedules(name, batch, epochs, rate, drop_epochs, frozen):
    schedule = load_recipe(name).schedule
    assert (schedule.batch, schedule.lr, schedule.freeze_backbone) == (batch, rate, frozen)
    assert count_steps(schedule, images=batch) == epochs
    assert [round(share * epochs) for share in schedule.drops] == drop_epochs


def test_the_papers_recipes_never_fall_back_on_label_trained_weights():
    papers = [name for name in recipe_names() if not name.startswith(("quick", "cassl", "accurate", "fast"))]
    assert papers and all(load_recipe(name).model.weights != "hub" for name in papers)
