"""A simulated user, who names a gallery's tiles from the truth.

    make gallery IMAGES=photos OUT=out
    python benchmarks/naming.py out/gallery.json truth.json >names.csv
    make finetune IMAGES=photos OUT=out NAMES=names.csv VAL=val.json

It sees the first 100 tiles, and names one if at least 4 of its 8 crops match true boxes of one class at
IoU 0.5. TRUTH labels the photos that the gallery was made from.
"""

import csv
import json
from collections import Counter
from pathlib import Path

import click
import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.spreadsheets import as_text
from aptdet_cli.naming.candidates import iou
from aptdet_cli.naming.labelling import objects_of

LEAST_CROPS, LEAST_IOU = 4, 0.5


def name_tiles(tiles: list[dict], truth: Boxes) -> dict[str, str]:
    files = sorted({crop["file_name"] for tile in tiles for crop in tile["crops"]})
    images = dict(zip(files, pair_images(image_set(None, files), truth.images).tolist(), strict=True))
    if missing := [file for file in files if images[file] < 0]:
        raise click.ClickException(f"the truth lacks {missing[0]}")
    names = {}
    for tile in tiles:
        votes: Counter[int] = Counter()
        for crop in tile["crops"]:
            rows = truth.rows(images[crop["file_name"]])
            overlaps = iou(np.array([crop["bbox"]], float), truth.xywh[rows])[0]
            if overlaps.max(initial=0) >= LEAST_IOU:
                votes[truth.labels[rows][overlaps.argmax()]] += 1
        for label, count in votes.most_common(1):
            if count >= LEAST_CROPS:
                names[tile["id"]] = truth.classes.names[label]
    return names


def with_mistakes(names: dict[str, str], truth: Boxes, share: float, seed: int) -> dict[str, str]:
    """That share of the names, changed to another of the truth's classes."""
    rng, classes = np.random.default_rng(seed), {truth.classes.names[label] for label in set(truth.labels)}
    wrong = rng.permutation(list(names))[: round(share * len(names))].tolist() if len(classes) > 1 else []
    return names | {tile: str(rng.choice(sorted(classes - {names[tile]}))) for tile in wrong}


@click.command(help=__doc__)
@click.argument("gallery", type=click.File("rb"))
@click.argument("truth", type=click.Path(exists=True, path_type=Path))
@click.option("--tiles", default=100, show_default=True, help="How many tiles the user sees.")
@click.option("--wrong", type=click.FloatRange(0, 1), default=0.0, help="The share of wrong names, as 0.1.")
@click.option("--seed", default=0, help="Of the wrong names.")
@click.option("-o", "--output", type=click.File("w", atomic=True), default="-")
def main(gallery, truth: Path, tiles: int, wrong: float, seed: int, output) -> None:
    seen, labels = json.load(gallery)[:tiles], objects_of(read_boxes(truth))
    names = with_mistakes(name_tiles(seen, labels), labels, wrong, seed)
    rows = [(tile, as_text(name)) for tile, name in names.items()]
    csv.writer(output, lineterminator="\n").writerows([("id", "name"), *rows])
    click.echo(f"named {len(names)} of {len(seen)} tiles: {dict(Counter(names.values()))}", err=True)


if __name__ == "__main__":
    main()
