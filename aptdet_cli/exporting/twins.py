"""A timm backbone as transformers builds it: the configuration, and the weights under its names."""

import re
from typing import Any

from timm.models import VisionTransformer
from torch import Tensor, nn
from transformers import Dinov2WithRegistersConfig, RfDetrDinov2Config, TimmBackboneConfig

from aptdet_cli.backbones import Backbone

Weights = dict[str, Tensor]

VIT_NAMES = {
    r"^blocks\.": "encoder.layer.",
    r"attn\.proj": "attention.o_proj",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
    r"^norm\.": "layernorm.",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^cls_token": "embeddings.cls_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^pos_embed": "embeddings.position_embeddings",
}
# Some versions of transformers, such as 5.17, name the attention's layers thus.
LONGER_NAMES = {f"{name[0]}_proj": f"attention.{name}" for name in ("query", "key", "value")}
LONGER_NAMES["o_proj"] = "output.dense"
NEUTRAL_IF_ABSENT = ("mask_token", "register_tokens", "lambda1")  # unused, empty, and ones


def is_plain_vit(backbone: Backbone) -> bool:
    net = backbone.net
    return isinstance(net, VisionTransformer) and net.cls_token is not None and net.pos_embed is not None


def cnn_config(backbone: Backbone, layers: list[int]) -> Any:
    return TimmBackboneConfig(backbone=backbone.name, out_indices=layers)


def cnn_weights(backbone: Backbone, twin: nn.Module) -> Weights:
    """timm's `features_only` copy drops the head, and may spell `stages.0` as `stages_0`."""
    ours = {key.replace(".", "_"): value for key, value in backbone.net.state_dict().items()}
    return {key: ours[flat] for key in twin.state_dict() if (flat := key.replace(".", "_")) in ours}


def vit_config(backbone: Backbone, layers: list[int], for_rf_detr: bool) -> Any:
    """transformers' timm wrapper cannot resize a ViT's positions, but its DINOv2 can be any plain ViT."""
    net = backbone.net
    block = net.blocks[0]
    settings = {
        "hidden_size": net.embed_dim,
        "num_hidden_layers": len(net.blocks),
        "num_attention_heads": block.attn.num_heads,
        "mlp_ratio": block.mlp.fc1.out_features // net.embed_dim,
        "layer_norm_eps": block.norm1.eps,
        "image_size": net.patch_embed.img_size[0],
        "patch_size": net.patch_embed.patch_size[0],
        "out_indices": [layer + 1 for layer in layers],  # its stage 0 is the embedding
    }
    if for_rf_detr:
        return RfDetrDinov2Config(num_windows=1, **settings)
    # Even with no registers: the other DINOv2 of transformers resizes positions without antialiasing.
    return Dinov2WithRegistersConfig(num_register_tokens=net.num_reg_tokens, **settings)


def vit_weights(backbone: Backbone, twin: nn.Module) -> Weights:
    net = backbone.net
    weights = {key: value for key, value in twin.state_dict().items() if key.endswith(NEUTRAL_IF_ABSENT)}
    for key, value in net.state_dict().items():
        if key == "pos_embed" and net.no_embed_class:  # timm has added that row to the class token
            value = nn.functional.pad(value, (0, 0, 1, 0))
        for pattern, replacement in VIT_NAMES.items():
            key = re.sub(pattern, replacement, key)
        if "attn.qkv" in key:
            parts = zip("qkv", value.chunk(3), strict=True)
            weights |= {key.replace("attn.qkv", f"attention.{role}_proj"): part for role, part in parts}
        else:
            weights[key] = value
    if any(".attention.query." in key for key in twin.state_dict()):
        return {re.sub(r"\b[qkvo]_proj", lambda m: LONGER_NAMES[m[0]], key): weights[key] for key in weights}
    return weights
