"""Building a detector from a recipe, and from a run."""

import logging
import pkgutil
from dataclasses import asdict, replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from aptdet_cli.backbones import load_backbone
from aptdet_cli.boxes import Classes
from aptdet_cli.detectors import DEFAULT_DETECTOR, DETECTORS
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.errors import UserError
from aptdet_cli.formats.runs import MODEL, Run
from aptdet_cli.recipes import recipe_names
from aptdet_cli.recipes.checking import fill
from aptdet_cli.recipes.schema import Model, Recipe

log = logging.getLogger(__name__)


def detector_class(name: str) -> type[Detector]:
    if name not in DETECTORS:
        raise UserError(f"{name}: no such detector; choose from {', '.join(DETECTORS)}")
    return pkgutil.resolve_name(f"aptdet_cli.detectors.{DETECTORS[name]}")


def default_recipe(detector: str, real_labels: bool) -> str:
    detector_class(detector)
    name = "quick" if detector == DEFAULT_DETECTOR else f"quick-{detector}"
    return f"{name}-finetune" if real_labels and f"{name}-finetune" in recipe_names() else name


def recipe_of(run: Run) -> Recipe:
    return fill(Recipe, run.recipe, str(run.folder))


def with_all_options(model: Model) -> Model:
    """The same model, with the detector's defaults spelled out."""
    return replace(model, options=asdict(_options_of(model)))


def _options_of(model: Model) -> Any:
    return fill(detector_class(model.detector).Options, model.options, model.detector, "model.options.")


def build_detector(model: Model, num_classes: int) -> Detector:
    kind = detector_class(model.detector)
    return kind(load_backbone(model.backbone, model.weights), num_classes, _options_of(model))


def load_detector(run: Run) -> Detector:
    """The run's trained detector. Nothing is downloaded."""
    detector = build_detector(replace(recipe_of(run).model, weights="none"), len(run.classes))
    detector.load_state_dict(load_file(run.folder / MODEL))
    return detector.eval()


def start_from(run: Run, classes: Classes) -> Detector:
    """The run's detector for these classes. If they are not the run's, its class layers start afresh."""
    if classes == run.classes:
        log.info("every layer starts from %s", run.folder)
        return load_detector(run)
    detector = build_detector(replace(recipe_of(run).model, weights="none"), len(classes))
    layers = detector.class_layers()
    fresh = {name: value for name, value in detector.state_dict().items() if is_within(name, layers)}
    detector.load_state_dict(load_file(run.folder / MODEL) | fresh)
    log.info(
        "the classes are not those of %s, so these layers start afresh: %s", run.folder, ", ".join(layers)
    )
    return detector


def is_within(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """A copy that safetensors accepts: on the CPU, contiguous, and with no shared memory."""
    state = module.state_dict()
    return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}
