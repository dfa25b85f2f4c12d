"""What detectors/interface.py promises, for every detector that has a quick recipe."""

from dataclasses import replace

import pytest
import torch
from detector_cases import make_batch, make_target, small_detector

from aptdet_cli.detectors import DETECTORS
from aptdet_cli.detectors.factory import is_within

CLASSES = 2048


def build(name, num_classes):
    if name == "fcos with masks":
        return small_detector("fcos", num_classes, mask_convs=1)
    return small_detector(name, num_classes)


@pytest.fixture(scope="module", params=[*DETECTORS, "fcos with masks"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def detector(name):
    return build(name, CLASSES)


def finite_total(losses):
    assert all(loss.shape == () and loss.isfinite() for loss in losses.values()), losses
    return sum(losses.values())


def test_every_weight_outside_the_backbone_learns(detector):
    detector.train().zero_grad()
    finite_total(detector.losses(make_batch(detector, masks=detector.learns_masks))).backward()
    weights = {key: weight for key, weight in detector.named_parameters() if weight.requires_grad}
    in_backbone = {id(weight) for weight in detector.backbone.parameters()}
    idle = [key for key, weight in weights.items() if weight.grad is None and id(weight) not in in_backbone]
    assert idle == []
    assert next(detector.backbone.parameters()).grad is not None
    assert all(weight.grad.isfinite().all() for weight in weights.values() if weight.grad is not None)


@torch.no_grad()
def test_losses_are_finite_and_alike_in_name_whatever_the_labels_lack(detector):
    detector.train()
    partly = make_batch(detector, masks=True)
    partly.targets[0].masks[0] = False
    partly.targets[1] = make_target(partly.sizes[1], [], [], masks=True, crowds=[[0, 0, 1, 1]])
    results = [
        detector.losses(batch) for batch in (partly, make_batch(detector), make_batch(detector, boxes=False))
    ]
    assert all(0 < finite_total(losses) < 500 for losses in results)  # thousands, without a class prior
    assert list(results[0]) == list(results[1]) == list(results[2])  # ranks add them up by position


@torch.no_grad()
def test_an_empty_mask_is_a_missing_one(detector):
    detector.eval()
    emptied = make_batch(detector, masks=True)
    for target in emptied.targets:
        target.masks[:] = False
    torch.testing.assert_close(detector.losses(emptied), detector.losses(make_batch(detector)))


@torch.no_grad()
def test_a_crowd_is_not_background(detector):
    detector.eval()
    empty = make_batch(detector, boxes=False)
    crowded = [make_target(size, [], [], crowds=[[-9, -9, 9, 9]]) for size in empty.sizes]
    assert finite_total(detector.losses(empty)) > 0
    assert finite_total(detector.losses(replace(empty, targets=crowded))) == pytest.approx(0, abs=1e-6)


@torch.no_grad()
def test_splitting_a_batch_keeps_its_loss(detector):
    detector.eval()  # batch statistics and dropout do depend on the split
    whole = make_batch(detector, masks=detector.learns_masks)
    halves = [
        replace(whole, pixels=whole.pixels[[i]], sizes=[whole.sizes[i]], targets=[target], box_count=1.5)
        for i, target in enumerate(whole.targets)
    ]
    first, second = (detector.losses(half) for half in halves)
    mean = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(mean, detector.losses(whole), rtol=1e-3, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("across_classes", [False, True])
def test_detections_are_ranked_limited_and_have_no_score_floor(detector, across_classes):
    batch = replace(make_batch(detector), targets=[])
    results = detector.eval().detect(batch, 3, across_classes)
    assert len(results) == 2
    for found in results:
        assert (found.boxes.shape, found.scores.shape, found.labels.shape) == ((3, 4), (3,), (3,))
        assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()
        assert (found.scores.diff() <= 0).all() and 0 < found.scores.min() <= found.scores.max() <= 1
        assert found.labels.dtype == torch.int64 and 0 <= found.labels.min() <= found.labels.max() < CLASSES
        assert not across_classes or len(found.boxes.unique(dim=0)) == 3
        assert (found.masks is not None) == detector.learns_masks
        if found.masks is not None:
            assert found.masks.shape == (3, found.masks.shape[2], found.masks.shape[2])
            assert 0 <= found.masks.min() <= found.masks.max() <= 1


def test_class_layers_are_exactly_those_that_follow_the_class_list(name, detector):
    ours, others = detector.state_dict(), build(name, 1).state_dict()
    resized = {key for key in ours if ours[key].shape != others[key].shape}
    assert resized and resized == {key for key in ours if is_within(key, detector.class_layers())}
