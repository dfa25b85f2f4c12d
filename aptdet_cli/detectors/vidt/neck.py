"""ViDT+'s neck: pyramid fusion, then a deformable decoder that refines boxes. There is no encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DeformableDetrConfig
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrDecoder

from aptdet_cli.amp import keep_in_float32
from aptdet_cli.detectors.vidt.body import unpadded_cells


def three_layers(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = width // 4
        self.layers = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, narrow, 1),
            nn.ReLU(),
            nn.Conv2d(narrow, narrow, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(narrow, width, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


class PyramidFusion(nn.Module):
    """The paper's EPFF: each map is added to the fused map above it."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, width, 1), nn.GroupNorm(32, width), Bottleneck(width))
            for count in reversed(channels)
        )
        self.from_above = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in channels[1:])
        self.outputs = nn.ModuleList(Bottleneck(width) for _ in channels[1:])

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Maps from fine to coarse -> [B, width, h, w] maps from coarse to fine."""
        coarsest, *finer = (layer(level) for layer, level in zip(self.inputs, reversed(maps), strict=True))
        fused = [coarsest]
        for level, from_above, output in zip(finer, self.from_above, self.outputs, strict=True):
            above = F.interpolate(fused[-1], level.shape[-2:], mode="bilinear", align_corners=True)
            fused.append(output(level + from_above(above)))
        return fused


class Decoder(nn.Module):
    def __init__(self, token_width: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.content = nn.Sequential(nn.Conv1d(token_width, width, 1), nn.GroupNorm(32, width))
        self.position = nn.Sequential(nn.Conv1d(width, width, 1), nn.GroupNorm(32, width))
        self.first_point = nn.Linear(width, 2)
        nn.init.xavier_uniform_(self.first_point.weight)
        nn.init.zeros_(self.first_point.bias)
        config = DeformableDetrConfig(
            d_model=width, decoder_layers=depth, decoder_ffn_dim=4 * width, dropout=dropout
        )
        self.layers = DeformableDetrDecoder(config).layers
        heads: list[Any] = [three_layers(width, 4) for _ in range(depth + 1)]
        self.box_heads = nn.ModuleList(heads)
        for head in heads:
            nn.init.zeros_(head[-1].weight)
            nn.init.zeros_(head[-1].bias)
        nn.init.constant_(heads[0][-1].bias[2:], -2.0)
        for module in (self.first_point, *heads):  # bfloat16 would move boxes by pixels
            keep_in_float32(module)

    def forward(
        self, tokens: Tensor, positions: Tensor, maps: list[Tensor], filled: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Queries [B, N, width] and boxes [B, N, 4], before the first layer and after each.

        Boxes are centre and size, as shares of the image without its padding.
        """
        queries = self.content(tokens.mT).mT
        positions = self.position(positions.mT).mT.expand_as(queries)
        shapes = [level.shape[-2:] for level in maps]
        seen = [unpadded_cells(rows, columns, filled).flatten(1) for rows, columns in shapes]
        memory = {
            "encoder_hidden_states": torch.cat([level.flatten(2) for level in maps], 2).mT,
            "encoder_attention_mask": torch.cat(seen, 1),
            "spatial_shapes_list": shapes,
        }
        boxes = (F.pad(self.first_point(positions), (0, 2)) + self.box_heads[0](queries)).sigmoid()
        sets = [(queries, boxes)]
        for layer, box_head in zip(self.layers, self.box_heads[1:], strict=True):
            boxes = boxes.detach()
            in_batch = boxes * filled.repeat(1, 2)[:, None]
            queries = layer(queries, positions, in_batch[:, :, None], **memory)
            boxes = (boxes.logit(eps=1e-5) + box_head(queries)).sigmoid()
            sets.append((queries, boxes))
        return sets
