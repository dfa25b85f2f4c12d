"""The one training loop. Stages differ only in their labels, their starting weights and their recipe."""

import logging
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import NoReturn

import numpy as np
import torch

from aptdet_cli.data.dataset import Load
from aptdet_cli.data.loading import STOP_SIGNALS, data_loader
from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import Skips
from aptdet_cli.formats.runs import Run
from aptdet_cli.progress import progress
from aptdet_cli.training.checkpoints import Position, load_checkpoint, save_checkpoint, save_finished
from aptdet_cli.training.feeding import Feed
from aptdet_cli.training.journal import Journal
from aptdet_cli.training.planning import Request
from aptdet_cli.training.scheduler import learning_rate
from aptdet_cli.training.stepping import Stepper

VALIDATIONS = 8
MOST_BAD_STEPS_IN_A_ROW = 10

log = logging.getLogger(__name__)


def run_loop(
    run: Run,
    stepper: Stepper,
    feed: Feed,
    validate: Callable[[], dict[str, float]] | None,
    request: Request,
) -> None:
    ranks, images = stepper.ranks, len(feed.plan.labels.images)
    phases = feed.plan.phases
    steps = phases[-1].stop
    position = load_checkpoint(run, stepper)
    if not request.keep_best:
        position.best = {}
    if position.step:
        log.info("resuming at step %d of %d", position.step, steps)
    remaining = range(position.step, steps)
    skips, seen_broken = Skips(images), set[str]()
    bad_steps: list[Load] = []
    saved_at = time.monotonic()
    stops: list[int] = []  # requests to stop, which wait for the step in hand
    rounds = {phase.start for phase in phases[1:]}  # their data takes minutes to make, so they begin saved

    def stop(*_: object) -> NoReturn:
        raise UserError(f"{run.folder}: stopped at step {position.step} of {steps}; run again to resume")

    with (
        _on_stop_signals(lambda number, _: stops.append(number)),
        closing(_loads(feed, phases, position.step, stepper)) as loads,
        Journal(run, position, steps, ranks.first) as journal,
    ):
        if ranks.first:
            journal.copy_to(request.trackers)
        for step in progress(remaining, steps, "steps", done=position.step):
            with _on_stop_signals(stop) if step in rounds else nullcontext():
                if step in rounds and stops:  # it came while the last round was being saved
                    stop()
                load, rate = next(loads)
            if isinstance(load, UserError):
                raise load
            for name in load.broken.keys() - seen_broken:
                seen_broken.add(name)
                skips.add(name, load.broken[name])
                journal.note(skipped=name)

            torch.manual_seed(np.random.SeedSequence([request.seed, step, ranks.rank]).generate_state(1)[0])
            losses = stepper.step(load.batches, rate)
            position.step = step + 1
            if losses is None:
                bad_steps.append(load)
                _report_bad_step(run, bad_steps, position.step, steps)
            else:
                bad_steps.clear()
                journal.add_losses(losses, rate)

            if position.step == steps:
                feed.finish()
            if validate and ranks.first and (steps - position.step) % math.ceil(steps / VALIDATIONS) == 0:
                _note_scores(validate(), stepper, position, journal, request.keep_best)
            stopping = ranks.total(len(stops))
            due = position.step in rounds or time.monotonic() - saved_at > request.save_every
            if ranks.first and (stopping or due):
                save_checkpoint(run, stepper, position)
                saved_at = time.monotonic()
            if stopping:
                ranks.barrier()  # a launcher kills the rest as soon as one rank exits
                stop()
        if ranks.first:
            save_finished(run, stepper, position)
            if position.best:
                best = 100 * max(record.get("AP", 0) for record in position.records)
                log.warning("kept the weights of AP %.1f, which is optimistic, as --val chose them", best)
    ranks.barrier()


def _loads(feed: Feed, phases: list[range], done: int, stepper: Stepper) -> Generator:
    """Each remaining step's load and learning rate. A phase's data is made only once the last has ended."""
    for number, phase in enumerate(phases):
        if steps := range(max(done, phase.start), phase.stop):
            numbers = (_sample_numbers(step, stepper) for step in steps)
            with closing(
                data_loader(feed.phase(number), numbers, stepper.ranks.device, stepper.ranks.cores)
            ) as loads:
                for step, load in zip(steps, loads, strict=True):
                    yield load, learning_rate(stepper.schedule, step - phase.start, len(phase))


def _sample_numbers(step: int, stepper: Stepper) -> list[list[int]]:
    """This rank's share of the step, in batches that fit its device."""
    ranks, schedule = stepper.ranks, stepper.schedule
    mine = np.array_split(np.arange(step * schedule.batch, (step + 1) * schedule.batch), ranks.world_size)[
        ranks.rank
    ]
    return [batch.tolist() for batch in np.array_split(mine, math.ceil(len(mine) / schedule.device_batch))]


def _report_bad_step(run: Run, bad_steps: list[Load], step: int, steps: int) -> None:
    if len(bad_steps) < min(MOST_BAD_STEPS_IN_A_ROW, steps):
        log.warning("step %d was skipped, as its loss is not finite", step)
        return
    names = ", ".join(list(dict.fromkeys(name for load in bad_steps for name in load.names))[:20])
    raise UserError(
        f"{run.folder}: the loss was not finite for {len(bad_steps)} steps in a row, on {names};"
        " check those images, or lower schedule.lr"
    )


def _note_scores(
    scores: dict[str, float], stepper: Stepper, position: Position, journal: Journal, keep_best: bool
) -> None:
    if keep_best and all(scores["AP"] >= record.get("AP", 0) for record in position.records):
        position.best = weights_of(stepper.detector)
    journal.note(AP=scores["AP"], AP50=scores["AP50"])
    log.info("step %d: AP %.1f, AP50 %.1f", position.step, 100 * scores["AP"], 100 * scores["AP50"])


@contextmanager
def _on_stop_signals(action: Callable[..., None]) -> Iterator[None]:
    before = [signal.signal(number, action) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)
