"""Every value that a recipe can set. A new key needs a line in formats/run_migration.py."""
# ruff: noqa: RUF009 (`key` makes a dataclass field)

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from aptdet_cli.recipes.settings import Settings, key

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Model(Settings):
    detector: str = key("lite", "one that `aptdet recipes` lists")
    backbone: str = key("vit_small_patch14_reg4_dinov2.lvd142m", "a timm name")
    weights: str = key("hub", 'the backbone\'s: "hub" for the name\'s own, "none" for scratch, or a file')
    options: dict[str, Any] = key({}, "the detector's own")


@dataclass(frozen=True)
class InputSettings(Settings):
    short_side: int = key(448, "pixels; images are resized to this", ge=16)
    long_side: int = key(784, "pixels; they are made smaller where the long side would pass this")
    object_side: int = key(
        0, "pixels; images grow until 3 labelled objects in 4 have this; 0 for never", ge=0
    )
    scale: float = key(0.0, "if not 0, images are resized by this factor, in place of the above", ge=0, le=8)
    tile: int = key(0, "pixels; an image of over 1.5 such squares is cut into them; 0 for never", ge=0)
    max_boxes: int = key(0, "of labels with scores, each image's best so many are learnt; 0 for all", ge=0)
    score_power: float = key(0.0, "lite and nano weigh labels by (score / image's best) to this power", ge=0)
    sure_score: float = key(0.0, "stands in for an image's best score where that is lower", ge=0)
    stored_images: int = key(0, "up to so many, their pixels and a frozen backbone's maps are stored", ge=0)
    views: int = key(0, "fewest augmented crops whose maps are stored; 0 stores the plain images'", ge=0)
    tone: Literal["auto", "high-byte"] = key(
        "auto", 'how deep pixels become 8 bits: "auto" finds their range, "high-byte" keeps the top 8 of 16'
    )

    @model_validator(mode="after")
    def _sides_in_order(self) -> Self:
        if self.short_side > self.long_side:
            raise ValueError("input.short_side is over input.long_side; lower the one or raise the other")
        return self


@dataclass(frozen=True)
class Augment(Settings):
    scale: tuple[float, float] = key((1.0, 1.0), "range of a random zoom on top of [input]")
    crop: int = key(0, "side of the square training sample; 0 keeps the whole image", ge=0)
    flip: Share = key(0.5, "probability of a left-right flip")
    mosaic: Share = key(0.0, "probability of joining four images")
    stitch: Share = key(0.0, "probability of a grid of 4 to 16 whole images, which teaches small objects")
    copy_paste: Share = key(0.0, "probability of pasting in another image's objects")
    colour: Share = key(0.0, "probability of colour jitter")
    random_crop: Share = key(0.0, "probability of DETR's crop: a random part of an image, enlarged")

    @model_validator(mode="after")
    def _scale_in_order(self) -> Self:
        if not 0 < self.scale[0] <= self.scale[1]:
            raise ValueError(f"augment.scale cannot be {list(self.scale)}; give [low, high], over 0")
        return self


@dataclass(frozen=True)
class Schedule(Settings):
    batch: int = key(16, "images a step, over all devices", ge=1)
    device_batch: int = key(2, "images that a device holds at once; gradients accumulate up to batch", ge=1)
    epochs: float = key(0.0, "passes over the images", ge=0)
    min_steps: int = key(0, "fewest steps, whatever epochs gives", ge=0)
    max_steps: int = key(0, "most steps, whatever epochs gives; 0 for no limit", ge=0)
    steps: int = key(0, "if not 0, used in place of the three values above", ge=0)
    rounds: int = key(0, "of self-training, after those steps, where train has --unlabelled", ge=0)
    round_steps: int = key(250, "steps in each round, up to as many as came first", ge=1)
    optimizer: Literal["adamw", "muon", "sgd"] = key("adamw", '"adamw", "muon", or "sgd" with momentum 0.9')
    cpu_bfloat16: bool = key(False, "use mixed precision on a CPU that has bfloat16, as on a GPU")
    lr: float = key(1e-4, "peak learning rate", ge=0)
    freeze_backbone: bool = key(False, "keep the backbone's weights as they start")
    backbone_lr_factor: float = key(1.0, "multiplies lr in the backbone", ge=0)
    class_lr_factor: float = key(1.0, "multiplies lr in the class layers", ge=0)
    lr_factors: dict[str, NonNegativeFloat] = key({}, "multiply lr in the modules of these names")
    weight_decay: float = key(1e-4, "of matrices and kernels; biases, norms and tokens have none", ge=0)
    clip: float = key(0.0, "largest gradient norm; 0 for none", ge=0)
    clip_each: bool = key(False, "clip each tensor's gradient on its own, as detectron2 does")
    warmup_steps: int = key(0, "of linear warm-up, up to a third of the run", ge=0)
    decay: Literal["cosine", "steps"] = key("steps", 'of lr: "cosine" to 0, or "steps" at the drops')
    drops: tuple[Share, ...] = key((), "shares of the run after which lr drops")
    drop_factor: float = key(0.1, "multiplies lr at each drop", ge=0)

    @model_validator(mode="after")
    def _drops_need_steps(self) -> Self:
        if self.drops and self.decay == "cosine":
            raise ValueError('cosine decay has no schedule.drops; empty them, or set schedule.decay="steps"')
        return self


@dataclass(frozen=True)
class Recipe(Settings):
    about: str = key("", "a description")
    model: Model = Model()
    input: InputSettings = InputSettings()
    augment: Augment = Augment()
    schedule: Schedule = Schedule()
