"""The parts of FCOS, the R-CNNs and ViDT+, against outside references."""

import itertools

import numpy as np
import pytest
import torch
from detector_cases import make_batch, make_target, small_detector
from pycocotools import mask as coco_mask
from scipy.fft import dctn
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign, box_convert, nms

from aptdet_cli.detectors.box_ops import best_detections, crop_masks, in_crowd, paste_masks
from aptdet_cli.detectors.detr.losses import box_losses, focal_class_loss
from aptdet_cli.detectors.detr.matcher import Matches, hungarian_match
from aptdet_cli.detectors.factory import build_detector
from aptdet_cli.detectors.fcos import CELLS_PER_BOX, assign_cells
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.detectors.padded import Noise, PaddedTargets
from aptdet_cli.detectors.rcnn.matcher import BOXES_AT_ONCE, IGNORED, sample_balanced
from aptdet_cli.detectors.rcnn.ops import NMS_ROUNDS, decode_deltas, encode_deltas, pool_rois, survives_nms
from aptdet_cli.detectors.rcnn.rpn import RegionProposals, proposal_losses
from aptdet_cli.detectors.vidt.masks import MaskCoder
from aptdet_cli.errors import UserError
from aptdet_cli.recipes.schema import Model

OURS = ["fcos", "mask-rcnn", "cascade-mask-rcnn", "vidt"]


def random_boxes(count, side, seed):
    points = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(seed)) * side
    return points.sort(1).values.flatten(1)


def test_crowd_overlap_is_cocos():
    boxes, crowds = random_boxes(200, 100, 0), random_boxes(3, 100, 1)
    as_coco = [box_convert(rows, "xyxy", "xywh").double().numpy() for rows in (boxes, crowds)]
    expected = (coco_mask.iou(*as_coco, [1, 1, 1]) > 0.5).any(1)
    assert 0 < expected.sum() < 200 and in_crowd(boxes, crowds).tolist() == expected.tolist()


def test_a_mask_is_cropped_to_its_box():
    masks = torch.rand(2, 20, 30, generator=torch.Generator().manual_seed(0)) > 0.5
    crop = crop_masks(
        masks[1:], torch.tensor([[0.0, 0, 30, 20]]), box := torch.tensor([[7.0, 3, 15, 11]]), (8, 8)
    )
    assert torch.equal(crop[0], masks[1, 3:11, 7:15])
    [pasted] = paste_masks(crop, box, (20, 30))
    assert torch.equal(pasted[3:11, 7:15], crop[0]) and pasted.sum() == crop.sum()


def test_suppression_is_by_class_unless_across_classes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 99, 99], [60, 60, 70, 70]])
    scores = torch.tensor([[0.9, 0.6], [0.1, 0.8], [1e-6, 2e-6], [1, 1]])  # the last box is in the padding
    by_class, rows = best_detections(boxes, scores, (50, 40), 3, False, 0.5)
    assert (rows.tolist(), by_class.labels.tolist()) == ([0, 1, 2], [0, 1, 1])
    across, rows = best_detections(boxes, scores, (50, 40), 3, True, 0.5)
    assert (rows.tolist(), across.labels.tolist()) == ([0, 2], [0, 1])
    assert across.boxes[1].tolist() == [20, 20, 40, 50]


@torch.no_grad()
def test_fcos_losses_are_torchvisions_but_for_their_divisor():
    detector = small_detector("fcos", 5).eval()
    target = make_target((256, 256), random_boxes(6, 1, 0).tolist(), [0, 1, 2, 3, 4, 0])
    batch = Batch(torch.rand(1, 3, 256, 256), [(256, 256)], [target])
    maps = list(detector.pyramid(detector.backbone, batch.pixels).values())
    cells = detector._predict(detector.pyramid(detector.backbone, batch.pixels))[0]
    body = nn.Identity()
    body.out_channels = detector.options.width
    theirs = FCOS(body, 5, head=detector.head).compute_loss(
        [vars(target)], detector.head(maps), [cells], [level[0, 0].numel() for level in maps]
    )
    positives = assign_cells(cells, target.boxes[None])[0].sum()
    ours = [loss * CELLS_PER_BOX / positives for loss in detector.losses(batch).values()]
    torch.testing.assert_close(ours, list(theirs.values()))


