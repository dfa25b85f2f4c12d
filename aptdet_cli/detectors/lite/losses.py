"""The losses of `lite`, each on the whole padded batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from aptdet_cli.detectors.box_ops import crop_masks, giou_loss, in_any, paired_iou, take_rows
from aptdet_cli.detectors.dense.losses import dense_losses
from aptdet_cli.detectors.dense.matcher import match_points
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.detectors.lite.mask_head import MASK_SIDE
from aptdet_cli.detectors.lite.ops import draw_rows
from aptdet_cli.detectors.padded import Noise, PaddedTargets

if TYPE_CHECKING:
    from aptdet_cli.detectors.lite.model import Features, Lite

LOSS_WEIGHTS = {
    **{"objectness": 2.0, "box": 2.0},  # the dense head
    **{"corrected box": 2.0, "class": 0.25, "iou": 1.0},  # the RoI head
    **{"edges": 0.25, "edge iou": 1.0, "mask": 1.0},
}
# Boxes an image that each head learns from: around labels, and among the dense head's own best.
ROI_POSITIVES, ROI_PROPOSALS = 32, 32
EDGE_POSITIVES, EDGE_PROPOSALS = 16, 8
MASK_POSITIVES = 4
# How far boxes are shaken, in box sizes. First boxes fit the training images too well to teach corrections.
ROI_JITTER, IOU_JITTER, EDGE_JITTER, MASK_JITTER = 0.1, 0.3, 0.35, 0.05
ROI_IOUS, EDGE_IOUS = (0.3, 0.9), (0.4, 0.95)  # the IoUs that each head should score 0 and 1


def lite_losses(model: "Lite", features: "Features", batch: Batch, noise: Noise) -> dict[str, Tensor]:
    targets, points = PaddedTargets.of(batch.targets), features.points
    targets.boxes[..., 2:] += (targets.weights == 0)[..., None]  # padding is one pixel, at the origin
    matches = match_points(points, targets)
    sums = dense_losses(points, matches, targets.crowds)

    rows = draw_rows(matches.shares, ROI_POSITIVES, noise(1))
    starts = noise.jitter(take_rows(points.boxes.detach(), matches.points.gather(1, rows)), ROI_JITTER)
    boxes, class_logits, _ = model.roi_head(features, starts)
    labels, share = matches.labels.gather(1, rows), matches.shares.sum(dim=1) / ROI_POSITIVES
    sums["corrected box"] = (giou_loss(boxes, take_rows(matches.boxes, rows)).sum(dim=1) * share).sum()
    sums["class"] = (cross_entropy(class_logits.mT, labels, reduction="none").sum(dim=1) * share).sum()

    losses = {name: total / batch.box_count for name, total in sums.items()}
    proposals = features.proposals(5 * ROI_PROPOSALS, ROI_PROPOSALS)[0].detach()
    if model.options.predict_iou:
        rois = torch.cat([proposals, noise.jitter(starts, IOU_JITTER), starts[:, ::2]], dim=1)
        losses["iou"] = _iou_loss(model.roi_head(features, rois)[2], rois, targets, ROI_IOUS, targets.weights)
    if model.edges:
        losses |= _edge_losses(model, features, targets, proposals[:, :EDGE_PROPOSALS], noise)
    if model.masks:
        losses["mask"] = _mask_loss(model, features, batch, targets, noise)
    return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}


def _iou_loss(
    logits: Tensor, boxes: Tensor, targets: PaddedTargets, span: tuple[float, float], weights: Tensor
) -> Tensor:
    """As in IoU-Net: each box learns its overlap with the closest label, times that label's weight."""
    ious, closest = paired_iou(boxes[:, :, None], targets.boxes[:, None]).max(dim=2)
    quality = ((ious - span[0]) / (span[1] - span[0])).clamp(0, 1) * weights.gather(1, closest)
    counted = (quality > 0) | ~in_any((boxes[..., :2] + boxes[..., 2:]) / 2, targets.crowds)
    return (binary_cross_entropy_with_logits(logits, quality, reduction="none") * counted).mean()


def _edge_losses(
    model: "Lite", features: "Features", targets: PaddedTargets, proposals: Tensor, noise: Noise
) -> dict[str, Tensor]:
    """The head learns to bring shaken labels back.

    Weights only choose among an image's labels: a region has an outline, be it an object or not.
    """
    assert model.edges
    truth = take_rows(targets.boxes, draw_rows(targets.weights, EDGE_POSITIVES, noise(1)))
    starts = noise.jitter(truth, EDGE_JITTER * noise(EDGE_POSITIVES, 1))
    edges = model.edges(features.scene, features.details, torch.cat([starts, proposals], dim=1))
    errors = edges.negative_log_likelihood(torch.cat([truth, proposals], dim=1))[:, :EDGE_POSITIVES]
    losses = {"edges": (errors * targets.weights.any(dim=1, keepdim=True)).mean()}
    if edges.iou_logits is not None:
        real = (targets.weights > 0).float()
        losses["edge iou"] = _iou_loss(edges.iou_logits, edges.boxes().detach(), targets, EDGE_IOUS, real)
    return losses


def _mask_loss(
    model: "Lite", features: "Features", batch: Batch, targets: PaddedTargets, noise: Noise
) -> Tensor:
    assert model.masks
    if batch.targets[0].masks is None:
        return targets.weights.new_zeros(())
    masks, weights = targets.masks, targets.weights * targets.have_masks()
    rows = draw_rows(weights, MASK_POSITIVES, noise(1))
    truth = take_rows(targets.boxes, rows)
    boxes = noise.jitter(truth, MASK_JITTER)
    drawn = take_rows(masks.flatten(2), rows).view(-1, *masks.shape[2:])
    wanted = crop_masks(drawn, truth.flatten(0, 1), boxes.flatten(0, 1), (MASK_SIDE, MASK_SIDE))
    logits = model.masks(features.scene, boxes)
    errors = binary_cross_entropy_with_logits(logits, wanted.view_as(logits).float(), reduction="none")
    return (errors.mean(dim=(1, 2, 3)) * weights.any(dim=1)).mean()
