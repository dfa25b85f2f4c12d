"""Proposals: what `propose` writes and `cluster` reads. Whatever reads boxes reads them too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aptdet_cli.formats.box_columns import mask_columns, masks_in
from aptdet_cli.formats.boxes import Masks, offsets_of
from aptdet_cli.formats.hdf5 import Columns, join_blocks
from aptdet_cli.formats.inputs import open_input
from aptdet_cli.formats.records import Header, Skipped, images_in, read_records, write_records
from aptdet_cli.formats.tables import open_table


@dataclass(frozen=True)
class ImageProposals:
    name: str
    id: int | str
    size: tuple[int, int]  # the upright image's own width and height
    xywh: np.ndarray  # [n, 4] in those pixels
    scores: np.ndarray  # [n]
    masks: Masks
    descriptors: np.ndarray  # [n, D] float16, with the same D where n is 0

    @property
    def nbytes(self) -> int:
        return 2 * self.descriptors.size


def write_proposals(records: Iterable[ImageProposals | Skipped], header: Header, output: Path | None) -> None:
    write_records("proposals", records, _to_columns, header, output)


@contextmanager
def read_proposals(
    source: Path | None, images_dir: Path | None = None
) -> Iterator[tuple[Header, Iterator[ImageProposals | Skipped]]]:
    with open_input(source) as opened, open_table(opened, "proposals") as table:
        yield read_records(opened, table, _from_columns, images_dir)


def _to_columns(images: list[ImageProposals]) -> Columns:
    blocks: list[Columns] = [
        {
            "box_counts": np.array([len(image.xywh)], np.int32),
            "xywh": np.asarray(image.xywh, np.float64).reshape(-1, 4),
            "scores": np.asarray(image.scores, np.float64),
            "descriptors": np.asarray(image.descriptors, np.float16),
            **mask_columns(image.masks),
        }
        for image in images
    ]
    return join_blocks(blocks)


def _from_columns(block: Columns) -> Iterator[ImageProposals]:
    offsets, masks = offsets_of(block["box_counts"]), masks_in(block)
    for index, image in enumerate(images_in(block)):
        rows = np.arange(offsets[index], offsets[index + 1])
        xywh, scores, descriptors = (block[name][rows] for name in ("xywh", "scores", "descriptors"))
        yield ImageProposals(*image, xywh, scores, masks.take(rows), descriptors)
