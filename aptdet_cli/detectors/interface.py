"""What the training loop asks of a detector. A new architecture is one subclass in one file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from aptdet_cli.backbones import Backbone

MASK_SIDE = 64


@dataclass
class Target:
    """One image's labels, in the pixels of the batch."""

    boxes: Tensor  # [n, 4] float32 x1 y1 x2 y2, each of positive size; n may be 0
    labels: Tensor  # [n] int64 from 0. No class stands for the background
    weights: Tensor  # [n] from 0 to 1: how sure each label is. A detector may ignore them
    crowds: Tensor  # [m, 4] boxes around crowds: neither objects nor background
    masks: Tensor | None = None  # [n, MASK_SIDE, MASK_SIDE] bool, each over its box; all false if missing
    seed: int = 0  # for a detector's own random choices, which then do not depend on the rank


@dataclass
class Batch:
    pixels: Tensor  # [B, 3, H, W] float32 RGB from 0 to 1, padded right and below
    sizes: list[tuple[int, int]]  # each image's height and width before padding
    targets: list[Target] = field(default_factory=list)
    # What a loss that sums over boxes divides by: B times the mean boxes per image of the whole step,
    # over all ranks and accumulated batches. The split of a step then cannot change its gradient.
    box_count: float = 1.0
    maps: Tensor | None = None  # [B, C, H / stride, W / stride]: a frozen backbone's stored output
    wants_masks: bool = True  # of `detect`


@dataclass
class Detections:
    """One image's results, best first, in the pixels of the batch."""

    boxes: Tensor  # [n, 4] x1 y1 x2 y2
    scores: Tensor  # [n]
    labels: Tensor  # [n] int64 from 0
    masks: Tensor | None = None  # [n, m, m] probabilities, each spanning its own box

    def __getitem__(self, rows: Tensor | slice) -> "Detections":
        masks = None if self.masks is None else self.masks[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], masks)

    @staticmethod
    def join(parts: list["Detections"]) -> "Detections":
        boxes, scores, labels, masks = zip(*(vars(part).values() for part in parts), strict=True)
        joined = None if masks[0] is None else torch.cat(masks)
        return Detections(torch.cat(boxes), torch.cat(scores), torch.cat(labels), joined)


class Detector(nn.Module, ABC):
    """Built as `Detector(backbone, num_classes, options)`, with all but the backbone untrained."""

    pad_multiple: int = 32  # a batch's H and W are multiples of this
    repeats_boxes: bool = False  # a box may score well under several classes, which helps AP
    learns_masks: bool = False
    masks_are_optional: bool = False  # they cost time only if wanted, and outlive training without masks

    def __init__(self, backbone: Backbone, num_classes: int, options: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.num_classes = num_classes
        self.options = options

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named, weighted scalars, each a mean over images or a sum over `batch.box_count`."""

    @abstractmethod
    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        """The best `limit` detections of each image, with no score floor.

        With `across_classes`, a box comes back once, under its best class.
        """

    @abstractmethod
    def class_layers(self) -> list[str]:
        """Names of the modules whose weights belong to the class list."""

    def storable_maps(self, pixels: Tensor) -> Tensor | None:
        """All that the detector needs of its backbone, if it can take that as `batch.maps`."""
        return None

    def calibrate(self, maps: Iterable[Tensor]) -> None:
        """Before training from scratch, see the `storable_maps` [C, h, w] of a few training images."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """What a training step calls, through DistributedDataParallel if there are several ranks."""
        return self.losses(batch)
