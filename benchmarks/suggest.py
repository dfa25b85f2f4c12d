"""Do the images of `subset --suggest` make a better detector than as many random ones?

    make compare IMAGES=photos LABELS=labels.json VAL=val.json OUT=out
    python benchmarks/suggest.py out labels.json val.json

The random choices are those of `make compare`, from stage 2. Each seed clusters the proposals afresh, so
it suggests other images. LABELS must cover every image that was pretrained on.
"""

from pathlib import Path

import click
import numpy as np
from running import aptdet

from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.sources import locate_images


def write_labels_of(chosen: Path, labels: Path, output: Path) -> None:
    boxes = locate_images(read_boxes(labels))
    positions = pair_images(read_boxes(chosen).images, boxes.images)
    if (positions < 0).any():
        raise click.ClickException(f"{labels}: lacks some of the suggested images")
    write_boxes(boxes.take_images(np.sort(positions)), output)


@click.command(help=__doc__)
@click.argument("out", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.argument("val", type=click.Path(exists=True, path_type=Path))
@click.option("--fraction", default="0.05", help="One of compare's FRACTIONS.")
@click.option("--cache", type=click.Path(path_type=Path), help="compare's CACHE.  [default: OUT/cache]")
def main(out: Path, labels: Path, val: Path, fraction: str, cache: Path | None) -> None:
    stored, scores = ("--cache", cache or out / "cache"), []
    for trial in sorted(out.glob(f"compare/{fraction}-seed*")):
        seed, count = trial.name.split("seed")[1], len(read_boxes(trial / "labels.json").images)
        chosen, few, run = (trial / f"suggested{ending}" for ending in ("-images.h5", "-labels.json", ""))
        classes = aptdet("cluster", out / "proposals.h5", "--seed", seed)
        aptdet("subset", "--suggest", count, "-o", chosen, given=classes)
        write_labels_of(chosen, labels, few)
        aptdet("train", few, "--init", out / "stage2", "--seed", seed, *stored, "-o", run)
        found = aptdet("predict", run, val, *stored)
        aptdet("evaluate", "--truth", val, "--json", "-o", trial / "suggested.json", given=found)
        boxes = [len(read_boxes(file)) for file in (trial / "labels.json", few)]
        click.echo(f"seed {seed}: {count} images hold {boxes[0]} boxes at random, {boxes[1]} as suggested")
        scores += [trial / "stage2.json", trial / "suggested.json"]
    click.echo(aptdet("tabulate", *scores), nl=False)


if __name__ == "__main__":
    main()
