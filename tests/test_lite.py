"""The default detector's box operations and edge head."""

import pytest
import torch
from detector_cases import make_batch, small_detector
from torch.nn.functional import avg_pool2d
from torchvision.ops import box_iou, generalized_box_iou_loss, nms

from aptdet_cli.detectors.box_ops import giou_loss, paired_iou, shift
from aptdet_cli.detectors.dense.nms import SAME_GUESS, cluster_nms, matrix_nms
from aptdet_cli.detectors.lite.edge_features import Scene, contrast_of, cues_around
from aptdet_cli.detectors.lite.edge_head import GRID, REACH, EdgeHead
from aptdet_cli.detectors.lite.ops import draw_rows
from aptdet_cli.training.muon import orthogonalise

SIDE = 96


def random_boxes(count):
    corners = 8 + 30 * torch.rand(count, 2)
    return torch.cat([corners, corners + 20 + 30 * torch.rand(count, 2)], dim=1).round()


def painted(boxes):
    """For each box, an image of a rectangle on a ground. Both have a random colour and random features."""
    figure = torch.zeros(len(boxes), 1, SIDE, SIDE)
    for plane, (x1, y1, x2, y2) in zip(figure, boxes.int().tolist(), strict=True):
        plane[:, y1:y2, x1:x2] = 1
    pixels = torch.lerp(*torch.rand(2, len(boxes), 3, 1, 1), figure)
    maps = torch.lerp(*torch.randn(2, len(boxes), 32, 1, 1), avg_pool2d(figure, 8))
    return Scene.of(maps + 0.1 * torch.randn_like(maps), pixels)


@pytest.mark.parametrize("seed", range(5))
def test_cluster_nms_starts_with_what_torchvisions_nms_keeps(seed):
    torch.manual_seed(seed)
    boxes = random_boxes(30)
    kept = nms(boxes, -torch.arange(30.0), SAME_GUESS).tolist()
    [rows] = cluster_nms(boxes[None], 100).tolist()
    assert len(kept) < 30
    assert rows == kept + sorted(set(range(30)) - set(kept))


def test_a_box_overlaps_only_better_ones_of_its_group():
    boxes = torch.tensor([[0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 10, 5], [20, 0, 30, 10]]).float()
    scores = torch.tensor([[0.9, 0.0], [0.8, 0.0], [0.7, 0.0], [0.0, 0.6]])

    def kept(across_classes):
        rows, _, best = matrix_nms(boxes, scores, 4, across_classes, 0.9, lambda s, iou: s * (1 - iou))
        return dict(zip(rows.tolist(), best.tolist(), strict=True))

    assert kept(False) == pytest.approx({0: 0.9, 1: 0.8, 3: 0.6, 2: 0.35})
    assert kept(True) == pytest.approx({0: 0.9, 1: 0.8, 2: 0.35})


def test_the_giou_loss_is_torchvisions():
    torch.manual_seed(0)
    first, second = random_boxes(50), random_boxes(50) + 30 * torch.rand(50, 1)
    torch.testing.assert_close(giou_loss(first, second), generalized_box_iou_loss(first, second))


@pytest.mark.parametrize("shape", [(16, 144), (96, 40)])
def test_muons_update_points_where_the_exact_orthogonal_one_does(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.linspace(0.2, 3, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    update = orthogonalise(matrix).float()
    assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), dim=0) > 0.97
    assert 0.6 < torch.linalg.svdvals(update).min() < torch.linalg.svdvals(update).max() < 1.25


@pytest.mark.parametrize("seed", range(5))
def test_rows_are_drawn_as_often_as_their_weights_ask(seed):
    torch.manual_seed(seed)
    weights = torch.rand(12) * (torch.arange(12) % 3 > 0)
    counts = torch.bincount(draw_rows(weights[None], 40, torch.rand(1, 1))[0], minlength=12)
    assert (counts - 40 * weights / weights.sum()).abs().max() < 1
    assert counts[::3].sum() == 0


def test_a_box_on_an_object_has_more_contrast_than_one_beside_it():
    torch.manual_seed(0)
    boxes = torch.tensor([[8.0, 8, 40, 40], [56, 56, 88, 88]])
    [[on, beside]] = contrast_of(
        cues_around(painted(boxes[:1]), boxes[None], torch.linspace(-REACH, REACH, GRID))
    )
    assert on > 1 and abs(beside) < 0.2


def test_the_edge_head_learns_to_fit_objects_that_it_has_never_seen():
    torch.manual_seed(0)
    head = EdgeHead(8, 0, predict_iou=False)
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    for _ in range(120):
        boxes = random_boxes(2)
        truth = boxes[:, None].expand(-1, 16, -1)
        starts = shift(truth, 0.35 * (2 * torch.rand(2, 16, 4) - 1) * torch.rand(2, 16, 1))
        optimizer.zero_grad()
        head(painted(boxes), None, starts).negative_log_likelihood(truth).mean().backward()
        optimizer.step()

    truth = random_boxes(32)
    scene, starts = painted(truth), shift(truth, 0.4 * torch.rand(32, 4) - 0.2)
    fitted = head(scene, None, head(scene, None, starts[:, None]).boxes()).boxes()
    torch.testing.assert_close(paired_iou(starts, truth), box_iou(starts, truth).diag())
    assert paired_iou(starts, truth).mean() < 0.72
    assert paired_iou(fitted[:, 0], truth).mean() > 0.85


@torch.no_grad()
def test_labels_of_less_weight_teach_less():
    detector = small_detector("lite", 3, "test_vit").eval()
    batch = make_batch(detector)
    whole = detector.losses(batch)
    for target in batch.targets:
        target.weights = torch.full((len(target.boxes),), 0.5)
    halved = detector.losses(batch)
    for name in ("box", "corrected box", "class"):
        assert halved[name] == pytest.approx(whole[name] / 2)
    assert halved["objectness"] < whole["objectness"] / 2
