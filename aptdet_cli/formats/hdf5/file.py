"""One HDF5 file of columns: checksummed datasets that grow block by block.

h5py is always given a Python file and never a path, so HDF5 takes no locks, which fail on NFS and Lustre.
"""

import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import h5py
import numpy as np

from aptdet_cli.errors import UserError

Columns = dict[str, np.ndarray]

LIBVER = ("v110", "v110")  # the oldest layout whose own metadata is all checksummed
CHUNK_BYTES = 1 << 19
END_ADDRESS = slice(28, 36)  # where that layout's superblock states the size of the file


def pack_json(values: Iterable[Any]) -> np.ndarray:
    """Values as a column of JSON lines. HDF5 cannot checksum its own variable-length strings."""
    return np.frombuffer("".join(json.dumps(value) + "\n" for value in values).encode(), np.uint8)


def unpack_json(column: np.ndarray) -> list[Any]:
    return json.loads(b"[" + column.tobytes().rstrip().replace(b"\n", b",") + b"]")


def join_blocks(blocks: list[Columns]) -> Columns:
    """The blocks end to end. They are emptied on the way, so that only one column is ever held twice."""
    names = list(blocks[0])
    return {name: np.concatenate([block.pop(name) for block in blocks if name in block]) for name in names}


@contextmanager
def explain_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, IndexError) as error:
        raise UserError(f"{name}: is cut short or damaged; copy it or make it again") from error


def _create(file: h5py.File, name: str, values: np.ndarray, growing: bool) -> h5py.Dataset:
    """A dataset that starts as `values`. Its chunks are even parts of them, so small files stay small."""
    row = values.shape[1:]
    rows = math.ceil(len(values) / max(1, math.ceil(values.nbytes / CHUNK_BYTES)))
    chunks = (max(rows, 256 if growing and values.nbytes < 4096 else 1), *(max(side, 1) for side in row))
    limit = (None, *(side or None for side in row))
    return file.create_dataset(name, data=values, chunks=chunks, maxshape=limit, fletcher32=True)


def _append(dataset: h5py.Dataset, values: np.ndarray) -> None:
    start = len(dataset)
    dataset.resize(start + len(values), axis=0)
    dataset[start:] = values


class _Disk(io.FileIO):
    """Keeps a failed write from HDF5, which could then neither go on nor close, and would crash at exit."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


def write_file(
    descriptor: int, attributes: dict[str, Any], header: np.ndarray, blocks: Iterable[Columns]
) -> None:
    """Write the blocks end to end. The first block names every column; later ones may leave some out."""
    datasets: dict[str, h5py.Dataset] = {}

    def add(block: Columns) -> None:
        names = sorted(datasets.keys() - {"blocks"} or block)
        lengths = np.array([[len(block.get(name, ())) for name in names]], np.int64)
        for name, values in (block | {"blocks": lengths}).items():
            if name in datasets:
                _append(datasets[name], values)
            else:
                datasets[name] = _create(file, name, values, growing=True)

    def finish() -> None:
        file.attrs.update(attributes)
        _create(file, "header", header, growing=False)  # last, so that a file with a header is whole

    # HDF5 calls back into Python to write. A signal handler that raised there would break it as a failed
    # write does, so it works in another thread, where handlers never run.
    with _Disk(descriptor, "r+", closefd=False) as disk, ThreadPoolExecutor(1) as thread:
        file = thread.submit(h5py.File, disk, "w", libver=LIBVER).result()
        try:
            for block in blocks:
                thread.submit(add, block).result()
                if disk.failure:
                    break
            thread.submit(finish).result()
        finally:
            thread.submit(file.close).result()
            if disk.failure:
                raise disk.failure


class FileReader:
    """The header and the columns of an open file."""

    def __init__(self, file: h5py.File, name: str) -> None:
        self.file, self.name = file, name
        with explain_damage(name):
            self.attributes = dict(file.attrs)
            self.names = sorted(set(file) - {"header", "blocks"})

    def header(self) -> np.ndarray:
        return self.file["header"][()]

    def columns(self, without: tuple[str, ...] = ()) -> Columns:
        with explain_damage(self.name):
            return {name: self.file[name][()] for name in self.names if name not in without}

    def blocks(self, without: tuple[str, ...] = ()) -> Iterator[Columns]:
        with explain_damage(self.name):
            datasets = [self.file[name] for name in self.names]
            starts = np.zeros(len(datasets), np.int64)
            for lengths in self.file["blocks"]:
                spans = zip(self.names, datasets, starts, starts + lengths, strict=True)
                yield {name: data[start:stop] for name, data, start, stop in spans if name not in without}
                starts += lengths

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """One column, if the file has it, a few rows at a time."""
        if name in self.names:
            with explain_damage(self.name):
                dataset = self.file[name]
                step = 16 * dataset.chunks[0]
                yield from (dataset[start : start + step] for start in range(0, len(dataset), step))


@contextmanager
def read_file(stream: IO[bytes], head: bytes, name: str) -> Iterator[FileReader]:
    stated_size = int.from_bytes(head[END_ADDRESS], "little")
    stream.seek(min(stated_size, stream.seek(0, os.SEEK_END)))
    if stated_size and stream.read(8) == head[:8]:  # HDF5 would show the first file and lose the others
        raise UserError(f"{name}: is several HDF5 files end to end; name each file as an argument")
    # Unbuffered: a buffered read runs signal handlers, which must not raise inside HDF5.
    with io.FileIO(stream.fileno(), "r", closefd=False) as raw:
        with explain_damage(name):
            file = h5py.File(raw, "r")
        with file:
            yield FileReader(file, name)
