"""Mask R-CNN (He et al., 2017), from torchvision's parts. It is a cascade of one box stage."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import best_detections
from aptdet_cli.detectors.fpn import Pyramid
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.options import RcnnOptions
from aptdet_cli.detectors.padded import Noise, PaddedTargets
from aptdet_cli.detectors.rcnn.matcher import match_rois
from aptdet_cli.detectors.rcnn.roi_heads import BoxStage, MaskBranch
from aptdet_cli.detectors.rcnn.rpn import RegionProposals, proposal_losses

NMS_IOU = 0.5
POSITIVE_SHARE = 0.25


class MaskRcnn(Detector):
    learns_masks = True
    # For each box stage: the IoU from which a region is positive, and the weights of `encode_deltas`.
    STAGES: ClassVar[dict[float, tuple[float, float]]] = {0.5: (10, 5)}

    def __init__(self, backbone: Backbone, num_classes: int, options: RcnnOptions) -> None:
        super().__init__(backbone, num_classes, options)
        width = options.width
        self.pyramid = Pyramid(backbone, [4, 8, 16, 32], width, LastLevelMaxPool())
        self.rpn = RegionProposals(width, options.proposals, options.test_proposals, options.proposal_nms)
        self.stages: Any = nn.ModuleList(
            BoxStage(width, options.hidden, num_classes, weights) for weights in self.STAGES.values()
        )
        self.masks = MaskBranch(width, options.mask_convs)

    def class_layers(self) -> list[str]:
        return [f"stages.{index}.box_predictor.cls_score" for index in range(len(self.stages))]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        maps = self.pyramid(self.backbone, batch.pixels)
        targets, noise = PaddedTargets.of(batch.targets), Noise(batch)
        proposals, (anchors, objectness, offsets) = self.rpn(maps, batch)
        losses = proposal_losses(anchors, objectness, offsets, targets, noise)
        # The true boxes join the proposals, so that there are positive regions from the first step.
        rois = match_rois(torch.cat([proposals, targets.boxes], 1), targets, min(self.STAGES))
        rois = rois.sample(self.options.regions, POSITIVE_SHARE, noise)
        boxes, stage_losses = rois.boxes, []
        for stage, min_iou in zip(self.stages, self.STAGES, strict=True):
            matched = match_rois(boxes, targets, min_iou)
            logits, deltas, boxes = stage(maps, boxes, batch, gradient_share=1 / len(self.stages))
            stage_losses.append(stage.losses(logits, deltas, matched, targets))
        class_loss, box_loss = torch.stack(stage_losses).sum(0)
        return losses | {
            "class": class_loss,
            "box": box_loss,
            "mask": self.masks.loss(maps, rois, targets, batch),
        }

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        maps = self.pyramid(self.backbone, batch.pixels)
        boxes, _ = self.rpn(maps, batch)
        scores = boxes.new_zeros(())
        for stage in self.stages:
            logits, _, boxes = stage(maps, boxes, batch)
            scores = scores + logits.softmax(2)[..., 1:] / len(self.stages)
        images = zip(boxes, scores, batch.sizes, strict=True)
        found = [best_detections(*image, limit, across_classes, NMS_IOU)[0] for image in images]
        return self.masks.add_masks(maps, found, batch)
