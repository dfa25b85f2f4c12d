"""The second half of an R-CNN: heads that turn pooled regions into classes, boxes and masks.

The modules and their names are torchvision's. Boxes and masks are predicted once for all classes:
with 2048 classes, a mask for each would take 820 MB an image.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

from aptdet_cli.detectors.box_ops import clip_or_drop, crop_masks, image_scales, pad_rows, take_rows
from aptdet_cli.detectors.interface import Batch, Detections
from aptdet_cli.detectors.padded import PaddedTargets, mean_of_images
from aptdet_cli.detectors.rcnn.matcher import BACKGROUND, IGNORED, MatchedRois
from aptdet_cli.detectors.rcnn.ops import decode_deltas, encode_deltas, pool_rois


class BoxStage(nn.Module):
    def __init__(self, width: int, hidden: int, num_classes: int, delta_weights: tuple[float, float]) -> None:
        super().__init__()
        self.delta_weights = delta_weights
        self.box_head = TwoMLPHead(width * 7 * 7, hidden)
        self.box_predictor = FastRCNNPredictor(hidden, num_classes + 1)
        self.box_predictor.bbox_pred = nn.Linear(hidden, 4)
        for layer, spread in ((self.box_predictor.cls_score, 0.01), (self.box_predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)
        # The background starts as likely as all classes together, however many they are.
        nn.init.constant_(self.box_predictor.cls_score.bias[:1], math.log(num_classes))

    def forward(
        self, maps: dict[str, Tensor], boxes: Tensor, batch: Batch, gradient_share: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [B, n, 1 + classes], deltas [B, n, 4], and the boxes that those make of [B, n, 4] boxes."""
        pooled, places = pool_rois(maps, boxes, 7, batch.pixels.shape[2])
        if pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient * gradient_share)
        logits, deltas = (_lay_out(one, places, boxes) for one in self.box_predictor(self.box_head(pooled)))
        refined = decode_deltas(deltas.detach(), boxes, self.delta_weights)
        return logits, deltas, clip_or_drop(refined, image_scales(batch), 0.01)

    def losses(self, logits: Tensor, deltas: Tensor, rois: MatchedRois, targets: PaddedTargets) -> Tensor:
        """[2] the class loss and the box loss."""
        wanted = encode_deltas(take_rows(targets.boxes, rois.rows), rois.boxes, self.delta_weights)
        errors = (deltas - wanted).where(rois.labels[..., None] > BACKGROUND, 0).abs().sum(2)
        surprise = F.cross_entropy(
            logits.flatten(0, 1), rois.labels.flatten(), ignore_index=IGNORED, reduction="none"
        )
        counted = rois.labels != IGNORED
        return torch.stack([mean_of_images(one, counted) for one in (surprise.view_as(errors), errors)])


class MaskBranch(nn.Module):
    def __init__(self, width: int, convs: int) -> None:
        super().__init__()
        self.mask_head = MaskRCNNHeads(width, [width] * convs, dilation=1)
        self.mask_predictor = MaskRCNNPredictor(width, width, num_classes=1)
        # torchvision scales this layer's start by its outputs, which is far too large for one output.
        nn.init.normal_(self.mask_predictor.mask_fcn_logits.weight, std=0.01)

    def forward(
        self, maps: dict[str, Tensor], boxes: Tensor, batch: Batch
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """[m, 28, 28] logits, as `pool_rois` orders and places them."""
        pooled, places = pool_rois(maps, boxes, 14, batch.pixels.shape[2])
        return self.mask_predictor(self.mask_head(pooled))[:, 0].float(), places

    def add_masks(self, maps: dict[str, Tensor], found: list[Detections], batch: Batch) -> list[Detections]:
        boxes = pad_rows([image.boxes for image in found])
        logits, places = self(maps, boxes, batch)
        masks = _lay_out(logits.sigmoid(), places, boxes)
        return [
            replace(image, masks=own[: len(image.boxes)]) for image, own in zip(found, masks, strict=True)
        ]

    def loss(
        self, maps: dict[str, Tensor], rois: MatchedRois, targets: PaddedTargets, batch: Batch
    ) -> Tensor:
        """A mean over images, to which those without masks add 0."""
        counted = (rois.labels > BACKGROUND) & targets.have_masks().gather(1, rois.rows)
        logits, places = self(maps, rois.boxes.where(counted[..., None], 0), batch)
        rows = places[0], rois.rows[places]
        wanted = crop_masks(targets.masks[rows], targets.boxes[rows], rois.boxes[places], logits.shape[1:])
        errors = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="none").mean((1, 2))
        return mean_of_images(_lay_out(errors, places, rois.boxes), counted)


def _lay_out(values: Tensor, places: tuple[Tensor, ...], boxes: Tensor) -> Tensor:
    """[m, ...] of pooled regions -> [B, n, ...] as their boxes lie, with zeros for padding."""
    return boxes.new_zeros(*boxes.shape[:2], *values.shape[1:]).index_put(places, values.float())
