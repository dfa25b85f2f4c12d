"""ViDT's Swin-nano, a Swin-T of half the width. Importing this file adds it to timm's models."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from timm.models.swin_transformer import swin_tiny_patch4_window7_224
from torch import nn

default_cfgs = generate_default_cfgs({"swin_nano_patch4_window7_224": {"fixed_input_size": True}})


@register_model
def swin_nano_patch4_window7_224(pretrained: bool = False, **settings: Any) -> nn.Module:
    return swin_tiny_patch4_window7_224(pretrained, embed_dim=48, **settings)
