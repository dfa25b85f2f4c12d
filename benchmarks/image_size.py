"""How much AP a run keeps when its validation photos are joined into large images, or enlarged.

Photos are joined SIDE by SIDE, each in a cell of the largest one's size. Every row has the same photos.
"""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from PIL import Image

from aptdet_cli import Boxes, evaluate, load_detector, read_boxes
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.files.images import open_image
from aptdet_cli.formats.sources import locate_images
from aptdet_cli.inference.image_sets import Job

ENLARGEMENT = 4


def saved(truth: Boxes, pictures: list[Image.Image], folder: Path, **columns: np.ndarray) -> Boxes:
    folder.mkdir()
    names = [f"{number}.jpg" for number in range(len(pictures))]
    for name, picture in zip(names, pictures, strict=True):
        picture.save(folder / name, quality=95)
    images = image_set(folder, names, sizes=[picture.size for picture in pictures])
    return replace(truth, images=images, masks=None, areas=None, **columns)


def joined(truth: Boxes, side: int, folder: Path) -> Boxes:
    cell, places = truth.images.sizes.max(axis=0), np.arange(len(truth.images)) % side**2
    corners = np.column_stack([places % side, places // side]) * cell
    sheets = [Image.new("RGB", tuple(side * cell)) for _ in range(len(places) // side**2)]
    for index, corner in enumerate(corners.tolist()):
        sheets[index // side**2].paste(open_image(truth.images.path(index)), corner)
    xywh = truth.xywh + np.pad(corners, ((0, 0), (0, 2)))[truth.image_of_rows()]
    return saved(truth, sheets, folder, xywh=xywh, offsets=truth.offsets[:: side**2])


def enlarged(truth: Boxes, folder: Path) -> Boxes:
    sizes = enumerate((ENLARGEMENT * truth.images.sizes).tolist())
    pictures = [open_image(truth.images.path(index)).resize(size) for index, size in sizes]
    return saved(truth, pictures, folder, xywh=ENLARGEMENT * truth.xywh)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True))
@click.argument("val", type=click.Path(exists=True))
@click.option("--side", default=6)
@click.option("--sheets", default=1, help="How many large images to make.")
def main(run: str, val: str, side: int, sheets: int) -> None:
    truth = locate_images(read_boxes(val))
    truth = truth.take_images(np.linspace(0, len(truth.images) - 1, sheets * side**2).astype(int))
    predictor = load_detector(run).predictor()
    with tempfile.TemporaryDirectory() as folder:
        cases = {"as they are": truth, "joined": joined(truth, side, Path(folder, "joined"))}
        for name, boxes in (cases | {"enlarged": enlarged(truth, Path(folder, "enlarged"))}).items():
            start = time.process_time()
            found = Job(predictor, boxes.images, {}).all()
            seconds = round(time.process_time() - start, 1)
            card = evaluate(found, boxes)
            click.echo(json.dumps({"photos": name, "AP": round(100 * card["AP"], 1), "CPU seconds": seconds}))


if __name__ == "__main__":
    main()
