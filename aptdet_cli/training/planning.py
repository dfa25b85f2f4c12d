"""From what the user asked for to the run that answers it: its labels, recipe and identity. No torch."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.data.labels import hold_out, read_labels
from aptdet_cli.detectors import DEFAULT_DETECTOR, default_recipe, with_all_options
from aptdet_cli.errors import UserError
from aptdet_cli.files.identity import content_digests, fingerprint
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.runs import Run, digest_of, dotted, file_digest, open_finished_run, stored_or_new
from aptdet_cli.recipes import load_recipe, merge, override, recipe_of, users_values
from aptdet_cli.recipes.schema import Recipe
from aptdet_cli.training import launcher
from aptdet_cli.training.scheduler import count_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The arguments of `aptdet train`."""

    boxes: Path | None
    output: Path
    recipe: str | None
    detector: str | None
    backbone: str | None
    weights: str | None
    init: Path | None
    model_of: str | None
    epochs: float | None
    steps: int | None
    class_agnostic: bool
    val: Path | None
    val_images: Path | None
    keep_best: bool
    overrides: tuple[str, ...]
    move_outdated: bool
    save_every: float
    trackers: tuple[str, ...]
    cache: Path | None
    images_dir: Path | None
    device: str | None
    seed: int

    def all_overrides(self) -> list[str]:
        """Those of --set, and those that other options stand for."""
        values: dict[str, object] = {"model.backbone": self.backbone, "model.weights": self.weights}
        values["schedule.steps"] = self.steps
        if self.epochs:
            values |= {f"schedule.{key}": 0 for key in ("steps", "min_steps", "max_steps")}
            values["schedule.epochs"] = self.epochs
        given = {key: value for key, value in values.items() if value is not None}
        return [*self.overrides, *(f"{key}={json.dumps(given[key], ensure_ascii=False)}" for key in given)]


@dataclass(frozen=True)
class Plan:
    run: Run
    labels: Boxes
    validation: Boxes | None
    init: Run | None


def plan_run(request: Request) -> Plan:
    init = open_finished_run(request.init) if request.init else None
    labels, validation = read_labels(request.boxes, request.images_dir, request.class_agnostic), None
    if request.val:
        validation = read_labels(request.val, request.val_images, request.class_agnostic)
        labels = hold_out(labels, validation, request.val)
    recipe = _choose_recipe(request, init, labels)
    stated = users_values(request.recipe, request.all_overrides())
    if init:
        _check_model_is_kept(recipe, stated.get("model", {}), init)
    weights = str(init.digest) if init else recipe.model.weights
    identity = {
        "labels": _digest_of_labels(labels),
        "images": fingerprint(content_digests(map(labels.images.path, range(len(labels.images))))),
        "recipe": digest_of(asdict(recipe)),
        "starting weights": weights if init or weights in ("hub", "none") else file_digest(Path(weights)),
        "validation labels": _digest_of_labels(validation) if validation else "none",
        "kept weights": "best" if request.keep_best else "final",
        "seed": str(request.seed),
    }
    origin = made_by("train", seed=request.seed) | {
        "steps": count_steps(recipe.schedule, len(labels.images)),
        "images": len(labels.images),
        "most boxes": _most_boxes(labels, recipe),
        "labels": request.boxes and str(request.boxes.resolve()),
        "init": init and str(init.folder.resolve()),
    }
    run = Run(request.output, asdict(recipe), labels.classes, identity, origin)
    return Plan(stored_or_new(run, set(dotted(stated))), labels, validation, init)


def _choose_recipe(request: Request, init: Run | None, labels: Boxes) -> Recipe:
    """The named recipe or the detector's default, with the model of --init or --model-of, then overrides."""
    like = recipe_of(init) if init else load_recipe(request.model_of) if request.model_of else None
    if like and request.detector not in (None, like.model.detector):
        raise UserError(
            f"--detector {request.detector}: the model to start from is {like.model.detector}; drop one"
        )
    detector = like.model.detector if like else request.detector
    real_labels = labels.classes.clustering is None and labels.scores is None
    source = request.recipe or default_recipe(detector or DEFAULT_DETECTOR, real_labels)
    recipe = load_recipe(source)
    if like:
        recipe = replace(recipe if request.recipe else _at_scale_of(like, recipe), model=like.model)
    elif detector and detector != recipe.model.detector:
        recipe = replace(recipe, model=load_recipe(default_recipe(detector, real_labels)).model)
    recipe = override(asdict(recipe), request.all_overrides(), source)
    schedule = recipe.schedule
    if not (schedule.steps or schedule.epochs or schedule.min_steps):
        raise UserError(f"{source}: the schedule has no length; give --epochs or --steps")
    if schedule.batch < (world_size := launcher.world_size()):
        log.warning("the batch is raised from %d to %d, one image for each rank", schedule.batch, world_size)
        schedule = replace(schedule, batch=world_size)
    return replace(recipe, model=with_all_options(recipe.model), schedule=schedule)


def _at_scale_of(like: Recipe, recipe: Recipe) -> Recipe:
    """A default recipe goes on at the image size that the starting weights know."""
    sizes = replace(recipe.input, short_side=like.input.short_side, long_side=like.input.long_side)
    crop = recipe.augment.crop * sizes.short_side // recipe.input.short_side
    return replace(recipe, input=sizes, augment=replace(recipe.augment, crop=crop))


def _check_model_is_kept(recipe: Recipe, stated_model: dict, init: Run) -> None:
    theirs = dotted({"model": init.recipe["model"]})
    for key, value in dotted({"model": merge(asdict(recipe.model), stated_model)}).items():
        if value != theirs.get(key):
            raise UserError(
                f"{init.folder}: --init decides the model, whose {key} is {json.dumps(theirs.get(key))}, not "
                f"{json.dumps(value)}; drop that from your recipe or options, or drop --init"
            )


def _most_boxes(labels: Boxes, recipe: Recipe) -> int:
    most = int(np.diff(labels.offsets).max())
    return most if labels.scores is None else min(most, recipe.input.max_boxes or most)


def _digest_of_labels(labels: Boxes) -> str:
    """Of the content alone: the file may move, and its images with it."""
    classes = {key: getattr(labels.classes, key) for key in ("ids", "names", "clustering")}
    digest = hashlib.sha256(digest_of([classes, labels.images.names.tolist()]).encode())
    crowd_rows = None if labels.crowd is None else np.flatnonzero(labels.crowd)
    for column in (labels.offsets, labels.xywh, labels.labels, labels.scores, crowd_rows):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    if labels.masks:
        digest.update(np.ascontiguousarray(labels.masks.runs.data).data)
    return digest.hexdigest()
