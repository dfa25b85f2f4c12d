"""The default detector: light heads that learn in minutes on a frozen backbone's stored maps.

    backbone ───┬─ dense head ─── RoI head ────── edge head ─── mask head
    pixel path ─┘  objectness,    better boxes,   tight boxes
                   first boxes    classes

Objectness is apart from class, so it survives a change of classes, and 2048 pseudo-classes cost almost
nothing. Attribute names are keys in users' stored weights.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from aptdet_cli.amp import frozen_precision
from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import shift, take_rows
from aptdet_cli.detectors.dense.nms import box_voting, cluster_nms, matrix_nms
from aptdet_cli.detectors.dense.points import Points
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.lite.dense_head import DenseHead
from aptdet_cli.detectors.lite.edge_features import Scene
from aptdet_cli.detectors.lite.edge_head import EdgeHead
from aptdet_cli.detectors.lite.losses import lite_losses
from aptdet_cli.detectors.lite.mask_head import MaskHead
from aptdet_cli.detectors.lite.options import LiteOptions
from aptdet_cli.detectors.lite.pixel_path import DETAIL_CHANNELS
from aptdet_cli.detectors.lite.roi_features import ROI_GRID, gaussian_pool, roi_sample
from aptdet_cli.detectors.padded import Noise

FEWEST_POINTS, MOST_POINTS = 800, 3200  # that are compared with each other before the later heads
VARIANCE_FLOOR = 0.1
CORRECTION_SCALE = 0.2  # as Faster R-CNN's box coder has weights
CLASS_TEMPERATURE = 1.5  # few labels make a classifier too sure
SCORE_POWER = 0.5  # brings scores to about the chance that a box is right
SOFT_NMS_SIGMA, SOFT_NMS_SIGMA_ACROSS = 0.2, 0.5
NMS_IOU, SOFT_NMS_IOU = 0.6, 0.8  # from which two boxes of a class are one
NMS_IOU_ACROSS = 0.9  # and across classes, where a part and its whole are both wanted


@dataclass
class Features:
    maps: Tensor  # [B, C, h, w] the backbone's
    points: Points
    fine: Tensor  # [B, width / 2, 2h, 2w] the pyramid's finest level
    details: Tensor | None  # [B, DETAIL_CHANNELS, 4h, 4w] the pixel path's
    scene: Scene

    def proposals(self, candidates: int, count: int | None) -> tuple[Tensor, Tensor]:
        """The best points' boxes [B, n, 4] and logits [B, n], thinned to `count` by NMS if that is given."""
        logits, best = self.points.logits.topk(torch.sym_min(candidates, self.points.logits.shape[1]))
        boxes = take_rows(self.points.boxes, best)
        if count is None:
            return boxes, logits
        best = cluster_nms(boxes.detach(), count)
        return take_rows(boxes, best), logits.gather(1, best)


