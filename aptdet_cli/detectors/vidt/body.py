"""ViDT's body: [DET] tokens that travel through a Swin beside its patches, borrowing its weights.

Patches never attend to the tokens, so the Swin is timm's, unchanged, and can be exported as it is.
"""

import math
from typing import Any

import torch
from timm.layers import DropPath
from timm.models.swin_transformer import PatchMerging, SwinTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from aptdet_cli.backbones import Backbone
from aptdet_cli.errors import UserError


class Body(nn.Module):
    def __init__(self, backbone: Backbone, token_count: int, width: int, drop_path: float) -> None:
        super().__init__()
        if not isinstance(backbone.net, SwinTransformer):
            raise UserError(
                f"{backbone.name}: vidt needs a Swin backbone; use one such as swin_tiny_patch4_window7_224"
            )
        blocks = [block for stage in backbone.net.layers for block in stage.blocks]
        for depth, block in enumerate(blocks):
            block.drop_path1 = block.drop_path2 = DropPath(drop_path * depth / (len(blocks) - 1))
        backbone.net.norm.requires_grad_(False)  # ViDT has no output norm
        self.channels = [*backbone.channels[1:], width]
        self.tokens = nn.Parameter(torch.empty(1, token_count, backbone.channels[0]))
        self.positions = nn.Parameter(torch.empty(1, token_count, width))
        self.position_maps = nn.ModuleList(nn.Linear(width, block.dim) for block in blocks)
        self.extra_merge = PatchMerging(backbone.channels[-1], width)
        for table in (self.tokens, self.positions):
            nn.init.trunc_normal_(table, std=0.02)

    def forward(self, backbone: Backbone, pixels: Tensor, filled: Tensor) -> tuple[list[Tensor], Tensor]:
        """Maps [B, C, h, w] at strides 8 to 64, and the tokens [B, N, C].

        `filled` [B, 2] is the share of the batch's width and height that each image takes.
        """
        swin = backbone.net
        patches = swin.patch_embed(backbone.normalise(pixels))  # [B, h, w, C]
        tokens: Tensor = self.tokens  # one set serves the whole batch until it meets the patches
        position_maps = iter(self.position_maps)
        maps = []
        for stage in swin.layers:
            patches = stage.downsample(patches)
            if isinstance(stage.downsample, PatchMerging):
                tokens = stage.downsample.reduction(stage.downsample.norm(tokens.repeat(1, 1, 4)))
            for block in stage.blocks:
                positions = next(position_maps)(self.positions)
                if stage is swin.layers[-1]:
                    tokens = tokens.expand(len(patches), -1, -1)
                    tokens = _token_block(block, tokens, positions, *_patch_keys(block, patches, filled))
                else:
                    tokens = _token_block(block, tokens, positions)
                patches = block(patches)
            maps.append(patches)
        return [level.permute(0, 3, 1, 2) for level in [*maps[1:], self.extra_merge(patches)]], tokens


def unpadded_cells(height: int, width: int, filled: Tensor) -> Tensor:
    """[B, height, width] whether each cell of a map touches its image."""
    rows = torch.arange(height, device=filled.device) / height < filled[:, 1:]
    columns = torch.arange(width, device=filled.device) / width < filled[:, :1]
    return rows[:, :, None] & columns[:, None, :]


def _token_block(
    block: Any, tokens: Tensor, positions: Tensor, patches: Tensor | None = None, seen: Tensor | None = None
) -> Tensor:
    """One Swin block on tokens [B, N, C], which attend to each other and to `seen` [B, P] of `patches`."""
    count = tokens.shape[1]
    sources = block.norm1(tokens) + positions
    if patches is not None and seen is not None:
        sources = torch.cat([sources, patches], 1)
        seen = F.pad(seen, (count, 0), value=True)[:, None, None]
    heads = block.attn.qkv(sources).unflatten(2, (3, block.attn.num_heads, -1))
    queries, keys, values = heads.permute(2, 0, 3, 1, 4)  # each [B, heads, N + P, C / heads]
    attended = F.scaled_dot_product_attention(queries[:, :, :count], keys, values, seen)
    tokens = tokens + block.drop_path1(block.attn.proj(attended.transpose(1, 2).flatten(2)))
    return tokens + block.drop_path2(block.mlp(block.norm2(tokens)))


def _patch_keys(block: Any, patches: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
    """Normed patches with a sine code of their place [B, P, C], and which of them are not padding [B, P]."""
    _, height, width, channels = patches.shape
    seen = unpadded_cells(height, width, filled)
    waves = 10000 ** -(torch.arange(channels // 4, device=patches.device) / (channels // 4))
    codes = []
    for axis in (1, 2):
        place = (seen.cumsum(axis) - 0.5) / seen.sum(axis, keepdim=True).clamp(min=1)
        angles = 2 * math.pi * place[..., None] * waves
        codes.append(torch.stack([angles.sin(), angles.cos()], 4).flatten(3))
    return (block.norm1(patches) + torch.cat(codes, 3)).flatten(1, 2), seen.flatten(1)
