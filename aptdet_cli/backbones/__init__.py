"""A timm network by name, behind one small interface for encoders and detectors alike."""

import logging
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from aptdet_cli.backbones import swin_nano  # noqa: F401 (adds its name to timm)
from aptdet_cli.backbones.checkpoints import exported_description, load_backbone_weights
from aptdet_cli.errors import UserError

# Whole tags only: "fcmae_ft_in1k" began without labels, and was then fine-tuned on them.
SELF_SUPERVISED_TAGS = {"dino", "lvd142m", "lvd1689m", "sat493m", "mae", "fcmae", "in1k_ijepa", "in22k_ijepa"}
HUB_TIMEOUT_SECONDS = 10


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, net: Any, pretraining: str = "none") -> None:
        super().__init__()
        self.name = name
        self.net: Any = net
        self.pretraining = pretraining  # "self-supervised", "trained on labels", "from a file" or "none"
        self.strides = [level["reduction"] for level in self.net.feature_info]  # one for each layer
        self.channels = [level["num_chs"] for level in self.net.feature_info]
        for statistic in ("mean", "std"):  # saved with the weights, as a name alone does not settle them
            self.register_buffer(statistic, torch.tensor(self.net.pretrained_cfg[statistic]).view(3, 1, 1))

    def usual_layers(self) -> list[int]:
        """The last layer and one before it. A ViT's neighbouring blocks are too alike, so one is skipped."""
        last = len(self.strides) - 1
        return [max(0, last - (2 if len(set(self.strides)) == 1 else 1)), last]

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def forward(self, pixels: Tensor, layers: list[int]) -> list[Tensor]:
        """[B, 3, H, W] from 0 to 1 -> a [B, C, H / stride, W / stride] map per layer, in rising order."""
        return self.net.forward_intermediates(
            self.normalise(pixels), indices=layers, norm=True, stop_early=True, intermediates_only=True
        )


def load_backbone(name: str, weights: str) -> Backbone:
    """`weights` is "hub" for the name's own, "none" for random ones, or a file."""
    if not timm.is_model(name):
        raise UserError(f"{name}: timm has no such model; timm.list_models() names them")
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*")) or "the name without its tag"
        raise UserError(f"{name}: timm has no such tag; use {known}") from error

    if weights == "none":
        return Backbone(name, _build(name))
    if weights == "hub":
        net = _build(name, file=_download(name, published), custom_load=False)
        self_supervised = published.tag in SELF_SUPERVISED_TAGS
        return Backbone(name, net, "self-supervised" if self_supervised else "trained on labels")

    file = Path(weights)
    if description := exported_description(file):
        net = _build(name, mean=description["mean"], std=description["std"])
    elif "." in name:
        net = _build(name)
    else:  # timm's default for a bare ViT name is 0.5, but SwAV, DINO and MoBY all use ImageNet's statistics
        net = _build(name, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
    load_backbone_weights(net, name, file)
    return Backbone(name, net, "from a file")


def backbone_name_in(file: Path | str) -> str | None:
    """The timm name that a backbone from `aptdet export` carries. Other weight files have none."""
    return exported_description(Path(file)).get("name")


def sizing_arguments(name: str) -> dict[str, bool]:
    """What `timm.create_model` needs to build a network that takes any input size."""
    published = timm.get_pretrained_cfg(name)
    return {"dynamic_img_size": True} if published and published.fixed_input_size else {}


def _build(name: str, **settings: Any) -> nn.Module:
    """`settings` replace those that timm publishes for the name."""
    unfit = UserError(f"{name}: gives no feature maps at any input size; choose a CNN, a ViT or a Swin")
    sizing = sizing_arguments(name)
    try:
        net = timm.create_model(
            name, pretrained="file" in settings, pretrained_cfg_overlay=settings, num_classes=0, **sizing
        )
    except TypeError as error:
        raise unfit from error
    # Some constructors swallow arguments that they do not know.
    if not hasattr(net, "forward_intermediates") or (sizing and not getattr(net, "dynamic_img_size", False)):
        raise unfit
    if sizing:
        net.patch_embed.dynamic_img_pad = True
    return net


def _download(name: str, published: Any) -> str:
    """The name's weights in the hub's cache, which is asked first so that no network is needed."""
    if published is None or not published.hf_hub_id:
        raise UserError(f'{name}: the hub has no weights for it; give a weights file, or "none"')
    repository, filename = published.hf_hub_id, published.hf_hub_filename or "model.safetensors"
    if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
        return cached
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # One request with no retries: the download itself would keep trying a dead network.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), timeout=HUB_TIMEOUT_SECONDS)
        return hub.hf_hub_download(repository, filename)
    except Exception as error:  # the hub's, its HTTP client's and the disk's errors share no other base
        cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        raise UserError(
            f"{name}: cannot download its weights ({cause}); "
            "fetch them into HF_HOME on a machine with internet, or give a weights file"
        ) from error