def test_deltas_are_torchvisions():
    truth, boxes, coder = random_boxes(50, 100, 0), random_boxes(50, 100, 1), BoxCoder((10, 10, 5, 5))
    deltas = coder.encode_single(truth, boxes)
    torch.testing.assert_close(encode_deltas(truth, boxes, (10, 5)), deltas)
    torch.testing.assert_close(
        decode_deltas(3 * deltas, boxes, (10, 5)), coder.decode_single(3 * deltas, boxes)
    )


def test_nms_is_torchvisions_even_where_each_box_covers_the_next():
    chain = torch.tensor([0.0, 0, 10, 10]) + torch.arange(3 * NMS_ROUNDS)[:, None] * torch.tensor(
        [3, 0, 3, 0]
    )
    groups = [random_boxes(200, 100, 0), chain]
    kept = survives_nms([boxes[None] for boxes in groups], 0.5)[0].split([200, len(chain)])
    for boxes, ours in zip(groups, kept, strict=True):
        assert ours.nonzero()[:, 0].tolist() == nms(boxes, -torch.arange(len(boxes)).float(), 0.5).tolist()


def test_pooling_is_torchvisions_and_skips_padding():
    maps = {str(level): torch.rand(2, 3, 256 >> level, 256 >> level) for level in range(4)}
    boxes = random_boxes(40, 1024, 0).view(2, 20, 4)
    boxes[0, 15:] = 0
    theirs = MultiScaleRoIAlign(list(maps), 7, 2)(maps, list(boxes), [(1024, 1024)]).unflatten(0, (2, 20))
    pooled, places = pool_rois(maps, boxes, 7, 1024)
    assert len(pooled) == 35 and boxes[places].any(1).all() and torch.equal(pooled, theirs[places])


@torch.no_grad()
def test_the_rpn_is_torchvisions_where_every_anchor_is_sampled(monkeypatch):
    monkeypatch.setattr("aptdet_cli.detectors.rcnn.rpn.SAMPLED_ANCHORS", 10**4)
    torch.manual_seed(0)
    ours, counts = RegionProposals(8, 200, 200, 0.7), {"training": 200}
    theirs = RegionProposalNetwork(
        ours.anchor_generator, ours.head, 0.7, 0.3, 10**4, 0.5, counts, counts, 0.7
    )
    maps = {str(level): 100 * torch.randn(3, 8, 32 >> level, 32 >> level) for level in range(5)}
    sizes, boxes = [(128, 128), (40, 100), (128, 60)], [2 * BOXES_AT_ONCE + 1, 2, 0]
    targets = [
        make_target(s, random_boxes(n, 1, n).tolist(), [0] * n) for s, n in zip(sizes, boxes, strict=True)
    ]
    batch = Batch(torch.zeros(3, 3, 128, 128), sizes, targets)
    proposals, outputs = ours(maps, batch)
    losses = []
    for image, target in enumerate(targets):
        own = {name: level[[image]] for name, level in maps.items()}
        [found], loss = theirs(ImageList(batch.pixels, [sizes[image]]), own, [vars(target)])
        torch.testing.assert_close(proposals[image, : len(found)], found, atol=1e-3, rtol=0)
        assert not proposals[image, len(found) :].any()
        losses.append(list(loss.values()))
    together = proposal_losses(*outputs, PaddedTargets.of(targets), Noise(batch))
    torch.testing.assert_close(torch.tensor(list(together.values())), torch.tensor(losses).mean(0))


@pytest.mark.parametrize(("positive", "background"), [(30, 50), (2, 50), (30, 3), (0, 0)])
def test_a_sample_is_balanced_and_depends_on_its_images_seed_alone(positive, background):
    labels = torch.tensor([7] * positive + [0] * background + [IGNORED] * 5)

    def drawn(rows, seeds):
        batch = Batch(torch.zeros(0), [], [make_target((1, 1), [], [], seed=seed) for seed in seeds])
        places, found = sample_balanced(rows, 16, 0.25, Noise(batch))
        return [set(row.tolist()) for row in map(torch.masked_select, places, found != IGNORED)]

    [alone] = drawn(labels[None], [1])
    other, padded = drawn(nn.functional.pad(labels, (0, 99), value=IGNORED).expand(2, -1), [2, 1])
    assert padded == alone and (other != alone or not alone)
    most = min(positive, 4)
    assert labels[sorted(alone)].tolist() == [7] * most + [0] * min(background, 16 - most)


