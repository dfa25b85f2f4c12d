"""Do the photos of `subset --suggest` make a better detector than random ones with as many boxes?

It works in the OUT of suite.py. Photos are taken, in the order given, until they hold as many boxes as ten
usual photos do. No run self-trains.
"""

import json
from pathlib import Path

import click
import numpy as np
from suite import ALL, SETS, Trial

from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.sources import locate_images

PHOTOS = 10
MOST_SUGGESTED = 200


def within_budget(order: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The start of `order` whose boxes come nearest to the budget."""
    return order[: 1 + np.abs(counts[order].cumsum() - PHOTOS * counts.mean()).argmin()]


def measure(trial: Trial, seed: int | None) -> str:
    """Without a seed, the photos are the suggested ones."""
    truth = locate_images(read_boxes(trial.data / "train" / ALL))
    if seed is None:
        line = f"aptdet subset {{boxes}} --suggest {MOST_SUGGESTED}"
        suggested = read_boxes(trial.file("suggested.h5", line, boxes=trial.stage0()))
        order = pair_images(suggested.images, truth.images)
    else:
        order = np.random.default_rng(seed).permutation(len(truth.images))
    counts = np.diff(truth.offsets)
    added, name = within_budget(order, counts), "suggested" if seed is None else f"random{seed}"
    write_boxes(truth.take_images(np.sort(added)), labels := trial.out / f"{name}-labels.json")
    run = trial.train(name, labels, "--recipe", "quick-finetune", "--init", trial.stage(1))
    score = json.loads(trial.evaluate(run, trial.data / "valid" / ALL).read_text())["AP"]
    return f"{name}: {len(added)} photos with {counts[added].sum()} boxes give AP {100 * score:.1f}"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(path_type=Path, exists=True))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--set", "sets", type=click.Choice(SETS), multiple=True, default=SETS)
@click.option("--seeds", default=1, help="How many random orders to try.")
def main(data: Path, out: Path, sets: tuple[str], seeds: int) -> None:
    for name in sets:
        (out / name).mkdir(parents=True, exist_ok=True)
        for seed in (None, *range(seeds)):
            click.echo(f"{name} {measure(Trial(data / name, out / name, 'quick', False), seed)}")


if __name__ == "__main__":
    main()
