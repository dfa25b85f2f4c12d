"""The [model.options] of `lite`. A new key needs a line in formats/run_migration.py."""

from dataclasses import dataclass

from aptdet_cli.recipes.settings import Settings, key


@dataclass(frozen=True)
class LiteOptions(Settings):
    width: int = key(96, "channels of the head", ge=8, multiple_of=8)
    layers: tuple[int, ...] = key((), "of the backbone, from 0 or from -1; [] for those of `featurize`")
    dropout: float = key(0.2, "of the backbone's channels", ge=0, lt=1)
    backbone_dropout: float = key(0.1, "share of samples in which the pixel path works alone", ge=0, lt=1)
    balanced: bool = key(True, "bring the backbone's channels to one scale, and compare centred cells")
    fixed_statistics: bool = key(True, "balance by statistics of the training set, not of each image")
    pixel_width: int = key(16, "channels of the pixel path's first level; 0 for one convolution", ge=0)
    edge_width: int = key(16, "channels of the edge head; with 0, near boxes vote on the edges", ge=0)
    mask_width: int = key(16, "channels of the mask head; 0 for none", ge=0)
    predict_iou: bool = key(True, "rank boxes by the IoU that the RoI and edge heads predict, too")
