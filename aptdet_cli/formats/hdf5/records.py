"""What features and proposals share: they flow image by image, after a header."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from aptdet_cli.files.inputs import Input
from aptdet_cli.files.provenance import Origin, describe_root, find_root
from aptdet_cli.formats.hdf5.file import Columns, pack_json, unpack_json
from aptdet_cli.formats.hdf5.tables import Table, write_table

BLOCK_BYTES = 1 << 21
BLOCK_IMAGES = 64


@dataclass(frozen=True)
class Header:
    root: Path | None  # the images' folder
    origin: Origin
    count: int  # the images to come, with those that turn out to be skipped
    live: bool = False  # set by readers: it comes through a pipe, from a program that shows the progress


@dataclass(frozen=True)
class Skipped:
    """An image that could not be read, in the place of its record."""

    name: str
    reason: str


class _ImageRecord(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def id(self) -> int | str: ...
    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def nbytes(self) -> int: ...


Record = TypeVar("Record", bound=_ImageRecord)


def write_records(
    kind: str,
    records: Iterable[Record | Skipped],
    columns_of: Callable[[list[Record]], Columns],
    header: Header,
    output: Path | None,
) -> None:
    def blocks() -> Iterator[Columns]:
        for images, skipped in _batches(records):
            own = columns_of(images) if images else {}
            yield _image_columns(images) | {"skipped": pack_json(map(asdict, skipped))} | own

    stored = {"root": describe_root(header.root, output), "origin": header.origin, "count": header.count}
    write_table(kind, stored, blocks(), output)


def _batches(records: Iterable[Record | Skipped]) -> Iterator[tuple[list[Record], list[Skipped]]]:
    """At least one batch. Only the last can be without images, so the first shows all the columns."""
    images: list[Record] = []
    skipped: list[Skipped] = []
    sent = False
    for record in records:
        if isinstance(record, Skipped):
            skipped.append(record)
            continue
        images.append(record)
        if len(images) == BLOCK_IMAGES or sum(image.nbytes for image in images) >= BLOCK_BYTES:
            yield images, skipped
            images, skipped, sent = [], [], True
    if images or skipped or not sent:
        yield images, skipped


def _image_columns(images: Sequence[_ImageRecord]) -> Columns:
    return {
        "names": pack_json(str(image.name) for image in images),
        "ids": pack_json(image.id if isinstance(image.id, str) else int(image.id) for image in images),
        "sizes": np.array([image.size for image in images], np.int32).reshape(-1, 2),
    }


def images_in(block: Columns) -> list[tuple[str, Any, tuple[int, int]]]:
    """The name, id and size of each image."""
    sizes = [(width, height) for width, height in block["sizes"].tolist()]
    return list(zip(unpack_json(block["names"]), unpack_json(block["ids"]), sizes, strict=True))


def read_records(
    opened: Input, table: Table, records_of: Callable[[Columns], Iterable[Record]], images_dir: Path | None
) -> tuple[Header, Iterator[Record | Skipped]]:
    blocks, image = table.reader.blocks(), ""
    if opened.path is not None:  # a file may have moved with its images; the first of them tells where to
        first = next(blocks)
        blocks, image = chain([first], blocks), next(iter(unpack_json(first["names"])), "")

    def records() -> Iterator[Record | Skipped]:
        for block in blocks:
            yield from (Skipped(**entry) for entry in unpack_json(block["skipped"]))
            if len(block["sizes"]):
                yield from records_of(block)

    root = find_root(table.header["root"], opened.path, images_dir, image)
    live = opened.is_stream and not opened.file.seekable()
    return Header(root, table.header["origin"], table.header["count"], live), records()
