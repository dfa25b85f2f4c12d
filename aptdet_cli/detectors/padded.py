"""A batch's labels and random numbers as whole tensors, so that no loss loops over images."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from aptdet_cli.detectors.box_ops import pad_rows, shift
from aptdet_cli.detectors.interface import Batch, Target


@dataclass
class PaddedTargets:
    """Each image's labels, padded with zeros to n rows, and always with one row of padding."""

    boxes: Tensor  # [B, n, 4]
    labels: Tensor  # [B, n]
    weights: Tensor  # [B, n]
    crowds: Tensor  # [B, m, 4]
    masks: Tensor  # [B, n, side, side]; one false cell each, if the labels have no masks

    @classmethod
    def of(cls, targets: list[Target]) -> Self:
        boxes, labels, weights, crowds = (
            pad_rows([getattr(target, name) for target in targets])
            for name in ("boxes", "labels", "weights", "crowds")
        )
        drawn = [target.masks for target in targets if target.masks is not None]
        masks = pad_rows(drawn) if drawn else torch.zeros_like(labels, dtype=torch.bool)[..., None, None]
        boxes, labels, weights = pad(boxes, (0, 0, 0, 1)), pad(labels, (0, 1)), pad(weights, (0, 1))
        return cls(boxes, labels, weights, crowds, pad(masks, (0, 0, 0, 0, 0, 1)))

    def have_masks(self) -> Tensor:
        """[B, n]"""
        return self.masks.flatten(2).any(dim=2)


class Noise:
    """Uniform random numbers that depend on each image's seed alone, and not on its batch or rank."""

    def __init__(self, batch: Batch) -> None:
        self.generators = [torch.Generator().manual_seed(target.seed) for target in batch.targets]
        self.device = batch.pixels.device

    def __call__(self, *shape: int) -> Tensor:
        draws = torch.stack([torch.rand(shape, generator=generator) for generator in self.generators])
        return draws.to(self.device, non_blocking=True)

    def jitter(self, boxes: Tensor, amount: float | Tensor) -> Tensor:
        return shift(boxes, amount * (2 * self(*boxes.shape[1:]) - 1))


def mean_of_images(losses: Tensor, counted: Tensor) -> Tensor:
    """The mean over images of the mean of their counted [B, n] losses. An image with none adds 0."""
    return ((losses * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)).mean()
