"""Time and memory of `cluster` and of the boxes files, on generated proposals.

    OMP_NUM_THREADS=1 python benchmarks/scale.py --boxes 400000 --boxes 4000000

Each figure comes from a new process. Times are CPU time, which other work on the machine disturbs least.
The files go under TMPDIR: 4 million boxes need about 5 GB there.
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np

from aptdet_cli.boxes import ImageSet, Masks, Ragged
from aptdet_cli.boxes.rle import encode_mask
from aptdet_cli.boxes.shards import take_shard
from aptdet_cli.cli import aptdet
from aptdet_cli.discovery import pseudo_classes
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.hdf5.proposals import ImageProposals, write_proposals
from aptdet_cli.formats.hdf5.records import Header

BOXES_PER_IMAGE, SHARDS = 40, 8
SIZE, GRID = (500, 375), (148, 112)
MASKED_IMAGES = 500


def random_masks(random: np.random.Generator) -> Masks:
    """One image's worth of ellipses."""
    y, x = np.mgrid[0 : 1 : GRID[1] * 1j, 0 : 1 : GRID[0] * 1j]
    shapes = random.uniform([0.2, 0.2, 0.02, 0.02], [0.8, 0.8, 0.3, 0.3], (BOXES_PER_IMAGE, 4))
    runs = Ragged.of(encode_mask(np.hypot((x - cx) / rx, (y - cy) / ry) < 1) for cx, cy, rx, ry in shapes)
    return Masks(runs, np.tile(np.array(GRID, np.int32), (BOXES_PER_IMAGE, 1)))


def generate(folder: Path, boxes: int, width: int) -> None:
    random, count = np.random.default_rng(0), boxes // BOXES_PER_IMAGE
    centres, noise = (random.standard_normal((rows, width), np.float32) for rows in (5000, 50000))
    masks = random_masks(random)
    names = np.array([f"n{i // 1000:08}/{i:08}.JPEG" for i in range(count)], np.dtypes.StringDType())
    everything = ImageSet(folder, names, np.arange(count), np.zeros((count, 2), np.int32))

    def records(images: ImageSet) -> Iterator[ImageProposals]:
        for name, image_id in zip(images.names, images.ids, strict=True):
            xywh = random.uniform(1, 180, (BOXES_PER_IMAGE, 4)).round(1)
            centre, offset = (pool[random.integers(len(pool), size=len(xywh))] for pool in (centres, noise))
            scores = random.random(len(xywh)).round(4)
            yield ImageProposals(name, image_id, SIZE, xywh, scores, masks, centre + offset)

    for index in range(SHARDS):
        images, mark = take_shard(everything, (index, SHARDS))
        write_proposals(
            records(images), Header(folder, {"shard": mark}, len(images)), folder / f"shard{index}.h5"
        )


def seconds_of(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def run_cluster(folder: Path, classes: int, iterations: int) -> float:
    """The whole command, with the start of Python."""
    pseudo_classes.ITERATIONS = iterations
    shards = map(str, folder.glob("shard*.h5"))
    aptdet(["cluster", *shards, "-qk", str(classes), "-o", str(folder / "stage0.h5")], standalone_mode=False)
    return time.process_time()


def run_faiss(folder: Path, classes: int, iterations: int) -> float:
    """Only the fit and the search, on descriptors that are already in memory and normalised."""
    faiss = pseudo_classes.faiss  # loaded with the same choice of BLAS kernel
    shards = [h5py.File(path)["descriptors"] for path in sorted(folder.glob("shard*.h5"))]
    rows = np.concatenate(shards, dtype=np.float32)
    faiss.normalize_L2(rows)
    kmeans = faiss.Kmeans(rows.shape[1], classes, niter=iterations)
    return seconds_of(kmeans.train, rows) + seconds_of(kmeans.index.search, rows, 1)


def run_write(folder: Path, name: str, masks: bool, images: int | None = None) -> float:
    boxes = read_boxes(folder / "stage0.h5")
    boxes = boxes.take_images(np.arange(min(images, len(boxes.images)))) if images else boxes
    return seconds_of(write_boxes, boxes if masks else replace(boxes, masks=None), folder / name)


def run_open(path: Path) -> float:
    return seconds_of(read_boxes, path)


def with_peak(step: Callable[..., float | None], *arguments: Any) -> tuple[float | None, float]:
    return step(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def in_new_process(step: Callable[..., float | None], *arguments: Any) -> tuple[Any, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(with_peak, step, *arguments).result()


def report(title: str, step: Callable[..., float], *arguments: Any) -> float:
    seconds, peak = in_new_process(step, *arguments)
    click.echo(f"  {title:36} {seconds:7.2f} s {peak:6.2f} GB")
    return seconds


@click.command(help=__doc__)
@click.option("--boxes", "sizes", type=int, multiple=True, default=[400_000, 4_000_000])
@click.option("--width", default=384, help="Of the descriptors.")
@click.option("--classes", default=2048)
@click.option(
    "--iterations", default=pseudo_classes.ITERATIONS, help="Of k-means; memory does not depend on it."
)
@click.option("--cluster-only", is_flag=True)
def main(sizes: tuple[int, ...], width: int, classes: int, iterations: int, cluster_only: bool) -> None:
    for boxes in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            click.echo(f"{boxes:,} boxes in {SHARDS} shards, descriptors {width} wide, {classes} classes")
            in_new_process(generate, folder, boxes, width)
            ours = report("aptdet cluster", run_cluster, folder, classes, iterations)
            if not cluster_only:
                theirs = report("faiss alone", run_faiss, folder, classes, iterations)
                click.echo(f"  {'ratio':36} {ours / theirs:7.2f}")
                report("write HDF5, with masks", run_write, folder, "boxes.h5", True)
                report("open HDF5, with masks", run_open, folder / "boxes.h5")
                report("write JSON, no masks", run_write, folder, "boxes.json", False)
                report("open JSON, no masks", run_open, folder / "boxes.json")
                title = f"write JSON, masks of {MASKED_IMAGES} images"
                report(title, run_write, folder, "masks.json", True, MASKED_IMAGES)
            for pattern in ("shard*.h5", "stage0.h5", "boxes.json", "masks.json"):
                if size := sum(path.stat().st_size for path in folder.glob(pattern)):
                    click.echo(f"  {pattern:36} {size / 1e6:7.0f} MB")


if __name__ == "__main__":
    main()
