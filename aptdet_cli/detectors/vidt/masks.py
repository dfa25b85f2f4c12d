"""What ViDT+ learns from masks: a mask for each query (UQR), and a class for each map cell."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from aptdet_cli.detectors.box_ops import image_scales, in_any, paste_masks
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.detectors.padded import PaddedTargets

MASK_SIDE = 128
COEFFICIENTS = 256
PRIOR_LOGIT = -math.log(99)  # a probability of 0.01


class MaskCoder(nn.Module):
    """A mask as the first coefficients of its discrete cosine transform, in JPEG's zig-zag order."""

    waves: Tensor
    order: Tensor

    def __init__(self) -> None:
        super().__init__()
        steps = torch.arange(MASK_SIDE)
        waves = F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / MASK_SIDE))
        rows, columns = torch.cartesian_prod(steps, steps).T
        diagonals = rows + columns
        zig_zag = diagonals * MASK_SIDE + torch.where(diagonals % 2 == 1, rows, columns)
        self.register_buffer("waves", waves, persistent=False)
        self.register_buffer("order", zig_zag.argsort()[:COEFFICIENTS], persistent=False)

    def encode(self, masks: Tensor) -> Tensor:
        """[n, side, side] -> [n, coefficients]."""
        with torch.autocast(masks.device.type, enabled=False):
            return (self.waves @ masks @ self.waves.T).flatten(1)[:, self.order]

    def decode(self, codes: Tensor) -> Tensor:
        """[n, coefficients] -> [n, side, side], with 0.5 halfway between a mask's least and most."""
        spectra = codes.new_zeros(len(codes), MASK_SIDE**2).index_copy(1, self.order, codes)
        masks = (self.waves.T @ spectra.unflatten(1, (MASK_SIDE, MASK_SIDE)) @ self.waves).float()
        masks = masks - masks.amin((1, 2), keepdim=True)
        return masks / masks.amax((1, 2), keepdim=True).clamp(min=1e-6)


class TokenLabeller(nn.Module):
    """Predicts how much of each map cell any object covers (output 0), and each class (the rest)."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.classifier = nn.Linear(width, 1 + num_classes)
        nn.init.constant_(self.classifier.bias, PRIOR_LOGIT)

    def forward(self, maps: list[Tensor], targets: PaddedTargets, batch: Batch) -> Tensor:
        """[2] the focal and dice losses of [B, C, h, w] maps, summed over the images that have masks."""
        if batch.targets[0].masks is None:
            return targets.boxes.new_zeros(2)
        (count, _, height, width), has = batch.pixels.shape, targets.have_masks()
        pasted = paste_masks(targets.masks.flatten(0, 1), targets.boxes.flatten(0, 1), (height, width))
        covered, owners = pasted.unflatten(0, has.shape).max(1)  # the earliest, where several
        images, ys, xs = (torch.arange(side, device=has.device) for side in (count, height, width))
        outputs = targets.labels[images[:, None, None], owners] + 1
        unknown = torch.cat([targets.crowds, targets.boxes * ~has[..., None]], 1)
        sizes, losses = image_scales(batch)[:, None, :2], []
        for level in maps:
            stride = height // level.shape[2]
            logits = self.classifier(self.hidden(level.flatten(2).mT)).float()  # [B, cells, 1 + classes]
            cells = ys[:, None] // stride * level.shape[3] + xs // stride
            # Pixels are counted into cells: one-hot maps at full size would take gigabytes.
            wanted = torch.zeros_like(logits)
            wanted.index_put_((images[:, None, None], cells, outputs), covered / stride**2, accumulate=True)
            wanted[..., 0] = wanted.sum(2)
            corners = torch.cartesian_prod(ys[::stride], xs[::stride]).flip(1)[None]
            known = (corners < sizes).all(2) & ~in_any(corners + stride / 2, unknown)
            losses.append(_focal_and_dice(logits, wanted, known[..., None]))
        return (torch.stack(losses) * has.any(1)).sum((0, 2))


def _focal_and_dice(logits: Tensor, wanted: Tensor, known: Tensor) -> Tensor:
    """[2, B]. Cells are left out by weight, as boolean indexing waits for the device."""
    focal = (sigmoid_focal_loss(logits, wanted) * known).sum((1, 2)) / known.sum((1, 2)).clamp(min=1)
    found, wanted = logits.sigmoid() * known, wanted * known
    dice = 1 - (2 * (found * wanted).sum((1, 2)) + 1) / (found.sum((1, 2)) + wanted.sum((1, 2)) + 1)
    return torch.stack([focal, dice])
