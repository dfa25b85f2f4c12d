"""torchvision's box coder, NMS and pooler, for a padded batch. Its own wait for the device many times."""

import math

import torch
from torch import Tensor
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

from aptdet_cli.detectors.box_ops import paired_iou

MOST_GROWTH = math.log(1000 / 16)
NMS_ROUNDS = 16  # between two looks at whether the result has settled


def encode_deltas(truth: Tensor, boxes: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """[..., 4] what moves the boxes to the truth. The weights are of the centre and of the size."""
    (true_centre, true_size), (centre, size) = _centre_and_size(truth), _centre_and_size(boxes)
    return torch.cat([weights[0] * (true_centre - centre) / size, weights[1] * (true_size / size).log()], -1)


def decode_deltas(deltas: Tensor, boxes: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    centre, size = _centre_and_size(boxes)
    centre = centre + deltas[..., :2] / weights[0] * size
    half = (deltas[..., 2:] / weights[1]).clamp(max=MOST_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half], -1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def survives_nms(groups: list[Tensor], iou: float) -> Tensor:
    """[B, all n] whether NMS keeps each box, within groups [B, n, 4] that come best first.

    This is Cluster-NMS (Zheng et al., 2021), which is exact once a round changes nothing.
    """
    covers = [(paired_iou(boxes[:, :, None], boxes[:, None]) > iou).triu_(1).float() for boxes in groups]
    before: list[Tensor] = []
    kept = [torch.ones_like(cover[:, :1]) for cover in covers]
    with torch.autocast(groups[0].device.type, enabled=False):  # which would copy `covers` in each round
        while not before or not torch.cat(before, 2).equal(torch.cat(kept, 2)):
            for _ in range(NMS_ROUNDS):  # a box that was dropped covers no other in the next round
                before, kept = kept, [(one @ cover).eq_(0) for one, cover in zip(kept, covers, strict=True)]
    return torch.cat(kept, 2)[:, 0].bool()


def pool_rois(
    maps: dict[str, Tensor], boxes: Tensor, side: int, height: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """[m, C, side, side] for those of [B, n, 4] boxes that are not padding, and the image and row of each.

    A box is read from the level that suits its size. `height` is the padded batch's.
    """
    by_level = {int(math.log2(height / one.shape[2])): one for name, one in maps.items() if name.isdigit()}
    flat = boxes.flatten(0, 1)
    places = LevelMapper(min(by_level), max(by_level))([flat]).where(flat.any(1), len(by_level))
    counts = (places == torch.arange(len(by_level), device=flat.device)[:, None]).sum(1).tolist()
    order = places.argsort(stable=True)[: sum(counts)]
    images, rows = order // boxes.shape[1], order % boxes.shape[1]
    rois = torch.cat([images[:, None], flat[order]], 1).split(counts)
    pooled = [
        roi_align(one, its_rois, side, 2.0**-level, sampling_ratio=2)
        for (level, one), its_rois in zip(by_level.items(), rois, strict=True)
    ]
    return torch.cat(pooled), (images, rows)
