"""FCOS (Tian et al., 2019): torchvision's pyramid and head, which predict a box at every map cell.

torchvision's own model resizes, has a score floor, knows no crowds and divides its losses by a count
from one batch, so the steps around the head are here. Masks are optional: Mask R-CNN's head reads the
pyramid within each box, as in CenterMask.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import box_area, sigmoid_focal_loss
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import best_detections, giou_loss, in_crowd, take_rows
from aptdet_cli.detectors.fpn import Pyramid
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.options import FcosOptions
from aptdet_cli.detectors.padded import Noise, PaddedTargets
from aptdet_cli.detectors.rcnn.matcher import match_rois
from aptdet_cli.detectors.rcnn.roi_heads import MaskBranch

STRIDES = [8, 16, 32, 64, 128]
CENTRE_RADIUS = 1.5  # in strides: only cells this near to a box's centre learn it
CELLS_PER_BOX = (2 * CENTRE_RADIUS) ** 2
NMS_IOU = 0.6
MASK_ROIS, MASK_IOU = 64, 0.5  # the mask head learns in so many of an image's boxes that fit so well


class Fcos(Detector):
    def __init__(self, backbone: Backbone, num_classes: int, options: FcosOptions) -> None:
        super().__init__(backbone, num_classes, options)
        width = options.width
        self.pyramid = Pyramid(backbone, STRIDES[:3], width, LastLevelP6P7(width, width))
        self.head = FCOSHead(width, 1, num_classes, options.convs)
        # A ReLU follows this layer: from a bias of 0, half of the box sides would start with no gradient.
        nn.init.constant_(self.head.regression_head.bbox_reg.bias, 3.0)
        self.masks = MaskBranch(width, options.mask_convs) if options.mask_convs else None
        self.learns_masks = self.masks is not None

    def class_layers(self) -> list[str]:
        return ["head.classification_head.cls_logits"]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        maps = self.pyramid(self.backbone, batch.pixels)
        cells, logits, boxes, centerness_logits = self._predict(maps)
        targets = PaddedTargets.of(batch.targets)
        chosen, rows = assign_cells(cells, targets.boxes)
        truth, labels = take_rows(targets.boxes, rows), targets.labels.gather(1, rows)
        wanted = torch.zeros_like(logits).scatter_(2, labels[..., None], chosen[..., None].float())
        centerness = _centerness(cells, truth).where(chosen, 0)
        errors = {
            "class": sigmoid_focal_loss(logits, wanted).sum(2) * (chosen | ~in_crowd(cells, targets.crowds)),
            "box": giou_loss(boxes, truth) * chosen,
            "centerness": F.binary_cross_entropy_with_logits(
                centerness_logits, centerness, chosen.float(), reduction="none"
            ),
        }
        losses = {name: error.sum() / (CELLS_PER_BOX * batch.box_count) for name, error in errors.items()}
        if self.masks:
            candidates = torch.cat([boxes.detach().where(chosen[..., None], 0), targets.boxes], 1)
            rois = match_rois(candidates, targets, MASK_IOU).sample(MASK_ROIS, 1.0, Noise(batch))
            losses["mask"] = self.masks.loss(maps, rois, targets, batch)
        return losses

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        maps = self.pyramid(self.backbone, batch.pixels)
        _, *outputs = self._predict(maps)
        found = []
        for size, logits, boxes, centerness_logits in zip(batch.sizes, *outputs, strict=True):
            scores = (logits.sigmoid() * centerness_logits.sigmoid()[:, None]).sqrt()
            found.append(best_detections(boxes, scores, size, limit, across_classes, NMS_IOU)[0])
        return self.masks.add_masks(maps, found, batch) if self.masks else found

    def _predict(self, levels: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Cells [n, 4], class logits [B, n, classes], boxes [B, n, 4] and centerness logits [B, n]."""
        maps = list(levels.values())
        cells = torch.cat([_cells(level, stride) for level, stride in zip(maps, STRIDES, strict=True)])
        outputs = {name: values.float() for name, values in self.head(maps).items()}
        boxes = self.head.box_coder.decode(outputs["bbox_regression"], cells)
        return cells, outputs["cls_logits"], boxes, outputs["bbox_ctrness"].squeeze(2)


def assign_cells(cells: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[B, cells] whether each learns a box, and its row: the smallest that is near and suits the level."""
    strides = (cells[:, 2] - cells[:, 0])[:, None]
    before, after = _distances(cells[:, None], boxes[:, None])  # [B, cells, boxes, 2]
    inside = torch.minimum(before, after).amin(3) > 0
    near = ((before - after) / 2).abs().amax(3) < CENTRE_RADIUS * strides
    reach = torch.maximum(before, after).amax(3) / strides
    suits = ((reach > 4) | (strides == STRIDES[0])) & ((reach <= 8) | (strides == STRIDES[-1]))
    areas, rows = torch.where(inside & near & suits, box_area(boxes)[:, None], torch.inf).min(2)
    return areas.isfinite(), rows


def _cells(level: Tensor, stride: int) -> Tensor:
    """[h * w, 4] the square of pixels under each cell of a map."""
    ys, xs = (torch.arange(side, device=level.device) * float(stride) for side in level.shape[-2:])
    corners = torch.cartesian_prod(ys, xs).flip(1)
    return torch.cat([corners, corners + stride], 1)


def _distances(cells: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """From each cell's centre to its box's left and top, and to its right and bottom."""
    centres = (cells[..., :2] + cells[..., 2:]) / 2
    return centres - boxes[..., :2], boxes[..., 2:] - centres


def _centerness(cells: Tensor, boxes: Tensor) -> Tensor:
    before, after = _distances(cells, boxes)
    return (torch.minimum(before, after) / torch.maximum(before, after)).prod(-1).sqrt()
