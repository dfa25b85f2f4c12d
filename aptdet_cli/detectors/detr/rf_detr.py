"""RF-DETR, Roboflow's real-time detector, on the projector and decoder of transformers."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou
from transformers import RfDetrConfig, RfDetrDinov2Config, RfDetrForObjectDetection

from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.box_ops import in_crowd
from aptdet_cli.detectors.detr.base import (
    Prediction,
    QueryDetector,
    initialise_as_published,
    initialise_heads,
)
from aptdet_cli.detectors.detr.matcher import hungarian_match, set_losses
from aptdet_cli.detectors.interface import Target
from aptdet_cli.detectors.option_checks import check_group_width, check_positive


class RfDetr(QueryDetector):
    @dataclass(frozen=True)
    class Options:
        layers: tuple[int, ...] = (-10, -7, -4, -1)  # of the backbone, joined into one map
        width: int = 256
        hidden: int = 2048  # of the feed-forward layers
        projector_blocks: int = 3
        decoder_layers: int = 3
        queries: int = 300
        groups: int = 13  # sets of queries that learn side by side; only the first predicts

        def __post_init__(self) -> None:
            check_group_width(self.width)
            check_positive(self, "hidden", "projector_blocks", "decoder_layers", "queries", "groups")

    def __init__(self, backbone: Backbone, num_classes: int, options: Options) -> None:
        super().__init__(backbone, num_classes, options)
        config = RfDetrConfig(
            backbone_config=RfDetrDinov2Config(hidden_size=12, num_hidden_layers=1),  # deleted below
            num_labels=num_classes,
            d_model=options.width,
            decoder_ffn_dim=options.hidden,
            decoder_self_attention_heads=options.width // 32,
            decoder_cross_attention_heads=options.width // 16,
            c2f_num_blocks=options.projector_blocks,
            decoder_layers=options.decoder_layers,
            num_queries=options.queries,
            group_detr=options.groups,
            dropout=0.0,
        )
        self.net = RfDetrForObjectDetection(config)
        body = self.net.model
        del body.backbone.backbone
        entry = body.backbone.projector.projector_layer.conv1
        entry.conv = nn.Conv2d(sum(self.channels), options.width, 1, bias=False)
        initialise_as_published(self.net)
        nn.init.zeros_(body.reference_point_embed.weight)
        initialise_heads(self.net.class_embed, self.net.bbox_embed)
        for heads in zip(body.enc_out_class_embed, body.enc_out_bbox_embed, strict=True):
            initialise_heads(*heads)

    def class_layers(self) -> list[str]:
        return ["net.class_embed", "net.model.enc_out_class_embed"]

    def predictions(self, maps: list[Tensor], pixels: Tensor, valid: Tensor) -> list[Prediction]:
        if maps[0].shape[2:] != maps[-1].shape[2:]:  # a CNN's or a Swin's stages meet at half the last stride
            maps = [
                F.interpolate(one, [2 * side for side in maps[-1].shape[2:]], mode="area") for one in maps
            ]
        # Each query starts from a cell of its own, so a very small image gets rows of padding.
        height, width = maps[0].shape[2:]
        if (rows := math.ceil(self.options.queries / width) - height) > 0:
            maps = [F.pad(one, (0, 0, 0, rows)) for one in maps]
            valid = F.pad(valid, (0, 0, 0, rows * valid.shape[1] // height))
        self.net.model.backbone.backbone = lambda _: SimpleNamespace(feature_maps=maps)
        output = self.net.model(pixels, pixel_mask=valid)

        first = (
            self.net.predict_encoder_class_logits(output.enc_outputs_class),
            output.enc_outputs_coord_logits,
        )
        later = self.net.predict_class_and_boxes(
            output.intermediate_hidden_states, output.init_reference_points
        )
        sets = [first, *zip(*later, strict=True)]
        size = self.options.queries
        return [group for pair in sets for group in zip(*(part.split(size, 1) for part in pair), strict=True)]

    def image_losses(self, logits: Tensor, boxes: Tensor, target: Target, scale: Tensor) -> dict[str, Tensor]:
        """DETR's box losses, and a class loss that teaches a score to follow its box's IoU."""
        queries, rows = hungarian_match(logits, boxes, target, scale)
        pairs, scores = (queries, target.labels[rows]), logits.sigmoid()
        ious = box_iou(boxes[queries], target.boxes[rows]).diag()
        quality = (scores[pairs] ** 0.25 * ious**0.75).detach().clamp(min=0.01)
        wanted = torch.zeros_like(logits).index_put(pairs, quality)
        weights = scores**2 * ~in_crowd(boxes.detach(), target.crowds)[:, None]
        errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        losses = set_losses(logits, boxes, target, scale, queries, rows)
        losses["class"] = (errors * weights.index_put(pairs, torch.ones_like(quality))).sum()
        return {name: loss / self.options.groups for name, loss in losses.items()}
