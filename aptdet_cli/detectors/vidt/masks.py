"""What ViDT+ learns from masks: a mask for each query (UQR), and a class for each map cell."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from aptdet_cli.detectors.box_ops import has_mask, paste_masks
from aptdet_cli.detectors.interface import Target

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

    def forward(self, maps: list[Tensor], target: Target, size: tuple[int, int], height: int) -> Tensor:
        """[2] the focal and dice losses of one image's [C, h, w] maps, in a batch `height` pixels high."""
        if target.masks is None or not len(target.masks):
            return target.boxes.new_zeros(2)
        has = has_mask(target.masks, torch.arange(len(target.boxes), device=target.boxes.device))
        covered, owners = paste_masks(target.masks, target.boxes, size).max(0)  # the earliest, where several
        ys, xs = (torch.arange(side, device=covered.device) for side in covered.shape)
        outputs = target.labels[owners] + 1
        unknown = torch.cat([target.crowds, target.boxes * ~has[:, None]])
        losses = []
        for level in maps:
            stride = height // level.shape[1]
            cells = level[:, : math.ceil(size[0] / stride), : math.ceil(size[1] / stride)].permute(1, 2, 0)
            logits = self.classifier(self.hidden(cells)).float()  # [h, w, 1 + classes]
            # Pixels are counted into cells: one-hot maps at full size would take gigabytes.
            wanted = torch.zeros_like(logits)
            wanted.index_put_(
                (ys[:, None] // stride, xs // stride, outputs), covered / stride**2, accumulate=True
            )
            wanted[..., 0] = wanted.sum(2)
            known = ~_cells_in(unknown / stride, *cells.shape[:2])
            losses.append(_focal_and_dice(logits, wanted, known[..., None]))
        return torch.stack(losses).sum(0) * has.any()


def _cells_in(boxes: Tensor, height: int, width: int) -> Tensor:
    """[height, width] whether a cell's centre lies in any of the boxes, which are in cells."""
    ys, xs = (torch.arange(side, device=boxes.device) + 0.5 for side in (height, width))
    left, top, right, bottom = boxes.T[:, :, None]
    return (((top < ys) & (ys < bottom))[:, :, None] & ((left < xs) & (xs < right))[:, None, :]).any(0)


def _focal_and_dice(logits: Tensor, wanted: Tensor, known: Tensor) -> Tensor:
    """Cells are left out by weight, as boolean indexing waits for the device."""
    focal = (sigmoid_focal_loss(logits, wanted) * known).sum() / known.sum().clamp(min=1)
    found, wanted = logits.sigmoid() * known, wanted * known
    dice = 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)
    return torch.stack([focal, dice])
