"""Small detectors and made-up batches for the detectors' tests."""

from dataclasses import replace

import torch

from aptdet_cli.detectors import default_recipe
from aptdet_cli.detectors.factory import build_detector
from aptdet_cli.detectors.interface import MASK_SIDE, Batch, Target
from aptdet_cli.recipes import load_recipe

# Where a quick recipe's own backbone is needlessly slow for a test.
SMALL_BACKBONES = {
    "fcos": "resnet10t",
    "mask-rcnn": "resnet10t",
    "cascade-mask-rcnn": "resnet10t",
    "vidt": "swin_nano_patch4_window7_224",
}


def small_detector(name, num_classes, backbone=None, **options):
    model = load_recipe(default_recipe(name, real_labels=False)).model
    backbone = backbone or SMALL_BACKBONES.get(name, model.backbone)
    torch.manual_seed(0)
    model = replace(model, backbone=backbone, weights="none", options=model.options | options)
    return build_detector(model, num_classes)


def make_target(size, boxes, labels, masks=False, crowds=(), seed=0):
    """Boxes and crowds are given as shares of the image. A mask is the left half of its box."""
    scale = torch.tensor([size[1], size[0]] * 2)
    boxes, crowds = (torch.tensor(rows).float().view(-1, 4) * scale for rows in (boxes, crowds))
    planes = torch.zeros(len(boxes), MASK_SIDE, MASK_SIDE, dtype=torch.bool)
    planes[:, :, : MASK_SIDE // 2] = True
    labels = torch.tensor(labels, dtype=torch.int64)
    return Target(boxes, labels, torch.ones(len(boxes)), crowds, planes if masks else None, seed)


def make_batch(detector, masks=False, boxes=True):
    """Two images, of which the second is padded. They use the first class and the last."""
    side = -(-96 // detector.pad_multiple) * detector.pad_multiple
    sizes = [(side, side), (side - detector.pad_multiple, side)]
    corners = [[[0.1, 0.1, 0.6, 0.7], [0.5, 0.4, 0.95, 0.9]], [[0.2, 0.1, 0.8, 0.9]]] if boxes else [[], []]
    labels = [[0, detector.num_classes - 1], [0]] if boxes else [[], []]
    targets = [make_target(sizes[i], corners[i], labels[i], masks, seed=i) for i in range(2)]
    pixels = torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    pixels[1, :, sizes[1][0] :] = 0
    return Batch(pixels, sizes, targets, box_count=3.0)
