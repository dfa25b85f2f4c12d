"""From what the user asked for to the run that answers it: its labels, recipe and identity."""

import hashlib
import json
import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.data.labels import hold_out, is_named, read_labels
from aptdet_cli.data.scale import choose_scale
from aptdet_cli.data.subsets import choose_classes
from aptdet_cli.detectors import DEFAULT_DETECTOR, default_recipe, with_all_options
from aptdet_cli.errors import UserError
from aptdet_cli.files.identity import content_digests, fingerprint
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.runs import (
    CARD,
    Run,
    digest_of,
    dotted,
    file_digest,
    open_finished_run,
    open_run,
    stored_or_new,
)
from aptdet_cli.formats.sources import find_images
from aptdet_cli.hardware import device_name
from aptdet_cli.recipes import load_recipe, merge, override, recipe_of, users_values
from aptdet_cli.recipes.schema import Recipe
from aptdet_cli.training import launcher
from aptdet_cli.training.scheduler import phases_of

MOST_UNLABELLED = 1000  # images that self-training labels in each round
LEAST_UNLABELLED = 2  # for each labelled image
NAMED_SHARE = 0.25  # of the epochs, for named boxes that self-training will go on to improve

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
    scale: float | None
    class_agnostic: bool
    unlabelled: Path | None
    val: Path | None
    val_images: Path | None
    val_classes: str | None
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
        values |= {"schedule.steps": self.steps, "input.scale": self.scale}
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
    unlabelled: ImageSet | None = None

    @property
    def phases(self) -> list[range]:
        return _phases(recipe_of(self.run), self.labels, self.unlabelled)


def plan_run(request: Request) -> Plan:
    init = open_finished_run(request.init) if request.init else None
    labels, validation = read_labels(request.boxes, request.images_dir, request.class_agnostic), None
    if request.val:
        validation = read_labels(request.val, request.val_images, request.class_agnostic)
        labels = hold_out(labels, validation, request.val)
        if request.val_classes:
            validation = _boxes_of_classes(validation, request.val_classes)
    labels_digest = _digest_of_labels(labels)
    source, recipe = _choose_recipe(request, init, labels, labels_digest)
    stated = users_values(request.recipe, request.all_overrides())
    if init:
        _check_model_is_kept(recipe, stated.get("model", {}), init)
    unlabelled = _unlabelled(request, recipe, labels, validation)
    weights = str(init.digest) if init else recipe.model.weights
    identity = {
        "labels": labels_digest,
        "images": _digest_of_images(labels.images),
        "unlabelled images": _digest_of_images(unlabelled) if unlabelled else "none",
        "recipe": digest_of(asdict(recipe)),
        "starting weights": weights if init or weights in ("hub", "none") else file_digest(Path(weights)),
        "validation labels": _digest_of_labels(validation) if validation else "none",
        "kept weights": "best" if request.keep_best else "final",
        "seed": str(request.seed),
    }
    origin = made_by("train", seed=request.seed) | {
        "steps": _phases(recipe, labels, unlabelled)[-1].stop,
        "images": len(labels.images),
        "recipe": source,
        "labels": request.boxes and str(request.boxes.resolve()),
        "init": init and str(init.folder.resolve()),
    }
    run = Run(request.output, asdict(recipe), labels.classes, identity, origin)
    run = stored_or_new(run, set(dotted(stated)))
    run = replace(run, origin=origin | {"scale": choose_scale(labels, recipe_of(run).input).measured()})
    return Plan(run, labels, validation, init, unlabelled)


def _phases(recipe: Recipe, labels: Boxes, unlabelled: ImageSet | None) -> list[range]:
    named = is_named(labels) & bool(unlabelled)
    images, mixed = np.where(named, NAMED_SHARE, 1).sum(), bool(named.any() and not named.all())
    schedule = replace(recipe.schedule, rounds=recipe.schedule.rounds + mixed)  # one on the drawn boxes alone
    return phases_of(schedule, math.ceil(images), unlabelled is not None)


def _boxes_of_classes(validation: Boxes, names: str) -> Boxes:
    """Every image stays, so a false box counts wherever it is. A class without true boxes has no AP."""
    chosen = choose_classes(validation.classes, names, "--val-classes")
    validation = validation.keep(np.isin(validation.labels, chosen))
    if validation.crowd.all() if validation.crowd is not None else not len(validation):
        raise UserError("--val-classes: --val has no box of these classes; choose others")
    return validation


