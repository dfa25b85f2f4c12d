"""Which anchors and regions learn which box. A box of zeros is padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aptdet_cli.detectors.box_ops import in_crowd, paired_iou, take_rows
from aptdet_cli.detectors.padded import Noise, PaddedTargets

BACKGROUND, IGNORED = 0, -1
POSITIVE_IOU, NEGATIVE_IOU = 0.7, 0.3  # of anchors
BOXES_AT_ONCE = 16  # an image of 1333 x 800 has 270,000 anchors, so each box's IoUs take a megabyte


@dataclass
class MatchedRois:
    boxes: Tensor  # [B, n, 4]
    labels: Tensor  # [B, n] the target's label plus 1, or BACKGROUND, or IGNORED
    rows: Tensor  # [B, n] the target's row; it means something only where the label is positive

    def sample(self, count: int, positive_share: float, noise: Noise) -> "MatchedRois":
        chosen, labels = sample_balanced(self.labels, count, positive_share, noise)
        boxes = take_rows(self.boxes, chosen).where(labels[..., None] != IGNORED, 0)
        return MatchedRois(boxes, labels, self.rows.gather(1, chosen))


def match_rois(boxes: Tensor, targets: PaddedTargets, min_iou: float) -> MatchedRois:
    ious, rows = paired_iou(boxes[:, :, None], targets.boxes[:, None]).max(2)
    others = torch.where(in_crowd(boxes, targets.crowds) | ~boxes.any(2), IGNORED, BACKGROUND)
    return MatchedRois(boxes, torch.where(ious >= min_iou, targets.labels.gather(1, rows) + 1, others), rows)


def label_anchors(anchors: Tensor, targets: PaddedTargets) -> Tensor:
    """[B, A] 1, BACKGROUND or IGNORED for [A, 4] anchors. A box's best anchors are positive, however poor."""
    highest = anchors.new_zeros(len(targets.boxes), len(anchors))
    best, crowded = torch.zeros_like(highest, dtype=torch.bool), torch.zeros_like(highest, dtype=torch.bool)
    for boxes in targets.boxes.split(BOXES_AT_ONCE, 1):
        ious = paired_iou(boxes[:, :, None], anchors)
        highest = highest.maximum(ious.amax(1))
        best |= ((ious == ious.amax(2, keepdim=True)) & boxes.any(2, keepdim=True)).any(1)
    for crowds in targets.crowds.split(BOXES_AT_ONCE, 1):
        crowded |= in_crowd(anchors, crowds)
    others = torch.where(crowded | (highest >= NEGATIVE_IOU), IGNORED, BACKGROUND)
    return torch.where(best | (highest >= POSITIVE_IOU), 1, others)


def sample_balanced(labels: Tensor, count: int, positive_share: float, noise: Noise) -> tuple[Tensor, Tensor]:
    """[B, count] places in [B, n] labels, and their labels: positive up to a share, then BACKGROUND.

    Where those run out, the label is IGNORED.
    """
    places = labels.shape[1]
    keys, positive = noise(places), labels > BACKGROUND
    first = keys.where(positive, -1).topk(min(int(count * positive_share), places)).indices
    positive &= torch.zeros_like(positive).scatter(1, first, True)
    keys, chosen = (keys + positive).where(positive | (labels == BACKGROUND), -1).topk(min(count, places))
    return chosen, labels.gather(1, chosen).where(keys >= 0, IGNORED)
