"""The serial part of `featurize | propose` on a GPU: what remains for one thread if the models take no time.

    python benchmarks/serial.py PHOTO [--count N]

The photo goes through both programs' GPU paths and a real pipe, N times. Stubs stand in for the encoder and
for the method, and give arrays of the real sizes. Times are CPU time, after the buffers have filled. Decoding
and encoding masks are left out, as worker processes do them.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import numpy as np
import torch

from aptdet_cli.boxes import ImageSet
from aptdet_cli.discovery import proposer
from aptdet_cli.discovery.encoder import featurize_images
from aptdet_cli.discovery.workers import GPU_BATCH_SIZE
from aptdet_cli.formats.hdf5.features import ImageFeatures, read_features, write_features
from aptdet_cli.formats.hdf5.proposals import write_proposals
from aptdet_cli.formats.hdf5.records import Header

DEVICE = torch.device("meta")  # any but the CPU takes the GPU's path
SIZE, STRIDE, MAPS, CHANNELS = 448, 14, 3, 384  # of the default encoder
WARM_UP = 8 * GPU_BATCH_SIZE


def timed(name: str, records: Iterable[Any], count: int) -> Iterator[Any]:
    """Passes the records on, and times `count` from the middle of them."""
    clocks = []
    for number, record in enumerate(records):
        if number in (WARM_UP, WARM_UP + count):
            clocks.append(np.array([time.thread_time(), time.process_time()]))
        yield record
    main, whole = 1000 * (clocks[1] - clocks[0]) / count
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    click.echo(
        f"{name:10} {main:.2f} ms an image in the main thread, {whole:.2f} in all threads, {peak:.2f} GB"
    )


def featurize(photo: Path, count: int, pipe: Path) -> None:
    maps: list[np.ndarray] = []

    def encode(batch: list[ImageFeatures]) -> list[ImageFeatures]:
        if not maps:
            cells = (side // STRIDE for side in batch[0].pixels.shape[:2])
            shape = GPU_BATCH_SIZE, MAPS, *cells, CHANNELS
            maps.append(np.random.default_rng(0).random(shape, np.float32).astype(np.float16))
        return [replace(image, maps=list(own)) for image, own in zip(batch, maps[0], strict=False)]

    total = count + 2 * WARM_UP
    names = np.full(total, photo.name, np.dtypes.StringDType())
    images = ImageSet(photo.parent, names, np.arange(total), np.zeros((total, 2), np.int32))
    encoder = SimpleNamespace(device=DEVICE, stride=STRIDE, encode=encode)
    records = featurize_images(images, encoder, SIZE, None, None)
    write_features(timed("featurize", records, count), Header(images.root, {}, total), pipe)


def propose(count: int, pipe: Path, output: Path) -> None:
    real, drafts = proposer.draft_proposals, []

    def draft(images: list[ImageFeatures], **options: Any) -> list[proposer.Draft]:
        if not drafts:
            drafts.extend(real(images[:1], **options | {"device": torch.device("cpu")}))
        return [replace(drafts[0], image=(image.name, image.id, image.size)) for image in images]

    with mock.patch.object(proposer, "draft_proposals", draft), read_features(pipe) as (header, records):
        proposals = proposer.propose_regions(records, "trees", None, DEVICE, None, seed=0)
        write_proposals(timed("propose", proposals, count), header, output)


@click.command(help=__doc__)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--count", default=640)
def main(photo: Path, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := Path(folder, "pipe"))
        writer = multiprocessing.Process(target=featurize, args=(photo.resolve(), count, pipe))
        writer.start()
        propose(count, pipe, Path(folder, "proposals.h5"))
        writer.join()


if __name__ == "__main__":
    main()
