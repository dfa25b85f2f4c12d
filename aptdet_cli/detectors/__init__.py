"""The table of detectors. It imports none of their models, so that recipes are read without torch."""

from dataclasses import asdict, replace
from typing import NamedTuple

from aptdet_cli.detectors import options
from aptdet_cli.detectors.lite.options import LiteOptions
from aptdet_cli.errors import UserError
from aptdet_cli.recipes import recipe_names
from aptdet_cli.recipes.schema import Model
from aptdet_cli.recipes.settings import Settings, validate


class Entry(NamedTuple):
    place: str  # of the class, within this package
    options: type[Settings]


DEFAULT_DETECTOR = "lite"
DETECTORS = {
    "lite": Entry("lite.model:Lite", LiteOptions),
    "cascade-mask-rcnn": Entry("rcnn.cascade:CascadeMaskRcnn", options.RcnnOptions),
    "deformable-detr": Entry("detr.deformable_detr:DeformableDetr", options.DeformableDetrOptions),
    "fcos": Entry("fcos:Fcos", options.FcosOptions),
    "mask-rcnn": Entry("rcnn.model:MaskRcnn", options.RcnnOptions),
    "nano": Entry("nano:Nano", options.NanoOptions),
    "rf-detr": Entry("detr.rf_detr:RfDetr", options.RfDetrOptions),
    "vidt": Entry("vidt.model:Vidt", options.VidtOptions),
}


def entry_of(detector: str) -> Entry:
    if detector not in DETECTORS:
        raise UserError(f"{detector}: no such detector; choose from {', '.join(DETECTORS)}")
    return DETECTORS[detector]


def default_recipe(detector: str, real_labels: bool, on_gpu: bool = False) -> str:
    entry_of(detector)
    name = f"quick-{detector}" if detector != DEFAULT_DETECTOR else "quick-gpu" if on_gpu else "quick"
    return f"{name}-finetune" if real_labels and f"{name}-finetune" in recipe_names() else name


def options_of(model: Model) -> Settings:
    return validate(entry_of(model.detector).options, model.options, model.detector, "model.options.")


def with_all_options(model: Model) -> Model:
    """The same model, with the detector's defaults spelled out."""
    return replace(model, options=asdict(options_of(model)))
