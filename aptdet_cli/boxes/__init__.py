"""Boxes in memory: flat arrays with per-image offsets.

ImageNet makes 43 million boxes. A Python object for each would take tens of gigabytes, and
reference counts would copy them into every loader worker. Arrays are small and stay shared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

OPTIONAL_COLUMNS = ("scores", "crowd", "areas", "difficult")  # of Boxes


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """[N] lengths -> [N + 1] starts."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def gather_ranges(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions that the chosen ranges cover, in order, and those ranges' new offsets."""
    counts = offsets[chosen + 1] - offsets[chosen]
    packed = offsets_of(counts)
    return np.repeat(offsets[chosen] - packed[:-1], counts) + np.arange(packed[-1]), packed


@dataclass(frozen=True)
class Ragged:
    """Many byte strings in one buffer."""

    data: np.ndarray  # [total bytes] uint8
    offsets: np.ndarray  # [N + 1] int64

    @classmethod
    def of(cls, items: Iterable[bytes]) -> "Ragged":
        pieces = list(items)
        return cls(np.frombuffer(b"".join(pieces), np.uint8), offsets_of([len(piece) for piece in pieces]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def take(self, chosen: np.ndarray) -> "Ragged":
        return Ragged.of(self[index] for index in chosen)


@dataclass(frozen=True)
class ImageSet:
    """Which images, and where they are."""

    root: Path | None  # the absolute folder that the names start from; None when it is not known
    names: np.ndarray  # [N] numpy StringDType, with forward slashes
    ids: np.ndarray  # [N] int64, or StringDType where a user's file has ids that are not numbers
    sizes: np.ndarray  # [N, 2] int32: the upright image's width and height; 0 where not yet known

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return (self.root or Path()) / str(self.names[index])

    def take(self, chosen: np.ndarray) -> "ImageSet":
        return ImageSet(self.root, self.names[chosen], self.ids[chosen], self.sizes[chosen])


@dataclass(frozen=True)
class Classes:
    """The class list. A box's label is a position in it."""

    ids: tuple[int | str, ...]  # the category ids that files show
    names: tuple[str, ...]
    clustering: str | None = None  # pseudo-classes carry the identity of their clustering
    centroids: str = field(default="", compare=False, repr=False)  # and these: see boxes/centroids.py

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Classes":
        """The inverse of `asdict`. Files of 0.1.0 and 0.2.0 have no centroids."""
        lists = tuple(stored["ids"]), tuple(stored["names"])
        return cls(*lists, stored["clustering"], stored.get("centroids", ""))


ONE_CLASS = Classes((1,), ("object",))  # of proposals, and of class-agnostic detectors


@dataclass(frozen=True)
class Masks:
    """A mask for each box, on a grid of any resolution that spans the whole image."""

    runs: Ragged  # [B] COCO's compressed run lengths; empty where a box has no mask
    grids: np.ndarray  # [B, 2] int32: the grid's width and height

    def take(self, rows: np.ndarray) -> "Masks":
        return Masks(self.runs.take(rows), self.grids[rows])


@dataclass(frozen=True)
class Boxes:
    """Boxes of N images: those of image i are rows offsets[i] to offsets[i + 1]."""

    images: ImageSet
    classes: Classes
    offsets: np.ndarray  # [N + 1] int64
    xywh: np.ndarray  # [B, 4] float64, in the upright image's own pixels
    labels: np.ndarray  # [B] int32 positions in `classes`
    scores: np.ndarray | None = None  # [B] float64
    crowd: np.ndarray | None = None  # [B] bool: neither object nor background, as COCO's iscrowd
    areas: np.ndarray | None = None  # [B] float64, where a file states them
    masks: Masks | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # what made these boxes; plain JSON values
    difficult: np.ndarray | None = None  # [B] bool: those of `crowd` that are one object, as in VOC

    def __len__(self) -> int:
        return len(self.xywh)

    def rows(self, image: int) -> slice:
        return slice(int(self.offsets[image]), int(self.offsets[image + 1]))

    def image_of_rows(self) -> np.ndarray:
        """[B] the position in `images` of each box's image."""
        return np.repeat(np.arange(len(self.images)), np.diff(self.offsets))

    def take_images(self, chosen: np.ndarray) -> "Boxes":
        """The images at these positions, in this order, with their boxes."""
        rows, offsets = gather_ranges(self.offsets, chosen)
        return replace(self._take_rows(rows, offsets), images=self.images.take(chosen))

    def keep(self, wanted: np.ndarray) -> "Boxes":
        """Every image, with only the boxes where `wanted` [B] is true."""
        return self._take_rows(np.flatnonzero(wanted), offsets_of(wanted)[self.offsets])

    def class_agnostic(self) -> "Boxes":
        return replace(self, classes=ONE_CLASS, labels=np.zeros(len(self), np.int32))

    def _take_rows(self, rows: np.ndarray, offsets: np.ndarray) -> "Boxes":
        columns = {name: getattr(self, name) for name in ("xywh", "labels", *OPTIONAL_COLUMNS)}
        taken = {name: column[rows] for name, column in columns.items() if column is not None}
        return replace(self, offsets=offsets, masks=self.masks and self.masks.take(rows), **taken)
