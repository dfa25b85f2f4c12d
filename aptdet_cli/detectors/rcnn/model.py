"""Mask R-CNN (He et al., 2017), from torchvision's parts. It is a cascade of one box stage."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image, remove_small_boxes
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import best_detections
from aptdet_cli.detectors.fpn import Pyramid
from aptdet_cli.detectors.interface import Batch, Detections, Detector, Target
from aptdet_cli.detectors.options import RcnnOptions
from aptdet_cli.detectors.rcnn.roi_heads import BoxStage, MaskBranch, MatchedRois, match_rois
from aptdet_cli.detectors.rcnn.rpn import RegionProposals, sample_balanced

NMS_IOU = 0.5
POSITIVE_SHARE = 0.25


class MaskRcnn(Detector):
    learns_masks = True
    # For each box stage: the IoU from which a region is positive, and the weights of its box deltas.
    STAGES: ClassVar[dict[float, tuple[float, ...]]] = {0.5: (10, 10, 5, 5)}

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
        proposals, losses = self.rpn(maps, batch)
        sampled = [self._sample_rois(*image) for image in zip(proposals, batch.targets, strict=True)]
        boxes = [regions.boxes for regions in sampled]
        stage_losses = []
        for stage, min_iou in zip(self.stages, self.STAGES, strict=True):
            outputs = stage(maps, boxes, batch, gradient_share=1 / len(self.stages))
            for index, ((logits, deltas), target) in enumerate(zip(outputs, batch.targets, strict=True)):
                regions = match_rois(boxes[index], target, min_iou)
                stage_losses.append(stage.image_losses(logits, deltas, regions, target))
                refined = _refine(stage, deltas, boxes[index], batch.sizes[index])
                boxes[index] = refined[remove_small_boxes(refined, 0.01)]
        class_loss, box_loss = torch.stack(stage_losses).sum(0) / len(batch.targets)
        return losses | {"class": class_loss, "box": box_loss, "mask": self.masks.loss(maps, sampled, batch)}

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        maps = self.pyramid(self.backbone, batch.pixels)
        boxes, _ = self.rpn(maps, replace(batch, targets=[]))
        scores = [image_boxes.new_zeros(()) for image_boxes in boxes]
        for stage in self.stages:
            for index, (logits, deltas) in enumerate(stage(maps, boxes, batch)):
                scores[index] = scores[index] + logits.softmax(1)[:, 1:] / len(self.stages)
                boxes[index] = _refine(stage, deltas, boxes[index], batch.sizes[index])
        images = zip(boxes, scores, batch.sizes, strict=True)
        found = [best_detections(*image, limit, across_classes, NMS_IOU)[0] for image in images]
        return self.masks.add_masks(maps, found, batch)

    def _sample_rois(self, proposals: Tensor, target: Target) -> MatchedRois:
        # The true boxes join the proposals, so that there are positive regions from the first step.
        regions = match_rois(torch.cat([proposals, target.boxes]), target, min(self.STAGES))
        return regions.take(
            sample_balanced(regions.labels, self.options.regions, POSITIVE_SHARE, target.seed)
        )


def _refine(stage: BoxStage, deltas: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    return clip_boxes_to_image(stage.box_coder.decode_single(deltas.detach(), boxes), size)
