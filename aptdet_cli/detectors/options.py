"""Each detector's [model.options]. They are apart from the models, so that recipes are read without torch."""
# ruff: noqa: RUF009 (`key` makes a dataclass field)

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from aptdet_cli.recipes.settings import Settings, key

GroupWidth = Annotated[int, Field(ge=64, multiple_of=32)]  # GroupNorm's 32 groups, of two channels or more
Rate = Annotated[float, Field(ge=0, lt=1)]
Layers = Annotated[tuple[int, ...], Field(min_length=1)]


@dataclass(frozen=True)
class FcosOptions(Settings):
    width: GroupWidth = key(256, "channels of the pyramid and the head")
    convs: PositiveInt = key(4, "in each of the head's two towers")
    mask_convs: int = key(0, "in a mask head like Mask R-CNN's, which has 4; 0 for no masks", ge=0)


@dataclass(frozen=True)
class NanoOptions(Settings):
    width: PositiveInt = key(64, "channels of the pyramid and the head")
    convs: PositiveInt = key(2, "in each level's tower")


@dataclass(frozen=True)
class RcnnOptions(Settings):
    width: PositiveInt = key(256, "channels of the pyramid and the mask head")
    hidden: PositiveInt = key(1024, "width of the box head's two linear layers")
    mask_convs: PositiveInt = key(4, "in the mask head")
    regions: PositiveInt = key(512, "RoIs sampled from each image, up to a quarter of them positive")
    proposals: PositiveInt = key(2000, "for each image, in training")
    test_proposals: PositiveInt = key(1000, "for each image, in prediction")
    proposal_nms: float = key(0.7, "IoU of the RPN's NMS", gt=0, lt=1)


@dataclass(frozen=True)
class DeformableDetrOptions(Settings):
    layers: Layers = key((-3, -2, -1), "of the backbone; each is a level, and a coarser one is added")
    width: GroupWidth = key(256, "of the transformer")
    hidden: PositiveInt = key(1024, "width of the feed-forward layers")
    encoder_layers: PositiveInt = key(6, "depth of the encoder")
    decoder_layers: PositiveInt = key(6, "depth of the decoder")
    queries: PositiveInt = key(300, "each can find one object")
    refine_boxes: bool = key(False, "each decoder layer starts from the last one's box, with its own heads")
    dropout: Rate = key(0.1, "in the transformer")


@dataclass(frozen=True)
class RfDetrOptions(Settings):
    layers: Layers = key((-10, -7, -4, -1), "of the backbone, joined into one map")
    width: GroupWidth = key(256, "of the projector and the decoder")
    hidden: PositiveInt = key(2048, "width of the feed-forward layers")
    projector_blocks: PositiveInt = key(3, "depth of the projector")
    decoder_layers: PositiveInt = key(3, "depth of the decoder")
    queries: PositiveInt = key(300, "each can find one object")
    groups: PositiveInt = key(13, "sets of queries that learn side by side; only the first predicts")


@dataclass(frozen=True)
class VidtOptions(Settings):
    tokens: PositiveInt = key(300, "[DET] tokens, each of which can find one object")
    width: GroupWidth = key(256, "of the neck and the heads")
    decoder_layers: PositiveInt = key(6, "depth of the decoder")
    dropout: Rate = key(0.1, "in the decoder")
    drop_path: Rate = key(0.2, "of the Swin's last block; ViDT+ nano has 0")
