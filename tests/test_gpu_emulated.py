"""What a GPU would refuse, and how often it would be launched or waited for. See emulated_gpu.py."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detector_cases import make_batch, small_detector
from emulated_gpu import GPU, emulated_gpu
from program import aptdet
from shapes import write_shapes

from aptdet_cli.amp import mixed_precision
from aptdet_cli.data.loading import to_device
from aptdet_cli.detectors import DETECTORS, default_recipe
from aptdet_cli.discovery.encoder import Encoder
from aptdet_cli.discovery.proposer import draft_proposals
from aptdet_cli.files.images import load_resized
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.features import ImageFeatures
from aptdet_cli.formats.runs import open_finished_run
from aptdet_cli.recipes import load_recipe
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.stepping import Stepper

# Where a step may wait more than twice.
MOST_WAITS = {"deformable-detr": 3, "rf-detr": 3, "mask-rcnn": 4, "cascade-mask-rcnn": 6}
OPTIONS = {"deformable-detr": {"encoder_layers": 2, "dropout": 0.1}, "fcos": {"mask_convs": 1}}


def test_the_emulation_has_cudas_rules():
    with emulated_gpu() as counts:
        values = torch.ones(2, 2, device=GPU, requires_grad=True)
        with pytest.raises(RuntimeError, match="mixes devices"):
            values + torch.ones(2)
        with pytest.raises(RuntimeError, match="mixes dtypes"):
            values @ values.half()
        with mixed_precision(values.device):
            product = values @ values
            assert (product.dtype, product.softmax(1).dtype) == (torch.bfloat16, torch.float32)
        product.sum().backward()
        assert not counts.waits
        assert values.grad.tolist() == [[4, 4], [4, 4]]
        values[values > 0].sum().item(), torch.tensor([1], device=GPU)
        assert counts.waits.total() == 4
        counts.clear()
        values.T[0].exp() + 1
        assert counts.launches.total() == 2


def repeated(batch, times):
    pixels = (255 * batch.pixels).byte().repeat(times, 1, 1, 1)
    return replace(batch, pixels=pixels, sizes=batch.sizes * times, targets=batch.targets * times)


@pytest.mark.parametrize(("name", "bfloat16"), [*((name, True) for name in DETECTORS), ("lite", False)])
def test_a_step_and_a_detection(name, bfloat16):
    detector = small_detector(
        name, 3, None if name in ("vidt", "nano") else "test_vit", **OPTIONS.get(name, {})
    )
    schedule = load_recipe(default_recipe(name, real_labels=False)).schedule
    batch, launches = make_batch(detector, masks=True), []
    with emulated_gpu(bfloat16) as counts:
        stepper = Stepper(detector.to(GPU), replace(schedule, batch=2, clip=1e-3), Ranks(GPU))
        for times in (1, 1, 2):  # the first step makes the optimiser's state
            counts.clear()
            assert stepper.step([repeated(batch, times)], rate=1e-4), "the loss is not finite"
            launches.append(counts.launches.copy())
        assert launches[1] == launches[2]
        assert counts.waits.total() <= MOST_WAITS.get(name, 2), counts.waits
        with torch.no_grad(), mixed_precision(GPU):
            found = detector.eval().detect(to_device(repeated(batch, 1), GPU), 10, across_classes=False)[0]
        assert found.boxes.is_cuda and found.boxes.dtype == torch.float32 and found.boxes.isfinite().all()
        assert (found.masks is not None) == detector.learns_masks


def test_deformable_detr_trains_as_it_would_with_transformers_overflow_check(monkeypatch):
    def losses():
        detector = small_detector("deformable-detr", 3, "test_vit", **OPTIONS["deformable-detr"]).train()
        return detector.losses(make_batch(detector))

    ours = losses()
    monkeypatch.setattr("aptdet_cli.detectors.detr.deformable_detr._skip_overflow_check", lambda *_: None)
    assert ours == losses()


def test_the_default_recipe_calibrates_self_trains_validates_and_predicts_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (folder, count) in enumerate({".": 2, "more": 4, "val": 1}.items()):
        write_shapes(Path(folder), count, seed)
    train = ("train", "labels.json", "--recipe", "tiny.toml", "--steps", 1, "--set", "schedule.rounds=1")
    predict = ("predict", "run", "val/images", "--masks", "--max-boxes", 20)
    with emulated_gpu():
        said = aptdet(*train, "--unlabelled", "more/images", "--val", "val/labels.json", "-o", "run").stderr
        aptdet(*predict, "--device", "cuda", "-o", "gpu.json")
    assert "on cuda" in said and "not finite" not in said
    assert open_finished_run(Path("run")).metrics()[-1]["step"] == 2
    aptdet(*predict, "--device", "cpu", "-o", "cpu.json")
    on_gpu, on_cpu = read_boxes(Path("gpu.json")), read_boxes(Path("cpu.json"))
    assert on_gpu.masks and on_gpu.scores == pytest.approx(on_cpu.scores, rel=0.2)


@pytest.mark.parametrize("method", ["trees", "spectral"])
@torch.inference_mode()
def test_stage_0_finds_the_cpus_boxes(tmp_path, method):
    write_shapes(tmp_path, count=2)
    images = [
        ImageFeatures(path.name, 0, (192, 128), [], load_resized(path, 128, 192, 16)[0])
        for path in (tmp_path / "images").iterdir()
    ]
    with emulated_gpu():
        images = Encoder("test_vit", "none", None, GPU, seed=0).encode(images)
        on_gpu = draft_proposals(images, method, 3, GPU, seed=0)
    on_cpu = draft_proposals(images, method, 3, torch.device("cpu"), seed=0)
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        assert ours.scores.any()
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1)
