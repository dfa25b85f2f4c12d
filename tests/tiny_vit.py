"""A ViT of 18,000 weights, small enough to commit in a run. Importing this adds it to timm's models."""

from timm.models import generate_default_cfgs, register_model
from timm.models.vision_transformer import test_vit as larger_vit

default_cfgs = generate_default_cfgs({"tiny_vit_for_tests": {"fixed_input_size": True}})


@register_model
def tiny_vit_for_tests(pretrained=False, **settings):
    return larger_vit(pretrained, img_size=56, patch_size=14, embed_dim=16, depth=3, **settings)
