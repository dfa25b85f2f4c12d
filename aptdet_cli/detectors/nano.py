"""A one-stage detector for real time: a small CNN, a narrow FPN, and a box at every point, as in a YOLO.

It learns as the first stage of `lite` does, and has none of the later ones.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torchvision.ops import Conv2dNormActivation

from aptdet_cli.amp import frozen_precision, keep_in_float32
from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import take_rows
from aptdet_cli.detectors.dense.losses import dense_losses
from aptdet_cli.detectors.dense.matcher import match_points
from aptdet_cli.detectors.dense.nms import box_voting, matrix_nms
from aptdet_cli.detectors.dense.points import Points, start_at_prior
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.options import NanoOptions
from aptdet_cli.detectors.padded import PaddedTargets
from aptdet_cli.errors import UserError

STRIDES = (8, 16, 32)  # of the backbone's maps; one more level lies above them
LOSS_WEIGHTS = {"objectness": 2.0, "box": 4.0, "class": 0.5}
POINTS_PER_DETECTION = 3
NMS_IOU = 0.6
SOFT_NMS_SIGMA = 0.5


class Nano(Detector):
    repeats_boxes = True

    def __init__(self, backbone: Backbone, num_classes: int, options: NanoOptions) -> None:
        super().__init__(backbone, num_classes, options)
        last_layer_at = {stride: layer for layer, stride in enumerate(backbone.strides)}
        if not last_layer_at.keys() >= set(STRIDES):
            raise UserError(f"{backbone.name}: nano needs maps at strides {STRIDES}; choose a CNN")
        self.layers, width = [last_layer_at[stride] for stride in STRIDES], options.width
        self.lateral = nn.ModuleList(
            Conv2dNormActivation(backbone.channels[layer], width, 1) for layer in self.layers
        )
        self.down = Conv2dNormActivation(width, width, stride=2)
        self.mix = nn.ModuleList(Conv2dNormActivation(width, width) for _ in STRIDES)
        self.towers = nn.ModuleList(
            nn.Sequential(*(Conv2dNormActivation(width, width) for _ in range(options.convs)))
            for _ in range(len(STRIDES) + 1)
        )
        self.predict = nn.Conv2d(width, 5, 1)
        start_at_prior(self.predict)
        self.classify = nn.Linear(2 * width, num_classes)
        self.to(memory_format=torch.channels_last)
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                keep_in_float32(layer)  # in bfloat16, a CPU takes ten times as long over their gradients

    def class_layers(self) -> list[str]:
        return ["classify"]

    def points(self, pixels: Tensor) -> tuple[Points, Tensor]:
        """The points, and [B, P, 2 * width] what tells their classes."""
        maps = self.backbone(pixels.contiguous(memory_format=torch.channels_last), self.layers)
        levels = [lateral(planes) for lateral, planes in zip(self.lateral, maps, strict=True)]
        levels.append(self.down(levels[-1]))
        for finer in reversed(range(len(STRIDES))):
            doubled = interpolate(levels[finer + 1], scale_factor=2.0)
            joined = levels[finer] + doubled[:, :, : levels[finer].shape[2], : levels[finer].shape[3]]
            levels[finer] = joined + self.mix[finer](joined)
        hidden = [tower(level) for tower, level in zip(self.towers, levels, strict=True)]
        described = [torch.cat(pair, dim=1).flatten(2).mT for pair in zip(levels, hidden, strict=True)]
        return Points.of([self.predict(planes) for planes in hidden], STRIDES[0]), torch.cat(described, dim=1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        (points, described), targets = self.points(batch.pixels), PaddedTargets.of(batch.targets)
        matches = match_points(points, targets)
        sums = dense_losses(points, matches, targets.crowds)
        class_logits = self.classify(take_rows(described, matches.points)).float()
        errors = cross_entropy(class_logits.mT, matches.labels, reduction="none")
        sums["class"] = (errors * matches.shares).sum()
        return {name: LOSS_WEIGHTS[name] * total / batch.box_count for name, total in sums.items()}

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        pixels = batch.pixels
        with nullcontext() if pixels.is_cuda else frozen_precision(pixels.device):  # a GPU keeps the caller's
            boxes, scores = self.candidates_in(pixels, limit, across_classes)
        results = []
        for image in range(len(boxes)):
            rows, labels, best = self.suppress(boxes[image], scores[image], limit, across_classes)
            results.append(Detections(boxes[image, rows], best, labels))
        return results

    def candidates_in(self, pixels: Tensor, limit: int, across_classes: bool) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, classes], before NMS."""
        points, described = self.points(pixels)
        count = torch.sym_min(POINTS_PER_DETECTION * max(limit, 100), points.logits.shape[1])
        logits, best = points.logits.topk(count)
        objectness, class_logits = logits.sigmoid(), self.classify(take_rows(described, best)).float()
        boxes = box_voting(take_rows(points.boxes, best), objectness, spread=0.05)
        return boxes, objectness[..., None] * class_logits.softmax(dim=2)

    def suppress(
        self, boxes: Tensor, scores: Tensor, limit: int, across_classes: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One image's candidates -> the rows, labels and scores of its detections, best first."""
        return matrix_nms(boxes, scores, limit, across_classes, NMS_IOU, _gaussian_decay)


def _gaussian_decay(scores: Tensor, overlaps: Tensor) -> Tensor:
    return scores * torch.exp(-overlaps.square() / SOFT_NMS_SIGMA)
