"""Do the photos of `subset --suggest` make a better detector than random ones with as many boxes?

It works in the OUT of suite.py. A round adds photos, in the order given, until they hold as many boxes as
ten usual photos do. The first round starts from nothing, and is suggested from stage 0. The second starts
from the suite's first ten photos, and is suggested from what its default run finds. No run self-trains.
"""

import json
from pathlib import Path

import click
import numpy as np
from suite import ALL, SETS, Trial

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.sources import locate_images

PHOTOS = 10
MOST_SUGGESTED = 200


def suggested(trial: Trial, round_: int, ten: Path) -> Boxes:
    if round_ == 1:
        line = f"aptdet subset {{boxes}} --suggest {MOST_SUGGESTED}"
        return read_boxes(trial.file("round1-order.h5", line, boxes=trial.stage0()))
    line = f"aptdet predict {{run}} {{images}} --cache {{cache}} | aptdet subset --suggest {MOST_SUGGESTED}"
    paths = {"run": trial.run("default", 0), "images": trial.data / "train", "cache": trial.out / "cache"}
    return read_boxes(trial.file("round2-order.h5", line + " --labels {ten}", ten=ten, **paths))


def within_budget(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The start of `order` whose boxes come nearest to the budget."""
    return order[: 1 + np.abs(counts[order].cumsum() - PHOTOS * counts.mean()).argmin()]


def measure(trial: Trial, round_: int, seed: int | None) -> str:
    """Without a seed, the photos are the suggested ones."""
    truth, ten = locate_images(read_boxes(trial.data / "train" / ALL)), trial.data / "train" / "_ten-0.json"
    known = pair_images(read_boxes(ten).images, truth.images)[: 0 if round_ == 1 else None]
    if seed is None:
        order = pair_images(suggested(trial, round_, ten).images, truth.images)
    else:
        order = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(truth.images)), known))
    counts = np.diff(truth.offsets)
    added = within_budget(order, counts)
    name = f"round{round_}-{'suggested' if seed is None else f'random{seed}'}"
    write_boxes(truth.take_images(np.sort([*known, *added])), labels := trial.out / f"{name}-labels.json")
    run = trial.train(name, labels, "--recipe", "quick-finetune", "--init", trial.stage(1))
    score = json.loads(trial.evaluate(run, trial.data / "valid" / ALL).read_text())["AP"]
    return f"{name}: {len(added)} photos with {counts[added].sum()} boxes give AP {100 * score:.1f}"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(path_type=Path, exists=True))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--set", "sets", type=click.Choice(SETS), multiple=True, default=SETS)
@click.option("--round", "rounds", type=click.IntRange(1, 2), multiple=True, default=[1, 2])
@click.option("--seeds", default=1, help="How many random orders to try.")
def main(data: Path, out: Path, sets: tuple[str], rounds: tuple[int], seeds: int) -> None:
    for name in sets:
        (out / name).mkdir(parents=True, exist_ok=True)
        for round_ in rounds:
            for seed in (None, *range(seeds)):
                click.echo(f"{name} {measure(Trial(data / name, out / name, 'quick', False), round_, seed)}")


if __name__ == "__main__":
    main()
