"""RF-DETR, Roboflow's real-time detector, on the projector and decoder of transformers."""

import math
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import RfDetrConfig, RfDetrDinov2Config, RfDetrForObjectDetection

from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.detr.base import (
    Prediction,
    QueryDetector,
    initialise_as_published,
    initialise_heads,
)
from aptdet_cli.detectors.detr.losses import matched_ious, outside_crowds
from aptdet_cli.detectors.detr.matcher import Matches
from aptdet_cli.detectors.interface import Target
from aptdet_cli.detectors.options import RfDetrOptions


class RfDetr(QueryDetector):
    def __init__(self, backbone: Backbone, num_classes: int, options: RfDetrOptions) -> None:
        super().__init__(backbone, num_classes, options)
        self.groups = options.groups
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

    def class_loss(self, logits: Tensor, boxes: Tensor, targets: list[Target], matches: Matches) -> Tensor:
        """Align-DETR's IoU-aware cross-entropy (IA-BCE), which teaches a score to follow its box's IoU."""
        pairs, scores = (*matches.queries, matches.labels), logits.sigmoid()
        quality = (scores[pairs] ** 0.25 * matched_ious(boxes, matches) ** 0.75).detach().clamp(min=0.01)
        wanted = torch.zeros_like(logits).index_put(pairs, quality)
        weights = scores**2 * outside_crowds(boxes, targets)[..., None]
        errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return (errors * weights.index_put(pairs, torch.ones_like(quality))).sum()
