"""Feature maps: what `featurize` writes and `propose` reads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aptdet_cli.boxes import offsets_of
from aptdet_cli.files.inputs import open_input
from aptdet_cli.formats.hdf5.file import Columns
from aptdet_cli.formats.hdf5.records import Header, Skipped, images_in, read_records, write_records
from aptdet_cli.formats.hdf5.tables import open_table


class Tile(NamedTuple):
    """Where a tile's pixels lie in their image, once that is resized to the grid's width and height."""

    left: int
    top: int
    grid_width: int
    grid_height: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.grid_width, self.grid_height


@dataclass(frozen=True)
class ImageFeatures:
    """A whole image, or one of the tiles that follow it, coarsest scale first."""

    name: str
    id: int | str
    size: tuple[int, int]  # the upright image's own width and height
    maps: list[np.ndarray]  # [h, w, C] float16 for each layer
    pixels: np.ndarray | None = None  # [H, W, 3] uint8: the resized image
    tile: Tile | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """By the name of their column, in the order of the `shapes` column."""
        maps = {f"map{layer}": np.asarray(values, np.float16) for layer, values in enumerate(self.maps)}
        return maps if self.pixels is None else maps | {"pixels": self.pixels}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def write_features(records: Iterable[ImageFeatures | Skipped], header: Header, output: Path | None) -> None:
    write_records("features", records, _to_columns, header, output)


@contextmanager
def read_features(
    source: Path | None, images_dir: Path | None = None
) -> Iterator[tuple[Header, Iterator[ImageFeatures | Skipped]]]:
    with open_input(source) as opened, open_table(opened, "features") as table:
        yield read_records(opened, table, _from_columns, images_dir)


def _to_columns(images: list[ImageFeatures]) -> Columns:
    """Maps differ in shape, so a column holds their cells in rows: [sum of h * w, C]."""
    arrays = [image.arrays for image in images]
    shapes = np.array([[array.shape[:2] for array in named.values()] for named in arrays], np.int32)
    tiles = np.array([image.tile or (0, 0, 0, 0) for image in images], np.int32)
    join = np.concatenate if images[1:] else lambda parts: parts[0]  # spares megabytes of copying
    return {"shapes": shapes, "tiles": tiles} | {
        name: join([named[name].reshape(-1, first.shape[2]) for named in arrays])
        for name, first in arrays[0].items()
    }


def _from_columns(block: Columns) -> Iterator[ImageFeatures]:
    shapes = block["shapes"]  # [images, arrays, 2]
    layers = shapes.shape[1] - ("pixels" in block)

    def split(name: str, position: int) -> list[np.ndarray]:
        cells = np.split(block[name], offsets_of(shapes[:, position].prod(axis=1))[1:-1])
        return [rows.reshape(*shape, -1) for rows, shape in zip(cells, shapes[:, position], strict=True)]

    maps = [split(f"map{layer}", layer) for layer in range(layers)]
    pixels = split("pixels", layers) if "pixels" in block else None
    places = block["tiles"].tolist() if "tiles" in block else [()] * len(shapes)  # 0.2.0 had no tiles
    for index, image in enumerate(images_in(block)):
        tile = Tile(*places[index]) if any(places[index]) else None
        yield ImageFeatures(*image, [layer[index] for layer in maps], pixels[index] if pixels else None, tile)
