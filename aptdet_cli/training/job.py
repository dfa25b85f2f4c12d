"""A whole `train` job: claim the run's folder, set up the detector and its data, and run the loop."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from aptdet_cli.boxes import ONE_CLASS, Boxes
from aptdet_cli.data.dataset import TrainDataset
from aptdet_cli.data.feature_cache import ImageCache
from aptdet_cli.detectors.factory import build_detector, recipe_of, start_from
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.runs import Run, check_run, claim_run, open_run
from aptdet_cli.inference import detect_all
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.loop import run_loop
from aptdet_cli.training.planning import as_begun
from aptdet_cli.training.stepping import Stepper, count_steps

OWN_CACHE = "cache"  # inside the run, until it finishes

log = logging.getLogger(__name__)


def train_run(
    run: Run,
    labels: Boxes,
    init: Run | None,
    validation: Boxes | None,
    ranks: Ranks,
    *,
    seed: int,
    cache: Path | None,
    move_outdated: bool,
    save_seconds: float,
) -> None:
    recipe = recipe_of(run)
    schedule = recipe.schedule
    if schedule.batch < ranks.world_size:
        raise UserError(
            f"{ranks.world_size} ranks cannot share a batch of {schedule.batch}; raise schedule.batch"
        )
    torch.set_num_threads(ranks.cores)
    torch.manual_seed(seed)  # every rank starts from the same weights
    detector = start_from(init, run.classes) if init else build_detector(recipe.model, len(run.classes))
    pretraining = init.origin["backbone pretraining"] if init else detector.backbone.pretraining
    masks = detector.learns_masks and labels.masks is not None  # or the mask head is untrained, and unused
    run = replace(run, origin=run.origin | {"backbone pretraining": pretraining, "masks": masks})
    if ranks.world_size > 1 and ranks.device.type == "cuda" and schedule.batch % ranks.world_size == 0:
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(detector)
    detector.to(ranks.device)

    def photos_of(boxes: Boxes) -> ImageCache:
        photos = ImageCache(boxes.images, recipe.input, detector.pad_multiple)
        if schedule.freeze_backbone:
            share = slice(ranks.rank, None, ranks.world_size)
            photos = photos.stored_in(cache or run.folder / OWN_CACHE, detector, share)
            ranks.barrier()
        return photos

    with ExitStack() as stack:
        if ranks.first:
            run = as_begun(run)
            stack.enter_context(claim_run(run, move_outdated))
            check_run(open_run(run.folder))
        if ranks.totals(ranks.first and run.finished) == [1]:
            log.info("%s is already trained", run.folder)
            return
        log.info(
            "%s on %s (%s): %d images, %d classes, %d steps of %d, on %s",
            *(
                recipe.model.detector,
                recipe.model.backbone,
                pretraining,
                len(labels.images),
                len(run.classes),
            ),
            *(count_steps(schedule, len(labels.images)), schedule.batch, ranks.device),
        )
        with_masks = detector.learns_masks or recipe.augment.copy_paste > 0
        samples = TrainDataset(labels, photos_of(labels), recipe.augment, with_masks, seed)
        validate = (
            partial(_validate, detector, run, photos_of(validation), validation) if validation else None
        )
        run_loop(run, Stepper(detector, schedule, ranks), samples, validate, save_seconds)
        if ranks.first:
            shutil.rmtree(run.folder / OWN_CACHE, ignore_errors=True)


def _validate(detector: Detector, run: Run, photos: ImageCache, truth: Boxes) -> dict[str, float]:
    class_agnostic = run.classes.clustering is not None or run.classes == ONE_CLASS
    found = detect_all(detector, run.classes, photos, masks=False)
    return score_boxes(found, truth, class_agnostic=class_agnostic)
