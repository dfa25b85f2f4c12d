"""From what the user asked for to the run that answers it: its recipe and its identity."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.detectors import DEFAULT_DETECTOR
from aptdet_cli.detectors.factory import default_recipe, recipe_of, with_all_options
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.runs import CARD, Run, digest_of, file_digest, open_run
from aptdet_cli.recipes import load_recipe, override
from aptdet_cli.recipes.schema import Recipe
from aptdet_cli.training.stepping import count_steps


def shorthand_overrides(
    backbone: str | None, weights: str | None, epochs: float | None, steps: int | None
) -> list[str]:
    """The recipe values that these options of `train` stand for."""
    values: dict[str, object] = {
        "model.backbone": backbone,
        "model.weights": weights,
        "schedule.steps": steps,
    }
    if epochs:
        values |= {f"schedule.{key}": 0 for key in ("steps", "min_steps", "max_steps")}
        values["schedule.epochs"] = epochs
    return [
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value is not None
    ]


def choose_recipe(
    name: str | None, detector: str | None, like: Recipe | None, overrides: list[str], labels: Boxes
) -> Recipe:
    """The named recipe or the detector's default; with the model of `like`, if given; then the overrides."""
    if like and detector not in (None, like.model.detector):
        raise UserError(f"--detector {detector}: the model to start from is {like.model.detector}; drop one")
    detector = like.model.detector if like else detector
    real_labels = labels.classes.clustering is None and labels.scores is None
    source = name or default_recipe(detector or DEFAULT_DETECTOR, real_labels)
    recipe = load_recipe(source)
    if like:
        recipe = replace(recipe if name else _at_scale_of(like, recipe), model=like.model)
    elif detector and detector != recipe.model.detector:
        recipe = replace(recipe, model=load_recipe(default_recipe(detector, real_labels)).model)
    recipe = override(asdict(recipe), overrides, source)
    if not (recipe.schedule.steps or recipe.schedule.epochs or recipe.schedule.min_steps):
        raise UserError(f"{source}: the schedule has no length; give --epochs or --steps")
    return replace(recipe, model=with_all_options(recipe.model))


def _at_scale_of(like: Recipe, recipe: Recipe) -> Recipe:
    """A default recipe goes on at the image size that the starting weights know."""
    sizes = replace(recipe.input, short_side=like.input.short_side, long_side=like.input.long_side)
    crop = recipe.augment.crop * sizes.short_side // recipe.input.short_side
    return replace(recipe, input=sizes, augment=replace(recipe.augment, crop=crop))


def plan_run(
    folder: Path,
    recipe: Recipe,
    labels: Boxes,
    source: Path | None,
    init: Run | None,
    validation: Boxes | None,
    seed: int,
) -> Run:
    weights = recipe.model.weights
    if init:
        if recipe.model != with_all_options(recipe_of(init).model):
            raise UserError(
                f"{init.folder}: --init decides the model; drop --backbone, --weights and --set model.*"
            )
        weights = str(init.digest)
    elif weights not in ("hub", "none"):
        weights = file_digest(Path(weights))
    identity = {
        "labels": _digest_of_labels(labels),
        "recipe": digest_of(asdict(recipe)),
        "starting weights": weights,
        "validation labels": _digest_of_labels(validation) if validation else "none",
        "seed": str(seed),
    }
    origin = made_by("train", seed=seed)
    origin |= {"steps": count_steps(recipe.schedule, len(labels.images)), "images": len(labels.images)}
    origin |= {"labels": source and str(source.resolve()), "init": init and str(init.folder.resolve())}
    return Run(folder, asdict(recipe), labels.classes, identity, origin)


def as_begun(run: Run) -> Run:
    """The run as its folder has it, if the two differ only in recipe keys that a later release added."""
    if not (run.folder / CARD).exists():
        return run
    stored = open_run(run.folder)
    if run.identity | {"recipe": digest_of(stored.recipe)} == stored.identity:
        with suppress(UserError):  # a recipe that we cannot read is not this one
            recipe = recipe_of(stored)
            if replace(recipe, model=with_all_options(recipe.model)) == recipe_of(run):
                return replace(run, recipe=stored.recipe, identity=stored.identity)
    return run


def _digest_of_labels(labels: Boxes) -> str:
    """Of the content alone: the file may move, and its images with it."""
    digest = hashlib.sha256(digest_of([asdict(labels.classes), labels.images.names.tolist()]).encode())
    crowd_rows = None if labels.crowd is None else np.flatnonzero(labels.crowd)
    for column in (labels.offsets, labels.xywh, labels.labels, labels.scores, crowd_rows):
        if column is not None:
            digest.update(np.ascontiguousarray(column).data)
    if labels.masks:
        digest.update(np.ascontiguousarray(labels.masks.runs.data).data)
    return digest.hexdigest()
