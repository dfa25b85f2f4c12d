"""The second half of an R-CNN: heads that turn pooled regions into classes, boxes and masks.

The modules and their names are torchvision's. Boxes and masks are predicted once for all classes:
with 2048 classes, a mask for each would take 820 MB an image.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, box_iou

from aptdet_cli.detectors.box_ops import has_mask, in_crowd, target_masks
from aptdet_cli.detectors.interface import Batch, Detections, Target

POOLED_LEVELS = ["0", "1", "2", "3"]
BACKGROUND, IGNORED = 0, -1


@dataclass
class MatchedRois:
    """One image's regions, matched to its target."""

    boxes: Tensor  # [n, 4]
    labels: Tensor  # [n] the target's label plus 1, or BACKGROUND, or IGNORED
    rows: Tensor  # [n] the target's row; it means something only where the label is positive

    def take(self, chosen: Tensor) -> "MatchedRois":
        return MatchedRois(self.boxes[chosen], self.labels[chosen], self.rows[chosen])


def match_rois(boxes: Tensor, target: Target, min_iou: float) -> MatchedRois:
    labels = torch.where(in_crowd(boxes, target.crowds), IGNORED, BACKGROUND)
    if len(target.boxes) == 0:
        return MatchedRois(boxes, labels, torch.zeros_like(labels))
    ious, rows = box_iou(boxes, target.boxes).max(1)
    return MatchedRois(boxes, torch.where(ious >= min_iou, target.labels[rows] + 1, labels), rows)


def _pool(pooler: MultiScaleRoIAlign, maps: dict[str, Tensor], boxes: list[Tensor], batch: Batch) -> Tensor:
    # The pooler works out the strides once, from the sizes that it is given, so those must include padding.
    return pooler(maps, boxes, [batch.pixels.shape[-2:]])


class BoxStage(nn.Module):
    def __init__(self, width: int, hidden: int, num_classes: int, delta_weights: tuple[float, ...]) -> None:
        super().__init__()
        self.box_coder = BoxCoder(delta_weights)
        self.box_roi_pool = MultiScaleRoIAlign(POOLED_LEVELS, output_size=7, sampling_ratio=2)
        self.box_head = TwoMLPHead(width * 7 * 7, hidden)
        self.box_predictor = FastRCNNPredictor(hidden, num_classes + 1)
        self.box_predictor.bbox_pred = nn.Linear(hidden, 4)
        for layer, spread in ((self.box_predictor.cls_score, 0.01), (self.box_predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)
        # The background starts as likely as all classes together, however many they are.
        nn.init.constant_(self.box_predictor.cls_score.bias[:1], math.log(num_classes))

    def forward(
        self, maps: dict[str, Tensor], boxes: list[Tensor], batch: Batch, gradient_share: float = 1.0
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's logits [n, 1 + classes] and box deltas [n, 4]."""
        pooled = _pool(self.box_roi_pool, maps, boxes, batch)
        if pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient * gradient_share)
        logits, deltas = self.box_predictor(self.box_head(pooled))
        counts = [len(image_boxes) for image_boxes in boxes]
        return list(zip(logits.float().split(counts), deltas.float().split(counts), strict=True))

    def image_losses(self, logits: Tensor, deltas: Tensor, regions: MatchedRois, target: Target) -> Tensor:
        """[2] the class loss and the box loss, as means over the regions that count."""
        positive = regions.labels > BACKGROUND
        wanted = self.box_coder.encode_single(target.boxes[regions.rows[positive]], regions.boxes[positive])
        class_loss = F.cross_entropy(logits, regions.labels, ignore_index=IGNORED, reduction="sum")
        box_loss = F.l1_loss(deltas[positive], wanted, reduction="sum")
        return torch.stack([class_loss, box_loss]) / (regions.labels != IGNORED).sum().clamp(min=1)


class MaskBranch(nn.Module):
    def __init__(self, width: int, convs: int) -> None:
        super().__init__()
        self.mask_roi_pool = MultiScaleRoIAlign(POOLED_LEVELS, output_size=14, sampling_ratio=2)
        self.mask_head = MaskRCNNHeads(width, [width] * convs, dilation=1)
        self.mask_predictor = MaskRCNNPredictor(width, width, num_classes=1)
        # torchvision scales this layer's start by its outputs, which is far too large for one output.
        nn.init.normal_(self.mask_predictor.mask_fcn_logits.weight, std=0.01)

    def forward(self, maps: dict[str, Tensor], boxes: list[Tensor], batch: Batch) -> list[Tensor]:
        """Each image's [n, 28, 28] logits."""
        logits = self.mask_predictor(self.mask_head(_pool(self.mask_roi_pool, maps, boxes, batch)))
        return list(logits[:, 0].float().split([len(image_boxes) for image_boxes in boxes]))

    def add_masks(self, maps: dict[str, Tensor], found: list[Detections], batch: Batch) -> list[Detections]:
        masks = self(maps, [image.boxes for image in found], batch)
        return [replace(image, masks=logits.sigmoid()) for image, logits in zip(found, masks, strict=True)]

    def loss(self, maps: dict[str, Tensor], sampled: list[MatchedRois], batch: Batch) -> Tensor:
        """A mean over images, to which those without masks add 0."""
        masked = []
        for regions, target in zip(sampled, batch.targets, strict=True):
            positive = regions.take(regions.labels > BACKGROUND)
            masked.append(positive.take(has_mask(target.masks, positive.rows)))
        outputs = self(maps, [regions.boxes for regions in masked], batch)
        losses = []
        for logits, regions, target in zip(outputs, masked, batch.targets, strict=True):
            wanted = target_masks(target, regions.rows, regions.boxes, logits.shape[-1])
            total = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
            losses.append(total / max(1, logits.numel()))
        return torch.stack(losses).mean()
