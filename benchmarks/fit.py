"""Can each detector fit a handful of real images, through `aptdet train`, `predict` and `evaluate`?

    python benchmarks/fit.py instances.json [DETECTOR...]

Each runs its quick recipe at a reduced size, with no augmentation. The labels are a COCO file with masks.
"""

import json
import os
import tempfile
from pathlib import Path

import click
import numpy as np
from running import aptdet

from aptdet_cli.detectors import DETECTORS
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.sources import locate_images

IMAGES = 4
LEAST_AP50, LEAST_MASK_AP50 = 0.9, 0.7
REDUCED = [
    "input.short_side=128",
    "input.long_side=192",
    "augment.scale=[1, 1]",
    "augment.crop=0",
    "augment.flip=0",
    "augment.mosaic=0",
    f"schedule.batch={IMAGES}",
    "schedule.steps=150",
]
# What a detector changes of the above.
SETTINGS: dict[str, list[str]] = {
    "rf-detr": ["schedule.steps=400"],
    "vidt": ["schedule.steps=200"],
}


def write_handful(source: Path, output: Path) -> None:
    """The first images with two to four boxes, each of which covers a twentieth of its image or more."""
    labels = locate_images(read_boxes(source))
    owners, counts = labels.image_of_rows(), np.diff(labels.offsets)
    small = labels.xywh[:, 2:].prod(1) < labels.images.sizes[owners].prod(1) / 20
    chosen = np.setdiff1d(np.flatnonzero((counts >= 2) & (counts <= 4)), owners[small])[:IMAGES]
    if len(chosen) < IMAGES:
        raise click.ClickException(f"{source}: fewer than {IMAGES} images have just a few large objects")
    write_boxes(labels.take_images(chosen), output)


def child_seconds() -> float:
    return os.times().children_user + os.times().children_system


@click.command(help=__doc__)
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.argument("detectors", nargs=-1, type=click.Choice(list(DETECTORS)))
@click.option("--set", "overrides", multiple=True, metavar="TABLE.KEY=VALUE", help="Change a recipe value.")
def main(labels: Path, detectors: tuple[str, ...], overrides: tuple[str, ...]) -> None:
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        truth = Path(folder, "handful.json")
        write_handful(labels, truth)
        print(f"{'detector':20}{'AP':>8}{'AP50':>8}{'mask AP50':>12}{'core-seconds':>15}")
        for name in detectors or list(DETECTORS):
            run, start = Path(folder, name), child_seconds()
            changes = [f"--set={change}" for change in (*REDUCED, *SETTINGS.get(name, ()), *overrides)]
            aptdet("train", truth, "--detector", name, *changes, "-o", run)
            card = json.loads(
                aptdet("evaluate", "--truth", truth, "--json", given=aptdet("predict", run, truth))
            )
            masks = card.get("mask_AP50")
            shown = "-" if masks is None else f"{masks:.3f}"
            seconds = child_seconds() - start
            print(f"{name:20}{card['AP']:8.3f}{card['AP50']:8.3f}{shown:>12}{seconds:15.0f}", flush=True)
            if card["AP50"] <= LEAST_AP50 or (masks is not None and masks <= LEAST_MASK_AP50):
                failed.append(name)
    if failed:
        raise click.ClickException(f"did not fit: {', '.join(failed)}")


if __name__ == "__main__":
    main()