@torch.no_grad()
@pytest.mark.parametrize("backbone", ["vit_small_patch14_dinov2", "vit_tiny_patch16_224", "convnext_atto"])
def test_pyramid_levels_are_at_powers_of_two(backbone):
    detector = small_detector("mask-rcnn", 2, backbone)
    maps = detector.pyramid(detector.backbone, torch.rand(1, 3, 64, 192))
    assert [level.shape[1:] for level in maps.values()] == [
        (64, 64 // s, 192 // s) for s in (4, 8, 16, 32, 64)
    ]


def test_the_matching_has_the_least_loss_of_all():
    logits = torch.randn(1, 1, 5, 4, generator=torch.Generator().manual_seed(0))
    boxes, scales = random_boxes(5, 50, 1)[None, None], torch.tensor([[80.0, 50, 80, 50]])
    target = make_target((50, 80), random_boxes(3, 1, 2).tolist(), [3, 0, 3])

    def total(matches):
        class_loss = focal_class_loss(logits, boxes, [target], matches)
        return sum(box_losses(boxes, scales, matches).values(), class_loss).item()

    first, rows = torch.zeros(3, dtype=torch.int64), torch.arange(3)
    least = min(
        total(Matches((first, first, torch.tensor(some)), (first, rows), target.boxes, target.labels))
        for some in itertools.permutations(range(5), 3)
    )
    assert total(hungarian_match(logits, boxes, [target], scales)) == pytest.approx(least)


def test_mask_codes_are_scipys_cosine_transform_in_zig_zag_order():
    ys, xs = np.mgrid[:128, :128]
    mask = torch.tensor((ys - 50) ** 2 + 2 * (xs - 70) ** 2 < 2000).float()
    coder, spectrum = MaskCoder(), dctn(mask.numpy(), norm="ortho")
    codes = coder.encode(mask[None])
    first = [spectrum[place] for place in [(0, 0), (0, 1), (1, 0), (2, 0), (1, 1), (0, 2), (0, 3)]]
    np.testing.assert_allclose(codes[0, :7], first, atol=1e-3)
    assert ((coder.decode(codes)[0] > 0.5) == mask).float().mean() > 0.99


@pytest.mark.parametrize(("size", "published_millions"), [("nano", 16), ("tiny", 38)])
def test_vidt_has_the_published_size(size, published_millions):
    with torch.device("meta"):
        detector = build_detector(Model("vidt", f"swin_{size}_patch4_window7_224", "none"), 91)
    uncounted = ("iou_heads", "mask_head", "token_labeller")
    count = sum(
        weight.numel() for key, weight in detector.named_parameters() if not key.startswith(uncounted)
    )
    assert round(count / 1e6) == published_millions


@torch.no_grad()
def test_vidts_tokens_leave_the_swins_maps_as_timm_makes_them():
    detector = small_detector("vidt", 2).eval()
    pixels = torch.rand(2, 3, 64, 128)
    maps, tokens = detector.body(detector.backbone, pixels, torch.ones(2, 2))
    torch.testing.assert_close(maps[:2], detector.backbone(pixels, [1, 2]))
    assert not torch.allclose(tokens[0], tokens[1])  # they have seen their images


@torch.no_grad()
@pytest.mark.parametrize("name", OURS)
def test_half_precision_keeps_boxes_whole_and_an_overflow_reaches_the_loop(name):
    detector = small_detector(name, 3).eval()
    batch = make_batch(detector, masks=True)
    exact = sum(detector.losses(batch).values()).item()
    with torch.autocast("cpu", torch.bfloat16):
        assert sum(detector.losses(batch).values()).item() == pytest.approx(exact, rel=0.1)
        assert detector.detect(batch, 3, False)[0].boxes.dtype == torch.float32
    batch.pixels[:] = torch.nan
    assert not sum(detector.losses(batch).values()).isfinite()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fcos", {"width": 100}, "multiple of 32"),
        ("mask-rcnn", {"regions": 0}, "regions cannot be 0"),
        ("vidt", {"dropout": 1.5}, "dropout cannot be 1.5; it should be less than 1"),
        ("vidt", {"backbone": "resnet10t"}, "needs a Swin"),
        ("mask-rcnn", {"backbone": "levit_128s"}, "levit_128s"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, settings, message):
    with pytest.raises(UserError, match=message):
        small_detector(name, 2, **settings)