class Lite(Detector):
    options: LiteOptions
    channel_mean: Tensor
    channel_gain: Tensor
    masks_are_optional = True

    def __init__(self, backbone: Backbone, num_classes: int, options: LiteOptions) -> None:
        super().__init__(backbone, num_classes, options)
        depth, hidden = len(backbone.strides), 2 * options.width
        self.layers = sorted({layer % depth for layer in options.layers or backbone.usual_layers()})
        self.pad_multiple = backbone.strides[self.layers[-1]]
        channels = sum(backbone.channels[layer] for layer in self.layers)
        if options.fixed_statistics:
            self.register_buffer("channel_mean", torch.zeros(channels, 1, 1))
            self.register_buffer("channel_gain", torch.ones(channels, 1, 1))
        self.pyramid = DenseHead(channels, backbone.strides[self.layers[0]], options)
        # The RoI head
        self.look = nn.Sequential(nn.Linear(self.pyramid.fine_width * ROI_GRID**2, hidden), nn.ReLU())
        self.correct = _zeroed_linear(hidden, 4)
        self.classify = _zeroed_linear(channels + hidden, num_classes)
        self.iou = _zeroed_linear(channels + hidden, 1) if options.predict_iou else None
        details = DETAIL_CHANNELS if options.pixel_width else 0
        self.edges = (
            EdgeHead(options.edge_width, details, options.predict_iou) if options.edge_width else None
        )
        self.masks = MaskHead(options.mask_width) if options.mask_width else None
        self.repeats_boxes = options.predict_iou
        self.learns_masks = self.masks is not None

    def class_layers(self) -> list[str]:
        return ["classify"]

    def calibrate(self, maps: Iterable[Tensor]) -> None:
        if self.options.fixed_statistics:
            deviation, mean = torch.std_mean(
                torch.cat([planes.flatten(1) for planes in maps], 1).float(), 1, correction=0
            )
            self.channel_mean[:, 0, 0], self.channel_gain[:, 0, 0] = (
                mean,
                (deviation.square() + VARIANCE_FLOOR).rsqrt(),
            )

    def storable_maps(self, pixels: Tensor) -> Tensor:
        with frozen_precision(pixels.device):
            return self.backbone_maps(pixels).half()

    def backbone_maps(self, pixels: Tensor) -> Tensor:
        first, *rest = self.backbone(pixels, self.layers)
        return torch.cat([first, *(interpolate(other, first.shape[2:]) for other in rest)], dim=1)

    def features(self, maps: Tensor, pixels: Tensor, noise: Noise | None = None) -> Features:
        """With `noise`, the dense head loses some of the backbone's channels, or all that they say."""
        maps = seen = self._balance(maps)
        present = None
        if noise:
            seen = maps * (
                (noise(maps.shape[1], 1, 1) > self.options.dropout) / (1 - self.options.dropout)
            ).to(maps)
            if self.options.backbone_dropout and self.options.pixel_width:
                present = noise(1, 1, 1) > self.options.backbone_dropout
        points, fine, details = self.pyramid(seen, pixels, present)
        return Features(maps, points, fine, details, Scene.of(maps, pixels))

    def roi_head(self, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes [B, n, 4] -> refined boxes, class logits [B, n, classes], and logits of their IoU [B, n]."""
        cells = boxes / self.pyramid.stride
        hidden, pooled = self.look(roi_sample(features.fine, 2 * cells)), gaussian_pool(features.maps, cells)
        pooled = layer_norm(pooled, pooled.shape[2:])
        refined = shift(boxes, CORRECTION_SCALE * self.correct(hidden).float())
        class_logits = self.classify(torch.cat([pooled, hidden], dim=2)).float()
        # The backbone's many channels would outweigh the few that say how well a box fits.
        iou_logits = self.iou(torch.cat([pooled / 4, hidden], dim=2)) if self.iou else hidden[..., :1] * 0
        return refined, class_logits, iou_logits.float()[..., 0] - 1

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        noise = Noise(batch)
        return lite_losses(self, self.features(self._maps(batch), batch.pixels, noise), batch, noise)

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        maps = self._maps(batch)
        with nullcontext() if maps.is_cuda else frozen_precision(maps.device):  # a GPU keeps the caller's
            features = self.features(maps, batch.pixels)
            boxes, scores = self.candidates(features, limit, across_classes)
            masks = self.masks(features.scene, boxes).sigmoid() if self.masks and batch.wants_masks else None
        results = []
        for image in range(len(boxes)):
            rows, labels, best = self.suppress(boxes[image], scores[image], limit, across_classes)
            results.append(
                Detections(boxes[image, rows], best, labels, None if masks is None else masks[image, rows])
            )
        return results

    def candidates_in(self, pixels: Tensor, limit: int, across_classes: bool) -> tuple[Tensor, Tensor]:
        """In the caller's precision, for ONNX."""
        return self.candidates(self.features(self.backbone_maps(pixels), pixels), limit, across_classes)

    def candidates(self, features: Features, limit: int, across_classes: bool) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, classes], before NMS."""
        finalists = max(100, 3 * limit // 2) if self.iou else max(300, 2 * limit)
        points = min(max(FEWEST_POINTS, 8 * limit), MOST_POINTS)
        if self.iou and across_classes:  # things of no known class are many, and score alike
            finalists, points = 2 * finalists, min(2 * points, MOST_POINTS)
        first, logits = features.proposals(points, finalists if self.edges else None)
        boxes, class_logits, _ = self.roi_head(features, first)
        if self.edges:
            for _ in range(2):
                edges = self.edges(features.scene, features.details, boxes)
                boxes = edges.boxes()
        else:
            boxes = box_voting(boxes, logits.sigmoid(), spread=0.05)
        if not self.iou:
            logits = logits + edges.evidence() if self.edges else logits
            return boxes, logits.sigmoid()[..., None] * class_logits.softmax(dim=2)

        _, class_logits, iou_logits = self.roi_head(features, boxes)
        quality = iou_logits.sigmoid()
        if self.edges:
            quality = quality * edges.iou_logits.sigmoid() * edges.evidence().sigmoid()
        objectness = logits.sigmoid() * quality.sqrt()
        scores = objectness[..., None] * (class_logits / CLASS_TEMPERATURE).softmax(dim=2)
        return box_voting(boxes, objectness, spread=0.03), scores

    def suppress(
        self, boxes: Tensor, scores: Tensor, limit: int, across_classes: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One image's candidates -> the rows, labels and scores of its detections, best first."""

        def decay(scores: Tensor, overlaps: Tensor) -> Tensor:
            if self.iou:
                sigma = SOFT_NMS_SIGMA_ACROSS if across_classes else SOFT_NMS_SIGMA
                return (scores * torch.exp(-overlaps.square() / sigma)) ** SCORE_POWER
            return scores * (1 - overlaps.square()) if across_classes else scores

        threshold = NMS_IOU_ACROSS if across_classes else SOFT_NMS_IOU if self.iou else NMS_IOU
        return matrix_nms(boxes, scores, limit, across_classes, threshold, decay)

    def _balance(self, maps: Tensor) -> Tensor:
        """Channels at one scale. A few of a ViT's are twenty times the rest, and would drown them."""
        if not self.options.balanced:
            return maps.float()
        if not self.options.fixed_statistics:
            return (
                maps.float() * (maps.float().square().mean(dim=(2, 3), keepdim=True) + VARIANCE_FLOOR).rsqrt()
            )
        device = maps.device.type
        maps = maps.to(
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        )
        return (maps - self.channel_mean.to(maps)) * self.channel_gain.to(maps)

    def _maps(self, batch: Batch) -> Tensor:
        if self.backbone.training:
            return self.backbone_maps(batch.pixels)
        return self.storable_maps(batch.pixels) if batch.maps is None else batch.maps


def _zeroed_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
