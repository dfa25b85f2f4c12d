"""Deformable DETR (Zhu et al., 2021), on the encoder and decoder of transformers."""

import torch
from torch import Tensor, nn
from transformers import DeformableDetrConfig, DeformableDetrModel, ResNetConfig
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrMLPPredictionHead

from aptdet_cli.amp import keep_in_float32
from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.detr.base import (
    Prediction,
    QueryDetector,
    initialise_as_published,
    initialise_heads,
)
from aptdet_cli.detectors.options import DeformableDetrOptions


class DeformableDetr(QueryDetector):
    def __init__(self, backbone: Backbone, num_classes: int, options: DeformableDetrOptions) -> None:
        super().__init__(backbone, num_classes, options)
        width, stages = options.width, list(range(1, len(self.layers) + 1))
        config = DeformableDetrConfig(
            # This backbone only tells the model our channels, and is deleted below.
            backbone_config=ResNetConfig(
                hidden_sizes=self.channels, depths=[1] * len(stages), out_indices=stages
            ),
            num_feature_levels=len(stages) + 1,
            d_model=width,
            encoder_ffn_dim=options.hidden,
            decoder_ffn_dim=options.hidden,
            encoder_attention_heads=width // 32,
            decoder_attention_heads=width // 32,
            encoder_layers=options.encoder_layers,
            decoder_layers=options.decoder_layers,
            num_queries=options.queries,
            with_box_refine=options.refine_boxes,
            dropout=options.dropout,
            activation_dropout=options.dropout,
            attention_dropout=options.dropout,
            auxiliary_loss=True,
            class_cost=2,
        )
        self.net = DeformableDetrModel(config)
        del self.net.backbone.model
        initialise_as_published(self.net)
        for layer in self.net.encoder.layers:
            _skip_overflow_check(layer, options.dropout)

        heads = range(options.decoder_layers if options.refine_boxes else 1)
        class_heads = [nn.Linear(width, num_classes) for _ in heads]
        box_heads = [DeformableDetrMLPPredictionHead(width, width, 4, 3) for _ in heads]
        self.class_embed, self.bbox_embed = nn.ModuleList(class_heads), nn.ModuleList(box_heads)
        for class_head, box_head in zip(class_heads, box_heads, strict=True):
            initialise_heads(class_head, box_head)
        nn.init.constant_(box_heads[0].layers[-1].bias[2:], -2)  # first boxes span an eighth of the image
        for module in (self.net.reference_points, *box_heads):  # bfloat16 would move boxes by up to 5 pixels
            keep_in_float32(module)
        if options.refine_boxes:
            self.net.decoder.bbox_embed = box_heads  # a plain list, or they would be saved twice

    def class_layers(self) -> list[str]:
        return ["class_embed"]

    def predictions(self, maps: list[Tensor], pixels: Tensor, valid: Tensor) -> list[Prediction]:
        self.net.backbone.model = lambda _: maps
        output = self.net(pixels, pixel_mask=valid)
        starts = [output.init_reference_points, *output.intermediate_reference_points.unbind(1)]
        results = []
        for layer, state in enumerate(output.intermediate_hidden_states.unbind(1)):
            head = layer % len(self.class_embed)
            start = starts[layer].float().logit(eps=1e-5)  # [B, queries, 2] a centre, or [..., 4] a box
            boxes = self.bbox_embed[head](state) + torch.nn.functional.pad(start, (0, 4 - start.shape[2]))
            results.append((self.class_embed[head](state), boxes.sigmoid()))
        return results


def _skip_overflow_check(layer: nn.Module, dropout: float) -> None:
    """In training, each encoder layer waits for the device to look for infinities. `Stepper` looks once.

    The layer's own flag governs only that check and one dropout, which moves into its attention.
    """
    layer.register_forward_pre_hook(lambda own, _: setattr(own, "training", False))
    layer.get_submodule("self_attn").register_forward_hook(
        lambda own, _, output: (nn.functional.dropout(output[0], dropout, own.training), *output[1:])
    )
