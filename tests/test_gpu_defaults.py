"""The recipe that a GPU gets by default, and steps that do not fit its memory."""

import copy
from unittest import mock

import pytest
import torch
from detector_cases import make_batch, small_detector
from emulated_gpu import emulated_gpu
from program import aptdet
from safetensors.torch import save
from shapes import write_shapes

from aptdet_cli.errors import UserError
from aptdet_cli.formats.runs import open_run
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.stepping import Stepper

TINY = ["model.options.width=16", "input.short_side=64", "input.long_side=96", "augment.crop=64"]
TRAIN = ["train", "labels.json", "-o", "run", "--steps=2", "--backbone=test_vit", "--weights=none"]
TRAIN += [f"--set={value}" for value in (*TINY, "schedule.batch=2")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return write_shapes(tmp_path, count=2).parent


def planned(*options, gpu):
    with (
        mock.patch("aptdet_cli.training.job.train_run") as train_run,
        mock.patch("torch.cuda.is_available", return_value=gpu),
    ):
        aptdet("train", "labels.json", "-o", "run", *options)
    return train_run.call_args.args[1].run


def test_a_gpu_gets_a_larger_backbone_and_batch(folder):
    on_cpu, on_gpu = (planned(gpu=gpu).recipe for gpu in (False, True))
    assert "small" in on_cpu["model"]["backbone"] and "base" in on_gpu["model"]["backbone"]
    assert on_gpu["schedule"]["batch"] > on_cpu["schedule"]["batch"]
    assert planned("--weights=none", gpu=True).recipe["model"]["backbone"] == on_cpu["model"]["backbone"]
    assert aptdet("train", "--default-recipe").stdout == "quick\n"
    with mock.patch("torch.cuda.is_available", return_value=True):
        assert aptdet("train", "--default-recipe").stdout == "quick-gpu\n"


@pytest.mark.parametrize("option", ["--recipe=quick", "--device=cpu", "--detector=fcos"])
def test_what_is_named_is_not_changed(folder, option):
    assert planned(option, gpu=True).identity == planned(option, gpu=False).identity


def test_a_run_from_a_gpu_resumes_without_one_and_is_then_left_alone(folder, monkeypatch):
    def save_from_host(tensors, *notes):  # emulated tensors have no storage for safetensors to look at
        return save({name: tensor.cpu() for name, tensor in tensors.items()}, *notes)

    monkeypatch.setattr("aptdet_cli.training.checkpoints.save", save_from_host)
    with emulated_gpu(), mock.patch("aptdet_cli.training.loop.save_finished", side_effect=UserError("lost")):
        assert "recipe quick-gpu-finetune" in aptdet(*TRAIN, "--save-every=0", status=1).stderr
    said = aptdet(*TRAIN, "--move-outdated").stderr
    assert "recipe quick-gpu-finetune" in said and "on cpu" in said and "resuming at step 2" in said
    assert "already trained" in aptdet(*TRAIN, "--move-outdated").stderr


def test_a_run_from_a_cpu_is_kept_on_a_gpu_until_its_labels_change(folder):
    aptdet(*TRAIN)
    assert planned(*TRAIN[4:], gpu=True).identity == open_run(folder / "run").identity
    assert planned(*TRAIN[4:], "--class-agnostic", gpu=True).origin["recipe"] == "quick-gpu-finetune"


def stepper_that_fits(detector, images):
    """A larger batch fails after its backward pass, which has left gradients behind."""
    detector = copy.deepcopy(detector)

    def check(_, inputs, losses):
        if len(inputs[0].sizes) > images:
            sum(losses.values()).backward()
            raise torch.OutOfMemoryError

    detector.register_forward_hook(check)
    return Stepper(detector, Schedule(batch=2, freeze_backbone=True), Ranks(torch.device("cpu")))


def test_a_step_that_does_not_fit_has_the_same_gradient_from_halves():
    detector = small_detector("lite", 3, "test_vit")
    batch = make_batch(detector, masks=True)
    batch.pixels = (255 * batch.pixels).byte()
    whole, halves = stepper_that_fits(detector, 2), stepper_that_fits(detector, 1)
    with mock.patch("aptdet_cli.training.stepping.log") as log:
        for _ in range(2):
            assert halves.step([batch], rate=0) == pytest.approx(whole.step([batch], rate=0), rel=1e-2)
    assert log.warning.call_count == 1
    assert (halves.gradient - whole.gradient).norm() < 0.02 * whole.gradient.norm()
    with pytest.raises(UserError, match="lower the size of the images"):
        stepper_that_fits(detector, 0).step([batch], rate=0)


def test_a_batch_is_not_halved_where_norms_would_learn_from_it():
    detector = small_detector("fcos", 3)
    stepper = stepper_that_fits(detector, 1)
    stepper.schedule = Schedule(batch=2)
    with pytest.raises(UserError, match="device_batch below 2"):
        stepper.step([make_batch(detector)], rate=0)
