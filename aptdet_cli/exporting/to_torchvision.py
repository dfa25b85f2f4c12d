"""A state dict for torchvision's `MaskRCNN`, and the code that builds a model for it."""

import io
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aptdet_cli.backbones import sizing_arguments
from aptdet_cli.backbones.swin_nano import default_cfgs as our_own_backbones
from aptdet_cli.detectors.factory import load_model, weights_of
from aptdet_cli.errors import UserError
from aptdet_cli.exporting import describe
from aptdet_cli.formats.runs import Run, write_atomically

PREFIXES = {
    "backbone.net.": "backbone.body.",
    "pyramid.": "backbone.",
    "rpn.": "rpn.",
    "stages.0.": "roi_heads.",
    "masks.": "roi_heads.",
}
CLASS_AGNOSTIC = (".bbox_pred.", ".mask_fcn_logits.")  # in roi_heads; torchvision has a copy for each class
RESNETS = {"resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "wide_resnet50_2"}

TORCHVISION_BACKBONE = """
from torchvision.models import {architecture}
from torchvision.models.detection.backbone_utils import BackboneWithFPN

stages = {{"layer1": "0", "layer2": "1", "layer3": "2", "layer4": "3"}}
backbone = BackboneWithFPN({architecture}(), stages, {channels}, {width})
"""

TIMM_BACKBONE = """
import timm
from torch import nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool


class Backbone(nn.Module):
    out_channels = {width}

    def __init__(self):
        super().__init__()
        self.body = timm.create_model({name!r}, num_classes=0{sizing})
        self.resamplers = nn.ModuleList([{resamplers}
        ])
        self.fpn = FeaturePyramidNetwork({channels}, {width}, LastLevelMaxPool())

    def forward(self, pixels):
        size = [round(side * {zoom}) for side in pixels.shape[-2:]]
        pixels = nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
        maps = self.body.forward_intermediates(pixels, indices={layers}, norm=True, intermediates_only=True)
        return self.fpn({{str(level): self.resamplers[level](one) for level, one in enumerate(maps)}})


backbone = Backbone()
"""

MODEL = """import torch
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor{backbone}
model = MaskRCNN(
    backbone,
    min_size={sizes[short_side]},
    max_size={sizes[long_side]},
    image_mean={mean},
    image_std={std},
    rpn_pre_nms_top_n_test={options.test_proposals},
    rpn_post_nms_top_n_test={options.test_proposals},
    rpn_nms_thresh={options.proposal_nms},
    box_head=TwoMLPHead({options.width} * 7 * 7, {options.hidden}),
    box_predictor=FastRCNNPredictor({options.hidden}, {labels}),
    box_score_thresh={floor:.2g},
    mask_head=MaskRCNNHeads({options.width}, [{options.width}] * {options.mask_convs}, 1),
    mask_predictor=MaskRCNNPredictor({options.width}, {options.width}, {labels}),
)
"""

LOADING = """weights = torch.load({path!a}, weights_only=True)
model.load_state_dict(weights)
model.eval()
class_names = ["background", *weights.aptdet["class_names"]]  # by the model's labels
"""


def export(run: Run, output: Path) -> None:
    detector = load_model(run)
    if detector.backbone.name in our_own_backbones:
        raise UserError(
            f"{run.folder}: only aptdet builds {detector.backbone.name}; train on a timm backbone"
        )
    constructor = _constructor(detector, run)
    weights: Any = OrderedDict(_with_torchvision_names(weights_of(detector), len(run.classes) + 1))
    # An attribute, so that the file stays a plain state dict, which torch's weights-only loader accepts.
    weights.aptdet = describe(run, detector.pad_multiple) | {"constructor": constructor}
    content = io.BytesIO()
    torch.save(weights, content)
    write_atomically(output, content.getvalue())
    print(constructor + LOADING.format(path=str(output)), end="")


def _with_torchvision_names(weights: dict[str, Tensor], labels: int) -> dict[str, Tensor]:
    renamed = {
        theirs + key.removeprefix(ours): value
        for key, value in weights.items()
        for ours, theirs in PREFIXES.items()
        if key.startswith(ours)
    }
    for key, value in renamed.items():
        if key.startswith("roi_heads.") and any(layer in key for layer in CLASS_AGNOSTIC):
            renamed[key] = torch.cat([value] * labels)
    return renamed


def _constructor(detector: Any, run: Run) -> str:
    backbone, pyramid, labels = detector.backbone, detector.pyramid, len(run.classes) + 1
    architecture = backbone.name.partition(".")[0]
    backbone_code = (TORCHVISION_BACKBONE if architecture in RESNETS else TIMM_BACKBONE).format(
        architecture=architecture,
        name=backbone.name,
        sizing="".join(f", {key}={value}" for key, value in sizing_arguments(backbone.name).items()),
        resamplers="".join(f"\n            nn.{module}," for module in pyramid.resamplers),
        channels=[block[0].in_channels for block in pyramid.fpn.inner_blocks],
        width=detector.options.width,
        zoom=pyramid.zoom,
        layers=pyramid.layers,
    )
    return MODEL.format(
        backbone=backbone_code,
        sizes=run.recipe["input"],
        mean=[round(value, 6) for value in backbone.mean.flatten().tolist()],
        std=[round(value, 6) for value in backbone.std.flatten().tolist()],
        options=detector.options,
        labels=labels,
        floor=min(0.05, 1 / labels),  # torchvision's 0.05 leaves nothing of 2048 classes
    )
