"""Building a detector from a recipe, and from a run."""

import logging
import pkgutil

import torch
from safetensors.torch import load_file
from torch import Tensor

from aptdet_cli.backbones import load_backbone
from aptdet_cli.boxes import Classes
from aptdet_cli.detectors import entry_of, options_of
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.errors import UserError
from aptdet_cli.formats.runs import MODEL, Run
from aptdet_cli.recipes import recipe_of
from aptdet_cli.recipes.schema import Model

log = logging.getLogger(__name__)


def build_detector(model: Model, num_classes: int) -> Detector:
    """A new detector, of which only the backbone may be trained."""
    backbone, options = load_backbone(model.backbone, model.weights), options_of(model)
    depth, layers = len(backbone.strides), list(getattr(options, "layers", ()))
    if not all(-depth <= layer < depth for layer in layers):
        raise UserError(
            f"model.options.layers: {backbone.name} has no layers {layers}; "
            f"give some from 0 to {depth - 1}, or from -1 for the last"
        )
    return _class_of(model)(backbone, num_classes, options)


def _rebuild(run: Run, num_classes: int) -> Detector:
    model = recipe_of(run).model
    return _class_of(model)(load_backbone(model.backbone, "none"), num_classes, options_of(model))


def _class_of(model: Model) -> type[Detector]:
    return pkgutil.resolve_name(f"aptdet_cli.detectors.{entry_of(model.detector).place}")


def load_model(run: Run) -> Detector:
    """The run's trained detector. Nothing is downloaded."""
    detector = _rebuild(run, len(run.classes))
    detector.load_state_dict(load_file(run.folder / MODEL))
    return detector.eval()


def start_from(run: Run, classes: Classes) -> Detector:
    """The run's detector for these classes. If they are not the run's, its class layers start afresh."""
    if classes == run.classes:
        log.info("every layer starts from %s", run.folder)
        return load_model(run)
    detector = _rebuild(run, len(classes))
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
