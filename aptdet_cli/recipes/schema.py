"""Every value that a recipe can set, with its default and its meaning."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    detector: str = "lite"
    backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m"  # a timm name
    weights: str = "hub"  # "hub" for the name's own weights, "none" for scratch, or a file
    options: dict[str, Any] = field(default_factory=dict)  # the detector's own; see its Options


@dataclass(frozen=True)
class Input:
    short_side: int = 448  # images are resized to this,
    long_side: int = 784  # or less where the long side would pass this
    max_boxes: int = 0  # of labels that have scores, each image's best so many are learnt; 0 for all
    score_power: float = 0.0  # a label weighs (its score / the image's best) to this power (`lite` only)
    stored_images: int = 0  # up to so many images, a frozen backbone runs once on each, if the detector can


@dataclass(frozen=True)
class Augment:
    scale: tuple[float, float] = (1.0, 1.0)  # range of a random zoom on top of [input]
    crop: int = 0  # side of the square training sample; 0 keeps the whole image
    flip: float = 0.5  # the rest are probabilities
    mosaic: float = 0.0
    copy_paste: float = 0.0
    colour: float = 0.0


@dataclass(frozen=True)
class Schedule:
    batch: int = 16  # images per step, over all devices
    device_batch: int = 2  # images that one device holds at once; gradients accumulate up to `batch`
    epochs: float = 0.0
    min_steps: int = 0  # bounds on the steps that `epochs` gives; 0 for none
    max_steps: int = 0
    steps: int = 0  # if not 0, used in place of the three values above
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float = 1e-4
    freeze_backbone: bool = False
    backbone_lr_factor: float = 1.0
    class_lr_factor: float = 1.0
    weight_decay: float = 1e-4
    clip: float = 0.0  # largest gradient norm; 0 for none
    warmup_steps: int = 0
    decay: Literal["cosine", "steps"] = "steps"
    drops: tuple[float, ...] = ()  # with "steps": the shares of the run after which the rate drops
    drop_factor: float = 0.1


@dataclass(frozen=True)
class Recipe:
    about: str = ""
    model: Model = Model()
    input: Input = Input()
    augment: Augment = Augment()
    schedule: Schedule = Schedule()
