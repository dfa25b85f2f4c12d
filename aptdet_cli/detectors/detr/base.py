"""What the detectors from transformers share: our backbone, matched losses, and boxes from queries.

transformers' own backbones and losses are not used. It freezes every batch norm, even from scratch,
and it divides a loss by the boxes of one rank's batch.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from aptdet_cli.amp import mixed_precision
from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import best_detections, image_scales
from aptdet_cli.detectors.detr.losses import box_losses, focal_class_loss
from aptdet_cli.detectors.detr.matcher import Matches, hungarian_match
from aptdet_cli.detectors.interface import Batch, Detections, Detector, Target

# Logits [B, queries, classes], and boxes [B, queries, 4]: centre and size, as shares of the unpadded image.
Prediction = tuple[Tensor, Tensor]


class QueryDetector(Detector):
    """Its options include `layers`, the backbone's layers that it reads."""

    net: Any  # the model from transformers
    pretrained: Tensor
    groups = 1  # of queries in each layer, whose losses are averaged

    def __init__(self, backbone: Backbone, num_classes: int, options: Any) -> None:
        super().__init__(backbone, num_classes, options)
        depth = len(backbone.strides)
        self.layers = sorted({layer % depth for layer in options.layers})
        self.channels = [backbone.channels[layer] for layer in self.layers]
        self.pad_multiple = backbone.strides[self.layers[-1]]
        # A buffer, so that a run that starts from this one knows it too.
        self.register_buffer("pretrained", torch.tensor(backbone.pretraining != "none"))

    @abstractmethod
    def predictions(self, maps: list[Tensor], pixels: Tensor, valid: Tensor) -> list[Prediction]:
        """Each set of queries that learns; the last is the answer. `valid` is [B, H, W], false on padding."""

    def storable_maps(self, pixels: Tensor) -> Tensor | None:
        if len(set(self.backbone.strides)) > 1:
            return None
        with mixed_precision(pixels.device):
            return torch.cat(self.backbone(pixels, self.layers), dim=1).half()

    @cached_property
    def frozen_norms(self) -> list[nn.Module]:
        """Two images a device would spoil pretrained statistics. From scratch, they must be learnt."""
        norms = nn.BatchNorm2d | nn.SyncBatchNorm
        return [one for one in self.backbone.modules() if isinstance(one, norms)] if self.pretrained else []

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        for norm in self.frozen_norms:
            norm.eval()
        logits, boxes = (torch.stack(parts).float() for parts in zip(*self._predict(batch), strict=True))
        scales = image_scales(batch)
        boxes = box_convert(boxes, "cxcywh", "xyxy") * scales[:, None]
        matches = hungarian_match(logits, boxes, batch.targets, scales)
        sums = {"class": self.class_loss(logits, boxes, batch.targets, matches)}
        sums |= box_losses(boxes, scales, matches)
        return {name: loss / (batch.box_count * self.groups) for name, loss in sums.items()}

    def class_loss(self, logits: Tensor, boxes: Tensor, targets: list[Target], matches: Matches) -> Tensor:
        return focal_class_loss(logits, boxes, targets, matches)

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        logits, boxes = self._predict(batch)[-1]
        corners = box_convert(boxes.float(), "cxcywh", "xyxy") * image_scales(batch)[:, None]
        images = zip(corners, logits.float().sigmoid(), batch.sizes, strict=True)
        return [best_detections(*image, limit, across_classes, nms_iou=None)[0] for image in images]

    def _predict(self, batch: Batch) -> list[Prediction]:
        ys, xs = (torch.arange(side, device=batch.pixels.device) for side in batch.pixels.shape[2:])
        widths, heights = image_scales(batch).T[:2, :, None, None]
        valid = (ys[:, None] < heights) & (xs < widths)
        stored = batch.maps
        if stored is None and not self.backbone.training:  # rounded alike, so that a cache changes nothing
            stored = self.storable_maps(batch.pixels)
        if stored is None:
            maps = self.backbone(batch.pixels, self.layers)
        else:
            maps = list(stored.float().split(self.channels, dim=1))
        return self.predictions(maps, batch.pixels, valid)


def initialise_as_published(net: nn.Module) -> None:
    """transformers starts every weight at 0.02, which among other things piles all queries on one spot."""
    for name, module in net.named_modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight)
        elif isinstance(module, nn.Linear | nn.Conv2d) and not name.endswith(
            ("offsets", "attention_weights")
        ):
            nn.init.xavier_uniform_(module.weight)


def initialise_heads(class_head: nn.Linear, box_head: Any) -> None:
    """Classes start at a probability of 0.01, or 2048 of them make a first loss of thousands."""
    nn.init.normal_(class_head.weight, std=0.01)
    nn.init.constant_(class_head.bias, math.log(0.01 / 0.99))
    nn.init.zeros_(box_head.layers[-1].weight)
    nn.init.zeros_(box_head.layers[-1].bias)