def _choose_recipe(request: Request, init: Run | None, labels: Boxes, digest: str) -> tuple[str, Recipe]:
    """The named recipe or the detector's default, with the model of --init or --model-of, then overrides."""
    like = recipe_of(init) if init else load_recipe(request.model_of) if request.model_of else None
    if like and request.detector not in (None, like.model.detector):
        raise UserError(
            f"--detector {request.detector}: the model to start from is {like.model.detector}; drop one"
        )
    detector = like.model.detector if like else request.detector
    real_labels = labels.classes.clustering is None and labels.scores is None
    source = request.recipe or _default_recipe(request, detector or DEFAULT_DETECTOR, real_labels, digest)
    recipe = load_recipe(source)
    if like:
        recipe = replace(recipe if request.recipe else _at_scale_of(like, recipe), model=like.model)
    elif detector and detector != recipe.model.detector:
        recipe = replace(recipe, model=load_recipe(default_recipe(detector, real_labels)).model)
    elif not request.recipe and "weights" in users_values(None, request.all_overrides()).get("model", {}):
        # A file of weights must fit the same backbone on every device.
        recipe = replace(recipe, model=load_recipe(default_recipe(recipe.model.detector, real_labels)).model)
    recipe = override(asdict(recipe), request.all_overrides(), source)
    schedule = recipe.schedule
    if not (schedule.steps or schedule.epochs or schedule.min_steps):
        raise UserError(f"{source}: the schedule has no length; give --epochs or --steps")
    if schedule.batch < (world_size := launcher.world_size()):
        log.warning("the batch is raised from %d to %d, one image for each rank", schedule.batch, world_size)
        schedule = replace(schedule, batch=world_size)
    return source, replace(recipe, model=with_all_options(recipe.model), schedule=schedule)


def _default_recipe(request: Request, detector: str, real_labels: bool, labels_digest: str) -> str:
    """The one for this device, unless the output holds a run that began on these labels with the other."""
    usual, for_gpu = (default_recipe(detector, real_labels, on_gpu) for on_gpu in (False, True))
    if usual == for_gpu:
        return usual
    if (request.output / CARD).exists():
        stored = open_run(request.output)
        earlier = stored.origin.get("recipe", usual)  # older releases had only that default
        if earlier in (usual, for_gpu) and stored.identity["labels"] == labels_digest:
            return earlier
    return for_gpu if device_name(request.device).startswith("cuda") else usual


def _at_scale_of(like: Recipe, recipe: Recipe) -> Recipe:
    """A default recipe goes on at the image size that the starting weights know."""
    sizes = replace(recipe.input, short_side=like.input.short_side, long_side=like.input.long_side)
    sizes = replace(sizes, scale=like.input.scale)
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


def _unlabelled(request: Request, recipe: Recipe, labels: Boxes, validation: Boxes | None) -> ImageSet | None:
    """A sample of --unlabelled, less the photos with drawn boxes, if self-training is worth doing on it."""
    if not request.unlabelled:
        return None
    if not recipe.schedule.rounds or len(labels.images) > (recipe.input.stored_images or MOST_UNLABELLED):
        why = "these labels are many" if recipe.schedule.rounds else "the recipe's schedule.rounds is 0"
        log.info("%s is not self-trained on, as %s", request.unlabelled, why)
        return None
    images = find_images(request.unlabelled, distinct=True)
    total = len(images)
    images = images.take(np.unique(np.linspace(0, total - 1, MOST_UNLABELLED).astype(int)))
    sampled, drawn = len(images), labels.take_images(np.flatnonzero(~is_named(labels))).images
    if total >= LEAST_UNLABELLED * len(drawn):
        for known in (drawn, validation and validation.images):
            images = images.take(np.flatnonzero(~is_copy(images, known))) if known else images
    if total * len(images) / sampled < max(1, LEAST_UNLABELLED * len(drawn)):
        log.info("%s: too few of its images lack labels for self-training to help", request.unlabelled)
        return None
    return images


def _digest_of_images(images: ImageSet) -> str:
    return fingerprint(content_digests(map(images.path, range(len(images)))))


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
