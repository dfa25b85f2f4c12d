"""A whole `train` job: claim the run's folder, set up the detector and its data, and run the loop."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm  # torch's own deletes the activation inside timm's norms

from aptdet_cli.boxes import ONE_CLASS, Boxes
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.detectors.factory import build_detector, start_from
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.runs import Run, check_run, claim_run, open_run
from aptdet_cli.inference.image_sets import Job
from aptdet_cli.inference.predictor import Predictor
from aptdet_cli.recipes import recipe_of
from aptdet_cli.training.distributed import Ranks, join_ranks
from aptdet_cli.training.feeding import Feed
from aptdet_cli.training.loop import run_loop
from aptdet_cli.training.planning import Plan, Request, plan_run
from aptdet_cli.training.stepping import Stepper

OWN_CACHE = "cache"  # inside the run, until it finishes

log = logging.getLogger(__name__)


def train_run(request: Request, plan: Plan | None = None) -> None:
    """Only the first rank reads the labels and writes the run. `plan` is `plan_run(request)`, if known."""
    with join_ranks(request.device) as ranks, ExitStack() as stack:
        torch.set_num_threads(ranks.cores)
        detector = None
        if ranks.first:
            plan = plan or plan_run(request)
            detector = _first_weights(plan, request.seed)  # before the claim, so a mistake leaves no folder
            plan = replace(plan, run=_described(plan, detector))
            stack.enter_context(claim_run(plan.run, request.move_outdated))
            check_run(open_run(request.output))
            if plan.run.finished:
                log.info("%s is already trained", request.output)
                plan = None
        if plan := ranks.share(plan, request.output / OWN_CACHE / "labels"):
            _train(plan, detector or _first_weights(plan, request.seed), request, ranks)
            if ranks.first:
                shutil.rmtree(request.output / OWN_CACHE, ignore_errors=True)


def _first_weights(plan: Plan, seed: int) -> Detector:
    torch.manual_seed(seed)
    if plan.init:
        return start_from(plan.init, plan.run.classes)
    return build_detector(recipe_of(plan.run).model, len(plan.run.classes))


def _described(plan: Plan, detector: Detector) -> Run:
    pretraining = plan.init.origin["backbone pretraining"] if plan.init else detector.backbone.pretraining
    masks = detector.learns_masks and plan.labels.masks is not None  # or the mask head is left unused
    masks |= bool(detector.masks_are_optional and plan.init and plan.init.origin["masks"])
    return replace(plan.run, origin=plan.run.origin | {"backbone pretraining": pretraining, "masks": masks})


def _train(plan: Plan, detector: Detector, request: Request, ranks: Ranks) -> None:
    run, labels, validation, recipe = plan.run, plan.labels, plan.validation, recipe_of(plan.run)
    schedule = recipe.schedule
    if ranks.world_size > 1 and ranks.device.type == "cuda" and schedule.batch % ranks.world_size == 0:
        convert_sync_batchnorm(detector)
    detector.to(ranks.device)

    if not request.recipe:
        log.info("recipe %s, by default; --recipe chooses another", run.origin["recipe"])
    model = f"{recipe.model.detector} on {recipe.model.backbone} ({run.origin['backbone pretraining']})"
    sizes = len(labels.images), len(run.classes), run.origin["steps"], schedule.batch
    log.info("%s: %d images, %d classes, %d steps of %d, on %s", model, *sizes, ranks.device)
    if empty := np.count_nonzero(np.diff(labels.offsets) == 0):
        log.info("%d of the %d images have no boxes, and are learnt as background", empty, len(labels.images))
    feed = Feed(plan, detector, ranks, request.seed, run.folder / OWN_CACHE, request.cache)
    if not plan.init:
        feed.calibrate()
    if detector.masks_are_optional and detector.learns_masks and labels.masks is None:
        detector.get_submodule("masks").requires_grad_(False)  # or weight decay would wear it away
    validate = None
    if validation:
        stored = feed.cache and len(validation.images) <= recipe.input.stored_images
        stored = stored and ranks.device.type == "cpu"  # the cache runs the backbone image by image
        cache = FeatureCache(detector, request.cache or run.folder / OWN_CACHE) if stored else None
        validate = partial(_validate, Predictor(detector, run.classes, feed.scale, cache=cache), validation)
    run_loop(run, Stepper(detector, schedule, ranks), feed, validate, request)


def _validate(predictor: Predictor, truth: Boxes) -> dict[str, float]:
    predictor.detector.eval()
    class_agnostic = predictor.classes.clustering is not None or predictor.classes == ONE_CLASS
    return score_boxes(Job(predictor, truth.images, {}).all(), truth, class_agnostic=class_agnostic)
