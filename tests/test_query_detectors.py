"""The traps of building on transformers' detectors."""

from dataclasses import replace

import pytest
import torch
from detector_cases import make_batch, small_detector
from torchvision.ops import box_convert
from transformers.loss.loss_deformable_detr import DeformableDetrForObjectDetectionLoss
from transformers.loss.loss_lw_detr import LwDetrForObjectDetectionLoss

from aptdet_cli.backbones import load_backbone
from aptdet_cli.detectors.detr.deformable_detr import DeformableDetr
from aptdet_cli.detectors.options import DeformableDetrOptions
from aptdet_cli.errors import UserError

both = pytest.mark.parametrize("name", ["deformable-detr", "rf-detr"])


def test_the_default_deformable_detr_has_the_published_40_million_weights():
    with torch.device("meta"):
        detector = DeformableDetr(load_backbone("resnet50", "none"), 91, DeformableDetrOptions())
    assert round(sum(weight.numel() for weight in detector.parameters()) / 1e6) == 40


@both
def test_losses_equal_those_of_transformers_at_the_published_weights(name):
    detector = small_detector(name, 5, "test_vit", queries=10)
    batch = make_batch(detector)
    sets, config = detector._predict(batch), detector.net.config
    config.num_labels = 5
    labels = [
        {
            "class_labels": t.labels,
            "boxes": box_convert(t.boxes / torch.tensor([w, h, w, h]), "xyxy", "cxcywh"),
        }
        for t, (h, w) in zip(batch.targets, batch.sizes, strict=True)
    ]
    logits, boxes = (torch.stack(parts) for parts in zip(*sets, strict=True))  # [sets, B, queries, ...]
    if name == "deformable-detr":
        class_weight, layers = 2, (logits, boxes)
        _, theirs, _ = DeformableDetrForObjectDetectionLoss(
            logits[-1], labels, "cpu", boxes[-1], config, *layers
        )
    else:
        logits, boxes = (
            x.unflatten(0, (-1, config.group_detr)).transpose(1, 2).flatten(2, 3) for x in (logits, boxes)
        )
        class_weight, layers = 1, (logits[1:], boxes[1:], logits[0], boxes[0])
        _, theirs, _ = LwDetrForObjectDetectionLoss(logits[-1], labels, "cpu", boxes[-1], config, *layers)
    ours = detector.losses(batch)
    for our_name, prefix, weight in [
        ("class", "loss_ce", class_weight),
        ("l1", "loss_bbox", 5),
        ("giou", "loss_giou", 2),
    ]:
        total = sum(value for key, value in theirs.items() if key.startswith(prefix))
        torch.testing.assert_close(ours[our_name], weight * total, rtol=1e-4, atol=0)


@both
def test_2048_classes_start_with_a_small_loss(name):
    detector = small_detector(name, 2048, "test_vit")
    assert detector.losses(make_batch(detector))["class"] < 15


@pytest.mark.parametrize(("pretraining", "moves"), [("none", True), ("from a file", False)])
def test_norm_statistics_are_learnt_only_from_scratch_even_after_a_reload(pretraining, moves):
    detector = small_detector("deformable-detr", 2, "test_resnet")
    backbone = load_backbone("test_resnet", "none")
    backbone.pretraining = pretraining
    detector.load_state_dict(DeformableDetr(backbone, 2, detector.options).state_dict())
    sum(detector.train().losses(make_batch(detector)).values()).backward()
    norm = detector.backbone.net.bn1
    assert norm.running_mean.any() == moves
    assert norm.weight.grad.any()


@both
def test_stored_maps_give_the_backbones_loss(name):
    detector = small_detector(name, 2, "test_vit", queries=10)
    batch = make_batch(detector)
    stored = replace(batch, maps=detector.storable_maps(batch.pixels))
    torch.testing.assert_close(detector.losses(stored), detector.losses(batch), rtol=0.01, atol=0)


def test_a_layer_that_the_backbone_lacks_is_refused():
    with pytest.raises(UserError, match=r"model\.options\.layers"):
        small_detector("rf-detr", 2, "test_vit", layers=[-10, -1])
