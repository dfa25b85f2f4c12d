"""What the papers' recipes ask of a step: clipping, rates by module, precision and few waits."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from detector_cases import make_batch, small_detector
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

from aptdet_cli.backbones import load_backbone
from aptdet_cli.detectors.detr.losses import box_losses, focal_class_loss
from aptdet_cli.detectors.detr.matcher import hungarian_match
from aptdet_cli.recipes import load_recipe
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training import job
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.stepping import Stepper

CPU = Ranks(torch.device("cpu"))


@pytest.fixture
def detr():
    return small_detector("deformable-detr", 2, "test_vit", queries=10, width=64, decoder_layers=2)


@pytest.mark.parametrize("each", [False, True])
def test_clipping_is_torchs_of_the_whole_or_of_each_tensor(detr, each):
    gradients = []
    for clip in (0.0, 0.5):
        batch = make_batch(detr)
        batch.pixels = (255 * batch.pixels).byte()
        Stepper(detr, Schedule(batch=2, clip=clip, clip_each=each), CPU).step([batch], rate=0)
        if not clip:
            for some in detr.parameters() if each else [detr.parameters()]:
                clip_grad_norm_(some, 0.5)
        gradients.append([weight.grad.clone() for weight in detr.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("recipe", "factor", "modules"),
    [
        ("deformable-detr-pretrain", 0.1, {"sampling_offsets", "reference_points"}),
        ("cascade-mask-rcnn-coco-1pct", 4, {"cls_score", "bbox_pred", "mask_fcn_logits"}),
        ("mask-rcnn-coco", 2, {"cls_score", "bbox_pred", "mask_fcn_logits"}),
    ],
)
def test_the_papers_modules_have_their_own_rates(recipe, factor, modules):
    recipe = load_recipe(recipe)
    detector = small_detector(recipe.model.detector, 2, "test_resnet")
    names = {weight: name for name, weight in detector.named_parameters()}
    groups = Stepper(detector, replace(recipe.schedule, backbone_lr_factor=1), CPU).optimizer.param_groups
    special = [names[weight] for group in groups if group["factor"] != 1 for weight in group["params"]]
    assert {group["factor"] for group in groups} == {1, factor}
    assert {name.split(".")[-2] for name in special} == modules
    assert not any(name.startswith("rpn.") for name in special)


@torch.no_grad()
def test_bfloat16_leaves_deformable_detrs_first_boxes_where_they_are(detr):
    batch = make_batch(detr.eval())
    exact = detr._predict(batch)[-1][1]
    with torch.autocast("cpu", torch.bfloat16):
        assert 1333 * (detr._predict(batch)[-1][1] - exact).abs().max() < 0.01


class CountCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def test_matching_waits_once_and_its_work_does_not_grow_with_sets_or_images(detr):
    counts = []
    for sets, targets in ((1, make_batch(detr).targets), (6, make_batch(detr).targets * 4)):
        logits, scales = torch.zeros(sets, len(targets), 5, 2), torch.ones(len(targets), 4)
        boxes = torch.tensor([0.0, 0, 9, 9]).expand(sets, len(targets), 5, 4)
        to_host = mock.Mock(side_effect=lambda tensor: tensor)
        with CountCalls() as calls, mock.patch.object(torch.Tensor, "cpu", lambda one, spy=to_host: spy(one)):
            matches = hungarian_match(logits, boxes, targets, scales)
            focal_class_loss(logits, boxes, targets, matches), box_losses(boxes, scales, matches)
        assert to_host.call_count == 1 and len(matches.labels) == sets * len(targets) * 3 // 2
        counts.append(calls.count)
    assert counts[0] == counts[1]


@torch.no_grad()
def test_synchronised_norms_keep_their_activations():
    backbone, pixels = load_backbone("test_efficientnet", "none").eval(), torch.rand(1, 3, 32, 32)
    before = backbone(pixels, [-1])
    job.convert_sync_batchnorm(backbone)
    assert isinstance(backbone.net.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(backbone(pixels, [-1]), before, rtol=1e-5, atol=0)
