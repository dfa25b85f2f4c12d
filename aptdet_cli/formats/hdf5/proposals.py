"""Proposals: what `propose` writes and `cluster` reads. Whatever reads boxes reads them too."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Masks
from aptdet_cli.formats.hdf5.box_columns import mask_columns
from aptdet_cli.formats.hdf5.file import Columns, join_blocks
from aptdet_cli.formats.hdf5.records import Header, Skipped, write_records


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
